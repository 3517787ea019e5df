"""Which trial is the answer so far, and which sizes could still beat it."""

import math

from fuzzy_gym.compression.clock import Clock
from fuzzy_gym.compression.judging import Candidate, Judge, Trial
from fuzzy_gym.compression.progress import Progress
from fuzzy_gym.runtime.errors import FuzzyGymError


class Selector:
    def __init__(
        self, judge: Judge, max_bytes: int | None, clock: Clock, progress: Progress
    ) -> None:
        self._judge, self._max_bytes, self.clock, self._progress = judge, max_bytes, clock, progress
        self._rejected: set[Trial] = set()
        self._smallest_refused = math.inf
        self.trials = judge.trials

    def must_stop(self, sooner: float = math.inf) -> bool:
        return bool(self.trials) and self.clock.is_late()

    def has_answer(self) -> bool:
        """Whether the search for the smallest has a candidate that it could stop at."""
        return self._max_bytes is None and bool(self._accepted())

    def wants(self, nbytes: int) -> bool:
        """Whether a candidate of this size could still be the answer."""
        if self._max_bytes is None:
            return all(nbytes < trial.cost for trial in self._accepted())
        if nbytes > self._max_bytes:
            self._smallest_refused = min(self._smallest_refused, nbytes)
        return nbytes <= self._max_bytes

    def choice(self) -> Trial:
        """The smallest accepted; under a byte limit, or with none accepted, the best."""
        if not self.trials:
            raise self.nothing_fits()
        if self.has_answer():
            return min(self._accepted(), key=lambda trial: (trial.cost, -trial.score))
        # Scores from few episodes are luck as much as merit, so they are marked down.
        return max(
            self._accepted() or self.trials,
            key=lambda trial: (trial.score - trial.score_error, -trial.nbytes),
        )

    def reject(self, trial: Trial) -> None:
        self._rejected.add(trial)

    def nothing_fits(self) -> FuzzyGymError:
        return FuzzyGymError(
            f"no policy of this kind fits in {self._max_bytes} bytes; the smallest would take at "
            f"least {self._smallest_refused}"
        )

    def judge(self, candidate: Candidate) -> Trial:
        trial = self._judge.judge(candidate)
        self._progress.say(str(trial))
        return trial

    def _accepted(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.accepted and trial not in self._rejected]
