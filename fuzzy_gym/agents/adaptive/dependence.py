"""Whether some columns tell anything about others, where rows are steps in the order of time.

Successive steps are alike, so none of these takes its rows to be independent.
"""

import numpy as np

MOST_DEVIATIONS = 3.0
_RIDGE = 1e-4
# Columns explain a target if they account for this share of its variance, and for this many times
# what they do when they are moved along the steps by any of several distances.
_LEAST_SHARE, _ODDS, _SHIFTS = 0.01, 3.0, (0.17, 0.31, 0.46, 0.58, 0.73, 0.86)
_BEYOND_DOUBT = 0.9  # a share so large that no shifted copy need be beaten
_NEGLIGIBLE_SHARE = 5e-4
_BLOCK = 8  # successive rows, which count as one piece of evidence


def standard(columns: np.ndarray) -> np.ndarray:
    """With outliers drawn in, so that a few collisions do not decide every fit."""
    for _ in range(2):
        centred = columns - columns[0] - (columns - columns[0]).mean(axis=0)
        scaled = centred / (centred.std(axis=0) + 1e-300)
        columns = scaled.clip(-MOST_DEVIATIONS, MOST_DEVIATIONS)
    return scaled


def residuals(design: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """What least squares leaves."""
    gram = design.T @ design + _RIDGE * len(design) * np.eye(design.shape[1])
    return targets - design @ np.linalg.solve(gram, design.T @ targets)


def explained(causes: np.ndarray, misses: np.ndarray, least: float = _LEAST_SHARE) -> np.ndarray:
    """Flags for the columns of `misses` that `causes` clearly explain.

    The shifted copies keep the causes' drift and the misses' bursts, and lose only their relation.
    """
    shares = []
    for shift in (0.0, *_SHIFTS):
        design = np.roll(causes, round(shift * len(causes)), axis=0)
        shares.append(np.square(misses - residuals(design, misses)).mean(axis=0))
    return shares[0] > np.clip(_ODDS * np.max(shares[1:], axis=0), least, _BEYOND_DOUBT)


def evidence(probes: np.ndarray, misses: np.ndarray) -> float:
    """The strongest correlation of a probe with a column of `misses`, in standard errors.

    `misses` are what is left of standardised targets. A negligible effect counts for nothing.
    """
    sums = _blocks(probes).mT @ _blocks(misses)
    total, squares = sums.sum(axis=0), np.square(probes).sum(axis=0)
    counts = total**2 > _NEGLIGIBLE_SHARE * len(probes) * squares[:, None]
    return np.max(np.abs(total[counts]) / np.linalg.norm(sums, axis=0)[counts], initial=0)


def occasions(misses: np.ndarray) -> np.ndarray:
    """For each column, the number of blocks that its squares are in effect spread over."""
    energies = np.square(_blocks(misses)).sum(axis=1)
    return energies.sum(axis=0) ** 2 / (np.square(energies).sum(axis=0) + 1e-300)


def _blocks(columns: np.ndarray) -> np.ndarray:
    filled = np.pad(columns, ((0, -len(columns) % _BLOCK), (0, 0)))
    return filled.reshape(-1, _BLOCK, columns.shape[1])
