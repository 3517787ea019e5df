"""Outputs that are the action itself."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.heads.base import Head, has_finite_bounds, less
from fuzzy_gym.runtime.numbers import Numbers, collapsed
from fuzzy_gym.runtime.spaces import NO_BOUND


@dataclass(frozen=True, eq=False)
class Continuous(Head):
    """One output for each action dimension, clipped to whichever bounds the action has.

    If `scaled`, and every bound is finite, outputs of -1 and 1 mean the bounds. Otherwise outputs
    are in the action's own units. Either way the action is `middle + radius * output`.
    """

    scaled: bool = True

    chooses = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.space.kind == "box", "continuous outputs need Box actions")
        require(isinstance(self.scaled, bool), "scaled must be true or false")

    @property
    def n_outputs(self) -> int:
        return self.space.size

    @cached_property
    def rescales(self) -> bool:
        return self.scaled and has_finite_bounds(self.space) and not self._has_unit_bounds

    @cached_property
    def middle(self) -> np.ndarray:
        space = self.space
        return (space.high + space.low) / 2 if self.rescales else np.zeros(space.size)

    @cached_property
    def radius(self) -> np.ndarray:
        space = self.space
        return (space.high - space.low) / 2 if self.rescales else np.ones(space.size)

    @cached_property
    def limits(self) -> np.ndarray:
        """The outputs (2, dimensions) past which the action is clipped; infinite if it is not."""
        bounds = np.array([self.space.low, self.space.high])
        if self.rescales:
            return np.ones_like(bounds) * [[-1], [1]]
        return np.where(np.abs(bounds) < NO_BOUND, bounds, [[-np.inf], [np.inf]])

    def constants(self) -> dict[str, Numbers]:
        if self._has_unit_bounds:
            return {}
        low, high = self.space.low, self.space.high
        if not self.rescales:
            low, high = (collapsed(bound[np.isfinite(bound)]) for bound in self.limits)
        return {"action_low": Numbers.exact(low), "action_high": Numbers.exact(high)}

    def output_names(self) -> list[str]:
        return self.space.names("action")

    @property
    def legend(self) -> str:
        return "The action is clipped to its bounds." * bool(np.isfinite(self.limits).any())

    def in_own_units(self, terms: np.ndarray) -> np.ndarray:
        terms = terms * self.radius[:, None]
        terms[..., 0] += self.middle
        return terms

    def to_positions(self, actions: np.ndarray) -> np.ndarray:
        return self.to_outputs(actions)

    def position_name(self, dimension: int) -> str:
        middle, radius = self.middle[dimension], self.radius[dimension]
        name = less(self.output_names()[dimension], middle)
        return name if radius == 1 else f"{name} / {radius:g}"

    def to_outputs(self, actions: np.ndarray) -> np.ndarray:
        """The outputs (n, dimensions) that give these actions."""
        offsets = actions.reshape(len(actions), -1) - self.middle
        return offsets / np.where(self.radius > 0, self.radius, 1)

    def act(self, outputs: np.ndarray, masks: ArrayLike | None = None) -> np.ndarray:
        if masks is not None:
            raise FuzzyGymError("action masks need discrete actions")
        space, (low, high) = self.space, self._finite_bounds
        if self.rescales:
            outputs = self.middle + self.radius * outputs
        actions = np.minimum(np.maximum(outputs, low), high).astype(space.dtype)
        return (
            actions if len(space.shape) == 1 else actions.reshape(actions.shape[:-1] + space.shape)
        )

    @property
    def _has_unit_bounds(self) -> bool:
        return bool(np.all(self.space.low == -1) and np.all(self.space.high == 1))

    @cached_property
    def _finite_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        largest = float(min(np.finfo(self.space.dtype).max, np.finfo(np.float32).max))
        return self.space.low.clip(-largest, largest), self.space.high.clip(-largest, largest)
