"""Arrays in the narrow types that policies are stored in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.parts import Part

REAL_FORMATS = ("float8", "int8", "float16", "float32")
INDEX_FORMATS = ("uint8", "uint16", "uint32")

# float8 is a sign, 4 exponent bits and 3 mantissa bits, with subnormals and no NaN.
_EXPONENT, _MANTISSA = np.divmod(np.arange(128), 8)
FLOAT8_MAGNITUDES = np.ldexp(_MANTISSA + 8.0 * (_EXPONENT > 0), np.maximum(_EXPONENT, 1) - 10)
_INT8_EXPONENT_LIMIT = 100


@dataclass(frozen=True, eq=False)
class Numbers(Part):
    """An array as it is stored. Every value is exact in float32.

    `int8` codes mean `code * 2**exponent`, with one exponent for each position on the last axis.
    """

    format: str
    codes: np.ndarray
    exponents: np.ndarray | None = None

    def __post_init__(self) -> None:
        require(self.format in REAL_FORMATS + INDEX_FORMATS, f"unknown format {self.format!r}")
        dtype = "uint8" if self.format == "float8" else self.format
        require(self.codes.dtype == dtype, f"{self.format} stored as {self.codes.dtype}")
        require(self.codes.ndim > 0, "stored numbers need at least one axis")
        require((self.exponents is None) == (self.format != "int8"), "only int8 has exponents")
        if self.exponents is not None:
            require(
                self.exponents.dtype == np.int8
                and self.exponents.shape == self.shape[-1:]
                and np.all(np.abs(self.exponents.astype(int)) <= _INT8_EXPONENT_LIMIT),
                "int8 numbers need one exponent for each position on the last axis",
            )
        require(np.isfinite(self.codes).all(), "a policy's numbers must be finite")

    @classmethod
    def of(cls, values: ArrayLike, format: str = "float32") -> "Numbers":
        """Round to the nearest value that `format` holds, saturating at its ends."""
        reals = np.atleast_1d(np.asarray(values, dtype=np.float64))
        require(format in REAL_FORMATS, f"the format must be one of {REAL_FORMATS}, not {format!r}")
        require(np.isfinite(reals).all(), "a policy's numbers must be finite")
        if format == "float8":
            halfway = (FLOAT8_MAGNITUDES[1:] + FLOAT8_MAGNITUDES[:-1]) / 2
            codes = np.searchsorted(halfway, np.abs(reals)) + 128 * (reals < 0)
            return cls(format, codes.astype(np.uint8))
        if format == "int8":
            largest = np.abs(reals).max(axis=tuple(range(reals.ndim - 1)), initial=0.0)
            exponents = np.frexp(largest / 127.5)[1]
            exponents = exponents.clip(-_INT8_EXPONENT_LIMIT, _INT8_EXPONENT_LIMIT)
            rounded = np.rint(np.ldexp(reals, -exponents)).clip(-127, 127)
            return cls(format, rounded.astype(np.int8), exponents.astype(np.int8))
        limit = float(np.finfo(format).max)
        return cls(format, reals.clip(-limit, limit).astype(format))

    @classmethod
    def exact(cls, values: ArrayLike) -> "Numbers":
        """The narrowest format that loses nothing against float32."""
        wide = cls.of(values)
        narrow = (cls.of(wide.values, format) for format in ("float8", "float16"))
        return next((one for one in narrow if np.array_equal(one.values, wide.values)), wide)

    @classmethod
    def indices(cls, values: ArrayLike) -> "Numbers":
        whole = np.asarray(values, dtype=np.int64)
        dtype = np.min_scalar_type(whole.max(initial=0))
        return cls(dtype.name, whole.astype(dtype))

    def holding(self, values: ArrayLike) -> "Numbers":
        """Other values, rounded to this format."""
        return Numbers.of(values, self.format)

    @cached_property
    def values(self) -> np.ndarray:
        """Decoded: float64, or int64 for indices."""
        if self.format in INDEX_FORMATS:
            return self.codes.astype(np.int64)
        if self.format == "float8":
            return np.where(self.codes < 128, 1.0, -1.0) * FLOAT8_MAGNITUDES[self.codes % 128]
        reals = self.codes.astype(np.float64)
        return reals if self.exponents is None else np.ldexp(reals, self.exponents)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + (0 if self.exponents is None else self.exponents.nbytes)


@dataclass(frozen=True, eq=False)
class Component(Part):
    """A stage of a policy: layers, a partition, a table or a head."""

    # The fields whose numbers a search may move, a little, and still have a valid policy.
    tuned: ClassVar[tuple[str, ...]] = ()

    def constants(self) -> dict[str, Numbers]:
        """Every array that the deterministic action needs from this component."""
        return self._arrays([field.name for field in fields(self)])

    def tunable(self) -> dict[str, Numbers]:
        return self._arrays(self.tuned)

    def retuned(self, values: Mapping[str, ArrayLike]) -> Self:
        """With new values for any of `tunable`, each rounded to the format that it has."""
        own = self.tunable()
        new = own | {name: own[name].holding(values[name]) for name in own if name in values}
        changes: dict[str, Any] = {}
        for field in self.tuned:
            arrays = tuple(new[name] for name in self._arrays([field]))
            if arrays:
                changes[field] = arrays if isinstance(getattr(self, field), tuple) else arrays[0]
        return self if new == own else replace(self, **changes)

    def _arrays(self, names: Sequence[str]) -> dict[str, Numbers]:
        """The members of a tuple `weights` are called `weights_1`, `weights_2` and so on."""
        found = {}
        for name in names:
            value = getattr(self, name)
            if isinstance(value, tuple):
                found |= {f"{name}_{number}": item for number, item in enumerate(value, 1)}
            else:
                found[name] = value
        return {name: value for name, value in found.items() if isinstance(value, Numbers)}


def require_shape(name: str, numbers: Numbers, *shape: int) -> None:
    require(
        isinstance(numbers, Numbers) and numbers.shape == shape,
        f"{name} must be stored numbers of shape {shape}, not {numbers.shape}",
    )


def require_indices(name: str, numbers: Numbers, size: int) -> None:
    require(
        numbers.format in INDEX_FORMATS
        and numbers.codes.ndim == 1
        and np.all(np.diff(numbers.values) > 0)
        and np.all(numbers.values < size),
        f"{name} must be increasing indices below {size}",
    )
