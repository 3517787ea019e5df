"""The standings: which trial is the answer so far, and which sizes could still beat it."""

import math

from fuzzy_gym.compression.candidates import Candidate, Trial
from fuzzy_gym.runtime.errors import FuzzyGymError

_NO_LOSS = 0.05  # of the tolerance


class Leaderboard:
    """With `max_bytes` the aim is the best that fits, and otherwise the smallest that passes."""

    def __init__(self, max_bytes: int | None) -> None:
        self._max_bytes, self._smallest_refused = max_bytes, math.inf
        self._trials: dict[Candidate, Trial] = {}
        self.least_bytes = 0  # what a student must have, since a smaller one was rejected

    @property
    def trials(self) -> list[Trial]:
        return list(self._trials.values())

    @property
    def answer(self) -> Trial | None:
        """What the search for the smallest could stop at."""
        if self._max_bytes is not None:
            return None
        return min(self._standing, key=lambda trial: (trial.cost, trial.loss), default=None)

    @property
    def is_matched(self) -> bool:
        """Whether the search for the best has one as good as the teacher."""
        flawless = (trial for trial in self._standing if not trial.flaws)
        return self._max_bytes is not None and any(own.loss <= _NO_LOSS for own in flawless)

    def add(self, trial: Trial) -> None:
        self._trials[trial.candidate] = trial

    def reject(self, trial: Trial, growth: float) -> None:
        """It earned no certificate, so the next must be over `growth` times its size."""
        self.least_bytes = math.floor(growth * trial.nbytes) + 1

    def trial_of(self, candidate: Candidate) -> Trial | None:
        return self._trials.get(candidate)

    def stands(self, trial: Trial) -> bool:
        return trial.accepted and trial.nbytes >= self.least_bytes

    def wants(self, nbytes: int) -> bool:
        """Whether a candidate of this size could still be the choice."""
        if self._max_bytes is None:
            return (answer := self.answer) is None or nbytes < answer.cost
        if nbytes > self._max_bytes:
            self._smallest_refused = min(self._smallest_refused, nbytes)
        return nbytes <= self._max_bytes

    def choice(self) -> Trial | None:
        """The answer; under a byte limit, or with none accepted, the best."""
        return self.answer or min(
            self._standing or self.trials,
            key=lambda trial: (bool(trial.flaws), trial.cautious_loss, trial.nbytes),
            default=None,
        )

    def nothing_fits(self) -> FuzzyGymError:
        return FuzzyGymError(
            f"no policy of this kind fits in {self._max_bytes} bytes; the smallest would take at "
            f"least {self._smallest_refused}"
        )

    @property
    def _standing(self) -> list[Trial]:
        return [trial for trial in self._trials.values() if self.stands(trial)]
