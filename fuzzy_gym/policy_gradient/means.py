"""Differentiable functions from features (n, d) to a policy's mean outputs (n, outputs)."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np

from fuzzy_gym.policy_gradient.fisher import Block
from fuzzy_gym.runtime.partitions import TINY_DISTANCE, memberships
from fuzzy_gym.runtime.tables import blend


def affine(matrix: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """W x + b, (n, o), for a matrix [W b] of shape (o, i + 1) and inputs (n, i)."""
    return inputs @ matrix[:, :-1].T + matrix[:, -1]


@dataclass(frozen=True, eq=False)
class Mean(ABC):
    """Its numbers are the matrices [W b] of affine maps. It takes features in any units."""

    matrices: tuple[np.ndarray, ...]

    @abstractmethod
    def __call__(self, features: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def blocks(self, features: np.ndarray, deltas: np.ndarray, units: np.ndarray) -> list[Block]:
        """Backpropagate the outputs' `deltas` (n, outputs) and `units`: a block for each matrix."""

    def moved(self, changes: Sequence[np.ndarray], size: float = 1.0) -> Self:
        pairs = zip(self.matrices, changes, strict=True)
        return replace(self, matrices=tuple(matrix + size * change for matrix, change in pairs))


@dataclass(frozen=True, eq=False)
class Network(Mean):
    """ReLU layers and a linear one. With a single matrix it is a linear policy.

    With `bypass`, the linear layer reads the last ReLU layer's units and then the features.
    """

    bypass: bool = False

    @classmethod
    def initial(
        cls, n_features: int, hidden: Sequence[int], n_outputs: int, rng: np.random.Generator
    ) -> Self:
        """Outputs of 0, from a bypass and from random units that suit features of about size 1."""
        layers = [
            rng.standard_normal((after, before + 1)) / np.sqrt(before + 1)
            for before, after in pairwise([n_features, *hidden])
        ]
        output = np.zeros((n_outputs, sum(hidden[-1:]) + n_features + 1))
        return cls((*layers, output), bypass=bool(hidden))

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return affine(self.matrices[-1], self.inputs(features)[-1])

    def blocks(self, features: np.ndarray, deltas: np.ndarray, units: np.ndarray) -> list[Block]:
        inputs = self.inputs(features)
        blocks = [Block(inputs[-1], deltas, units)]
        for layer in reversed(range(len(inputs) - 1)):
            sums = affine(self.matrices[layer], inputs[layer])
            deltas = deltas @ self.matrices[layer + 1][:, : sums.shape[1]] * (sums > 0)
            blocks.append(Block(inputs[layer], deltas, sums.std(axis=0)))
        return blocks[::-1]

    def inputs(self, features: np.ndarray) -> list[np.ndarray]:
        """What each matrix is applied to."""
        inputs = [features]
        for matrix in self.matrices[:-1]:
            inputs.append(np.maximum(affine(matrix, inputs[-1]), 0))
        if self.bypass:
            inputs[-1] = np.hstack([inputs[-1], features])
        return inputs


@dataclass(frozen=True, eq=False)
class Rules(Mean):
    """Linear rules about their centres, blended by fuzzy c-means memberships.

    The matrices are each rule's [slopes values], then the centres and the metric's scale, each as
    one column: an affine map of no inputs.
    """

    fuzzifier: float

    @classmethod
    def of(
        cls,
        values: np.ndarray,  # (rules, outputs)
        slopes: np.ndarray,  # (rules, outputs, d)
        centers: np.ndarray,  # (rules, d)
        scale: np.ndarray,  # (d,)
        fuzzifier: float,
    ) -> Self:
        rules = np.concatenate([slopes, values[..., None]], axis=-1)
        return cls((*rules, centers.reshape(-1, 1), scale[:, None]), fuzzifier)

    @property
    def values(self) -> np.ndarray:
        return np.stack(self.matrices[:-2])[..., -1]

    @property
    def slopes(self) -> np.ndarray:
        return np.stack(self.matrices[:-2])[..., :-1]

    @property
    def centers(self) -> np.ndarray:
        return self.matrices[-2].reshape(-1, len(self.scale))

    @property
    def scale(self) -> np.ndarray:
        return self.matrices[-1][:, 0]

    def __call__(self, features: np.ndarray) -> np.ndarray:
        _, _, weights, outputs = self._forward(features)
        return blend(weights, outputs)

    def blocks(self, features: np.ndarray, deltas: np.ndarray, units: np.ndarray) -> list[Block]:
        offsets, squared, weights, outputs = self._forward(features)
        by_output = weights.T[..., None] * deltas  # (rules, n, outputs)
        gains = np.matvec(outputs, deltas)
        by_logit = weights * (gains - np.vecdot(weights, gains)[:, None])
        by_squared = -by_logit / ((self.fuzzifier - 1) * (squared + TINY_DISTANCE))
        pulls = 2 * by_squared.T[..., None] * offsets * self.scale  # (rules, n, d)
        by_center = np.hstack(-pulls * self.scale - by_output @ self.slopes)
        no_inputs = features[:, :0]
        return [
            *(Block(*pair, units) for pair in zip(offsets, by_output, strict=True)),
            Block(no_inputs, by_center, np.tile(features.std(axis=0), len(offsets))),
            Block(no_inputs, (pulls * offsets).sum(axis=0), np.abs(self.scale)),
        ]

    def _forward(self, features: np.ndarray) -> tuple[np.ndarray, ...]:
        """Offsets (rules, n, d), squared distances and weights (n, rules), and rules' outputs."""
        offsets = features - self.centers[:, None]
        squared = (np.square(offsets) @ np.square(self.scale)).T
        outputs = np.stack(list(map(affine, self.matrices[:-2], offsets)), axis=1)
        return offsets, squared, memberships(squared, self.fuzzifier), outputs
