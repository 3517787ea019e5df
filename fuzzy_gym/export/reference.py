"""What an export must compute: test inputs, expected actions, and the tolerance for rounding.

Exported float code computes in float32 and Python in float64, so their actions may differ a little.
The functions that bound this difference take a policy without memory. For a policy with memory,
pass its `core` and the memory's outputs.
"""

from typing import Any, NamedTuple

import numpy as np

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.heads import Continuous, DiscreteHead
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.spaces import FEATURE_LIMIT

N_VECTORS = 16
N_OUT_OF_RANGE = 2
_CANDIDATES = 512
# A test that allows more than this fraction of the action's range would prove little.
_MAX_INTERVAL = 0.02
_MAX_USEFUL_RANGE = 1e9  # wider bounds say nothing about typical values
# The error allowed in an output, relative to the magnitude of the terms that it sums.
RELATIVE_ERROR = 1e-4
_EPSILON = float(np.finfo(np.float32).eps)
_BATCH = 64


class Vector(NamedTuple):
    """A test vector: an observation, and bounds on each dimension of its action.

    The bounds are equal for a discrete action. For an integer policy, the observation is in int16
    and both bounds are the action of the `_fixed` entry.
    """

    observation: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def as_features(policy: Policy, observations: np.ndarray) -> np.ndarray:
    """Validate observations, and round and clamp them as `predict` would."""
    space, features = policy.observation_space, np.asarray(observations, dtype=np.float32)
    require(
        features.shape[1:] == (space.size,) and len(features),
        f"observations must be flat features of shape (n, {space.size}), not {features.shape}",
    )
    require(np.isfinite(features).all(), "the observations hold a non-finite value (NaN or inf)")
    return features.clip(-FEATURE_LIMIT, FEATURE_LIMIT)


def choose_vectors(policy: Policy, features: np.ndarray | None) -> list[Vector]:
    """Test vectors with varied actions, which any correct compiler and libm will pass.

    For a policy with memory they are the steps of one episode.
    """
    if features is None:
        features = synthetic_features(policy, _CANDIDATES)
    typical = features[_even_indices(len(features), _CANDIDATES)]
    outliers = typical.mean(axis=0) + 100 * (typical - typical.mean(axis=0))
    outliers = outliers.clip(-1e15, 1e15).astype(np.float32)
    if policy.memory is not None:
        steps = smooth_trajectory(typical, N_VECTORS - N_OUT_OF_RANGE)
        return _episode_vectors(policy, np.concatenate([steps, outliers[:N_OUT_OF_RANGE]]))
    return [
        *_varied_vectors(policy, typical, N_VECTORS - N_OUT_OF_RANGE),
        *_varied_vectors(policy, outliers, N_OUT_OF_RANGE),
    ]


def synthetic_features(policy: Policy, count: int) -> np.ndarray:
    """Repeatable observations (count, d), spread over where the partition has its cells."""
    rng, space = np.random.default_rng(0), policy.observation_space
    low, high = space.low, space.high
    if policy.scales is not None:
        low, high = np.clip(policy.scales.ranges, low, high)
    bounded = high - low < _MAX_USEFUL_RANGE
    low, high = np.where(bounded, low, -10), np.where(bounded, high, 10)
    # Many lie near the middle, where a linear policy is not saturated.
    fractions = rng.uniform(-1, 1, (count, space.size)) * 10 ** rng.uniform(-2, 0.5, (count, 1))
    features = (high + low) / 2 + fractions * (high - low) / 2
    if (points := policy.partition.sample_points(count, rng)) is not None:
        observed = policy.positions < space.size
        features[:, policy.positions[observed]] = points[:, observed]
    return space.flatten(space.unflatten(features.clip(space.low, space.high)))


