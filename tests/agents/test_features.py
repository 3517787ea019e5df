"""Which features AdaptiveFCDRL keeps, on tasks where the answer is known."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from fuzzy_gym.agents import AdaptiveFCDRL
from fuzzy_gym.agents.adaptive.features import needed_features
from fuzzy_gym.export import check_header, render_header


class Rail(gym.Env):
    """A cart. Feature 0 is its place, 1 is a signal that `use` gives a part, and 2 to 7 idle."""

    observation_space = spaces.Box(-np.inf, np.inf, (8,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, use, persistence):
        self.use, self.persistence = use, persistence

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.signals, self.time = 0.0, self.np_random.normal(size=7), 0
        return np.float32([self.place, *self.signals]), {}

    def step(self, action):
        push, signal, use = int(action) - 1, self.signals[0], self.use
        reward = {
            "set point": -((push - signal) ** 2),
            "size": push * (abs(signal) - 0.8),
            "goal": 0.0,
        }.get(use, -(self.place**2))
        self.place = float(
            np.clip(self.place + 0.1 * push + 0.03 * signal * (use == "wind"), -2, 2)
        )
        arrived = use == "goal" and abs(self.place - 1 - signal / 2) < 0.05
        fresh = np.sqrt(1 - self.persistence**2) * self.np_random.normal(size=7)
        self.signals, self.time = self.persistence * self.signals + fresh, self.time + 1
        observation = np.float32([self.place, *self.signals])
        return observation, reward + arrived, arrived, self.time == 50, {}


def kept(env, steps, seed):
    agent = AdaptiveFCDRL(
        "TablePolicy", env, seed=seed, updates_per_step=0, exploration_final_eps=1
    )
    flags = needed_features(agent.learn(steps).replay_buffer, 8)
    return np.flatnonzero(flags).tolist()


@pytest.mark.parametrize("persistence", [0, 0.99, 1])
@pytest.mark.parametrize("use", ["none", "set point", "size", "wind"])
def test_a_signal_is_kept_if_and_only_if_it_has_a_part(use, persistence):
    assert kept(Rail(use, persistence), 3000, 0) == ([0] if use == "none" else [0, 1])


def test_a_goal_that_is_seldom_reached_is_kept():
    assert kept(Rail("goal", 1), 20_000, 0) == [0, 1]


def test_cartpoles_place_is_kept_before_it_has_ended_an_episode():
    assert AdaptiveFCDRL("TablePolicy", "CartPole-v1", seed=0).learn(1700).used_features == [
        *range(4)
    ]


def test_the_policy_follows_a_set_point_and_reads_nothing_idle(tmp_path):
    agent = AdaptiveFCDRL(
        "TablePolicy", Rail("set point", 0), seed=0, gamma=0.5, n_clusters=64
    ).learn(5000)
    assert agent.used_features == agent.policy.positions.tolist() == [0, 1]
    observations = np.random.default_rng(0).normal(size=(200, 8)).astype(np.float32)
    best = np.rint(observations[:, 1]).clip(-1, 1) + 1
    assert np.mean(agent.predict(observations, deterministic=True)[0] == best) > 0.85
    other = observations * [1, 1, *[-50] * 6]
    assert np.array_equal(agent.q_values(other), agent.q_values(observations))
    atoms, probabilities = agent.return_distribution(other)
    assert probabilities @ atoms == pytest.approx(agent.q_values(observations), abs=1e-3)
    header = render_header(agent.policy)
    assert check_header(header, agent.policy, observations)["status"] == "match"
    agent.save(tmp_path / "agent.zip")
    resumed = AdaptiveFCDRL.load(tmp_path / "agent.zip", Rail("set point", 0))
    assert resumed.learn(100, reset_num_timesteps=False).used_features == [0, 1]
