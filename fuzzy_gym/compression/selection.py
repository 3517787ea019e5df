"""Judging candidates on selection seeds: is this one likely to earn a certificate?"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fuzzy_gym.compression.baseline import Baseline
from fuzzy_gym.compression.options import Request
from fuzzy_gym.compression.students.tables.tabulation import Tabulation
from fuzzy_gym.compression.workers import Workers
from fuzzy_gym.runtime.errors import FuzzyGymError
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.tasks.seeds import Seeds

# Each stage: its episodes, and the leads over the bar, in standard errors, below which a candidate
# is dropped and from which it is accepted. None is accepted early: few episodes can hide a crash.
_STAGES = ((16, -2, math.inf), (32, -1.5, math.inf), (80, -0.5, 2), (128, 0, 2), (256, 0, 1))
# About how many standard errors a certificate's bound lies below the mean.
_CERTIFICATE_WIDTH = 4.0
# Even with no spread it lies about this many caps, divided by its episodes, below.
_LEAST_CERTIFICATE_WIDTH = 7
# In a slow environment a close call is dropped: a larger candidate will be a clearer one.
_CLOSE_CALL_SHARE_OF_TIME = 0.02


@dataclass(frozen=True, eq=False)
class Candidate:
    method: str
    components: int | None
    format: str
    policy: Policy
    refined: bool = False
    tabulation: Tabulation | None = None

    def __str__(self) -> str:
        size = "" if self.components is None else f" {self.components}"
        return f"{self.method}{size}, {self.format}" + ", refined" * self.refined


@dataclass(frozen=True, eq=False)
class Trial:
    candidate: Candidate
    episodes: int
    mean_return: float
    score: float
    score_error: float
    accepted: bool

    @property
    def nbytes(self) -> int:
        return self.candidate.policy.nbytes


class Selector:
    """Plays every candidate on the same seeds as the teacher, and knows the best so far."""

    def __init__(
        self,
        workers: Workers,
        baseline: Baseline,
        request: Request,
        deadline: float,
        progress: Callable[[str], None],
    ) -> None:
        self._workers, self._baseline, self._progress = workers, baseline, progress
        self._terms, self._max_bytes = baseline.terms(request.criteria), request.max_bytes
        seeds = Seeds("selection", request.seed)
        self._seeds = [seeds.take(count) for count, *_ in _STAGES]
        self._teacher_returns: list[np.ndarray] = []
        self._rejected: set[Trial] = set()
        self._smallest_refused = math.inf
        self._time_per_candidate = _CLOSE_CALL_SHARE_OF_TIME * request.criteria.time_limit
        self.deadline = deadline
        self.trials: list[Trial] = []
        self.stopped_early = False

    def must_stop(self, sooner: float = math.inf) -> bool:
        """Ask before starting more work. Time runs out only once there is something to keep."""
        is_late = bool(self.trials) and time.time() >= min(self.deadline, sooner)
        self.stopped_early |= is_late
        return is_late

    def has_answer(self) -> bool:
        """Whether the search for the smallest has a candidate that it could stop at."""
        return self._max_bytes is None and bool(self._accepted())

    def wants(self, nbytes: int) -> bool:
        """Whether a candidate of this size could still be the answer."""
        if self._max_bytes is None:
            return all(nbytes < trial.nbytes for trial in self._accepted())
        if nbytes > self._max_bytes:
            self._smallest_refused = min(self._smallest_refused, nbytes)
        return nbytes <= self._max_bytes

    def choice(self) -> Trial:
        """The smallest accepted; under a byte limit, or with none accepted, the best."""
        if not self.trials:
            raise self.nothing_fits()
        if self.has_answer():
            return min(self._accepted(), key=lambda trial: (trial.nbytes, -trial.score))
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
        """Play until the case is clear, and remember the result."""
        returns = differences = np.empty(0)
        give_up = time.time() + self._time_per_candidate
        for stage, (_, to_drop, to_accept) in enumerate(_STAGES):
            seeds = self._seeds[stage]
            if stage == len(self._teacher_returns):
                self._teacher_returns.append(self._workers.play(None, seeds).returns)
            played = self._workers.play(candidate.policy, seeds)
            returns = np.append(returns, played.returns)
            differences = np.append(differences, played.returns - self._teacher_returns[stage])
            if stage == 0 and played.all_alike and self._baseline.teacher.all_alike:
                accepted = differences[0] >= -self._terms.tolerance
                break
            lead, error = self._lead(differences)
            accepted = to_accept < math.inf and lead >= to_accept * error
            if accepted or lead < to_drop * error:
                break
            if self.must_stop(give_up if to_accept < math.inf else math.inf):
                break
        score = self._baseline.score(float(differences.mean()))
        error = float(differences.std() / math.sqrt(len(returns)) / self._baseline.gap)
        trial = Trial(candidate, len(returns), float(returns.mean()), score, error, bool(accepted))
        self.trials.append(trial)
        self._progress(
            f"{candidate!s:<28}{trial.nbytes:>7,} bytes   score {score:6.3f} "
            f"over {trial.episodes:>3} episodes" + "   within tolerance" * trial.accepted
        )
        return trial

    def _accepted(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.accepted and trial not in self._rejected]

    def _lead(self, differences: np.ndarray) -> tuple[float, float]:
        """How far the mean is above what a certificate would need, and its standard error."""
        terms = self._terms
        capped = np.maximum(differences, -terms.cap)
        needed = _CERTIFICATE_WIDTH * capped.std() / math.sqrt(terms.max_episodes)
        least = _LEAST_CERTIFICATE_WIDTH * terms.cap / terms.max_episodes
        needed = max(needed, min(terms.tolerance / 2, least))
        return float(capped.mean() + terms.tolerance - needed), capped.std() / len(capped) ** 0.5
