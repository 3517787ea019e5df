"""The stages of a policy in integer arithmetic, derived from its weights and its `Scales`.

They give the same bits as the exported C. Integers are held in float64, whose matrix products are
fast. No value comes near 2**53, so every operation is exact.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.fixed_point import (
    INT16_MAX,
    MAX_BIAS,
    MAX_SUM,
    Q15_ONE,
    Affine,
    Bound,
    Quantization,
    Scales,
    Shifts,
    clamp,
    div_q15,
    exponents_of,
    mul_q15,
    narrowed,
)
from fuzzy_gym.runtime.heads import Continuous, Head
from fuzzy_gym.runtime.layers import Layers
from fuzzy_gym.runtime.memory import Memory
from fuzzy_gym.runtime.numbers import Numbers, collapsed
from fuzzy_gym.runtime.partitions import Boxes, Grid, Lattice, Memberships, Partition, Whole
from fuzzy_gym.runtime.tables import Dense, Sloped, Sparse, Table

MAX_POWER = 16
_MAX_CENTER = 2**22


class Program:
    """The forward pass of an integer policy, bit for bit as its exported C computes it.

    Saved certificates depend on these exact results. A change to them needs a new part or a new
    file format.
    """

    def __init__(
        self,
        scales: Scales,
        memory: Memory | None,
        layers: Layers | None,
        partition: Partition,
        table: Table,
        head: Head,
    ) -> None:
        self.scales, self._layers, self.head = scales, layers, head
        exponents_of("inputs", scales.inputs, (memory or layers or partition).n_features)
        exponents_of("outputs", scales.outputs, head.n_outputs)
        inputs = Quantization(scales.inputs, scales.origins.astype(np.float64))
        self.memory = None
        if memory is not None:
            self.memory = IntegerMemory(memory, inputs, scales.integrals, scales.actions)
            inputs = self.memory.quantization
            if scales.actions is not None:
                exponents_of("actions", scales.actions, head.space.size)
        self.layers: list[Affine] = []
        if layers is not None:
            require(len(scales.units) == len(layers.weights), "the scales do not fit the layers")
            inputs = selected = inputs.take(layers.positions)
            for weights, biases, exponents in zip(
                layers.weights, layers.biases, scales.units, strict=True
            ):
                units = exponents_of("layers", exponents, weights.shape[0])
                self.layers.append(Affine(weights, biases.values, inputs, units))
                inputs = Quantization.from_zero(units)
            if layers.bypass and layers.weights:
                inputs = inputs.concat(selected)
        kind: Any = reader_for(partition, table)
        self.reader: Linear | Rules | Lookup = kind(partition, table, inputs, scales)
        if isinstance(head, Continuous):
            self.head = IntegerContinuous(head.space, head.scaled, exponents=scales.outputs)
        else:
            require(len(set(scales.outputs)) <= 1, "scores that compete need the same scale")

    def outputs(self, inputs: np.ndarray) -> np.ndarray:
        """The outputs in real units, for int16 inputs (..., d) that have passed the memory."""
        if (layers := self._layers) is not None:
            inputs = selected = (
                inputs if layers.inputs is None else inputs.take(layers.positions, -1)
            )
            for layer in self.layers:
                inputs = clamp(layer.apply(inputs), 0, INT16_MAX)
            if layers.bypass and self.layers:
                inputs = np.concatenate([inputs, selected], axis=-1)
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


def memory_quantization(
    memory: Memory, inputs: Quantization, integrals: np.ndarray | None, actions: np.ndarray | None
) -> Quantization:
    """The quantisation of a memory's outputs, given that of its inputs, integrals and actions."""
    exponents = {"feature": inputs.exponents, "integral": integrals, "action": actions}
    terms = Quantization.from_zero(np.zeros(len(memory.terms), np.int32))
    for term, (slot, *subtracted) in enumerate(memory.sources):
        available = exponents[slot.kind]
        require(
            available is not None and slot.number < len(available),
            "the scales do not fit the memory",
        )
        assert available is not None
        terms.exponents[term] = available[slot.number]
        if slot.kind == "feature" and not subtracted:
            terms.origins[term] = inputs.origins[slot.number]
    return inputs.concat(terms)


