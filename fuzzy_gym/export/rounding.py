"""How far float32 arithmetic may stray from Python's, which is in float64.

These take a policy without memory: for one with memory, its `core` and what the memory hands on.
"""

from typing import Any

import numpy as np

from fuzzy_gym.runtime.heads import Chooser, Continuous
from fuzzy_gym.runtime.policy import Policy

# The error allowed in an output, as a share of the size of the terms that it sums.
RELATIVE_ERROR = 1e-4
_EPSILON = float(np.finfo(np.float32).eps)
_BATCH = 64


def allowed_choices(
    policy: Policy, features: np.ndarray, masks: np.ndarray | None = None
) -> np.ndarray:
    """A flag for each of the head's scores: Python's choices, and any that tie within rounding."""
    head = policy.head
    assert isinstance(head, Chooser)
    outputs = policy.outputs(features)
    scores = head.scores(outputs)
    open_to = np.ones(scores.shape, bool) if masks is None else head.allowed(masks)
    best = np.maximum.reduceat(np.where(open_to, scores, -np.inf), _starts(head), axis=1)
    ties = np.repeat(best, head.groups, axis=1) - scores < 2 * _slack(policy, features)
    chosen = head.picks(head.act(outputs, masks).reshape(len(features), -1))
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
        allowed = head.picks(actions) & allowed_choices(policy, features, masks)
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
