"""SOAP (Vyas et al. 2024, arXiv 2409.11321): Adam in the eigenbasis of each matrix's gradients."""

import numpy as np

_MOMENTUM, _SQUARES, _STATISTICS = 0.9, 0.98, 0.95
_STEPS_PER_STATISTIC, _STEPS_PER_BASIS = 2, 20
# An eigenbasis of more than this many dimensions costs more than it saves.
_LONGEST_SIDE = 256


class Soap:
    """Turns the gradients of one matrix into steps whose entries are about 1 in size."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._momentum, self._squares = np.zeros((2, *shape), np.float32)
        self._rows, self._columns = (_Basis(side) for side in shape)
        self._count = 0

    def step(self, gradient: np.ndarray) -> np.ndarray:
        """What to subtract, times a learning rate."""
        rows, columns, count = self._rows, self._columns, self._count
        if count % _STEPS_PER_STATISTIC == 0:
            is_due = count % _STEPS_PER_BASIS == 0 or count in (4, 10)
            rows.observe(gradient, is_due)
            columns.observe(gradient.T, is_due)
        self._count = count = count + 1
        self._momentum += (1 - _MOMENTUM) * (gradient - self._momentum)
        turned = columns.into(rows.into(gradient).T).T
        self._squares += (1 - _SQUARES) * (turned * turned - self._squares)
        step = columns.into(rows.into(self._momentum).T).T / (np.sqrt(self._squares) + 1e-8)
        # A new basis can pair a large momentum with another direction's small square.
        step = np.minimum(np.maximum(step, -3), 3)
        step *= (1 - _SQUARES**count) ** 0.5 / (1 - _MOMENTUM**count)
        return rows.back(columns.back(step.T).T)


class _Basis:
    """The eigenvectors of the running mean of `matrix @ matrix.T`."""

    def __init__(self, size: int) -> None:
        self._is_used = 1 < size <= _LONGEST_SIDE
        if self._is_used:
            self._statistics, self._vectors = np.zeros((size, size)), np.eye(size, dtype=np.float32)

    def observe(self, matrix: np.ndarray, renew: bool) -> None:
        if self._is_used:
            self._statistics *= _STATISTICS
            self._statistics += matrix.dot(matrix.T)
            if renew:
                self._vectors = np.linalg.eigh(self._statistics)[1].astype(np.float32)

    def into(self, matrix: np.ndarray) -> np.ndarray:
        return self._vectors.T.dot(matrix) if self._is_used else matrix

    def back(self, matrix: np.ndarray) -> np.ndarray:
        return self._vectors.dot(matrix) if self._is_used else matrix
