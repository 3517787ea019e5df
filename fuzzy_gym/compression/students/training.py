"""The one trainer for rules and networks: fitting, and rounding while the fit goes on."""

from typing import TypeVar

import numpy as np

from fuzzy_gym.compression.dataset import Examples
from fuzzy_gym.compression.students.model import Matrices, Model
from fuzzy_gym.compression.students.soap import Soap
from fuzzy_gym.runtime.policy import Policy

M = TypeVar("M", bound=Model)

_BATCH, _SAMPLE = 256, 4096
_STEPS_PER_NUMBER, _LEAST_STEPS, _MOST_STEPS = 3, 300, 4000
# For a model of so many numbers. They fall with the fourth root of its size.
_RATE, _ROUNDING_RATE, _USUAL_NUMBERS = 0.03, 0.007, 1500
_WARM_UP_STEPS = 10
# The shares of the numbers that are fixed after each stage of rounding, for many and for few.
_STAGES, _FEW_STAGES, _FEW_NUMBERS = 1 - np.linspace(7 / 8, 0, 8) ** 2, (0.4, 0.75, 1), 150


class Trainer:
    """Fits models to examples. Its effort depends on a model's size alone.

    `early_share` of the weight goes to states in proportion to 1 / time. Some tasks are decided by
    their first few actions, and others by holding a state precisely.
    """

    def __init__(
        self, examples: Examples, rng: np.random.Generator, early_share: float = 0.15
    ) -> None:
        self.examples, self.rng, self._early_share = examples, rng, early_share
        self.points, self.targets = self._columns(examples.draw(_SAMPLE, early_share, rng))

    def losses(self, model: Model) -> np.ndarray:
        """At each of `points`, a sample that stays the same."""
        return self.examples.loss(model.run(self.points)[0], self.targets)[0]

    def fit(self, model: M, boldness: float = 1.0) -> M:
        """Never worse on the sample than the model that it was given."""
        model = model.within(self.examples.frame)
        fitted = self._descend(model, self._steps(model), boldness * model.boldness * _RATE)
        return fitted if self.losses(fitted).mean() <= self.losses(model).mean() else model

    def round(self, model: Model, format: str) -> Policy:
        """Fix the coarsest numbers first, and train the others to make up for what they lose."""
        rounding = model.rounding(format)
        model = model.holding(rounding.start)
        if any(own.any() for own in rounding.coarseness):
            stages = _STAGES if model.n_numbers > _FEW_NUMBERS else _FEW_STAGES
            free = [np.ones(matrix.shape, bool) for matrix in model.matrices]
            for share in stages:
                nearest = rounding.nearest(model.matrices)
                for i, coarseness in enumerate(rounding.coarseness):
                    fixed = free[i] & _largest(coarseness, share)
                    model.matrices[i][fixed], free[i][fixed] = nearest[i][fixed], False
                steps = self._steps(model) // (2 * len(stages))
                model = self._descend(model, steps, _ROUNDING_RATE, free)
        return rounding.policy(model.matrices)

    def _descend(self, model: M, steps: int, rate: float, free: Matrices | None = None) -> M:
        model = model.holding(model.matrices)
        rate *= (_USUAL_NUMBERS / model.n_numbers) ** 0.25
        optimisers = [Soap(matrix.shape) for matrix in model.matrices]
        batches = self.examples.draw(steps * _BATCH, self._early_share, self.rng)
        for step, rows in enumerate(batches.reshape(steps, _BATCH)):
            points, targets = self._columns(rows)
            outputs, backward = model.run(points)
            gradients = backward(self.examples.loss(outputs, targets)[1] / _BATCH)
            now = rate * min(1, (step + 1) / _WARM_UP_STEPS, 1.5 * (1 - step / steps))
            for i, (matrix, gradient) in enumerate(zip(model.matrices, gradients, strict=True)):
                gradient += model.decay * matrix
                if free is None:
                    matrix -= now * optimisers[i].step(gradient)
                elif free[i].any():
                    matrix -= now * optimisers[i].step(gradient * free[i]) * free[i]
        return model

    def _columns(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points, targets = self.examples.points, self.examples.targets
        return points.take(rows, 0).T.copy(), targets.take(rows, 0).T.copy()

    @staticmethod
    def _steps(model: Model) -> int:
        return min(_LEAST_STEPS + _STEPS_PER_NUMBER * model.n_numbers, _MOST_STEPS)


def _largest(values: np.ndarray, share: float) -> np.ndarray:
    """Flags for that share of the positive values. Of equal ones, whole columns come first."""
    order = np.argsort(-values.T, axis=None, kind="stable")
    flags = np.zeros(values.size, bool)
    flags[order[: int(np.ceil(share * np.count_nonzero(values)))]] = True
    return flags.reshape(values.T.shape).T
