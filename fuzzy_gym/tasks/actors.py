"""What a task plays: anything that answers a batch of observations with actions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Sight(NamedTuple):
    """One moment of n episodes that are played side by side."""

    observations: Sequence[Any]  # as the environments returned them
    features: np.ndarray  # (n, d): the same, flat and in float64
    masks: np.ndarray | None  # (n, flags): each action dimension's flags, end to end
    memories: Sequence[Any]  # what `begin` returned for each episode; change them in place


class Actor(ABC):
    """A teacher, a student or a baseline, with a memory of its own for each episode."""

    @property
    def batched(self) -> bool:
        """False if it may keep a state outside its memories, so that episodes cannot overlap."""
        return True

    def begin(self, seed: int) -> Any:
        """Called before each episode. Returns that episode's memory."""
        return None

    @abstractmethod
    def step(self, sight: Sight) -> np.ndarray:
        """Actions (n, *action shape), ready for the environment."""
