"""A student in training: a few matrices that map standardised features to outputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from fuzzy_gym.runtime.heads import Head
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.spaces import Space

Matrices = list[np.ndarray]
# Maps the loss's gradient in the outputs to its gradient in each matrix, summed over the states.
Backward = Callable[[np.ndarray], Matrices]


@dataclass(frozen=True, eq=False)
class Scaler:
    """Converts between the environment's units and the standardised ones of a model.

    A *point* is `(features - mean) * scale`, where `scale` is 0 for a feature that has been
    constant so far. The head receives `output_mean + output_scale * outputs`.
    """

    space: Space
    head: Head
    mean: np.ndarray
    scale: np.ndarray
    output_mean: np.ndarray
    output_scale: np.ndarray

    def features(self, points: np.ndarray) -> np.ndarray:
        """The features that these points stand for."""
        return self.mean + points / np.where(self.scale > 0, self.scale, np.inf)

    def updated(self, features: np.ndarray) -> Self:
        """A copy with a scale for each feature that starts to vary, such as a rare flag."""
        deviation = np.abs(features - self.mean).max(axis=0)
        is_new = (self.scale == 0) & (deviation > 1e-6 * np.abs(self.mean))
        return replace(self, scale=np.divide(4, deviation, out=self.scale.copy(), where=is_new))


class Rounding(NamedTuple):
    """How a model is quantised to one number format.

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
    """What `Trainer` needs of a student: outputs, gradients, and a way to become a `Policy`."""

    scaler: Scaler
    matrices: Matrices  # in float32

    decay: ClassVar[float]  # the L2 weight decay, since small numbers round better
    rate_factor: ClassVar[float] = 1.0  # a factor on the learning rate

    @property
    def n_numbers(self) -> int:
        return sum(matrix.size for matrix in self.matrices)

    @property
    @abstractmethod
    def components(self) -> int:
        """The number of its rules or hidden units."""

    @abstractmethod
    def forward(self, points: np.ndarray) -> tuple[np.ndarray, Backward]:
        """Outputs (outputs, n) and the backward pass, for points (features + 1, n).

        The last row of `points` is all ones.
        """

    @abstractmethod
    def rounding(self, format: str) -> Rounding:
        """How to quantise it to `format`."""

    @abstractmethod
    def with_scaler(self, scaler: Scaler) -> Self:
        """The same function under an updated scaler, in which more features may have a scale."""

    def with_matrices(self, matrices: Matrices) -> Self:
        return replace(self, matrices=[matrix.astype(np.float32) for matrix in matrices])
