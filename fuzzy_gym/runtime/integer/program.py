"""The arithmetic of an integer policy, worked out from its stages and its scales."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.heads import Continuous
from fuzzy_gym.runtime.integer.actions import Stepped
from fuzzy_gym.runtime.integer.arithmetic import Affine, Bound, Signals, clamp
from fuzzy_gym.runtime.integer.memory import IntegerMemory
from fuzzy_gym.runtime.integer.readers import Reader, reader_for
from fuzzy_gym.runtime.integer.scales import INT16_MAX, Scales, exponents_of
from fuzzy_gym.runtime.numbers import Numbers

if TYPE_CHECKING:
    from fuzzy_gym.runtime.policy import Policy


class Program:
    """Saved certificates rest on these bits: a change to them needs a new part, or a new format."""

    def __init__(self, policy: "Policy", scales: Scales) -> None:
        self.scales, self._layers, self.head = scales, policy.layers, policy.head
        exponents_of("inputs", scales.inputs, policy.observation_space.size)
        exponents_of("outputs", scales.outputs, policy.head.n_outputs)
        signals = Signals(scales.inputs, scales.origins.astype(np.float64))
        self.memory = None
        if policy.memory is not None:
            self.memory = IntegerMemory(policy.memory, signals, scales.integrals, scales.actions)
            signals = self.memory.signals
            if scales.actions is not None:
                exponents_of("actions", scales.actions, policy.action_space.size)
        self.layers: list[Affine] = []
        if (layers := policy.layers) is not None:
            require(len(scales.units) == len(layers.weights), "the scales do not fit the layers")
            signals = read = signals.at(layers.positions)
            for weights, biases, own in zip(
                layers.weights, layers.biases, scales.units, strict=True
            ):
                units = exponents_of("layers", own, weights.shape[0])
                self.layers.append(Affine(weights, biases.values, signals, units))
                signals = Signals.from_zero(units)
            if layers.bypass and layers.weights:
                signals = signals.then(read)
        kind: Any = reader_for(policy.partition, policy.table)
        self.reader: Reader = kind(policy.partition, policy.table, signals, scales)
        if isinstance(head := policy.head, Continuous):
            self.head = Stepped(head.space, head.scaled, exponents=scales.outputs)
        else:
            require(len(set(scales.outputs)) <= 1, "scores that compete need the same scale")

    def outputs(self, inputs: np.ndarray) -> np.ndarray:
        """In real units, for the int16 values (..., d) that the memory hands on."""
        if (layers := self._layers) is not None:
            inputs = read = inputs if layers.inputs is None else inputs.take(layers.positions, -1)
            for layer in self.layers:
                inputs = clamp(layer.apply(inputs), 0, INT16_MAX)
            if layers.bypass and self.layers:
                inputs = np.concatenate([inputs, read], axis=-1)
        return np.ldexp(self.reader.read(inputs), self.scales.outputs)

    def constants(self) -> dict[str, Numbers]:
        constants = self.scales.constants() | (self.memory.constants() if self.memory else {})
        if self._layers is not None and self._layers.inputs is not None:
            constants["inputs"] = self._layers.inputs
        for number, layer in enumerate(self.layers, 1):
            constants |= layer.constants(f"_{number}")
        return constants | self.reader.constants() | self.head.constants()

    def bounds(self) -> Iterator[Bound]:
        """Interval arithmetic: each step's largest magnitude, over every int16 input."""
        if self.memory:
            yield from self.memory.bounds()
        for layer in self.layers:
            yield from layer.bounds()
        yield from self.reader.bounds()

    def require_no_overflow(self) -> None:
        for name, largest in self.bounds():
            require(largest < 2**31, f"{name} could reach {largest:.3g}, and overflow an int32")
