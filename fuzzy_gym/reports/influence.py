"""Which inputs a policy's action depends on, in the states that it visits."""

from dataclasses import dataclass

import numpy as np

from fuzzy_gym.runtime.memory import Integral
from fuzzy_gym.runtime.policy import Policy

_PROBES = 1000
_MAX_EVALUATIONS = 50_000


@dataclass(frozen=True, eq=False)
class Influence:
    """Permutation importance, with an entry for each feature and then each remembered term.

    An input's effect is how much the action changes when that input alone takes its value from
    another visited state. That needs nothing of the policy but its actions, so it is the same
    measure for every kind. For a Box it is a share of the change between two unrelated
    states, averaged over the dimensions that move. Otherwise it is the share of actions changed.

    Attributes:
        read: Whether the input is wired in at all, directly or through the memory.
        varied: Whether it took more than one value. If not, its effect is unknown and given as 0.
    """

    policy: Policy
    effects: np.ndarray
    read: np.ndarray
    varied: np.ndarray

    @classmethod
    def of(cls, policy: Policy, states: np.ndarray) -> "Influence":
        """`states` (n, inputs) are rows for the policy's `core`: with the remembered terms."""
        core, rng, size = policy.core, np.random.default_rng(0), states.shape[1]
        count = int(np.clip(_MAX_EVALUATIONS // size, 100, _PROBES))
        probes, others = (states[rng.integers(len(states), size=count)] for _ in range(2))
        is_box = core.action_space.kind == "box"

        def act(rows: np.ndarray) -> np.ndarray:
            return core.act(rows.astype(np.float32)).reshape(count, -1).astype(np.float64)

        def change(rows: np.ndarray) -> np.ndarray:
            moves = np.abs(act(rows) - actions)
            return moves.mean(axis=0) if is_box else (moves > 0).any(axis=1).mean(keepdims=True)

        actions, effects = act(probes), np.zeros(size)
        baseline = change(others) if is_box else np.ones(1)
        for position in policy.positions if baseline.any() else ():
            swapped = change(np.where(np.arange(size) == position, others, probes))
            effects[position] = np.mean(swapped[baseline > 0] / baseline[baseline > 0])
        read = np.isin(range(size), policy.positions)
        for term, features in _term_features(policy).items():
            read[features] |= read[term]
        return cls(policy, effects, read, states.min(axis=0) < states.max(axis=0))

    def top_features(self, count: int) -> list[int]:
        """The `count` features with the most effect, directly or through the memory, by index."""
        size = self.policy.observation_space.size
        effects = np.where(self.varied, self.effects, -1)[:size]
        for term, features in _term_features(self.policy).items():
            effects[features] = np.maximum(effects[features], self.effects[term])
        return sorted(np.argsort(-effects, kind="stable")[:count].tolist())


def _term_features(policy: Policy) -> dict[int, list[int]]:
    """The features that each remembered term is computed from, by the term's position."""
    if (memory := policy.memory) is None:
        return {}
    return {
        position: [*term.features]
        if isinstance(term, Integral)
        else [slot.number for slot in slots if slot.kind == "feature"]
        for position, (term, slots) in enumerate(
            zip(memory.terms, memory.sources, strict=True), memory.n_features
        )
    }
