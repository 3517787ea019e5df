"""Policies near a given one, as vectors whose entries all matter about equally."""

from statistics import NormalDist

import numpy as np

from fuzzy_gym.compression.students.refinement.search import holding, output_spread
from fuzzy_gym.fuzzy.fitting import feature_scale
from fuzzy_gym.runtime.memory import Memory
from fuzzy_gym.runtime.partitions import Memberships, Whole
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.tables import Sloped

# With more numbers than this, each moves less, so that the policy as a whole moves as far.
_FEW_NUMBERS = 30
_FIRST_STEP = 0.15
_MOST_HALVINGS = 8


class Neighbourhood:
    """A standard normal vector is a fair first step, in any units and any format.

    Args:
        policy: The policy at the origin.
        inputs: What its core is usually given, (n, d).
        length: The steps in a usual episode.
    """

    def __init__(self, policy: Policy, inputs: np.ndarray, length: float) -> None:
        self._policy, self._numbers = policy, policy.tunable()
        # How far each stored number moves for a unit of the vector.
        self._strides: dict[str, np.ndarray] = {}
        # For weights, their biases and their inputs' mean: they tilt about the data.
        self._pivots: dict[str, tuple[str, np.ndarray]] = {}
        for name, numbers in self._numbers.items():
            sizes = np.abs(numbers.values)
            self._strides[name] = (sizes + (sizes.mean() or 1)) / 2
        if policy.memory is not None and policy.memory.integrals:
            self._measure_memory(policy.memory, inputs, length)
        if isinstance(policy.table, Sloped):
            self._measure_rules(self._measure_layers(inputs), output_spread(policy, inputs))
        self.size = sum(numbers.codes.size for numbers in self._numbers.values())
        step = _FIRST_STEP * min(1, (_FEW_NUMBERS / self.size) ** 0.5)
        # On a coarse grid, steps are widened until about two codes change in each.
        least = 0.5 / NormalDist().inv_cdf(1 - 1 / max(self.size, 8))
        for name, numbers in self._numbers.items():
            stride = np.broadcast_to(step * self._strides[name], numbers.shape)
            if numbers.is_whole:
                stride = np.maximum(stride, np.ldexp(least, numbers.powers) * (stride > 0))
            self._strides[name] = stride

    def policy(self, vector: np.ndarray) -> Policy:
        """The policy at `vector`, or on the way there if that one cannot be stored."""
        for halvings in range(_MOST_HALVINGS):
            if moved := holding(self._policy, self._values(vector / 2**halvings)):
                return moved
        return self._policy

    def _values(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        ends = np.cumsum([stride.size for stride in self._strides.values()])
        pieces = zip(self._strides.items(), np.split(vector, ends), strict=False)
        values = {
            name: self._numbers[name].values + stride * piece.reshape(stride.shape)
            for (name, stride), piece in pieces
        }
        for name, (biases, mean) in self._pivots.items():
            before = self._numbers[name]
            after = before.holding(values[name], self._policy.is_integer)
            values[biases] -= (after.values - before.values) @ mean
        return values

    def _measure_memory(self, memory: Memory, inputs: np.ndarray, length: float) -> None:
        limits, leaks, setpoints = memory.rates
        errors = memory.errors(inputs) - setpoints
        self._strides = self._strides | {
            name: stride
            for name, stride in (
                ("limits", 2 * limits),
                ("leaks", 2 * (leaks + 1 / length)),
                ("setpoints", np.abs(errors).mean(axis=0) / 2),
            )
            if name in self._numbers
        }

    def _measure_layers(self, inputs: np.ndarray) -> np.ndarray:
        """Returns what the layers hand on."""
        if (layers := self._policy.layers) is None:
            return inputs
        units = inputs[:, layers.positions]
        for number, (weights, biases) in enumerate(zip(layers.weights, layers.biases, strict=True)):
            sums = units @ weights.values.T + biases.values
            names = f"weights_{number + 1}", f"biases_{number + 1}"
            self._measure_affine(*names, units, sums.std(axis=0))
            self._pivots[names[0]] = names[1], units.mean(axis=0)
            units = np.maximum(sums, 0)
        return layers.apply(inputs)

    def _measure_rules(self, inputs: np.ndarray, spread: np.ndarray) -> None:
        self._measure_affine("slopes", "values", inputs, spread)
        partition = self._policy.partition
        if isinstance(partition, Whole):
            self._pivots["slopes"] = "values", inputs.mean(axis=0)
        if isinstance(partition, Memberships):
            self._strides["centers"] = inputs.std(axis=0)
            self._strides["scale"] = np.abs(partition.scale.values)

    def _measure_affine(
        self, weights: str, biases: str, inputs: np.ndarray, spread: np.ndarray
    ) -> None:
        self._strides[weights] = spread[:, None] * feature_scale(inputs)
        self._strides[biases] = spread
