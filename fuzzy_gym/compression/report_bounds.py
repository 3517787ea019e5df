"""The report's distances and bounds, after Mazoure et al."""

from typing import Any

import numpy as np

from fuzzy_gym.compression import bounds
from fuzzy_gym.compression.candidates import Candidate
from fuzzy_gym.compression.tabulation import Tabulation, teacher_probabilities
from fuzzy_gym.compression.teachers import Teacher
from fuzzy_gym.runtime.heads import Probabilities
from fuzzy_gym.runtime.spaces import Space
from fuzzy_gym.simulation.actors import random_actor
from fuzzy_gym.simulation.episodes import Episodes

_USUAL_GAMMA = 0.99


def mean_wasserstein(
    teacher: Teacher, candidate: Candidate, states: dict[str, np.ndarray], temperature: float
) -> float:
    """W1 in the action's units, averaged over the teacher's states and the action's dimensions."""
    policy, head = candidate.policy, candidate.policy.head
    if not isinstance(head, Probabilities):  # between point masses, W1 is the distance
        return float(np.abs(1.0 * states["teacher_actions"] - states["student_actions"]).mean())
    assert candidate.tabulation is not None
    features, target = states["teacher"], candidate.tabulation.target
    original = teacher_probabilities(teacher, features, head, target, temperature)
    compressed = head.probabilities(policy.outputs(features))
    dimensions = 1.0 * head.actions.reshape(head.n_actions, -1).T
    return float(
        np.mean([bounds.wasserstein(original, compressed, values) for values in dimensions])
    )


def applicable_bounds(
    action_space: Space,
    gamma: float | None,
    fresh: Episodes,
    states: dict[str, np.ndarray],
    w1: float,
) -> list[dict[str, Any]]:
    """`gamma` is the teacher's, and `fresh` records it on seeds that had no part in the fit."""
    reward_range = _reward_range(fresh)
    found = []
    if action_space.kind == "box":
        random = random_actor(action_space, fresh.actions)
        widest = float(np.mean(random.high - random.low))
        statement = (
            f"On the teacher's states, the mean actions differ by at most {w1:.3g} on average. "
            "This bounds actions, not returns."
        )
        found.append(_bound("W1", w1, widest, statement))
    if np.any(states["teacher_actions"] != states["student_actions"]):
        gamma = gamma if gamma and gamma < 1 else _USUAL_GAMMA
        value = bounds.return_bound([[1, 0]], [[0, 1]], reward_range=reward_range, gamma=gamma)
        statement = (
            f"The policies' deterministic actions differ in some state, so their largest total "
            f"variation is 1 and the returns, discounted by {gamma:g}, may differ by {value:.4g}, "
            "taking the range of rewards as observed."
        )
        found.append(
            _bound("Return", value, bounds.discounted_range(reward_range, gamma), statement)
        )
    return found


def pruning_entry(tabulation: Tabulation, binned: Episodes) -> dict[str, Any]:
    """`binned` records the unpruned table on seeds that had no part in the pruning."""
    pruned = ~tabulation.kept[tabulation.partition.cell(binned.features.astype(np.float32))]
    touched, episodes = len(np.unique(binned.episode_indices[pruned])), len(binned.seeds)
    horizon = int(binned.lengths.max())
    reward_range = _reward_range(binned)
    value = bounds.sampled_pruning_bound(
        touched, episodes, horizon=horizon, reward_range=reward_range
    )
    statement = (
        f"{touched} of {episodes} episodes met a pruned cell, so with 95% confidence pruning "
        f"changes the return by at most {value:.4g}, taking the horizon and rewards as observed."
    )
    return _bound("Pruning", value, horizon * reward_range, statement)


def _reward_range(episodes: Episodes) -> float:
    """It includes 0, which is what an episode pays once it has ended."""
    return float(np.ptp(np.append(episodes.rewards, 0)))


def _bound(name: str, value: float, trivial: float, statement: str) -> dict[str, Any]:
    """A bound is vacuous if it allows nearly all that was possible without it."""
    vacuous = bool(value >= 0.9 * trivial)
    return {"name": name, "value": float(value), "vacuous": vacuous, "statement": statement}
