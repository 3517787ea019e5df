"""Policies with memory, against plain transcriptions."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from fuzzy_gym import FuzzyGymError
from fuzzy_gym.runtime.memory import Change, Earlier, EarlierAction, Integral, Memory
from fuzzy_gym.runtime.numbers import Numbers
from fuzzy_gym.runtime.partitions import Whole
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.tables import Sloped
from tests.export.policies import TORQUE, box, make_integer, make_policy, scores, usual_states


def transcribed(policy, episode):
    """`EVERY_TERM`, written out."""
    gains, constant = policy.table.slopes.values[0, 0], policy.table.values.values[0, 0]
    seen, outputs, first, second, rows = [episode[0][0]] * 3, [0, 0], 0, 0, []
    for a, b, c in episode:
        first = np.clip(first + b - c, -2.5, 2.5)
        second = np.clip(0.9 * second + a - 0.3, -4, 4)
        rows.append([a, b, c, a - seen[-1], first, seen[-3], outputs[-2], second])
        seen.append(a)
        outputs.append(np.clip(constant + gains @ rows[-1], -1, 1))
    return np.array(rows), 2 * np.array(outputs[2:])


def test_every_term_is_what_it_says():
    policy = make_policy("linear with memory")
    features, extended = usual_states(policy, 80)
    rows, expected = map(
        np.concatenate, zip(*(transcribed(policy, e) for e in np.split(features, 2)), strict=True)
    )
    state, actions = None, []
    for time, observation in enumerate(features):
        action, state = policy.predict(observation, state, time % 40 == 0)
        actions.append(action)
    assert np.shape(actions) == (80, 1)
    assert np.allclose(np.ravel(actions), expected, atol=1e-5)
    assert np.allclose(extended, rows, atol=1e-5)
    assert np.allclose(policy.core.act(extended), actions)
    assert policy.core.with_memory(policy.memory, policy.observation_space).nbytes == policy.nbytes
    assert policy.named(["a", "b", "c"], ["torque"]).core.observation_space.names()[3:] == [
        "change in a",
        "integral of (b - c)",
        "a, 3 steps ago",
        "torque / 2, 2 steps ago",
        "integral of a",
    ]


@pytest.mark.parametrize("make", [make_policy, make_integer])
def test_episodes_in_a_batch_keep_their_own_states(make):
    policy = make("linear with memory")
    features = usual_states(policy, 40)[0][:6].reshape(3, 2, 3)
    _, state = policy.predict(features[0], episode_start=[True, True])
    kept = state[0].copy()
    actions, _ = policy.predict(features[1], state, np.array([False, True]))
    assert np.array_equal(state[0], kept)
    assert actions[1] == policy.predict(features[1, 1], episode_start=True)[0]
    _, alone = policy.predict(features[0, 0], episode_start=True)
    assert actions[0] == policy.predict(features[1, 0], alone)[0]


@pytest.mark.parametrize("make", [make_policy, make_integer])
def test_the_state_stays_bounded(make):
    policy = make("linear with memory")
    state = policy.initial_state(1)
    for _ in range(50):
        action, state = policy.step(np.array([[2.0**50, 2.0**50, -(2.0**50)]]), state)
    assert abs(action) <= 2
    assert np.abs(state).max() <= (2**30 if policy.is_integer else 2**50)
    assert policy.state_nbytes == (20 if policy.is_integer else 32)


@pytest.mark.parametrize(
    "call",
    [
        lambda policy, x: policy.predict(x),
        lambda policy, x: policy.predict(x, None, [False]),
        lambda policy, x: policy.predict([x, x], None, [True, False]),
        lambda policy, x: policy.predict([x, x], policy.predict(x, episode_start=True)[1]),
        lambda policy, x: policy.predict(x, (np.full((1, 1), np.nan),)),
        lambda policy, x: policy.act(x),
        lambda policy, x: policy.sample(x, policy.rng),
        lambda policy, x: policy.log_prob(x, [0, 0]),
    ],
)
def test_the_state_cannot_be_lost_silently(call):
    with pytest.raises(FuzzyGymError, match="state"):
        call(make_policy("PI"), np.ones(1))


def balancer():
    table = Sloped(Numbers.of([[0]]), Numbers.of([[[0.1, 3, 15, 50]]]))
    memory = Memory(2, (Change(0), Change(1)))
    return Policy(box(2), Whole(4), table, scores(2, first_is_zero=True), memory=memory)


def without_speeds():
    space = gym.spaces.Box(-9, 9, (2,))
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda x: x[::2], space)


def test_it_balances_a_pole_without_speeds_under_stable_baselines():
    policy, env = balancer(), without_speeds()
    env.reset(seed=0)
    assert evaluate_policy(policy, Monitor(env), 2) == (500, 0)


@pytest.mark.parametrize(
    ("terms", "cause"),
    [
        ((), "tuple of terms"),
        ((Change(1),), "features below 1"),
        ((Earlier(-1),), "whole numbers"),
        ((Earlier(0, 0),), "a lag must be"),
        ((Earlier(0, 10**9),), "a lag must be"),
        ((Integral(0),), "needs a limit"),
        ((EarlierAction(1),), "does not fit the actions"),
    ],
)
def test_a_memory_that_makes_no_sense_is_refused(terms, cause):
    table = Sloped(Numbers.of([[0]]), Numbers.of([[[1, 1]]]))
    with pytest.raises(FuzzyGymError, match=cause):
        Policy(box(1), Whole(2), table, TORQUE, memory=Memory(1, terms))
