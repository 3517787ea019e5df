"""`Certificate`: what paired episodes in one condition show, under terms fixed beforehand."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtr

from fuzzy_gym.certification.betting import share_bound
from fuzzy_gym.certification.claims import Claim, Verdict, worst_of
from fuzzy_gym.certification.limits import Limit
from fuzzy_gym.certification.terms import ENDINGS, RETURN, Terms
from fuzzy_gym.tasks.episodes import RUIN, Ending, Episodes
from fuzzy_gym.tasks.figures import FLAG

LEAST_EXACT_EPISODES = 100
# Of the error probability: for the claims that make a pass, and for each of the two printed shares.
_PASS_SHARE, _SHARE_SHARE = 0.8, 0.1
_FAIL_SHARE = 0.2
_WORST_SHOWN = 5
_SLUMP_SIGNIFICANCE = 1e-4


@dataclass(frozen=True)
class EndingCounts:
    terminated: int
    truncated: int
    diverged: int
    otherwise: int  # not as the teacher's episodes usually end


@dataclass(frozen=True)
class Endings:
    """`bound` is on how much more often the student ends otherwise than `usual`.

    It is None where the teacher ends both ways. Then `usual` is the way that pays better, and only
    the measured excess must be within the allowance.
    """

    teacher: EndingCounts
    student: EndingCounts
    usual: str
    allowance: float
    bound: float | None
    verdict: Verdict


@dataclass(frozen=True)
class LimitResult:
    """`teacher` and `student` are means of the figure or, for `max` and `min`, its extremes.

    `episodes` are those of the `played` that gave the key. `bound` is on the student's mean, or on
    its share of episodes with a breach. `reading` is "flag", "mean" or "each episode". A number's
    mean counts no episode as further past the limit than `cap`, and at most `unseen_bound` are.
    """

    text: str
    verdict: Verdict
    reading: str
    episodes: int
    played: int
    teacher: float | None
    student: float | None
    teacher_keeps_it: bool
    bound: float
    cap: float | None
    unseen_bound: float | None


@dataclass(frozen=True)
class Figure:
    """For a flag, the share of episodes that set it. For a number, its mean and its extremes."""

    is_flag: bool
    teacher: dict[str, float | None]
    student: dict[str, float | None]


@dataclass(frozen=True)
class Certificate:
    """The bounds are on the mean of the student's return less the teacher's.

    Attributes:
        verdict: Of the return, the endings and the limits together.
        cap: The lower bound counts no loss as larger. None that was seen is.
        unseen_bound: At most this share of episodes loses more than `cap`.
        much_worse: Episodes that lost more than `margin`; `much_worse_bound` bounds their share.
        teacher_slumped: The teacher did far worse here than when the terms were set.
    """

    verdict: Verdict
    return_verdict: Verdict
    exact: bool
    paired: bool
    attempt: int
    confidence: float
    tolerance: float
    scale: float
    cap: float
    margin: float
    episodes: int
    mean_difference: float
    lower_bound: float
    upper_bound: float
    unseen_bound: float
    much_worse: int
    much_worse_bound: float
    teacher_slumped: bool
    endings: Endings
    limits: list[LimitResult]
    figures: dict[str, Figure]
    worst: list[dict[str, float]]
    seeds: list[int]
    teacher_returns: list[float]
    student_returns: list[float]


@dataclass(frozen=True)
class Attempt:
    """One try at a certificate.

    Attributes:
        share: The part of 1 - confidence that it may spend.
        cases: How many conditions are tried, any of which could fail by chance.
    """

    number: int = 1
    share: float = 1.0
    cases: int = 1
    paired: bool = True


@dataclass(frozen=True)
class Evidence:
    """Paired episodes so far. It may be asked for its verdict after every batch."""

    terms: Terms
    teacher: Episodes
    student: Episodes
    attempt: Attempt = Attempt()
    seen: Mapping[str, float] | None = None

    @cached_property
    def claims(self) -> dict[str, Claim]:
        return self.terms.claims(self.teacher, self.student, self.seen)

    @cached_property
    def exact(self) -> bool:
        is_enough = self.attempt.paired and len(self.teacher) >= LEAST_EXACT_EPISODES
        is_alike = is_enough and self.teacher.all_alike and self.student.all_alike
        return is_alike and all(one.seen <= abs(one.mean) * 1.001 for one in self.claims.values())

    @cached_property
    def verdict(self) -> Verdict:
        verdict = worst_of(list(self._verdicts.values()))
        return "inconclusive" if verdict == "pass" and self._teacher_slumped else verdict

    def is_hopeless(self, episodes: int) -> bool:
        """Whether that many episodes are unlikely to bring a pass."""
        outlooks = (claim.outlook(episodes) for claim in self.claims.values())
        return any(lead + 1.5 * error < 0 for lead, error in outlooks)

    def certificate(self) -> Certificate:
        terms, claim, delta = self.terms, self.claims[RETURN], self._delta
        much_worse = claim.gains < -terms.margin
        seeds = self.teacher.seeds.tolist()
        ours, theirs = self.student.returns.tolist(), self.teacher.returns.tolist()
        return Certificate(
            verdict=self.verdict,
            return_verdict=self._verdicts[RETURN],
            exact=self.exact,
            paired=self.attempt.paired,
            attempt=self.attempt.number,
            confidence=terms.criteria.confidence,
            tolerance=terms.tolerance,
            scale=terms.baseline.scale,
            cap=claim.cap,
            margin=terms.margin,
            episodes=len(seeds),
            mean_difference=claim.mean,
            lower_bound=self._lower_bound(claim),
            upper_bound=claim.mean if self.exact else claim.upper_bound(self._fail_delta),
            unseen_bound=claim.unseen_bound(_SHARE_SHARE * delta),
            much_worse=int(much_worse.sum()),
            much_worse_bound=share_bound(much_worse, _SHARE_SHARE * delta),
            teacher_slumped=self._teacher_slumped,
            endings=self._endings(),
            limits=[self._limit(limit) for limit in terms.limits],
            figures=compare_figures(self.teacher, self.student),
            worst=[
                {"seed": seeds[i], "teacher": theirs[i], "student": ours[i]}
                for i in np.argsort(claim.gains, kind="stable")[:_WORST_SHOWN]
            ],
            seeds=seeds,
            teacher_returns=theirs,
            student_returns=ours,
        )

    @property
    def _delta(self) -> float:
        return (1 - self.terms.criteria.confidence) * self.attempt.share

    @property
    def _fail_delta(self) -> float:
        return _FAIL_SHARE * self._delta / (len(self.claims) * self.attempt.cases)

    @cached_property
    def _verdicts(self) -> dict[str, Verdict]:
        deltas = _PASS_SHARE * self._delta, self._fail_delta
        return {
            name: claim.exact_verdict() if self._is_exact(claim) else claim.verdict(*deltas)
            for name, claim in self.claims.items()
        }

    def _lower_bound(self, claim: Claim) -> float:
        return claim.mean if self._is_exact(claim) else claim.lower_bound(_PASS_SHARE * self._delta)

    def _is_exact(self, claim: Claim) -> bool:
        """Episodes that are all alike may hide a rare accident, which is what a limit counts."""
        return self.exact and (claim is self.claims[ENDINGS] or not claim.bounded)

    @cached_property
    def _teacher_slumped(self) -> bool:
        """A teacher with a wound-up integrator, or a worn rig, would make any student look good."""
        before, now = self.terms.baseline.teacher.returns, self.teacher.returns
        if np.median(before) - np.median(now) <= self.terms.tolerance:
            return False
        ranked, m, n = np.sort(before), len(before), len(now)
        wins = (np.searchsorted(ranked, now) + np.searchsorted(ranked, now, "right")).sum() / 2
        deviation = np.sqrt(m * n * (m + n + 1) / 12)  # Mann and Whitney's
        return bool(ndtr((wins - m * n / 2) / deviation) < _SLUMP_SIGNIFICANCE)

    def _endings(self) -> Endings:
        sides = (count_endings(self.terms, played) for played in (self.teacher, self.student))
        teacher, student = sides
        claim, usual = self.claims[ENDINGS], self.terms.habit.usual
        bound = 0.0 - self._lower_bound(claim) if claim.needs_proof else None
        return Endings(teacher, student, usual, claim.allowance, bound, self._verdicts[ENDINGS])

    def _limit(self, limit: Limit) -> LimitResult:
        terms, claim = self.terms, self.claims[limit.text]
        kind = terms.kind(limit, self.student)
        extreme = np.max if limit.at_most else np.min
        teacher, student = (
            _finite(extreme if limit.in_each_episode else np.mean, limit.figures(played, kind))
            for played in (self.teacher, self.student)
        )
        reading = "flag" if limit.counts_as_flag(kind) else "mean"
        return LimitResult(
            text=limit.text,
            verdict=self._verdicts[limit.text],
            reading="each episode" if limit.in_each_episode else reading,
            episodes=len(claim.gains),
            played=len(self.student),
            teacher=teacher,
            student=student,
            teacher_keeps_it=terms.limit_claim(limit, self.teacher).exact_verdict() == "pass",
            bound=limit.figure_at(claim, self._lower_bound(claim)),
            cap=None if claim.bounded else claim.cap,
            unseen_bound=None if claim.bounded else claim.unseen_bound(_SHARE_SHARE * self._delta),
        )


def count_endings(terms: Terms, played: Episodes) -> EndingCounts:
    terminated, diverged = (
        int(np.sum(played.endings == own)) for own in (Ending.TERMINATED, Ending.DIVERGED)
    )
    otherwise = int(terms.habit.broken_by(played).sum())
    return EndingCounts(terminated, len(played) - terminated - diverged, diverged, otherwise)


def compare_figures(teacher: Episodes, student: Episodes) -> dict[str, Figure]:
    """Every key that either side gave."""
    figures = {}
    for key in teacher.figures.table | student.figures.table:
        is_flag = teacher.figures.kind(key) == student.figures.kind(key) == FLAG
        figures[key] = Figure(is_flag, *(describe(own, key, is_flag) for own in (teacher, student)))
    return figures


def describe(played: Episodes, key: str, is_flag: bool) -> dict[str, float | None]:
    if is_flag:
        return {"mean": float(np.nan_to_num(played.figures.values(key, "max")).mean())}
    across: dict[str, Any] = {"mean": np.mean, "max": np.max, "min": np.min, "last": np.mean}
    return {name: _finite(own, played.figures.values(key, name)) for name, own in across.items()}


def _finite(reduce: Callable[..., Any], values: np.ndarray) -> float | None:
    """Over the episodes that have a value, with 1e30 for infinity, which JSON lacks."""
    present = values[~np.isnan(values)].clip(RUIN, -RUIN)
    return float(reduce(present)) if len(present) else None
