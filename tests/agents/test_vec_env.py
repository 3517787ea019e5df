"""`FastVecEnv`, against Stable-Baselines3's own class."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from fuzzy_gym.agents import AdaptiveFCDRL
from fuzzy_gym.agents.vec_env import FastVecEnv, with_fast_steps


class ReusedInfo(gym.Wrapper):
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
            info.get("episode", {}).pop("t", None)
    return steps


def as_dict():
    space = gym.spaces.Dict(x=gym.spaces.Box(-np.inf, np.inf, (4,)))
    return gym.wrappers.TransformObservation(ReusedInfo(), lambda x: {"x": x}, space)


@pytest.mark.parametrize("make", [ReusedInfo, as_dict])
@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize])
def test_it_gives_what_the_original_gives(make, wrap):
    expected = played(wrap(DummyVecEnv([make] * 2)))
    fast = with_fast_steps(wrap(DummyVecEnv([make] * 2)))
    assert type(fast.unwrapped) is FastVecEnv
    np.testing.assert_equal(played(fast), expected)
    ended = [info for step in expected for info in step[3] if "terminal_observation" in info]
    assert {info["TimeLimit.truncated"] for info in ended} == {False, True}


def test_a_subclass_keeps_its_own_step():
    env = UsersVecEnv([ReusedInfo])
    assert with_fast_steps(env) is env


class UsersVecEnv(DummyVecEnv):
    """Stable-Baselines3's own step, as `test_a_subclass_keeps_its_own_step` shows."""


def doubled():
    space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float64)
    return gym.wrappers.TransformObservation(ReusedInfo(), lambda x: x.astype(float) / 3, space)


@pytest.mark.parametrize("make", [ReusedInfo, doubled, lambda: gym.make("Pendulum-v1")])
def test_one_environment_shows_the_agent_and_its_callback_what_the_original_does(make):
    def record(env):
        model, seen = AdaptiveFCDRL("TablePolicy", env, seed=0), []
        observe = model._observe
        model._observe = lambda step: seen.append(step) or observe(step)

        def note(local, _):
            if not local["dones"][0]:
                local["infos"][0].pop("terminal_observation", None)
            seen.append([local[key] for key in ("actions", "new_obs", "rewards", "dones", "infos")])
            return True

        model.learn(250, note)
        return seen

    found, expected = record(DummyVecEnv([make])), record(UsersVecEnv([make]))
    np.testing.assert_equal(found, expected)
    for step, reference in zip(found, expected, strict=True):
        assert [array.dtype for array in step[:4]] == [array.dtype for array in reference[:4]]
