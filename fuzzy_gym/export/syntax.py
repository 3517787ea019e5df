"""Formatting numbers, arrays, identifiers and comments as C."""

import math
import re
import textwrap
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fuzzy_gym.compression.readable import decimal
from fuzzy_gym.runtime.numbers import Numbers

_LONGEST_IDENTIFIER = 40
_VALUES_SHOWN = 8
_LINE_WIDTH = 100
# The gaps inside "/*", "*/" and the "??" that opens a trigraph.
_INSIDE_TOKEN = re.compile(r"(?<=/)(?=\*)|(?<=\*)(?=/)|(?<=\?)(?=\?)")


def comment(text: str) -> str:
    """Any text as one line of ASCII that cannot end a comment."""
    return _INSIDE_TOKEN.sub(r"\\", text.encode("unicode_escape").decode())


def paragraph(text: str) -> str:
    """Any text as lines of a block comment."""
    lines = textwrap.wrap(
        comment(text),
        _LINE_WIDTH - 3,
        subsequent_indent="    ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    return "\n".join(f" * {line}" for line in lines) or " *"


def identifiers(names: Sequence[str]) -> list[str]:
    """Distinct upper-case identifiers for any names, using a name's position where needed."""
    plain = (unicodedata.normalize("NFKD", name).encode("ascii", "ignore") for name in names)
    words = [
        "_".join(re.findall("[A-Z0-9]+", name.decode().upper()[:_LONGEST_IDENTIFIER]))
        for name in plain
    ]
    words = [word or str(position) for position, word in enumerate(words)]
    while len(set(words)) < len(words):
        words = [f"{word}_{i}" if words.count(word) > 1 else word for i, word in enumerate(words)]
    return words


def real(value: float) -> str:
    return literal(np.float32(value + 0.0))


def plus(value: float, whole: bool = False) -> str:
    """The text that adds a value to an expression, which is empty for 0."""
    magnitude = str(abs(int(value))) if whole else real(abs(value))
    return f" {'-' if value < 0 else '+'} {magnitude}" if value else ""


def literal(value: np.generic) -> str:
    """For a float, the shortest decimal that reads back as the same float32."""
    if isinstance(value, np.float16):
        return f"0x{value.view(np.uint16):04x}"
    if isinstance(value, np.floating):
        digits = decimal(value)
        return f"{digits}{'.0' * digits.lstrip('-').isdigit()}f"
    return str(value)


def initializer(array: np.ndarray, indent: int = 0) -> str:
    """Nested braces, with one innermost row a line where it fits."""
    margin = " " * (indent + 4)
    if array.ndim > 1:
        lines = [f"{margin}{initializer(row, indent + 4)}," for row in array]
    else:
        items = ", ".join(map(literal, array))
        if len(items) < _LINE_WIDTH - (len(margin) if indent else 60):
            return f"{{{items}}}"
        lines = textwrap.wrap(
            items,
            _LINE_WIDTH,
            initial_indent=margin,
            subsequent_indent=margin,
            break_on_hyphens=False,
        )
    return "\n".join(["{", *lines, " " * indent + "}"])


class Axis(NamedTuple):
    """An axis of an array in C order. `expression` gives its index from a flat position."""

    number: int
    length: int
    stride: int
    outermost: bool

    def expression(self, flat: str) -> str:
        quotient = flat if self.stride == 1 else f"{flat} / {self.stride}"
        return quotient if self.outermost else f"{quotient} % {self.length}"


def axes(shape: Sequence[int]) -> list[Axis]:
    return [
        Axis(number, length, math.prod(shape[number + 1 :]), math.prod(shape[:number]) == 1)
        for number, length in enumerate(shape)
    ]


@dataclass(frozen=True)
class Constant:
    """One of a policy's arrays in C. Calling it with indices gives the code that reads a value.

    The value is a float or, in an `integer` policy, an int32_t.
    """

    prefix: str
    name: str
    numbers: Numbers
    integer: bool = False

    @property
    def symbol(self) -> str:
        return f"{self.prefix}_{self.name}"

    @property
    def packed(self) -> bool:
        return self.numbers.bits < 8

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The C arrays that store it, by symbol."""
        arrays = {
            self.symbol: self._stored,
            f"{self.symbol}_exponents": self.numbers.exponents,
            f"{self.symbol}_row_exponents": self.numbers.row_exponents,
        }
        return {key: array for key, array in arrays.items() if array is not None and array.size}

    def declarations(self) -> dict[str, str]:
        """The C declarations of `arrays`, by symbol."""
        numbers, flash = self.numbers, f"{self.prefix.upper()}_FLASH"
        lines = {
            symbol: f"static const {_c_type(array)} {symbol}{_subscripts(*array.shape)} {flash} = "
            f"{initializer(array)};"
            for symbol, array in self.arrays.items()
        }
        if self.symbol in lines and (
            self.packed or not np.array_equal(numbers.values, self._stored.view(self._read_as))
        ):
            preview = ", ".join(f"{value:.5g}" for value in numbers.values.flat[:_VALUES_SHOWN])
            more = ", ..." if numbers.codes.size > _VALUES_SHOWN else ""
            lines[self.symbol] = f"/* {numbers.format} for {preview}{more} */\n{lines[self.symbol]}"
        return lines

    def __call__(self, *indices: str | int) -> str:
        numbers = self.numbers
        if not numbers.codes.size:  # C has no empty arrays; this read is never reached
            return f"({''.join(f'(void)({index}), ' for index in indices)}(int8_t)0)"
        code, exponent = self.code(*indices), self._exponent(indices)
        if numbers.format in ("float8", "float16"):
            return f"{self.prefix}_{numbers.format}({code})"
        if numbers.format == "float32":
            return code
        if numbers.is_integer and not self.integer:
            return f"{self.prefix}_scaled({code}, {exponent or 0})"
        if exponent.isdigit():
            return f"(int32_t){code}" + f" * {2 ** int(exponent)}" * (exponent != "0")
        return f"{code} * ((int32_t)1 << {exponent})" if exponent else f"(int32_t){code}"

    def code(self, *indices: str | int) -> str:
        """The C that reads a stored code, without decoding it."""
        if not self.packed:
            return self._read(self.symbol, self._stored, indices)
        strides = zip(indices, axes(self.numbers.shape), strict=True)
        position = " + ".join(
            f"(int32_t)({index}) * {axis.stride}" if axis.stride > 1 else str(index)
            for index, axis in strides
            if index != 0
        )
        return f"{self.prefix}_unpack({self.symbol}, {position or 0}, {self.numbers.bits})"

    def amount(self, index: str) -> str:
        """For an array of shifts, the C for the one at `index`, or the literal that all share."""
        return self.code(index) if self.numbers.codes.size > 1 else str(self.numbers.codes[0])

    @property
    def _stored(self) -> np.ndarray:
        codes = self.numbers.codes
        if not self.packed:
            return codes
        bits = codes.reshape(-1, 1) >> np.arange(self.numbers.bits) & 1
        return np.packbits(bits, bitorder="little")

    @property
    def _read_as(self) -> np.dtype:
        return np.dtype(np.uint16) if self._stored.dtype == np.float16 else self._stored.dtype

    def _exponent(self, indices: Sequence[str | int]) -> str:
        columns, rows, terms = self.numbers.exponents, self.numbers.row_exponents, []
        if columns is not None and len(columns) == 1 and self.integer:
            terms.append(str(columns[0]))
        elif columns is not None:
            column = indices[-1] if len(columns) > 1 else 0
            terms.append(self._read(f"{self.symbol}_exponents", columns, [column]))
        if rows is not None:
            terms.append(self._read(f"{self.symbol}_row_exponents", rows, indices[:-1]))
        return " + ".join(terms)

    def _read(self, symbol: str, array: np.ndarray, indices: Sequence[str | int]) -> str:
        reader = _c_type(array).removesuffix("_t").upper()
        return f"{self.prefix.upper()}_{reader}({symbol}{_subscripts(*indices)})"


def _c_type(array: np.ndarray) -> str:
    return {"float32": "float", "float16": "uint16_t"}.get(array.dtype.name, f"{array.dtype}_t")


def _subscripts(*indices: str | int) -> str:
    return "".join(f"[{index}]" for index in indices)
