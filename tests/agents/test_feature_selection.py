"""Which features AdaptiveFCDRL keeps, on tasks where the answer is known."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from fuzzy_gym.agents import AdaptiveFCDRL
from fuzzy_gym.agents.adaptive.feature_selection import (
    correlation_score,
    effective_blocks,
    feature_weights,
)
from fuzzy_gym.export import check_header, render_header

slow = partial(pytest.param, marks=pytest.mark.slow)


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


class Puck(gym.Env):
    """Features 0 and 1 are its place, 2 and 3 an episode's goal, and 4 to 7 idle like a goal."""

    observation_space = spaces.Box(-np.inf, np.inf, (8,), np.float32)
    action_space = spaces.Discrete(5)

    def __init__(self, habit, length=100):
        self.habit, self.length = habit, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.time = self.np_random.uniform(-1, 1, 8), 0
        return np.float32(self.state), {}

    def step(self, action):
        push = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])[action]
        place, goal = self.state[:2], self.state[2:4]
        distance, self.time = np.linalg.norm(place - goal), self.time + 1
        place[:] = (place + 0.05 * push).clip(-1.5, 1.5)
        crashed, is_over = np.abs(place).max() == 1.5, self.time == self.length
        reward, terminated = {
            "distance": (-distance, False),
            "a fine for crashing": (-100 if crashed else -0.01 * distance, crashed),
            "dear effort": (-distance - 10 * np.abs(push).sum(), False),
            "paid inside a disc": (float(distance < 0.3), False),
            "paid at the end": (-distance * is_over, is_over),
            "over on arrival": (-1.0, distance < 0.25),
            "crash or arrive": (1.0 * (distance < 0.2) - crashed, crashed or distance < 0.2),
            "headings": (np.cos(3 * (place - goal)).sum(), False),
            "a product": (push[0] * goal.prod(), False),
        }[self.habit]
        return np.float32(self.state), reward, bool(terminated), is_over, {}


def weights(env, steps, seed):
    agent = AdaptiveFCDRL(
        "TablePolicy", env, seed=seed, updates_per_step=0, exploration_final_eps=1
    )
    return feature_weights(agent.learn(steps).replay_buffer, 8)


def kept(env, steps, seed):
    return np.flatnonzero(weights(env, steps, seed)).tolist()


@pytest.mark.parametrize("persistence", [slow(0), 0.99, slow(1)])
@pytest.mark.parametrize("use", ["none", "set point", "size", "wind"])
def test_a_signal_is_kept_if_and_only_if_it_has_a_part(use, persistence):
    needed = {0} if use == "none" else {0, 1}
    found = [set(kept(Rail(use, persistence), 3000, seed)) for seed in range(3)]
    assert set.intersection(*found) == needed
    assert sum(len(features - needed) for features in found) <= 4  # false alarms, out of 18 or 21
    # There the fit's own error is constant in each of only 60 episodes, as the idle features are.
    if (use, persistence) != ("size", 1):
        assert found[0] == needed


def test_a_goal_that_is_seldom_reached_is_kept():
    assert kept(Rail("goal", 1), 20_000, 0) == [0, 1]


@pytest.mark.parametrize(
    "habit",
    [
        "a fine for crashing",
        *map(slow, ["dear effort", "paid inside a disc", "headings", "a product"]),
    ],
)
def test_a_goal_is_told_from_idle_features_however_it_is_paid(habit):
    found = kept(Puck(habit), 15_000, 0)
    assert found[:4] == [0, 1, 2, 3]
    assert len(found) <= 5  # the test has a small chance of a false alarm


@pytest.mark.parametrize(
    ("habit", "length"),
    [
        ("paid at the end", 100),
        ("over on arrival", 100),
        ("crash or arrive", 100),
        ("distance", 1000),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_a_goal_is_kept_while_the_episodes_are_too_few_to_tell(habit, length, seed):
    assert kept(Puck(habit, length), 3000, seed)[:4] == [0, 1, 2, 3]


def test_the_features_in_doubt_together_weigh_as_one():
    assert weights(Puck("over on arrival"), 3000, 0) == pytest.approx([1, 1, *[6**-0.5] * 6])


def test_a_rare_end_at_a_limit_leaves_no_doubt():
    env = gym.wrappers.TransformReward(Puck("a fine for crashing"), lambda reward: reward < -1)
    assert kept(env, 3000, 0) == [0, 1]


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


def test_evidence_counts_blocks_and_not_steps():
    # Three blocks of 8 with sums 8, 8 and -4: 12 / sqrt(64 + 64 + 16).
    errors = np.repeat([1.0, 1.0, -0.5], 8)[:, None]
    assert correlation_score(np.ones((24, 1)), errors) == pytest.approx(1)


def test_a_sure_but_negligible_effect_is_no_evidence():
    probe = np.ones((800, 1))
    assert correlation_score(probe, 0.1 * probe) == pytest.approx(10)
    assert correlation_score(probe, 0.01 * probe) == 0


def test_occasions_are_the_blocks_with_a_miss():
    errors = np.zeros((100, 3))
    errors[:8, 0] = errors[[0, 30, 60, 99], 1] = 2
    assert effective_blocks(errors) == pytest.approx([1, 4, 0])
