from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import solve_discrete_are
from stable_baselines3.common.env_util import make_vec_env

from fuzzy_gym import FuzzyGymError
from fuzzy_gym.agents import NaturalActorCritic, load_agent
from fuzzy_gym.agents.natural.experience import stretches
from fuzzy_gym.agents.natural.horizon import Longest, SurvivalBonus, share_of_step
from fuzzy_gym.policy_gradient import Transitions
from fuzzy_gym.reports.overview import plot
from fuzzy_gym.runtime.archive import read_archive, write_archive
from tests.agents.learners import small

A, B = np.array([[1, 0.2], [0, 1]]), np.array([0, 0.4])
STATES = np.random.default_rng(0).uniform(-1, 1, (50, 2))


class Cart(gym.Env):
    """A double integrator at a quadratic cost, in any units. It reports time's end as `ending`."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(self, unit=1.0, origin=0.0, price=1.0, bound=3.0, ending="truncated"):
        self.unit, self.origin, self.price, self.ending = unit, origin, price, ending
        self.action_space = spaces.Box(-bound, bound, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.clock = self.np_random.uniform(-1, 1, 2), 0
        return self.origin + self.unit * self.x, {}

    def step(self, action):
        cost = self.x @ self.x + action[0] ** 2
        self.x, self.clock = A @ self.x + B * action[0], self.clock + 1
        ends = [self.clock == 30 and self.ending == how for how in ("terminated", "truncated")]
        return self.origin + self.unit * self.x, -self.price * cost, *ends, {}


def cost_over_the_optimum(model, env):
    states, cost = STATES, 0.0
    for _ in range(30):
        actions = model.predict(env.origin + env.unit * states, deterministic=True)[0]
        cost += np.square(states).sum() + np.square(actions).sum()
        states = states @ A.T + actions * B
    return cost / np.vecdot(STATES @ solve_discrete_are(A, B[:, None], np.eye(2), 1), STATES).sum()


@pytest.mark.parametrize(
    ("habits", "n_envs", "n_units"),
    [
        ({}, 1, 0),
        ({"unit": [1000, 0.001], "origin": [5000, 0], "price": 1e6}, 3, 24),
        ({"bound": np.inf, "ending": "terminated"}, 1, 24),
    ],
)
def test_it_comes_near_the_linear_quadratic_regulator(habits, n_envs, n_units):
    env = make_vec_env(lambda: Cart(**habits), n_envs)
    settings = {"batch_size": 500, "learning_rate": "lin_0.1", "n_units": n_units}
    model = small(NaturalActorCritic, env, **settings).learn(20_000)
    assert 0.99 < cost_over_the_optimum(model, Cart(**habits)) < 1.15
    assert model.gamma == 30 / 32


def test_it_explores_about_its_policy_by_its_deviation():
    settings = {"initial_deviation": 0.3, "learning_rate": 0.03}
    model = small(NaturalActorCritic, Cart(bound=np.inf), **settings).learn(3000)
    taken, policy, spread = [], model.policy, model._diagnostics()["std"]

    def note(local, _):
        taken.append((local["new_obs"][0], local["actions"][0]))
        return True

    model.learn(199, note, reset_num_timesteps=False)
    seen, actions = map(np.array, zip(*taken, strict=True))
    learning = actions[1:] - policy.predict(seen[:-1])[0]
    predicting = model.predict(seen)[0] - policy.predict(seen)[0]
    assert policy.predict(seen)[0].std() > spread / 2
    for noise in (learning, predicting):
        assert np.sqrt(np.square(noise).mean()) == pytest.approx(spread, rel=0.15)


def test_it_comes_back_from_a_policy_that_makes_the_plant_unstable():
    env = Cart(bound=np.inf)
    model = NaturalActorCritic("MlpPolicy", env, seed=0, batch_size=300, learning_rate=0.02)
    model.learn(6000)
    hidden, last = model._gaussian.mean.matrices
    push = np.zeros_like(last)
    push[0, -2] = 3  # along the speed, which then doubles at each step
    model._gaussian = replace(model._gaussian, mean=model._gaussian.mean.moved([0 * hidden, push]))
    model._policy = None
    assert cost_over_the_optimum(model, env) > 1e6
    assert cost_over_the_optimum(model.learn(3000, reset_num_timesteps=False), env) < 1.3


def test_short_calls_add_up_to_one_long_call():
    settings = {"learning_rate": 0.1, "final_deviation": 1.0}
    whole, pieces = (small(NaturalActorCritic, Cart(), **settings) for _ in range(2))
    for _ in range(8):
        pieces.learn(75, reset_num_timesteps=False)
    assert_array_equal(pieces.policy.outputs(STATES), whole.learn(600).policy.outputs(STATES))


def test_stretches_follow_each_environment_and_its_clock():
    def row(features, terminated, truncated, known=(True, True)):
        features = np.array(features, float)[:, None]
        flags = np.array(terminated, bool), np.array(truncated, bool), np.array(known)[:, None]
        return features, features[:, 0], features + 0.5, *flags

    times, longest = np.array([4, 0]), Longest()
    rows = [
        row([1, 11], [0, 0], [1, 0], [False, True]),
        row([2, 12], [0, 0], [0, 0]),
        row([3, 13], [0, 1], [0, 0]),
    ]
    steps = stretches(rows, times, longest)
    assert steps.features.T.tolist() == [[1, 2, 3, 11, 12, 13], [4, 0, 1, 0, 1, 2]]
    assert steps.next_features[:, 0].tolist() == [1, 2.5, 3.5, 11.5, 12.5, 13.5]
    assert steps.last.tolist() == [1, 0, 1, 0, 0, 1]
    assert (times.tolist(), longest.time_limit) == ([2, 0], 5)


def test_falls_of_many_lengths_are_no_time_limit():
    longest = Longest()
    for length in (9, 9, 9, 12, 9, 12):
        longest.note(length, terminated=True)
    assert longest.time_limit is None


@pytest.mark.parametrize(
    ("falls", "time_outs", "discount"),
    [
        ([20, 190, 260], [], 0.99),
        ([20, 230, 250], [], 0.995),
        ([250, 230], [], 0.995),
        ([400], [1000], 0.995),
        ([230], [298], 298 / 300),
        ([20], [1000], 0.99),
        ([1000, 20, 1000, 1000], [], 0.99),  # a time limit that is reported as a termination
    ],
)
def test_it_looks_further_ahead_only_where_falls_come_late(falls, time_outs, discount):
    longest = Longest()
    for length in falls + time_outs:
        longest.note(length, terminated=length in falls)
    assert longest.discount == pytest.approx(discount)


@pytest.mark.parametrize(
    ("length", "longest", "discount", "n_actions", "share"),
    [
        (2000, 2000, 0.99, 1, 1),
        (2000, 2000, 0.9975, 1, 0.5),
        (50, 50, 0.9975, 1, 1),  # a time limit that is reported as a termination
        (100, 500, 0.9975, 1, 10 / 4),
        (100, 500, 0.99, 2, 1),
        (10, 500, 0.99, 1, 4),
    ],
)
def test_a_step_follows_the_outcomes_in_its_batch(length, longest, discount, n_actions, share):
    clock = np.arange(1000)[:, None] % length
    ends = clock[:, 0] == length - 1
    steps = Transitions(clock, np.zeros(1000), clock + 1, ends, ends)
    assert share_of_step(steps, discount, longest, n_actions) == pytest.approx(share)


@pytest.mark.parametrize(
    ("reward", "latest_end", "remaining", "paid"),
    [(2, 9, 1.0, 5), (2, 9, 0.9, 3.5), (2, 9, 0.7, 2), (-2, 9, 1.0, -2), (2, 0, 1.0, 2)],
)
def test_survival_pays_more_early_where_steps_pay_and_episodes_fall(
    reward, latest_end, remaining, paid
):
    steps = Transitions(*[np.full(3, reward)] * 5)
    found = SurvivalBonus().added(steps, Longest(20, latest_end=latest_end), remaining)
    assert found.rewards == pytest.approx(paid)


def test_a_resumed_agent_goes_on_from_its_policy(tmp_path):
    model = small(NaturalActorCritic, Cart(), batch_size=500).learn(10_000)
    model.save(tmp_path / "agent")
    resumed = NaturalActorCritic.load(tmp_path / "agent", Cart(), learning_rate=1e-4)
    resumed.learn(500, reset_num_timesteps=False)
    before, after = (one.policy.outputs(STATES / 2) for one in (model, resumed))
    assert not np.array_equal(before, after)
    assert_allclose(after, before, atol=0.03)
    assert plot(resumed, tmp_path / "agent.png", Cart, episodes=2) == []


def test_bad_input_is_named(tmp_path):
    with pytest.raises(FuzzyGymError, match="needs Box actions"):
        NaturalActorCritic("MlpPolicy", "CartPole-v1")
    with pytest.raises(FuzzyGymError, match="n_units=1,000 is past the limit"):
        NaturalActorCritic("MlpPolicy", Cart(), n_units=1000)
    NaturalActorCritic("MlpPolicy", Cart()).save(tmp_path / "agent")
    with pytest.raises(FuzzyGymError, match="built with n_units=24"):
        NaturalActorCritic.load(tmp_path / "agent", n_units=8)
    for key, damage in (("matrices", [np.zeros((2, 2))] * 2), ("deviation", np.zeros(1))):
        tree = read_archive(tmp_path / "agent")
        tree["agent"]["state"][key] = damage
        write_archive(tmp_path / "bad", tree)
        with pytest.raises(FuzzyGymError, match="malformed"):
            load_agent(tmp_path / "bad")
