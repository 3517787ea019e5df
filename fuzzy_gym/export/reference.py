"""What an export must compute: test inputs, expected actions, and the tolerance for rounding.

Exported float code computes in float32 and Python in float64, so their actions may differ a little.
The functions that bound this difference take a policy without memory. For a policy with memory,
pass its `core` and the memory's outputs.
"""

from typing import Any, NamedTuple

import numpy as np

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.heads import Chooser, Continuous
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.spaces import FEATURE_LIMIT

N_VECTORS = 16
N_OUT_OF_RANGE = 2
_CANDIDATES = 512
# An interval wider than this share of the action's range would prove little.
_WIDEST_INTERVAL = 0.02
_WIDEST_BOUNDS = 1e9  # wider ones stand for infinity
# The error allowed in an output, as a share of the size of the terms that it sums.
RELATIVE_ERROR = 1e-4
_EPSILON = float(np.finfo(np.float32).eps)
_BATCH = 64


class Vector(NamedTuple):
    """An observation, and the bounds on each dimension of its action.

    They meet for a choice. An integer policy's are its int16 inputs and its one fixed action.
    """

    observation: np.ndarray
    least: np.ndarray
    most: np.ndarray


def as_features(policy: Policy, observations: np.ndarray) -> np.ndarray:
    """Checked, rounded and clamped as `predict` would."""
    space, features = policy.observation_space, np.asarray(observations, dtype=np.float32)
    require(
        features.shape[1:] == (space.size,) and len(features),
        f"observations must be flat features of shape (n, {space.size}), not {features.shape}",
    )
    require(np.isfinite(features).all(), "the observations hold a non-finite value (NaN or inf)")
    return features.clip(-FEATURE_LIMIT, FEATURE_LIMIT)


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


def allowed_choices(
    policy: Policy, features: np.ndarray, masks: np.ndarray | None = None
) -> np.ndarray:
    """A flag for each of the head's scores: Python's choices, and any that tie within rounding."""
    head = policy.head
    assert isinstance(head, Chooser)
    outputs = policy.outputs(features)
    scores = head.scores(outputs)
    open_to = np.ones(scores.shape, bool) if masks is None else head.allowed(masks)
    best = np.maximum.reduceat(head.masked_scores(outputs, masks), _starts(head), axis=1)
    ties = np.repeat(best, head.groups, axis=1) - scores < 2 * _slack(policy, features)
    chosen = head.one_hot(head.act(outputs, masks).reshape(len(features), -1))
    return open_to & (ties | chosen)


def allowed_interval(policy: Policy, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the most that each dimension of a continuous action may be, both (n, size)."""
    head, space = policy.head, policy.action_space
    assert isinstance(head, Continuous)
    outputs = policy.outputs(features)
    slack = np.minimum(_slack(policy, features), 1e300) + 4 * _EPSILON * head.rescales
    least, most = (head.act(outputs + sign * slack).reshape(-1, space.size) for sign in (-1, 1))
    last_places = 2 * _EPSILON * (np.abs(head.middle) + head.radius) * head.rescales
    least = np.maximum(least - last_places, space.low)
    most = np.minimum(most + last_places, space.high)
    return least.astype(np.float32), most.astype(np.float32)


def judge_actions(
    policy: Policy, features: np.ndarray, actions: np.ndarray, masks: np.ndarray | None = None
) -> tuple[np.ndarray, dict[str, Any]]:
    """Whether rounding explains each of these flat actions, and how much it had to explain."""
    head = policy.head
    expected = policy.act(features, masks).reshape(actions.shape).astype(actions.dtype)
    if isinstance(head, Chooser):
        allowed = head.one_hot(actions) & allowed_choices(policy, features, masks)
        right = np.all(np.logical_or.reduceat(allowed, _starts(head), axis=1), axis=1)
        return right, {"near_ties": int(np.sum(right & np.any(actions != expected, axis=1)))}
    least, most = allowed_interval(policy, features)
    right = np.all((least <= actions) & (actions <= most), axis=1)
    return right, {"largest_difference": np.nan_to_num(np.abs(actions - expected)).max().item()}


def term_sizes(policy: Policy, features: np.ndarray) -> np.ndarray:
    """The size of the terms that the outputs sum at each observation, (n,)."""
    if layers := policy.layers:
        features = layers.term_sizes(features) if layers.weights else layers.apply(features)
    return np.zeros(len(features)) + policy.table.term_size(policy.partition, features)


def _slack(policy: Policy, features: np.ndarray) -> np.ndarray:
    """The error allowed in the outputs at each observation, (n, 1)."""
    slack = [
        np.where(
            policy.partition.is_undecided(batch[:, policy.positions]),
            np.inf,
            RELATIVE_ERROR * term_sizes(policy, batch),
        )
        for batch in np.array_split(features, -(-len(features) // _BATCH))
    ]
    return np.concatenate(slack)[:, None]


def _starts(head: Chooser) -> np.ndarray:
    return np.cumsum((0, *head.groups[:-1]))
