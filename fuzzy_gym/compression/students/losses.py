"""How far a student's standardised outputs are from the teacher's labels."""

from typing import Protocol

import numpy as np

from fuzzy_gym.runtime.heads import Continuous, Scores, SeparateScores

# Errors count as their squares up to about this many times their mean, and then as their lengths.
_BREADTH, _NO_ERROR = 2.0, 0.01
# A squashed teacher never quite reaches a bound. This near, as a share of the range, it means to.
_AT_BOUND, _MOST_MARGIN = 0.025, 0.1
_SHARPNESS = 4.0  # outputs of about 1 make a clear choice
_LEAST_IMPORTANCE, _MOST_IMPORTANCE = 0.3, 3.0
_FORBIDDEN, _ALLOWED, _BEST = -1, 0, 1


class Loss(Protocol):
    """The head's outputs are `middle + spread * outputs`."""

    middle: np.ndarray
    spread: np.ndarray

    def targets(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A row to learn from for each row of labels, and how much that state matters."""

    def __call__(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For a column a state: each one's loss, and which way it rises in the outputs."""


def loss_for(head: Continuous | Scores | SeparateScores, labels: np.ndarray) -> Loss:
    """`labels` is from the teacher's own episodes."""
    return Distance(head, labels) if isinstance(head, Continuous) else Choices(head, labels)


class Distance:
    """A pseudo-Huber loss as wide as the usual error, so that a teacher's jumps blur nothing.

    Overshooting a bound at which the teacher sits costs nothing: the action is clipped.
    """

    def __init__(self, head: Continuous, labels: np.ndarray) -> None:
        self._head, outputs = head, head.to_outputs(labels.astype(np.float64))
        deviations = outputs.std(axis=0)
        usual = np.sqrt(np.mean(deviations**2)) or np.abs(outputs).max() or 1.0
        self.middle, self.spread = outputs.mean(axis=0), np.full(len(deviations), usual)
        if not head.scaled:  # no bounds say how the dimensions compare
            self.spread *= 2.0 ** np.trunc(np.log2(np.where(deviations, deviations / usual, 1)))
        limits = ((head.limits - self.middle) / self.spread).astype(np.float32)[..., None]
        self._low, self._high = limits
        self._margin = np.minimum(_AT_BOUND * (self._high - self._low), _MOST_MARGIN)

    def targets(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        outputs = self._head.to_outputs(labels.astype(np.float64))
        return ((outputs - self.middle) / self.spread).astype(np.float32), np.ones(len(labels))

    def __call__(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        low, high, errors = self._low, self._high, outputs - targets
        errors *= ((outputs <= high) | (targets < high - self._margin)) & (
            (outputs >= low) | (targets > low + self._margin)
        )
        squares, gain = np.einsum("on,on->n", errors, errors) / len(errors), 1 + _BREADTH**2
        width = _BREADTH * float(np.sqrt(squares).mean()) + _NO_ERROR
        losses = np.sqrt((squares + width**2) / gain)
        return losses, errors / (len(errors) * losses)


class Choices:
    """Cross-entropy with the teacher's choice in each dimension, among the allowed values.

    As in VIPER (arXiv 1805.08328), a state counts for more where the choice matters more.
    """

    def __init__(self, head: Scores | SeparateScores, labels: np.ndarray) -> None:
        counts = np.array(head.counts)
        self._exists = np.arange(counts.max()) < counts[:, None]  # (dimensions, most values)
        self._scored = self._exists & (np.arange(counts.max()) > 0)
        self.middle, self.spread = np.zeros(head.n_outputs), np.full(head.n_outputs, _SHARPNESS)
        self._usual_lead = self._leads(self._scores(labels)).mean() or 1.0

    def targets(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores = self._scores(labels)
        marks = np.where(scores > -np.inf, _ALLOWED, _FORBIDDEN).astype(np.int8)
        np.put_along_axis(marks, scores.argmax(axis=2)[..., None], _BEST, axis=2)
        importance = self._leads(scores) / self._usual_lead
        rows = marks.reshape(len(marks), self._exists.size)
        return rows, importance.clip(_LEAST_IMPORTANCE, _MOST_IMPORTANCE)

    def __call__(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        marks = targets.reshape(*self._exists.shape, -1)
        logits, is_best = np.zeros(marks.shape, outputs.dtype), marks == _BEST
        logits[self._scored] = _SHARPNESS * outputs
        logits[marks == _FORBIDDEN] = -1e30
        logits -= logits.max(axis=1, keepdims=True)
        chances = np.exp(np.maximum(logits, -30))  # smaller ones would be slow subnormals
        totals = chances.sum(axis=1)
        losses = (np.log(totals) - (logits * is_best).sum(axis=1)).mean(axis=0)
        gradient = (chances / totals[:, None] - is_best)[self._scored]
        return losses, gradient * (_SHARPNESS / len(marks))

    def _scores(self, labels: np.ndarray) -> np.ndarray:
        scores = np.full((len(labels), *self._exists.shape), -np.inf, labels.dtype)
        scores[:, self._exists] = labels
        return scores

    @staticmethod
    def _leads(scores: np.ndarray) -> np.ndarray:
        worst = scores.min(axis=2, where=scores > -np.inf, initial=np.inf)
        return (scores.max(axis=2) - worst).clip(0, 1e30).mean(axis=1, dtype=np.float64)
