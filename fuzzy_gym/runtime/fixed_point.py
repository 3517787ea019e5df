"""Fixed-point scales and operations, with bounds on the magnitudes that they can reach."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.numbers import (
    EXPONENT_LIMIT,
    Numbers,
    collapsed,
    fitting_exponents,
    largest_code,
)
from fuzzy_gym.runtime.parts import Part

INT16_MAX = 2**15 - 1
Q15_ONE = 2**15  # 1.0 in Q15 fixed point, and the largest magnitude of an int16
# A sum and a bias within these limits cannot overflow an int32 when they are added.
MAX_SUM, MAX_BIAS = 2**30, 2**29


@dataclass(frozen=True, eq=False)
class Scales(Part):
    """The quantisation of a policy: each integer stands for `integer * 2**exponent`.

    An input may also have an offset.

    Every shift in the policy's arithmetic is a difference of these and its weights' exponents.
    """

    inputs: np.ndarray  # (d,)
    outputs: np.ndarray  # (outputs,)
    units: tuple[np.ndarray, ...] = ()  # for each layer, (units,)
    offsets: np.ndarray | None = None  # (d,), in float32
    distance: np.ndarray | None = None  # (1,): of a feature's weighted offset from a rule's centre
    integrals: np.ndarray | None = None  # (integrals,): as the memory outputs them
    actions: np.ndarray | None = None  # (dimensions,): as the memory stores them

    def __post_init__(self) -> None:
        optional = (self.distance, self.integrals, self.actions)
        for exponents in (self.inputs, self.outputs, *self.units, *optional):
            require(
                exponents is None
                or (
                    exponents.ndim == 1
                    and exponents.dtype == np.int32
                    and (abs(exponents) <= EXPONENT_LIMIT).all()
                ),
                f"scales must be lists of exponents within +-{EXPONENT_LIMIT}",
            )
        if self.offsets is not None:
            require(
                Numbers("float32", self.offsets).shape == self.inputs.shape,
                "each input needs one offset",
            )

    @cached_property
    def origins(self) -> np.ndarray:
        """The features that inputs of 0 stand for."""
        return np.zeros(len(self.inputs), np.float32) if self.offsets is None else self.offsets

    @cached_property
    def ranges(self) -> np.ndarray:
        """The features (2, d) beyond which the inputs saturate."""
        return self.origins + np.ldexp([[-INT16_MAX], [INT16_MAX]], self.inputs, dtype=float)

    def encode(self, features: np.ndarray) -> np.ndarray:
        """Quantise features (..., d) to int16 inputs, rounding halves away from 0."""
        counts = np.minimum(np.maximum(self._counts(features), -INT16_MAX), INT16_MAX)
        return np.trunc(counts + np.copysign(0.5, counts))

    def saturated(self, features: np.ndarray) -> np.ndarray:
        """Flags (..., d) for the features that lie outside `ranges`."""
        return np.abs(self._counts(features)) > INT16_MAX

    def constants(self) -> dict[str, Numbers]:
        constants = {"input_exponents": Numbers.on_grid(self.inputs, "int8")}
        if self.offsets is not None:
            constants["input_offsets"] = Numbers.of(self.offsets)
        return constants

    @cached_property
    def _factors(self) -> np.ndarray:
        return np.ldexp(1.0, -self.inputs)

    def _counts(self, features: np.ndarray) -> np.ndarray:
        single = features.astype(np.float32, copy=False)
        return (single if self.offsets is None else single - self.offsets) * self._factors


def exponents_of(name: str, exponents: np.ndarray | None, count: int) -> np.ndarray:
    """The exponents, once it is checked that there are `count` of them."""
    require(exponents is not None and len(exponents) == count, f"the scales do not fit the {name}")
    assert exponents is not None
    return exponents


# The name of an intermediate result, and the largest magnitude that it can reach.
Bound = tuple[str, float]


class Quantization(NamedTuple):
    """The quantisation of a row of int16 values: each is `origin + value * 2**exponent`."""

    exponents: np.ndarray
    origins: np.ndarray

    @classmethod
    def from_zero(cls, exponents: np.ndarray) -> "Quantization":
        return cls(exponents, np.zeros(len(exponents)))

    def take(self, positions: np.ndarray) -> "Quantization":
        return Quantization(self.exponents.take(positions), self.origins.take(positions))

    def concat(self, other: "Quantization") -> "Quantization":
        return Quantization(*map(np.append, self, other))


def clamp(values: np.ndarray, low: ArrayLike, high: ArrayLike) -> np.ndarray:
    return np.minimum(np.maximum(values, low), high)


def mul_q15(values: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Multiply by Q15 fractions: `values * fractions >> 15`."""
    return np.floor(values * fractions / Q15_ONE)


