"""The optional ReLU network between a policy's inputs and its partition."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.numbers import Component, Numbers, require_indices, require_shape
from fuzzy_gym.runtime.parts import require_sizes


@dataclass(frozen=True, eq=False)
class Layers(Component):
    """ReLU layers, each `max(0, weights @ x + biases)`, on unnormalised features.

    The network reads the features at the positions `inputs`, or all of them. Its outputs are the
    last layer's units followed, with `bypass`, by the features that it read (a skip connection).
    With no layers it only selects features.
    """

    n_features: int
    weights: tuple[Numbers, ...]  # each (units, units or features before)
    biases: tuple[Numbers, ...]  # each (units,)
    bypass: bool = False
    inputs: Numbers | None = None

    tuned = ("weights", "biases")

    def __post_init__(self) -> None:
        require(isinstance(self.bypass, bool), "bypass must be true or false")
        require(self.weights or self.bypass, "with no layers and no bypass, there are no outputs")
        require(len(self.weights) == len(self.biases), "each layer needs weights and biases")
        require_sizes("the feature count", self.n_features)
        if self.inputs is not None:
            require_indices("inputs", self.inputs, self.n_features)
        require_sizes("the layers' widths", *self.widths)
        for layer, (n_inputs, units) in enumerate(zip(self.widths, self.widths[1:], strict=False)):
            require_shape("weights", self.weights[layer], units, n_inputs)
            require_shape("biases", self.biases[layer], units)

    @property
    def widths(self) -> tuple[int, ...]:
        """The number of features read, then of units in each layer."""
        n_inputs = self.n_features if self.inputs is None else self.inputs.shape[0]
        return n_inputs, *(weights.shape[0] for weights in self.weights)

    @property
    def n_outputs(self) -> int:
        return self.widths[-1] * bool(self.weights) + self.widths[0] * self.bypass

    @property
    def positions(self) -> np.ndarray:
        """The indices of the features that the network reads."""
        return np.arange(self.n_features) if self.inputs is None else self.inputs.values

    def apply(self, features: np.ndarray) -> np.ndarray:
        """Map features (..., n_features) to outputs (..., n_outputs)."""
        units = selected = (
            features if self.inputs is None else features.take(self.inputs.values, -1)
        )
        for matrix, biases in self._affine:
            units = units.dot(matrix)
            units += biases
            np.maximum(units, 0.0, out=units)
        return np.concatenate([units, selected], -1) if self.bypass and self.weights else units

    def term_sizes(self, features: np.ndarray) -> np.ndarray:
        """The magnitude of the terms summed in each output, which scales its rounding error."""
        units = selected = features.take(self.positions, -1)
        sizes = np.abs(selected)
        for matrix, biases in self._affine:
            sizes = np.hypot(np.sqrt(np.square(sizes, dtype=float) @ matrix**2), biases)
            units = np.maximum(units @ matrix + biases, 0)
            sizes = np.maximum(sizes, units)
        return (
            np.concatenate([sizes, np.abs(selected)], -1) if self.bypass and self.weights else sizes
        )

    @cached_property
    def _affine(self) -> list[tuple[np.ndarray, np.ndarray]]:
        pairs = zip(self.weights, self.biases, strict=True)
        return [(weights.values.T.copy(), biases.values) for weights, biases in pairs]
