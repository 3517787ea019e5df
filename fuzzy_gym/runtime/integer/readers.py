"""A partition and its table in integers: int16 features in, int32 outputs out."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.integer.arithmetic import (
    ONE,
    Affine,
    Bound,
    Shifts,
    Signals,
    clamp,
    fraction,
    narrowed,
    share,
)
from fuzzy_gym.runtime.integer.scales import INT16_MAX, Scales, exponents_of
from fuzzy_gym.runtime.numbers import Numbers, collapsed
from fuzzy_gym.runtime.partitions import Boxes, Grid, Lattice, Memberships, Partition, Whole
from fuzzy_gym.runtime.tables import Dense, Sloped, Sparse, Table

MAX_POWER = 16
_FARTHEST_CENTER = 2**22


class Reader(ABC):
    @abstractmethod
    def read(self, features: np.ndarray) -> np.ndarray:
        """(..., d) to (..., outputs)."""

    @abstractmethod
    def constants(self) -> dict[str, Numbers]: ...

    @abstractmethod
    def bounds(self) -> Iterator[Bound]: ...


class Linear(Reader):
    def __init__(self, partition: Whole, table: Sloped, inputs: Signals, scales: Scales) -> None:
        self.affine = Affine(table.slopes, table.values.values, inputs, scales.outputs)

    def read(self, features: np.ndarray) -> np.ndarray:
        return self.affine.apply(features)

    def constants(self) -> dict[str, Numbers]:
        return self.affine.constants("")

    def bounds(self) -> Iterator[Bound]:
        return self.affine.bounds()


class Rules(Reader):
    """Memberships are shares of 2**15, found from each distance's ratio to the nearest."""

    def __init__(
        self, partition: Memberships, table: Sloped, inputs: Signals, scales: Scales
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
        self.centers = narrowed(counts.clip(-_FARTHEST_CENTER, _FARTHEST_CENTER), format, True)
        self.scale = Numbers("int8", scale.codes)
        distance = exponents_of("rules", scales.distance, 1)
        self.scale_shifts = Shifts.of(distance - inputs.exponents - scale.powers)
        self.reach = self.reach_for(partition.n_features)

    @staticmethod
    def reach_for(n_features: int) -> int:
        """Where a weighted offset saturates, so that a sum of their squares fits."""
        return min(math.isqrt((2**31 - 2) // n_features), INT16_MAX)

    def read(self, features: np.ndarray) -> np.ndarray:
        offsets = (features[..., None, :] - self.centers.values) * self.scale.values
        offsets = clamp(self.scale_shifts.apply(offsets), -self.reach, self.reach)
        squared = np.vecdot(offsets, offsets) + 1
        closeness = ratios = fraction(squared.min(axis=-1, keepdims=True), squared)
        for _ in range(self.power - 1):
            closeness = share(closeness, ratios)
        memberships = share(closeness, fraction(ONE, closeness.sum(axis=-1, keepdims=True)))
        rows = self.affine.apply(features)
        rows = rows.reshape(*memberships.shape, self.affine.n_rows // self.n_rules)
        return share(rows, memberships[..., None]).sum(axis=-2)

    def constants(self) -> dict[str, Numbers]:
        return {
            "centers": self.centers,
            "scale": self.scale,
            "scale_shifts": self.scale_shifts.stored,
            **self.affine.constants(""),
        }

    def bounds(self) -> Iterator[Bound]:
        farthest = ONE + np.abs(self.centers.values).max(axis=0)
        yield "a weighted offset", (farthest * np.abs(self.scale.values)).max()
        yield "a squared distance", len(farthest) * self.reach**2 + 1
        yield "the total of the memberships", self.n_rules * ONE
        *_, (_, rows) = own = list(self.affine.bounds())
        yield from own
        # The memberships sum to at most 1. Each product, made in two halves, is rounded down.
        yield "a blend of rules", rows + ONE + self.n_rules


class Lookup(Reader):
    """The codes of a plain table, shifted left, are its outputs."""

    def __init__(
        self, partition: Boxes, table: Dense | Sparse, inputs: Signals, scales: Scales
    ) -> None:
        values, shifts = table.values, table.values.powers - scales.outputs
        require(
            values.is_whole and values.bits <= 16 and np.isin(shifts, range(16)).all(),
            "the scales do not fit the table",
        )
        exponents = collapsed(shifts).astype(np.int8) if shifts.any() else None
        self.table = replace(table, values=Numbers(values.format, values.codes, exponents))
        self.partition: Boxes
        if isinstance(partition, Grid):
            own = inputs.at(
                np.repeat(range(partition.n_features), np.subtract(partition.counts, 1))
            )
            edges = np.ldexp(partition.edges.values - own.origins, -own.exponents)
            self.partition = Grid(partition.counts, Numbers.on_grid(edges, "int16"))
        else:
            assert isinstance(partition, Lattice)
            starts = np.subtract(partition.starts, inputs.origins).astype(int)
            require(
                not inputs.exponents.any() and np.all(starts + partition.counts <= ONE),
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
