"""The trials so far: which is the best, and which sizes could still beat it."""

import math

from fuzzy_gym.compression.candidates import Candidate, Trial
from fuzzy_gym.runtime.errors import FuzzyGymError

_NEGLIGIBLE_LOSS = 0.05  # as a share of the tolerance


class Leaderboard:
    """The aim is the smallest student that passes or, with `max_bytes`, the best that fits.

    Attributes:
        min_bytes: The size that a student must have, because a smaller one lost its certificate.
    """

    def __init__(self, max_bytes: int | None) -> None:
        self._max_bytes, self._smallest_refused = max_bytes, math.inf
        self._trials: dict[Candidate, Trial] = {}
        self.min_bytes = 0

    @property
    def trials(self) -> list[Trial]:
        return list(self._trials.values())

    @property
    def incumbent(self) -> Trial | None:
        """The eligible trial of least cost, which others must beat. None under a byte limit."""
        if self._max_bytes is not None:
            return None
        return min(self._eligible, key=lambda trial: (trial.cost, trial.loss), default=None)

    @property
    def matches_teacher(self) -> bool:
        """Whether a student within the byte limit is as good as the teacher."""
        losses = (trial.loss for trial in self._eligible if not trial.flaws)
        return self._max_bytes is not None and any(loss <= _NEGLIGIBLE_LOSS for loss in losses)

    def add(self, trial: Trial) -> None:
        self._trials[trial.candidate] = trial

    def require_larger_than(self, trial: Trial, growth: float) -> None:
        """The trial earned no certificate, so the next must be over `growth` times its size."""
        self.min_bytes = math.floor(growth * trial.nbytes) + 1

    def trial_of(self, candidate: Candidate) -> Trial | None:
        return self._trials.get(candidate)

    def is_eligible(self, trial: Trial) -> bool:
        """Whether it may be put forward for a certificate."""
        return trial.accepted and trial.nbytes >= self.min_bytes

    def could_win(self, nbytes: int) -> bool:
        """Whether a candidate of this size could still be chosen.

        The smallest size that was over the byte limit is remembered for `nothing_fits`.
        """
        if self._max_bytes is None:
            return (incumbent := self.incumbent) is None or nbytes < incumbent.cost
        if nbytes > self._max_bytes:
            self._smallest_refused = min(self._smallest_refused, nbytes)
        return nbytes <= self._max_bytes

    def best(self) -> Trial | None:
        """The incumbent if there is one, and otherwise the trial with the least loss."""
        return self.incumbent or min(
            self._eligible or self.trials,
            key=lambda trial: (bool(trial.flaws), trial.pessimistic_loss, trial.nbytes),
            default=None,
        )

    def nothing_fits(self) -> FuzzyGymError:
        return FuzzyGymError(
            f"no policy of this kind fits in {self._max_bytes} bytes; the smallest would take at "
            f"least {self._smallest_refused}"
        )

    @property
    def _eligible(self) -> list[Trial]:
        return [trial for trial in self._trials.values() if self.is_eligible(trial)]
