"""What the two ways of searching have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from enum import Enum, auto

import numpy as np

from fuzzy_gym.runtime.errors import FuzzyGymError
from fuzzy_gym.runtime.heads import Continuous
from fuzzy_gym.runtime.policy import Policy

# An output that hardly varies is still moved by this share of its range.
_LEAST_SHARE_OF_RANGE = 0.05
# Bounds that are this many times the outputs' size say nothing of it.
_MOST_UNUSED_RANGE = 100


class Outcome(Enum):
    """How a proposal did against the best policy so far."""

    BETTER = auto()
    AHEAD = auto()  # by too little to be sure
    BEHIND = auto()  # or level
    WORSE = auto()


class Search(ABC):
    rounds: int  # the calls of `advance` between proposals

    @abstractmethod
    def advance(self, effort: float) -> None:
        """Play one batch, of `effort` times the least size, and learn from it."""

    @abstractmethod
    def propose(self, effort: float) -> Policy:
        """Its best guess, as it would be stored."""

    @abstractmethod
    def hear(self, outcome: Outcome, best: Policy) -> None:
        """Learn what became of the last proposal."""


def holding(policy: Policy, values: Mapping[str, np.ndarray]) -> Policy | None:
    """The policy with these values, unless it cannot hold them: integer sums could overflow."""
    try:
        moved = policy.retuned(values)
    except FuzzyGymError:
        return None
    return moved if moved.nbytes == policy.nbytes else None


def output_spread(policy: Policy, inputs: np.ndarray) -> np.ndarray:
    """A large change in each output, for the core's `inputs`. Positive."""
    outputs, head = policy.core.outputs(inputs), policy.head
    if not isinstance(head, Continuous):
        return np.full(head.n_outputs, np.median(np.abs(outputs)) or 1.0)
    outputs = outputs.clip(*head.limits)
    size = np.abs(outputs).max() or 1.0
    width = np.ptp(head.limits, axis=0)
    width = np.where(
        (width > 0) & (head.rescales | (width < _MOST_UNUSED_RANGE * size)), width, size
    )
    return np.maximum(outputs.std(axis=0), _LEAST_SHARE_OF_RANGE * width)
