"""Continuous actions as int16."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.heads import Continuous
from fuzzy_gym.runtime.integer.arithmetic import MOST_SUM, clamp
from fuzzy_gym.runtime.integer.scales import INT16_MAX
from fuzzy_gym.runtime.numbers import Numbers, collapsed


@dataclass(frozen=True, eq=False)
class Stepped(Continuous):
    """An output's integer, clamped to `ends`, is the action `(integer + zeros) * steps`.

    That is one float32 product, so no compiler can fuse it with a sum and round it differently.
    """

    exponents: np.ndarray = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.exponents.shape == (self.space.size,)
            and np.all(np.abs(self.zeros) <= MOST_SUM)
            and np.all(self._allows(self.ends)),
            "the action's bounds are too close together, for their size, to count in int16",
        )

    @cached_property
    def steps(self) -> np.ndarray:
        steps = np.where(self._pinned, self.space.low, np.ldexp(self.radius, self.exponents))
        return steps.astype(np.float32)

    @cached_property
    def zeros(self) -> np.ndarray:
        return np.where(self._pinned, 1, np.rint(self.middle / self._divisors))

    @cached_property
    def ends(self) -> np.ndarray:
        """The least and the greatest integer (2, dimensions) whose action is within the bounds."""
        ends = np.rint(np.array([self.space.low, self.space.high]) / self._divisors) - self.zeros
        ends = ends.clip(-INT16_MAX, INT16_MAX)
        inward = np.ceil(np.abs(ends + self.zeros) / 2**22) * [[1], [-1]]
        return np.where(self._pinned, 0, np.where(self._allows(ends), ends, ends + inward))

    def to_fixed(self, outputs: np.ndarray, masks: ArrayLike | None = None) -> np.ndarray:
        return clamp(np.ldexp(outputs, -self.exponents), *self.ends)

    def act(self, outputs: np.ndarray, masks: ArrayLike | None = None) -> np.ndarray:
        if masks is not None:
            raise FuzzyGymError("action masks need discrete actions")
        return self.space.unflatten(self.decode(self.to_fixed(outputs)))

    def decide(
        self, outputs: np.ndarray, masks: ArrayLike | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        return self.act(outputs, masks), np.ldexp(self.to_fixed(outputs), self.exponents)

    def decode(self, integers: np.ndarray) -> np.ndarray:
        return (integers + self.zeros).astype(np.float32) * self.steps

    def constants(self) -> dict[str, Numbers]:
        """The steps, zeros and ends all follow from the bounds and the exponents."""
        exponents = Numbers.on_grid(collapsed(self.exponents), "int8")
        return super().constants() | {"action_exponents": exponents}

    @property
    def _pinned(self) -> np.ndarray:
        return self.space.low == self.space.high

    @property
    def _divisors(self) -> np.ndarray:
        return np.where(self._pinned, 1.0, self.steps.astype(np.float64))

    def _allows(self, integers: np.ndarray) -> np.ndarray:
        actions = self.decode(integers)
        return self._pinned | ((self.space.low <= actions) & (actions <= self.space.high))
