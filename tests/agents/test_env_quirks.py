"""Environments as people write them."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from fuzzy_gym import FuzzyGymError
from fuzzy_gym.agents import CDRL, AdaptiveFCDRL, CompressedAgent
from tests.agents.learners import small
from tests.agents.toys import Reusing


class ReusingWrapper(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.array = np.zeros(1, np.float32)

    def observation(self, observation):
        self.array[:] = observation
        return self.array


@pytest.mark.parametrize("agent", [CDRL, AdaptiveFCDRL])
@pytest.mark.parametrize(
    "make",
    [
        Reusing,
        lambda: DummyVecEnv([Reusing]),
        lambda: type("UsersVecEnv", (DummyVecEnv,), {})([lambda: Monitor(Reusing())]),
        lambda: VecNormalize(make_vec_env(Reusing, 2)),
        lambda: make_vec_env(partial(Reusing, copies=True), wrapper_class=ReusingWrapper),
    ],
)
def test_a_reused_array_keeps_the_truncated_state(agent, make):
    model = small(agent, make(), gamma=0.5).learn(3000)
    assert model.policy.outputs(np.zeros(1, np.float32)) == pytest.approx(1 + 0.5 * 4, abs=0.1)


@pytest.mark.parametrize("copies", [False, True])
def test_a_state_that_a_worker_lost_is_not_learned_from(copies, recwarn):
    env = SubprocVecEnv([partial(Reusing, copies)], start_method="fork")
    model = small(CDRL, env, gamma=0.5).learn(1000)
    env.close()
    assert model.q_values([0.0]) == pytest.approx(3 if copies else 0, abs=0.1)
    assert any("reuse its observation" in str(warning.message) for warning in recwarn) != copies


class Tank(gym.Env):
    """Keep a level near 0. `show` and `pay` give the observation and the reward their forms."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, show, pay=float):
        self.observation_space, self.show, self.pay = space, show, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.clock = float(self.np_random.integers(-3, 4)), 0
        return self.show(self.level), {}

    def step(self, action):
        self.level += action.item() - 0.5
        self.clock += 1
        return self.show(self.level), self.pay(-abs(self.level)), False, self.clock == 8, {}


def box(*shape):
    return spaces.Box(-9, 9, shape)


def values(agent, env):
    return small(agent, env, gamma=0.5).learn(400).policy.outputs(np.float32([[-1], [2]]))


def test_a_reward_of_shape_1_under_a_monitor_in_the_middle_which_is_left_as_it_was():
    tank = Tank(box(1), lambda level: np.float32([level]), lambda reward: np.array([reward]))
    outer = gym.Wrapper(monitor := Monitor(tank))
    env = DummyVecEnv([lambda: outer])
    assert values(CDRL, env).argmax(axis=1).tolist() == [1, 0]
    assert monitor.episode_lengths == [8] * 50
    assert (env.envs, monitor.env) == ([outer], tank)


def test_loose_shapes_from_a_worker_process():
    make = partial(Tank, box(1), float, lambda reward: np.array([reward]))
    env = SubprocVecEnv([make], start_method="fork")
    found = values(CDRL, env)
    env.close()
    assert found.argmax(axis=1).tolist() == [1, 0]


@pytest.mark.parametrize("pay", [lambda reward: np.array([reward, 0]), lambda _: None, str])
def test_a_reward_that_is_not_one_number_is_named(pay):
    with pytest.raises(FuzzyGymError, match="the reward must be one number"):
        values(CDRL, Tank(box(1), float, pay))


class Switches(gym.Env):
    """Only the action (1, 0) is allowed, and it costs, so every other one looks better."""

    observation_space = spaces.Discrete(1)

    def __init__(self, action_space, form):
        self.action_space, self.form = action_space, form

    def action_masks(self):
        return self.form([False, True, True, False])

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        assert action.tolist() == [1, 0]
        return 0, -1.0, True, False, {}


@pytest.mark.parametrize("actions", [spaces.MultiDiscrete([2, 2]), spaces.MultiBinary(2)])
@pytest.mark.parametrize(
    "form",
    [
        list,
        tuple,
        np.int8,
        np.float32,
        torch.tensor,
        lambda flags: [flags],
        lambda flags: np.reshape(flags, (2, 2)),
        lambda flags: np.reshape(flags, (4, 1)),
        lambda flags: [np.array(flags[:2]), np.array(flags[2:])],
    ],
)
def test_every_form_of_mask(actions, form):
    env = Switches(actions, form)
    learner, masks = small(CDRL, env).learn(20), env.action_masks()
    for model in (learner, CompressedAgent(learner.policy)):
        assert model.predict(0, action_masks=masks)[0].tolist() == [1, 0]
        for batch in (masks, np.stack([masks] * 3)):
            assert model.predict([0] * 3, action_masks=batch)[0].tolist() == [[1, 0]] * 3
