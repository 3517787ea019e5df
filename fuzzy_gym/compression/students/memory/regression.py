"""How much of the teacher's labels a term explains, beyond what other inputs do."""

from typing import Any

import numpy as np

from fuzzy_gym.compression.students.memory.history import History

_MOST_CELLS, _ROWS_PER_SLOPE = 24, 12
_PARTITIONS, _LLOYD_ROUNDS = 3, 3
_LEAST_NEWS = 0.1  # of an input's variance
_RIDGE = 1e-7
# Extrapolating to an unseen episode can go wildly wrong. This bounds what that counts for.
_WORST = 2.0


class Regression:
    """A linear fit in each of some cells, tested on episodes that it was not fitted to.

    The cells let a term matter in one place and not in another, as a speed does for a swing-up.
    If a single cell does about as well, it is used. Errors are shares of the targets' variance.

    Args:
        remembered: Terms (steps, k) that are inputs beside the present features.
        seed: Decides the cells.
    """

    def __init__(self, history: History, remembered: np.ndarray, seed: int) -> None:
        self._weights = weights = history.weights[:, None]
        inputs = _standard(np.hstack([history.present, remembered]), weights)
        inputs = inputs[:, inputs.any(axis=0)]
        design = np.hstack([inputs, np.ones_like(weights)]) * weights
        targets = _centred(history.targets, weights) * weights
        targets /= np.linalg.norm(targets) or 1
        count = min(_MOST_CELLS, len(design) // (2 * _ROWS_PER_SLOPE * (design.shape[1] + 1)))
        partitions, rng = [np.zeros(len(design), int)], np.random.default_rng(seed)
        if count > 1 and inputs.size:
            # An input that nearly repeats others would only give those more say in the cells.
            news = np.diag(np.linalg.qr(inputs * weights, mode="r")) ** 2 / len(inputs)
            points = np.arcsinh(inputs[:, news > _LEAST_NEWS])
            partitions += [_cells(points, count, rng) for _ in range(_PARTITIONS)]
        self._fits = [
            [
                _Fit(design, targets, (cells == cell) & (history.folds != fold), tested)
                for cell in np.unique(cells)
                for fold in (0, 1)
                if (tested := (cells == cell) & (history.folds == fold)).any()
            ]
            for cells in partitions
        ]
        self.error = float(_overall([sum(fit.error for fit in own) for own in self._fits]))

    def errors_with(self, columns: np.ndarray) -> np.ndarray:
        """The error that is left if any one of the columns is a further input."""
        columns = _standard(columns, self._weights) * self._weights
        return _overall([sum(fit.errors_with(columns) for fit in own) for own in self._fits[:2]])


class _Fit:
    """Least squares on the `fitted` rows, and its error on the `tested` ones."""

    def __init__(
        self, design: np.ndarray, targets: np.ndarray, fitted: np.ndarray, tested: np.ndarray
    ) -> None:
        self._rows = np.flatnonzero(fitted), np.flatnonzero(tested)
        self._designs = known, _ = design[fitted], design[tested]
        self._ridge = _RIDGE * (1 + len(known))
        self._solver = np.linalg.solve(
            known.T.dot(known) + self._ridge * np.eye(design.shape[1]), known.T
        )
        self._misses = self._residuals(targets)
        self._unbounded = float(np.square(self._misses[1]).sum())
        self._worst = _WORST * float(np.square(targets[tested]).sum())
        self.error = min(self._unbounded, self._worst)

    def errors_with(self, columns: np.ndarray) -> np.ndarray:
        known, unseen = self._residuals(columns)
        slopes = self._misses[0].T.dot(known) / (_squares(known) + self._ridge)
        gains = slopes * (2 * self._misses[1].T.dot(unseen) - slopes * _squares(unseen))
        return np.clip(self._unbounded - gains.sum(axis=0), 0, self._worst)

    def _residuals(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        known, unseen = (values[rows] for rows in self._rows)
        slopes = self._solver.dot(known)
        return known - self._designs[0].dot(slopes), unseen - self._designs[1].dot(slopes)


def _overall(errors: list[Any]) -> np.ndarray:
    """Given the single cell's and then each partition's."""
    return np.minimum(errors[0], np.mean(errors[1:] or errors, axis=0))


def _squares(columns: np.ndarray) -> np.ndarray:
    return np.einsum("nc,nc->c", columns, columns)


def _centred(columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
    shifted, shares = columns - columns[:1], np.square(weights[:, 0])  # so a constant gives 0
    return shifted - shares.dot(shifted) / shares.sum()


def _standard(columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
    centred = _centred(columns, weights)
    spread = np.sqrt(_squares(centred * weights) / len(columns))
    return centred / np.where(spread > 0, spread, np.inf)


def _cells(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """A few rounds of k-means. scikit-learn's would take longer to import than all this runs."""
    centers = points[rng.choice(len(points), count, replace=False)]
    for _ in range(_LLOYD_ROUNDS):
        cells = np.argmin(np.square(centers).sum(axis=1) - 2 * points.dot(centers.T), axis=1)
        members = cells == np.unique(cells)[:, None]
        centers = members.dot(points) / members.sum(axis=1, keepdims=True)
    return cells
