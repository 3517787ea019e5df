"""The powers of two in which an integer policy counts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.numbers import EXPONENT_LIMIT, Numbers
from fuzzy_gym.runtime.parts import Part

INT16_MAX = 2**15 - 1


@dataclass(frozen=True, eq=False)
class Scales(Part):
    """Exponents: a signal's integer stands for `integer * 2**exponent`, plus an input's offset.

    Every shift in the policy's arithmetic is a difference of these and its weights' exponents.
    """

    inputs: np.ndarray  # (d,)
    outputs: np.ndarray  # (outputs,)
    units: tuple[np.ndarray, ...] = ()  # for each layer, (units,)
    offsets: np.ndarray | None = None  # (d,), in float32
    distance: np.ndarray | None = None  # (1,): of a feature's weighted offset from a rule's centre
    integrals: np.ndarray | None = None  # (integrals,): as the memory hands them on
    actions: np.ndarray | None = None  # (dimensions,): as the memory keeps them

    def __post_init__(self) -> None:
        optional = (self.distance, self.integrals, self.actions)
        for own in (self.inputs, self.outputs, *self.units, *optional):
            require(
                own is None
                or (own.ndim == 1 and own.dtype == np.int32 and (abs(own) <= EXPONENT_LIMIT).all()),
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
        """The int16 inputs for features (..., d): the nearest, and away from 0 where two are."""
        counts = np.minimum(np.maximum(self._counts(features), -INT16_MAX), INT16_MAX)
        return np.trunc(counts + np.copysign(0.5, counts))

    def saturated(self, features: np.ndarray) -> np.ndarray:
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
    require(exponents is not None and len(exponents) == count, f"the scales do not fit the {name}")
    assert exponents is not None
    return exponents
