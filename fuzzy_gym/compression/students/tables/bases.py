"""Projecting a table onto a few components of a basis (Mazoure et al., 3.5)."""

import math

import numpy as np
import pywt
import scipy.fft

from fuzzy_gym.compression.students.tables.mixtures import fit_mixture
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.numbers import Numbers
from fuzzy_gym.runtime.tables import CellTable, Cosine, Fourier, LowRank, Wavelet
from fuzzy_gym.runtime.tables.spectral import MAX_WAVELET_LEVELS

_MOST_PADDING = 0.25


def project(
    entries: np.ndarray,
    method: str,
    components: int,
    *,
    action_axes: int = 1,
    is_density: bool = True,
    visits: np.ndarray | None = None,
    format: str = "float32",
    seed: int = 0,
) -> CellTable:
    """Keep `components` of `entries`, whose last `action_axes` axes make a cell's row.

    Asking a transform for more components than it has keeps them all. Only the mixtures use
    `visits` (a weight for each cell), `seed` and `is_density`, which says that each row holds
    probabilities of ordered actions.
    """
    require(components >= 1, f"components must be at least 1, not {components}")
    entries = np.asarray(entries, dtype=np.float64)
    if method in ("gmm", "fixed-gmm"):
        return fit_mixture(
            entries,
            components,
            action_axes=action_axes,
            is_density=is_density,
            fixed=method == "fixed-gmm",
            visits=visits,
            format=format,
            seed=seed,
        )
    require(method in _TRANSFORMS, f"unknown basis {method!r}")
    n_outputs = math.prod(entries.shape[-action_axes:])
    # An axis of length 1 would cost the decoder time and say nothing.
    return _TRANSFORMS[method](np.atleast_1d(entries.squeeze()), n_outputs, components, format)


def _largest(energy: np.ndarray, count: int) -> np.ndarray:
    """Flat positions of the largest entries, ascending. Negative ones are not candidates."""
    order = np.argsort(-energy, axis=None, kind="stable")[:count]
    return np.sort(order[energy.flat[order] >= 0])


def _cosine(entries: np.ndarray, n_outputs: int, count: int, format: str) -> Cosine:
    spectrum = scipy.fft.dctn(entries, norm="ortho")
    kept = _largest(np.abs(spectrum), count)
    amplitudes = spectrum.flat[kept]
    for n, frequency in zip(entries.shape, np.unravel_index(kept, entries.shape), strict=True):
        amplitudes *= np.sqrt(np.where(frequency == 0, 1, 2) / n)
    return Cosine(entries.shape, n_outputs, Numbers.indices(kept), Numbers.of(amplitudes, format))


def _fourier(entries: np.ndarray, n_outputs: int, count: int, format: str) -> Fourier:
    spectrum = scipy.fft.fftn(entries, norm="forward").ravel()
    own = np.arange(entries.size)
    negated = tuple(-frequency for frequency in np.unravel_index(own, entries.shape))
    conjugate = np.ravel_multi_index(negated, entries.shape, mode="wrap")
    copies = np.where(conjugate == own, 1, 2)
    kept = _largest(np.where(own <= conjugate, copies * np.abs(spectrum) ** 2, -1), count)
    terms = (copies * spectrum)[kept]
    pairs = Numbers.of(np.stack([terms.real, terms.imag], axis=1), format)
    return Fourier(entries.shape, n_outputs, Numbers.indices(kept), pairs)


def _wavelet_levels(n: int) -> int:
    deep = range(min(MAX_WAVELET_LEVELS, n.bit_length() - 1), 0, -1)
    return next((depth for depth in deep if depth == 1 or -n % 2**depth <= _MOST_PADDING * n), 0)


def _wavelet(entries: np.ndarray, n_outputs: int, count: int, format: str) -> Wavelet:
    wavelet = pywt.Wavelet("db4")
    levels = tuple(_wavelet_levels(n) for n in entries.shape)
    padding = [(0, -n % 2**depth) for n, depth in zip(entries.shape, levels, strict=True)]
    spectrum = np.pad(entries, padding, mode="edge")
    for axis, depth in enumerate(levels):
        bands = [spectrum]
        for _ in range(depth):
            bands[:1] = pywt.dwt(bands[0], wavelet, mode="periodization", axis=axis)
        spectrum = np.concatenate(bands, axis=axis)
    kept = _largest(np.abs(spectrum), count)
    coefficients, taps = Numbers.of(spectrum.flat[kept], format), Numbers.of(wavelet.rec_lo)
    return Wavelet(entries.shape, n_outputs, Numbers.indices(kept), coefficients, levels, taps)


def _low_rank(entries: np.ndarray, n_outputs: int, rank: int, format: str) -> LowRank:
    # The squarest way to split the axes into rows and columns stores the fewest numbers.
    rows = min(np.cumprod(entries.shape), key=lambda rows: rows + entries.size // rows)
    left, singular, right = np.linalg.svd(entries.reshape(rows, -1), full_matrices=False)
    root = np.sqrt(singular[:rank])
    factors = (Numbers.of(factor[:, :rank] * root, format) for factor in (left, right.T))
    return LowRank(n_outputs, *factors)


_TRANSFORMS = {"dct": _cosine, "dft": _fourier, "db4": _wavelet, "svd": _low_rank}
