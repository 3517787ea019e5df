"""The test vectors that a header carries, and inputs for checking one."""

from typing import NamedTuple

import numpy as np

from fuzzy_gym.export.rounding import allowed_choices, allowed_interval
from fuzzy_gym.runtime.heads import Chooser
from fuzzy_gym.runtime.policy import Policy

N_VECTORS = 16
N_OUT_OF_RANGE = 2
_CANDIDATES = 512
# An interval wider than this share of the action's range would prove little.
_WIDEST_INTERVAL = 0.02
_WIDEST_BOUNDS = 1e9  # wider ones stand for infinity


class Vector(NamedTuple):
    """An observation, and the bounds on each dimension of its action.

    They meet for a choice. An integer policy's are its int16 inputs and its one fixed action.
    """

    observation: np.ndarray
    least: np.ndarray
    most: np.ndarray


def choose_vectors(policy: Policy, features: np.ndarray | None) -> list[Vector]:
    """Vectors with varied actions, which no correct compiler or libm can round differently.

    For a policy with memory they are the steps of one episode.
    """
    if features is None:
        features = invent_features(policy, _CANDIDATES)
    usual = features[_evenly(len(features), _CANDIDATES)]
    beyond = usual.mean(axis=0) + 100 * (usual - usual.mean(axis=0))
    beyond = beyond.clip(-1e15, 1e15).astype(np.float32)
    if policy.memory is not None:
        steps = gliding(usual, N_VECTORS - N_OUT_OF_RANGE)
        return _episode(policy, np.concatenate([steps, beyond[:N_OUT_OF_RANGE]]))
    return [
        *_varied(policy, usual, N_VECTORS - N_OUT_OF_RANGE),
        *_varied(policy, beyond, N_OUT_OF_RANGE),
    ]


def invent_features(policy: Policy, count: int) -> np.ndarray:
    """Repeatable observations (count, d), spread over where the partition has its cells."""
    rng, space = np.random.default_rng(0), policy.observation_space
    low, high = space.low, space.high
    if policy.scales is not None:
        low, high = np.clip(policy.scales.ranges, low, high)
    bounded = high - low < _WIDEST_BOUNDS
    low, high = np.where(bounded, low, -10), np.where(bounded, high, 10)
    # Many lie near the middle, where a linear policy is not saturated.
    shares = rng.uniform(-1, 1, (count, space.size)) * 10 ** rng.uniform(-2, 0.5, (count, 1))
    features = (high + low) / 2 + shares * (high - low) / 2
    if (placed := policy.partition.spread(count, rng)) is not None:
        observed = policy.positions < space.size
        features[:, policy.positions[observed]] = placed[:, observed]
    return space.flatten(space.unflatten(features.clip(space.low, space.high)))


def gliding(features: np.ndarray, count: int) -> np.ndarray:
    """A sequence that moves toward one state after another, mostly in small steps.

    A sample of states jumps about, and every change would saturate a policy with memory.
    """
    rng = np.random.default_rng(0)
    steps = [features[len(features) // 2].astype(np.float64)]
    for target in rng.choice(features, count - 1):
        steps.append(steps[-1] + 10 ** rng.uniform(-2.5, -0.5) * (target - steps[-1]))
    return np.array(steps, dtype=np.float32)


def _varied(policy: Policy, features: np.ndarray, count: int) -> list[Vector]:
    features = np.unique(features, axis=0)
    if policy.scales is None:
        least, most, decisive = _expected(policy, features)
    else:
        features = np.unique(policy.scales.encode(features).astype(np.int16), axis=0)
        least = most = policy.step_fixed(features, policy.initial_state(len(features)))[0]
        decisive = np.ones(len(features), dtype=bool)
    rows = np.flatnonzero(decisive)
    distinct = rows[np.unique(least[rows], axis=0, return_index=True)[1]]
    chosen = distinct[_evenly(len(distinct), count)]
    others = np.setdiff1d(rows, chosen)
    chosen = np.concatenate([chosen, others[_evenly(len(others), count - len(chosen))]])
    return [Vector(features[row], least[row], most[row]) for row in chosen]


def _episode(policy: Policy, features: np.ndarray) -> list[Vector]:
    """It ends where rounding could first change a choice, or has been fed back for too long."""
    vectors, memory = [], policy.memory
    assert memory is not None
    if policy.scales is not None:
        state = policy.initial_state(1)
        for inputs in policy.scales.encode(features).astype(np.int16):
            (action,), state = policy.step_fixed(inputs[None], state)
            vectors.append(Vector(inputs, action, action))
        return vectors
    state = policy.initial_state(2)  # one remembers the least actions, and one the most
    for observation in features:
        extended, state = memory.advance(np.tile(observation, (2, 1)), state)
        least, most, decisive = _expected(policy.core, extended)
        ends = np.array([least.min(axis=0), most.max(axis=0)])
        if not decisive.all() or np.any(np.ptp(ends, axis=0) > 100 * (most - least).max(axis=0)):
            break
        vectors.append(Vector(observation, *ends))
        state = memory.record(state, policy.head.to_positions(ends))
    return vectors


def _expected(policy: Policy, features: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The least and the most actions, and whether they are close enough to prove something."""
    head, space = policy.head, policy.action_space
    if isinstance(head, Chooser):
        actions = policy.act(features).reshape(-1, space.size)
        actions = actions.astype(np.float32 if space.kind == "box" else np.int32)
        return actions, actions, allowed_choices(policy, features).sum(axis=1) == len(head.groups)
    least, most = allowed_interval(policy, features)
    span = space.high - space.low
    span = np.where(span < _WIDEST_BOUNDS, span, 2 * np.abs(policy.act(features)).max())
    return least, most, np.all(most.astype(float) - least <= _WIDEST_INTERVAL * span, axis=1)


def _evenly(length: int, count: int) -> np.ndarray:
    return np.linspace(0, length - 1, min(length, count)).astype(int)
