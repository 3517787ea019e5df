"""The quicker step of a DummyVecEnv, against Stable-Baselines3's own."""

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv

from fuzzy_gym.agents.hastening import hasty_steps


class Telling(gym.Wrapper):
    """Reuses one `info`, and one array within it."""

    def __init__(self):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=15))
        self.info = {"speeds": np.zeros(2)}

    def step(self, action):
        observation, *rest, _ = self.env.step(action)
        self.info["speeds"][:], self.info["angle"] = observation[1::2], float(observation[2])
        return observation, *rest, self.info


def played(env):
    env.seed(0)
    env.reset()
    steps = [env.step(pair) for pair in np.random.default_rng(0).integers(2, size=(80, 2))]
    for *_, dones, infos in steps:
        for done, info in zip(dones, infos, strict=True):
            if not done:  # the original leaves the last episode's in a reused `info`
                info.pop("terminal_observation", None)
    return steps


def test_it_gives_what_the_original_gives_and_is_then_gone():
    env = DummyVecEnv([Telling] * 2)
    expected = played(env)
    with hasty_steps(env):
        assert "step_wait" in vars(env)
        np.testing.assert_equal(played(env), expected)
    assert "step_wait" not in vars(env)
    ended = [info for step in expected for info in step[3] if "terminal_observation" in info]
    assert {info["TimeLimit.truncated"] for info in ended} == {False, True}


def test_a_subclass_keeps_its_own_step():
    env = type("Own", (DummyVecEnv,), {})([Telling])
    with hasty_steps(env):
        assert "step_wait" not in vars(env)
