"""Whether a student's return is within a tolerance of its teacher's, with stated confidence."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import logsumexp

from fuzzy_gym.compression.bounds import share_upper_bound
from fuzzy_gym.tasks.episodes import Episodes

BATCH = 100
_BETS = np.array([1, 0.9, 0.7, 0.5, 0.3, 0.15, 0.07, 0.03])[:, None]
_WORST_SHOWN = 5


def lower_confidence_bound(differences: np.ndarray, cap: float, delta: float) -> float:
    """A bound on the mean of max(D, -cap) that fails with probability at most `delta`.

    It rejects every mean against which a mixture of bets would have multiplied its stake by
    1 / delta. By Ville's inequality it holds at whatever sample size one chooses to stop.
    """
    shifted = np.maximum(np.asarray(differences, dtype=np.float64) / cap, -1) + 1

    def log_excess_wealth(log_mean: float) -> float:
        with np.errstate(divide="ignore"):
            growth = np.log(1 - _BETS + _BETS * shifted * math.exp(-log_mean)).sum(axis=1)
        return float(logsumexp(growth)) - math.log(len(_BETS) / delta)

    lowest = -40.0
    if not shifted.any() or log_excess_wealth(lowest) < 0:
        return -cap
    return cap * (math.exp(brentq(log_excess_wealth, lowest, math.log(shifted.mean()))) - 1)


@dataclass(frozen=True)
class Terms:
    """Fixed before the first episode is played. Returns are in the task's own units."""

    tolerance: float
    cap: float
    confidence: float = 0.95
    max_episodes: int = 2000
    attempt: int = 1
    share: float = 1.0  # the part of 1 - confidence that this attempt may spend

    @property
    def margin(self) -> float:
        """An episode is much worse when it loses more than this."""
        return self.cap / 4


@dataclass(frozen=True)
class Certificate:
    verdict: str
    exact: bool
    attempt: int
    confidence: float
    tolerance: float
    cap: float
    margin: float
    episodes: int
    mean_difference: float
    lower_bound: float
    upper_bound: float
    much_worse: int
    much_worse_bound: float
    worst: list[dict[str, float]]
    seeds: list[int]
    teacher_returns: list[float]
    student_returns: list[float]

    def sentences(self) -> list[str]:
        teacher, student = np.mean(self.teacher_returns), np.mean(self.student_returns)
        allowed = f"the tolerance is {self.tolerance:.4g}"
        if self.exact:
            return [
                f"{self.verdict.upper()}: the student returns {student:.5g} and the teacher "
                f"{teacher:.5g}; {allowed}.",
                f"The task played out the same on all {self.episodes} seeds, so this comparison "
                "is exact, and it covers that one start only.",
            ]
        claim = {
            "pass": f"is at least {self.lower_bound:+.4g}",
            "fail": f"is at most {self.upper_bound:+.4g}",
            "inconclusive": f"lies between {self.lower_bound:+.4g} and {self.upper_bound:+.4g}",
        }[self.verdict]
        capped = {"pass": "losses", "fail": "gains"}.get(self.verdict, "losses and gains")
        worst = ", ".join(
            f"{one['seed']} ({one['student']:.4g} against {one['teacher']:.4g})"
            for one in self.worst
        )
        return [
            f"{self.verdict.upper()}: with {100 * self.confidence:g}% confidence the student's "
            f"mean return less the teacher's {claim}, with {capped} capped at {self.cap:.4g} an "
            f"episode; {allowed}.",
            f"Over {self.episodes} paired episodes on fresh seeds the student averaged "
            f"{student:.5g} and the teacher {teacher:.5g}.",
            f"The student lost more than {self.margin:.4g} in {self.much_worse} of them; the true "
            f"share of such episodes is at most {self.much_worse_bound:.1%}.",
            f"Worst seeds: {worst}.",
        ]


def judge(teacher: Episodes, student: Episodes, terms: Terms) -> Certificate:
    """The certificate that these paired episodes support.

    Of the error probability, half goes to the lower bound and a quarter each to the upper bound
    and the share of much worse episodes. That share needs a fixed sample size, so its quarter is
    divided among all the sizes at which `certify` may stop.
    """
    differences = student.returns - teacher.returns
    n, delta = len(differences), (1 - terms.confidence) * terms.share
    much_worse = int(np.sum(differences < -terms.margin))
    exact = n >= BATCH and teacher.all_alike and student.all_alike
    if exact:
        lower = upper = float(differences[0])
        share = much_worse / n
    else:
        lower = lower_confidence_bound(differences, terms.cap, delta / 2)
        upper = -lower_confidence_bound(-differences, terms.cap, delta / 4)
        share = share_upper_bound(much_worse, n, delta / 4 / math.ceil(terms.max_episodes / BATCH))
    if upper < -terms.tolerance:  # first: capping can hide ruinous losses from the lower bound
        verdict = "fail"
    else:
        verdict = "pass" if lower >= -terms.tolerance else "inconclusive"
    seeds, ours, theirs = teacher.seeds.tolist(), student.returns.tolist(), teacher.returns.tolist()
    return Certificate(
        verdict=verdict,
        exact=exact,
        attempt=terms.attempt,
        confidence=terms.confidence,
        tolerance=terms.tolerance,
        cap=terms.cap,
        margin=terms.margin,
        episodes=n,
        mean_difference=float(differences.mean()),
        lower_bound=lower,
        upper_bound=upper,
        much_worse=much_worse,
        much_worse_bound=float(share),
        worst=[
            {"seed": seeds[i], "teacher": theirs[i], "student": ours[i]}
            for i in np.argsort(differences, kind="stable")[:_WORST_SHOWN]
        ],
        seeds=seeds,
        teacher_returns=theirs,
        student_returns=ours,
    )


def certify(
    play_pairs: Callable[[int], tuple[Episodes, Episodes]],
    terms: Terms,
    deadline: float = math.inf,
) -> Certificate:
    """Play batches until there is a verdict, or episodes or time (`time.time()`) run out.

    `play_pairs(n)` plays the teacher and the student on the same n seeds, new at every call.
    """
    batches: list[tuple[Episodes, Episodes]] = []
    played = 0
    while True:
        batches.append(play_pairs(min(BATCH, terms.max_episodes - played)))
        teacher, student = (Episodes.join(side) for side in zip(*batches, strict=True))
        certificate, played = judge(teacher, student, terms), len(teacher.seeds)
        # A task that looks deterministic may only have rare accidents, so it is played out.
        decided = certificate.verdict != "inconclusive" and not certificate.exact
        if decided or played >= terms.max_episodes or time.time() >= deadline:
            return certificate