def smooth_trajectory(features: np.ndarray, count: int) -> np.ndarray:
    """A sequence that moves toward one random state after another, mostly in small steps.

    Sampled states are far apart, and in sequence they would saturate a policy with memory.
    """
    rng = np.random.default_rng(0)
    steps = [features[len(features) // 2].astype(np.float64)]
    for target in rng.choice(features, count - 1):
        steps.append(steps[-1] + 10 ** rng.uniform(-2.5, -0.5) * (target - steps[-1]))
    return np.array(steps, dtype=np.float32)


def _varied_vectors(policy: Policy, features: np.ndarray, count: int) -> list[Vector]:
    features = np.unique(features, axis=0)
    if policy.scales is None:
        lower, upper, decisive = _expected_actions(policy, features)
    else:
        features = np.unique(policy.scales.encode(features).astype(np.int16), axis=0)
        lower = upper = policy.step_fixed(features, policy.initial_state(len(features)))[0]
        decisive = np.ones(len(features), dtype=bool)
    rows = np.flatnonzero(decisive)
    distinct = rows[np.unique(lower[rows], axis=0, return_index=True)[1]]
    chosen = distinct[_even_indices(len(distinct), count)]
    others = np.setdiff1d(rows, chosen)
    chosen = np.concatenate([chosen, others[_even_indices(len(others), count - len(chosen))]])
    return [Vector(features[row], lower[row], upper[row]) for row in chosen]


def _episode_vectors(policy: Policy, features: np.ndarray) -> list[Vector]:
    """The vectors of one episode, up to where rounding could change a choice or accumulate."""
    vectors, memory = [], policy.memory
    assert memory is not None
    if policy.scales is not None:
        state = policy.initial_state(1)
        for inputs in policy.scales.encode(features).astype(np.int16):
            (action,), state = policy.step_fixed(inputs[None], state)
            vectors.append(Vector(inputs, action, action))
        return vectors
    state = policy.initial_state(2)  # one row follows the lower bounds, and one the upper
    for observation in features:
        extended, state = memory.advance(np.tile(observation, (2, 1)), state)
        lower, upper, decisive = _expected_actions(policy.core, extended)
        ends = np.array([lower.min(axis=0), upper.max(axis=0)])
        if not decisive.all() or np.any(np.ptp(ends, axis=0) > 100 * (upper - lower).max(axis=0)):
            break
        vectors.append(Vector(observation, *ends))
        state = memory.record(state, policy.head.to_positions(ends))
    return vectors


def _expected_actions(
    policy: Policy, features: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Bounds on the actions, and whether they are tight enough to make a useful test."""
    head, space = policy.head, policy.action_space
    if isinstance(head, DiscreteHead):
        actions = policy.act(features).reshape(-1, space.size)
        actions = actions.astype(np.float32 if space.kind == "box" else np.int32)
        return actions, actions, allowed_choices(policy, features).sum(axis=1) == len(head.groups)
    lower, upper = allowed_interval(policy, features)
    span = space.high - space.low
    span = np.where(span < _MAX_USEFUL_RANGE, span, 2 * np.abs(policy.act(features)).max())
    return lower, upper, np.all(upper.astype(float) - lower <= _MAX_INTERVAL * span, axis=1)


def _even_indices(length: int, count: int) -> np.ndarray:
    return np.linspace(0, length - 1, min(length, count)).astype(int)


def allowed_choices(
    policy: Policy, features: np.ndarray, masks: np.ndarray | None = None
) -> np.ndarray:
    """A flag for each of the head's scores: Python's choices, and any that tie within rounding."""
    head = policy.head
    assert isinstance(head, DiscreteHead)
    outputs = policy.outputs(features)
    scores = head.scores(outputs)
    unmasked = np.ones(scores.shape, bool) if masks is None else head.allowed(masks)
    best = np.maximum.reduceat(head.masked_scores(outputs, masks), _group_starts(head), axis=1)
    ties = np.repeat(best, head.groups, axis=1) - scores < 2 * _tolerance(policy, features)
    chosen = head.one_hot(head.act(outputs, masks).reshape(len(features), -1))
    return unmasked & (ties | chosen)


def allowed_interval(policy: Policy, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lower and upper bounds on each dimension of a continuous action, both (n, size)."""
    head, space = policy.head, policy.action_space
    assert isinstance(head, Continuous)
    outputs = policy.outputs(features)
    slack = np.minimum(_tolerance(policy, features), 1e300) + 4 * _EPSILON * head.rescales
    lower, upper = (head.act(outputs + sign * slack).reshape(-1, space.size) for sign in (-1, 1))
    last_places = 2 * _EPSILON * (np.abs(head.middle) + head.radius) * head.rescales
    lower = np.maximum(lower - last_places, space.low)
    upper = np.minimum(upper + last_places, space.high)
    return lower.astype(np.float32), upper.astype(np.float32)


def check_steps(
    policy: Policy,
    features: np.ndarray,
    before: np.ndarray,
    actions: np.ndarray,
    after: np.ndarray,
    masks: np.ndarray | None = None,
) -> tuple[np.ndarray, dict[str, Any]]:
    """Whether an export took each step as Python would, and a summary of the differences.

    In each row, the export read `features` in the state `before`, gave flat `actions` and reached
    the state `after`. An integer policy must match exactly, and a float one up to rounding.
    Features in int16 are those of an integer policy's `_fixed` entry.
    """
    if policy.is_integer:
        if features.dtype == np.int16:
            expected, state = policy.step_fixed(features, before, masks)
        else:
            expected, state = policy.step(as_features(policy, features), before, masks)
        expected = expected.reshape(actions.shape).astype(actions.dtype)
        return np.all(actions == expected, axis=1) & np.all(after == state, axis=1), {"exact": True}
    features, memory = as_features(policy, features), policy.memory
    if memory is None:
        return _check_actions(policy, features, actions, masks)
    extended, state = memory.advance(features, before)
    correct, summary = _check_actions(policy.core, extended, actions, masks)
    state = memory.record(state, policy.head.to_positions(actions))
    sizes = np.abs(before) + np.abs(state)
    sizes[:, np.flatnonzero([slot.kind == "action" for slot in memory.slots])] += 1
    return correct & np.all(np.abs(after - state) <= RELATIVE_ERROR * sizes, axis=1), summary


def _check_actions(
    policy: Policy, features: np.ndarray, actions: np.ndarray, masks: np.ndarray | None = None
) -> tuple[np.ndarray, dict[str, Any]]:
    """Whether each flat action equals Python's up to rounding, and a summary of differences."""
    head = policy.head
    expected = policy.act(features, masks).reshape(actions.shape).astype(actions.dtype)
    if isinstance(head, DiscreteHead):
        allowed = head.one_hot(actions) & allowed_choices(policy, features, masks)
        correct = np.all(np.logical_or.reduceat(allowed, _group_starts(head), axis=1), axis=1)
        return correct, {"near_ties": int(np.sum(correct & np.any(actions != expected, axis=1)))}
    lower, upper = allowed_interval(policy, features)
    correct = np.all((lower <= actions) & (actions <= upper), axis=1)
    return correct, {"largest_difference": np.nan_to_num(np.abs(actions - expected)).max().item()}


def term_sizes(policy: Policy, features: np.ndarray) -> np.ndarray:
    """The magnitude of the terms that the outputs sum at each observation, (n,)."""
    if layers := policy.layers:
        features = layers.term_sizes(features) if layers.weights else layers.apply(features)
    return np.zeros(len(features)) + policy.table.term_size(policy.partition, features)


def _tolerance(policy: Policy, features: np.ndarray) -> np.ndarray:
    """The error allowed in the outputs at each observation, (n, 1)."""
    slack = [
        np.where(
            policy.partition.is_near_tie(batch[:, policy.positions]),
            np.inf,
            RELATIVE_ERROR * term_sizes(policy, batch),
        )
        for batch in np.array_split(features, -(-len(features) // _BATCH))
    ]
    return np.concatenate(slack)[:, None]


def _group_starts(head: DiscreteHead) -> np.ndarray:
    return np.cumsum((0, *head.groups[:-1]))