class IntegerMemory:
    """A `Memory` in integers: int16 for earlier values, and int32 for integrals.

    An integral accumulates at the scale of its feature, and is shifted to fit an int16 when it is
    output.
    """

    def __init__(
        self,
        memory: Memory,
        inputs: Quantization,
        integrals: np.ndarray | None,
        actions: np.ndarray | None,
    ) -> None:
        self.memory, self.action_exponents = memory, actions
        self.quantization = memory_quantization(memory, inputs, integrals, actions)
        terms = memory.integrals
        require(
            all(np.ptp(inputs.exponents.take(term.features)) == 0 for term in terms),
            "the two features of an integral need the same scale",
        )
        units = inputs.exponents[[term.feature for term in terms]]
        limits, leaks, setpoints = memory.rates.astype(np.float64)
        setpoints -= memory.errors(inputs.origins[None].astype(np.float64))[0]
        self.limits = np.rint(np.ldexp(limits, -units)).clip(0, MAX_SUM)
        self.leaks = np.rint(leaks * Q15_ONE)
        self.setpoints = np.rint(np.ldexp(setpoints, -units)).clip(-MAX_BIAS, MAX_BIAS)
        output_exponents = exponents_of("integrals", integrals, len(terms)) if terms else units
        self.shifts = Shifts.of(output_exponents - units)
        first = memory.n_features
        self._integral_columns = [first + i for i, term in enumerate(memory.terms) if term in terms]

    def advance(self, inputs: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        state = state.astype(np.float64)
        sums = state[:, : len(self.limits)]
        grown = sums - mul_q15(sums, self.leaks) + self.memory.errors(inputs) - self.setpoints
        sums[:] = clamp(grown, -self.limits, self.limits)
        extended, state = self.memory.shift(inputs, state)
        extended[:, self._integral_columns] = self.shifts.apply(sums)
        return clamp(extended, -Q15_ONE, INT16_MAX), state

    def record(self, state: np.ndarray, positions: np.ndarray) -> np.ndarray:
        if self.action_exponents is None:
            return state
        counts = np.floor(np.ldexp(positions, -self.action_exponents))
        return self.memory.record(state, clamp(counts, -Q15_ONE, INT16_MAX))

    def constants(self) -> dict[str, Numbers]:
        constants = {"limits": Numbers.on_grid(self.limits, "int32")}
        if self.memory.leaks is not None:
            constants["leaks"] = Numbers("uint16", self.leaks.astype(np.uint16))
        if self.memory.setpoints is not None or self.setpoints.any():
            constants["setpoints"] = Numbers.on_grid(self.setpoints, "int32")
        if self.action_exponents is not None:
            stored = self.action_exponents[list(self.memory.depths("action"))]
            constants["kept_action_exponents"] = Numbers.on_grid(stored, "int8")
        return constants | {"integral_shifts": self.shifts.stored}

    def bounds(self) -> Iterator[Bound]:
        yield "an integral", (self.limits + np.abs(self.setpoints)).max(initial=0) + 3 * Q15_ONE


class Linear:
    """A linear policy, or the output layer of a network."""

    def __init__(
        self, partition: Whole, table: Sloped, inputs: Quantization, scales: Scales
    ) -> None:
        self.affine = Affine(table.slopes, table.values.values, inputs, scales.outputs)

    def read(self, features: np.ndarray) -> np.ndarray:
        return self.affine.apply(features)

    def constants(self) -> dict[str, Numbers]:
        return self.affine.constants("")

    def bounds(self) -> Iterator[Bound]:
        return self.affine.bounds()


class Rules:
    """Fuzzy rules, with memberships in Q15 from each distance's ratio to the nearest."""

    def __init__(
        self, partition: Memberships, table: Sloped, inputs: Quantization, scales: Scales
    ) -> None:
        self.n_rules, self.power = partition.n_cells, round(1 / (partition.m - 1))
        require(
            self.power <= MAX_POWER and math.isclose(self.power, 1 / (partition.m - 1)),
            f"in integers, 1 / (fuzzifier - 1) must be a whole number up to {MAX_POWER}",
        )
        centers, scale = partition.centers, partition.scale
        require(scale.format == "int8", "an integer policy's distance weights must be int8")
        self.affine = Affine(
            table.slopes, table.values.values, inputs, scales.outputs, centers.values[:, None]
        )
        counts = np.ldexp(centers.values - inputs.origins, -inputs.exponents)
        format = "int8" if centers.format == "int8" else "int16"
        self.centers = narrowed(counts.clip(-_MAX_CENTER, _MAX_CENTER), format, True)
        self.scale = Numbers("int8", scale.codes)
        distance = exponents_of("rules", scales.distance, 1)
        self.scale_shifts = Shifts.of(distance - inputs.exponents - scale.powers)
        self.max_offset = self.max_offset_for(partition.n_features)

    @staticmethod
    def max_offset_for(n_features: int) -> int:
        """The magnitude at which a weighted offset saturates, so that a sum of squares fits."""
        return min(math.isqrt((2**31 - 2) // n_features), INT16_MAX)

    def read(self, features: np.ndarray) -> np.ndarray:
        offsets = (features[..., None, :] - self.centers.values) * self.scale.values
        offsets = clamp(self.scale_shifts.apply(offsets), -self.max_offset, self.max_offset)
        squared = np.vecdot(offsets, offsets) + 1
        closeness = ratios = div_q15(squared.min(axis=-1, keepdims=True), squared)
        for _ in range(self.power - 1):
            closeness = mul_q15(closeness, ratios)
        memberships = mul_q15(closeness, div_q15(Q15_ONE, closeness.sum(axis=-1, keepdims=True)))
        rows = self.affine.apply(features)
        rows = rows.reshape(*memberships.shape, self.affine.n_rows // self.n_rules)
        return mul_q15(rows, memberships[..., None]).sum(axis=-2)

    def constants(self) -> dict[str, Numbers]:
        return {
            "centers": self.centers,
            "scale": self.scale,
            "scale_shifts": self.scale_shifts.stored,
            **self.affine.constants(""),
        }

    def bounds(self) -> Iterator[Bound]:
        farthest = Q15_ONE + np.abs(self.centers.values).max(axis=0)
        yield "a weighted offset", (farthest * np.abs(self.scale.values)).max()
        yield "a squared distance", len(farthest) * self.max_offset**2 + 1
        yield "the total of the memberships", self.n_rules * Q15_ONE
        yield from (affine_bounds := list(self.affine.bounds()))
        _, rows = affine_bounds[-1]
        # The memberships sum to at most 1. Each product, made in two halves, is rounded down.
        yield "a blend of rules", rows + Q15_ONE + self.n_rules


class Lookup:
    """A plain table, whose outputs are its codes shifted left."""

    def __init__(
        self, partition: Boxes, table: Dense | Sparse, inputs: Quantization, scales: Scales
    ) -> None:
        values, shifts = table.values, table.values.powers - scales.outputs
        require(
            values.is_integer and values.bits <= 16 and np.isin(shifts, range(16)).all(),
            "the scales do not fit the table",
        )
        exponents = collapsed(shifts).astype(np.int8) if shifts.any() else None
        self.table = replace(table, values=Numbers(values.format, values.codes, exponents))
        self.partition: Boxes
        if isinstance(partition, Grid):
            by_edge = inputs.take(
                np.repeat(range(partition.n_features), np.subtract(partition.counts, 1))
            )
            edges = np.ldexp(partition.edges.values - by_edge.origins, -by_edge.exponents)
            self.partition = Grid(partition.counts, Numbers.on_grid(edges, "int16"))
        else:
            assert isinstance(partition, Lattice)
            starts = np.subtract(partition.starts, inputs.origins).astype(int)
            require(
                not inputs.exponents.any() and np.all(starts + partition.counts <= Q15_ONE),
                "in integers, a feature can have at most 65,535 states",
            )
            self.partition = Lattice(partition.counts, tuple(starts.tolist()))

    def read(self, features: np.ndarray) -> np.ndarray:
        return self.table.dense[self.partition.cell(features)]

    def constants(self) -> dict[str, Numbers]:
        return self.partition.constants() | self.table.constants()

    def bounds(self) -> Iterator[Bound]:
        yield "a position in the table", math.prod(self.table.size)
        yield "an entry", np.abs(self.table.values.values).max(initial=0)


def reader_for(partition: Partition, table: Table) -> type[Linear | Rules | Lookup]:
    """The class that computes this partition and table in integers."""
    match partition, table:
        case Whole(), Sloped():
            return Linear
        case Memberships(), Sloped(fade=None):
            return Rules
        case Boxes(), Dense() | Sparse():
            return Lookup
    raise FuzzyGymError(
        "only rules, networks and plain tables can be computed in integers, not a "
        f"{type(table).__name__} table over a {type(partition).__name__} partition"
    )


@dataclass(frozen=True, eq=False)
class IntegerContinuous(Continuous):
    """A continuous head in integers. The action is `(clamp(integer, *ends) + zeros) * steps`.

    That is a single float32 product, so no compiler can fuse it with a sum and round it
    differently.
    """

    exponents: np.ndarray = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.exponents.shape == (self.space.size,)
            and np.all(np.abs(self.zeros) <= MAX_SUM)
            and np.all(self._in_bounds(self.ends)),
            "the action's bounds are too close together, for their size, to count in int16",
        )

    @cached_property
    def steps(self) -> np.ndarray:
        steps = np.where(self._is_constant, self.space.low, np.ldexp(self.radius, self.exponents))
        return steps.astype(np.float32)

    @cached_property
    def zeros(self) -> np.ndarray:
        return np.where(self._is_constant, 1, np.rint(self.middle / self._divisors))

    @cached_property
    def ends(self) -> np.ndarray:
        """The least and the greatest integer (2, dimensions) whose action is within the bounds."""
        ends = np.rint(np.array([self.space.low, self.space.high]) / self._divisors) - self.zeros
        ends = ends.clip(-INT16_MAX, INT16_MAX)
        inward = np.ceil(np.abs(ends + self.zeros) / 2**22) * [[1], [-1]]
        return np.where(self._is_constant, 0, np.where(self._in_bounds(ends), ends, ends + inward))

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
    def _is_constant(self) -> np.ndarray:
        return self.space.low == self.space.high

    @property
    def _divisors(self) -> np.ndarray:
        return np.where(self._is_constant, 1.0, self.steps.astype(np.float64))

    def _in_bounds(self, integers: np.ndarray) -> np.ndarray:
        actions = self.decode(integers)
        return self._is_constant | ((self.space.low <= actions) & (actions <= self.space.high))
