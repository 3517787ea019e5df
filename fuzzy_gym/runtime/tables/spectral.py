"""Tables kept as a few coefficients of a fixed, separable basis."""

import math
from dataclasses import dataclass

import numpy as np

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.numbers import Numbers, require_indices, require_shape
from fuzzy_gym.runtime.parts import require_sizes
from fuzzy_gym.runtime.tables.base import CellTable, require_few_entries

MAX_WAVELET_LEVELS = 3


@dataclass(frozen=True, eq=False)
class Spectral(CellTable):
    """The entries form an array of `shape`, read in C order as (cells, outputs).

    `indices` are the kept coefficients' flat positions in `coefficient_shape`.
    """

    shape: tuple[int, ...]
    n_outputs: int
    indices: Numbers
    coefficients: Numbers

    tuned = ("coefficients",)

    def __post_init__(self) -> None:
        require_sizes("the table's shape", *self.shape, self.n_outputs, len(self.shape))
        require(len(self.shape) <= 32, "a table has at most 32 axes")
        require(math.prod(self.shape) % self.n_outputs == 0, "the shape does not make whole rows")
        require_few_entries(math.prod(self.coefficient_shape))
        require_indices("indices", self.indices, math.prod(self.coefficient_shape))
        require_shape("coefficients", self.coefficients, *self.indices.shape, *self._term_shape)

    @property
    def size(self) -> tuple[int, int]:
        return math.prod(self.shape) // self.n_outputs, self.n_outputs

    @property
    def coefficient_shape(self) -> tuple[int, ...]:
        return self.shape

    @property
    def _term_shape(self) -> tuple[int, ...]:
        return ()

    def _scatter(self, kept: np.ndarray) -> np.ndarray:
        full = np.zeros(self.coefficient_shape, dtype=kept.dtype)
        full.flat[self.indices.values] = kept
        return full


@dataclass(frozen=True, eq=False)
class Cosine(Spectral):
    """entry(i) = sum over k of c_k * prod over axes of cos(pi (2 i + 1) k / 2n)."""

    def decode(self) -> np.ndarray:
        entries = self._scatter(self.coefficients.values)
        for axis, n in enumerate(self.shape):
            shifted = entries.swapaxes(axis, -1) * np.exp(-0.5j * np.pi * np.arange(n) / n)
            entries = np.fft.fft(shifted, 2 * n).real[..., :n].swapaxes(axis, -1)
        return entries


@dataclass(frozen=True, eq=False)
class Fourier(Spectral):
    """entry(i) = sum over k of a_k cos(t) - b_k sin(t), t = 2 pi * sum over axes of i k / n.

    `coefficients` holds (a, b). One term stands for a frequency and its conjugate.
    """

    @property
    def _term_shape(self) -> tuple[int, ...]:
        return (2,)

    def decode(self) -> np.ndarray:
        spectrum = self._scatter(self.coefficients.values @ np.array([1, 1j]))
        return np.fft.ifftn(spectrum, norm="forward").real


@dataclass(frozen=True, eq=False)
class Wavelet(Spectral):
    """A periodic orthogonal wavelet along each axis, padded to a multiple of 2**levels.

    Along an axis the coefficients are the approximation a, then details d from coarse to fine.
    One level is x[(2k + t - 3) mod n] += h[t] a[k] + (-1)^t h[7 - t] d[k], h being `taps`.
    """

    levels: tuple[int, ...]
    taps: Numbers  # (8,)

    def __post_init__(self) -> None:
        require_sizes("wavelet levels", *self.levels, least=0)
        require(
            len(self.levels) == len(self.shape) and max(self.levels) <= MAX_WAVELET_LEVELS,
            f"each axis needs a number of wavelet levels, at most {MAX_WAVELET_LEVELS}",
        )
        require_shape("taps", self.taps, 8)
        super().__post_init__()

    @property
    def coefficient_shape(self) -> tuple[int, ...]:
        return tuple(n + -n % 2**depth for n, depth in zip(self.shape, self.levels, strict=True))

    def decode(self) -> np.ndarray:
        entries = self._scatter(self.coefficients.values)
        for axis, (n, depth) in enumerate(zip(self.shape, self.levels, strict=True)):
            bands = entries.swapaxes(axis, 0)
            for level in reversed(range(depth)):
                length = len(bands) >> level
                bands[:length] = self._synthesise(*np.split(bands[:length], 2))
            entries = bands[:n].swapaxes(axis, 0)
        return entries

    def _synthesise(self, approximation: np.ndarray, detail: np.ndarray) -> np.ndarray:
        taps, length = self.taps.values, 2 * len(detail)
        finer = np.zeros((length, *detail.shape[1:]))
        for t in range(8):
            positions = (np.arange(0, length, 2) + t - 3) % length
            finer[positions] += taps[t] * approximation + (-1) ** t * taps[7 - t] * detail
        return finer
