"""A student as it is trained: a few matrices, over standardised features and outputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from fuzzy_gym.runtime.heads import Head
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.spaces import Space

Matrices = list[np.ndarray]
# From the gradient in the outputs to that in each matrix, summed over the states.
Backward = Callable[[np.ndarray], Matrices]


@dataclass(frozen=True, eq=False)
class Frame:
    """A point is `(features - mean) * scale`, and the head gets `middle + spread * outputs`.

    The scale is 0 for a feature that has always been the same.
    """

    space: Space
    head: Head
    mean: np.ndarray
    scale: np.ndarray
    middle: np.ndarray
    spread: np.ndarray

    def features(self, points: np.ndarray) -> np.ndarray:
        return self.mean + points / np.where(self.scale > 0, self.scale, np.inf)

    def noticing(self, features: np.ndarray) -> Self:
        """With a scale for any feature that varies for the first time, such as a rare flag."""
        reach = np.abs(features - self.mean).max(axis=0)
        is_new = (self.scale == 0) & (reach > 1e-6 * np.abs(self.mean))
        return replace(self, scale=np.divide(4, reach, out=self.scale.copy(), where=is_new))


class Rounding(NamedTuple):
    """How a model is put in one number format.

    Attributes:
        start: Matrices that give the model's outputs, and suit the format.
        coarseness: For each entry, how far rounding may move it. With 0 it is rounded last.
        nearest: The matrices nearest to these that the format holds.
        policy: The policy that these matrices round to.
    """

    start: Matrices
    coarseness: Matrices
    nearest: Callable[[Matrices], Matrices]
    policy: Callable[[Matrices], Policy]


@dataclass(frozen=True, eq=False)
class Model(ABC):
    frame: Frame
    matrices: Matrices  # in float32

    # The weight of half the matrices' squares in the loss. Small numbers round better.
    decay: ClassVar[float]
    boldness: ClassVar[float] = 1.0  # a factor on the learning rate

    @property
    def n_numbers(self) -> int:
        return sum(matrix.size for matrix in self.matrices)

    @property
    @abstractmethod
    def components(self) -> int:
        """Its rules, or its hidden units."""

    @abstractmethod
    def run(self, points: np.ndarray) -> tuple[np.ndarray, Backward]:
        """Outputs (outputs, n) for points (features + 1, n), whose last row is ones."""

    @abstractmethod
    def rounding(self, format: str) -> Rounding: ...

    @abstractmethod
    def within(self, frame: Frame) -> Self:
        """The same function, in a frame that may have noticed more features."""

    def holding(self, matrices: Matrices) -> Self:
        return replace(self, matrices=[matrix.astype(np.float32) for matrix in matrices])
