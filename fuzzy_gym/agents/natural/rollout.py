"""The steps of one batch, which may come from several calls of `learn`."""

from typing import NamedTuple, Self

import numpy as np

from fuzzy_gym.agents.base import saved_array
from fuzzy_gym.policy_gradient import Transitions


class Rollout(NamedTuple):
    """What `stretches` returns, and the standard normal draws (n, outputs) behind the actions."""

    steps: Transitions
    truncated: np.ndarray
    noise: np.ndarray

    @classmethod
    def empty(cls, n_features: int, n_outputs: int) -> Self:
        features, flags = np.empty((0, n_features + 1)), np.empty(0, bool)
        steps = Transitions(features, np.empty(0), features, flags, flags)
        return cls._of([*steps, flags, np.empty((0, n_outputs))])

    def joined(self, later: Self) -> Self:
        if not len(self.noise):
            return later
        pairs = zip(self.columns(), later.columns(), strict=True)
        return self._of([np.concatenate(pair) for pair in pairs])

    def columns(self) -> list[np.ndarray]:
        return [*self.steps, self.truncated, self.noise]

    @classmethod
    def from_saved(cls, columns: list[np.ndarray], n_features: int, n_outputs: int) -> Self:
        """The inverse of `columns`, checked as it comes from a file."""
        pairs = zip(columns, cls.empty(n_features, n_outputs).columns(), strict=True)
        count = len(columns[0])
        return cls._of(
            [saved_array(saved, like.dtype.type, count, *like.shape[1:]) for saved, like in pairs]
        )

    @classmethod
    def _of(cls, columns: list[np.ndarray]) -> Self:
        *steps, truncated, noise = columns
        return cls(Transitions(*steps), truncated, noise)