def div_q15(numerators: ArrayLike, denominators: np.ndarray) -> np.ndarray:
    """Divide to Q15 fractions: `(numerators << 15) / denominators`, rounded down."""
    return np.floor(np.multiply(numerators, Q15_ONE) / denominators)


@dataclass(frozen=True, eq=False)
class Shifts:
    """Right shifts, which round down."""

    amounts: np.ndarray

    @classmethod
    def of(cls, amounts: np.ndarray, limit: int = 31) -> "Shifts":
        require(np.all(amounts >= 0), "the scales are finer than the weights allow")
        return cls(np.minimum(amounts, limit))

    def apply(self, values: np.ndarray) -> np.ndarray:
        return values if self._factors is None else np.floor(values * self._factors)

    @property
    def stored(self) -> Numbers:
        """The amounts as exported: none if all are 0, and a single one if all are equal."""
        return Numbers.indices(collapsed(self.amounts) if self.amounts.any() else [])

    @cached_property
    def _factors(self) -> np.ndarray | None:
        return np.ldexp(1.0, -self.amounts) if self.amounts.any() else None


def narrowed(values: np.ndarray, format: str, by_column: bool = False) -> Numbers:
    """Store large integers as codes of `format` times a power of two of at least 1."""
    largest = np.abs(values).max(axis=0 if by_column else None, initial=0)
    return Numbers.on_grid(
        values, format, np.atleast_1d(fitting_exponents(largest, format).clip(0))
    )


def sum_exponents(weights: Numbers, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How far each input is shifted before it is multiplied, and the exponent of each row's sum.

    The shifts bring all products to one exponent, at which no weights of this format can make a sum
    exceed `MAX_SUM`.
    """
    products = inputs + (0 if weights.exponents is None else weights.exponents)
    worst = (largest_code(weights.format) + 1) * Q15_ONE * len(inputs)
    exponent = products.max() + max(0, (worst - 1).bit_length() - (MAX_SUM - 1).bit_length())
    rows = np.zeros(weights.shape[:-1], np.int32)
    return exponent - products, rows + exponent + (
        0 if weights.row_exponents is None else weights.row_exponents
    )


class Affine:
    """`(weights @ (x >> input_shifts) >> shifts) + biases`: int16 in, int32 out.

    Args:
        weights: In an integer format, (..., d).
        biases: In real units, with the shape of the weights' rows.
        inputs: The quantisation of `x`.
        exponents: The exponents of the results, broadcast over the rows.
        centers: Subtracted from the real inputs first, and broadcast over the weights.
    """

    def __init__(
        self,
        weights: Numbers,
        biases: np.ndarray,
        inputs: Quantization,
        exponents: np.ndarray,
        centers: ArrayLike = 0.0,
    ) -> None:
        require(
            weights.is_integer and weights.bits <= 16,
            f"an integer policy cannot have weights in {weights.format}",
        )
        self.n_rows, self.n_inputs = biases.size, weights.shape[-1]
        self.weights = Numbers(weights.format, weights.codes.reshape(self.n_rows, self.n_inputs))
        input_shifts, sums = sum_exponents(weights, inputs.exponents)
        self.input_shifts = Shifts.of(input_shifts, limit=15)
        self.shifts = Shifts.of((exponents - sums).ravel())
        folded = np.ldexp(fold(weights, biases, inputs.origins - centers), -exponents)
        self.biases = narrowed(folded.ravel().clip(-MAX_BIAS, MAX_BIAS), "int16")
        self._matrix = self.weights.values.T.copy()

    def apply(self, inputs: np.ndarray) -> np.ndarray:
        sums = self.input_shifts.apply(inputs).dot(self._matrix)
        return self.shifts.apply(sums) + self.biases.values

    def constants(self, name: str) -> dict[str, Numbers]:
        return {
            f"weights{name}": self.weights,
            f"input_shifts{name}": self.input_shifts.stored,
            f"shifts{name}": self.shifts.stored,
            f"biases{name}": self.biases,
        }

    def bounds(self) -> Iterator[Bound]:
        """Bounds on the intermediate sums and, last, on the results."""
        sums = -self.input_shifts.apply(np.full(self.n_inputs, -Q15_ONE)) @ np.abs(self._matrix)
        yield "a sum of products", sums.max(initial=0)
        results = np.abs(self.biases.values) - self.shifts.apply(-sums)
        yield "a sum and its bias", results.max(initial=0)


def fold(weights: Numbers, biases: np.ndarray, points: np.ndarray) -> np.ndarray:
    """`biases + weights @ points`, summed exactly, so that every machine rounds it alike."""
    if not points.any():
        return biases
    products = (weights.values * points).reshape(biases.size, weights.shape[-1])
    return biases + np.reshape([math.fsum(row) for row in products], biases.shape)
