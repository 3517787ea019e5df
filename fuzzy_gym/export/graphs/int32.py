"""Exact int32 arithmetic on float32 tensors.

Float32 is the one type that every ONNX runtime computes in: OpenCV and OpenVINO put it in place of
wider ones without a word. It holds whole numbers exactly up to 2**24, so an int32 is kept as two
of them. Nothing here rounds, so a runtime may reorder sums and fuse products as it likes.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fuzzy_gym.export.graphs.tensors import Operand, Tensor

LARGEST_EXACT = 2**24
BASE = 2**8
_SHARE_BITS = 15


@dataclass(frozen=True)
class Int32:
    """`high * BASE + low`, where `0 <= low < BASE`. Every result must fit an int32."""

    high: Tensor
    low: Tensor

    @classmethod
    def of(cls, whole: Tensor) -> "Int32":
        high = (whole * (1 / BASE)).floor()
        return cls(high, whole - high * BASE)

    @classmethod
    def carried(cls, high: Tensor, low: Tensor) -> "Int32":
        """From parts whose `low` may be out of its range."""
        carry = cls.of(low)
        return cls(high + carry.high, carry.low)

    def to_float(self) -> Tensor:
        """The nearest float32. It is exact up to `LARGEST_EXACT`, and has the right sign."""
        return self.high * BASE + self.low

    def __add__(self, other: "Int32 | ArrayLike") -> "Int32":
        high, low = _parts(other)
        return Int32.carried(self.high + high, self.low + low)

    def __sub__(self, other: "Int32 | ArrayLike") -> "Int32":
        high, low = _parts(other)
        return Int32.carried(self.high - high, self.low - low)

    def __mul__(self, factor: Operand) -> "Int32":
        """For a factor of at most 2**15 in size."""
        return Int32.carried(self.high * factor, self.low * factor)

    def __rshift__(self, amounts: ArrayLike) -> "Int32":
        if not np.any(amounts):
            return self
        factors = np.ldexp(1.0, np.negative(amounts))
        high = (self.high * factors).floor()
        lowered = (self.high * (factors * BASE)).floor() - high * BASE
        return Int32(high, lowered + (self.low * factors).floor())

    def sum(self, axis: int, keepdims: bool = False) -> "Int32":
        """Of up to 2**16 terms."""
        return Int32.carried(self.high.sum(axis, keepdims), self.low.sum(axis, keepdims))

    def row_min(self) -> "Int32":
        high = self.high.row_min()
        return Int32(high, Int32(self.high - high, self.low).to_float().row_min())

    def ranks(self) -> Tensor:
        """Floats whose largest in each row are where this has its largest."""
        return Int32(self.high - self.high.row_max(), self.low).to_float()

    def clip(self, low: np.ndarray, high: np.ndarray) -> "Int32":
        """`to_float().clip` is enough for bounds within `LARGEST_EXACT`."""
        excess, shortfall = self - high, self - low
        above, below = excess.to_float().clip(0, 1), shortfall.to_float().clip(-1, 0)
        return self - excess * above + shortfall * below

    def share(self, shares: Operand) -> "Int32":
        """`self * shares >> 15`, for shares of at most 2**15 in size."""
        upper = self >> _SHARE_BITS
        lower = self - upper * 2**_SHARE_BITS
        return upper * shares + (lower * shares >> _SHARE_BITS)

    def fraction(self, whole: "Int32") -> Tensor:
        """`(self << 15) // whole`, for `0 < self <= whole`."""
        # The float32 quotient is off by far less than a half, so this is right or one too large.
        guess = (self.to_float() / whole.to_float() * 2**_SHARE_BITS + 0.5).floor()
        remainder = self + whole.share(guess * -1)
        return guess + remainder.to_float().clip(-1, 0)


def _parts(value: Int32 | ArrayLike) -> tuple[Operand, Operand]:
    if isinstance(value, Int32):
        return value.high, value.low
    return np.divmod(np.asarray(value, np.float64), BASE)
