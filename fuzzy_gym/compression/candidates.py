"""Candidates, and their evaluation on selection seeds: is a certificate likely?"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fuzzy_gym.certification.acceptance import RETURN
from fuzzy_gym.certification.certificate import compare_figures
from fuzzy_gym.certification.claims import Claim
from fuzzy_gym.certification.plan import Case, TestPlan
from fuzzy_gym.certification.probes import chattering
from fuzzy_gym.certification.sequential import WorstSeen
from fuzzy_gym.compression.counterexamples import MAX_COUNTEREXAMPLES, RegressionSuite, failed_seeds
from fuzzy_gym.compression.tabulation import Tabulation
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.simulation.episodes import Episodes
from fuzzy_gym.simulation.executor import Job
from fuzzy_gym.simulation.scenario import Scenario, Seeds


class _Stage(NamedTuple):
    """A batch of episodes, and the margins that then decide, in standard errors."""

    episodes: int
    drop_below: float
    accept_above: float


# The first stages never accept, because a few episodes can hide a crash.
_STAGES = (
    _Stage(8, -4, math.inf),
    _Stage(16, -2, math.inf),
    _Stage(32, -1.5, math.inf),
    _Stage(72, -0.5, 2),
    _Stage(128, 0, 2),
    _Stage(256, 0, 1.5),
    _Stage(512, 0, 1),
)
# Steps for one candidate in one condition. Below the minimum, more episodes are too cheap to skip.
# Past the maximum, a close call is decided as it stands.
_MIN_STEPS, _MAX_STEPS = 10_000, 250_000
# A candidate needs enough margin for a certificate of about this many steps for each player.
_CERTIFICATE_STEPS, _MIN_CERTIFICATE_EPISODES = 1_000_000, 500
# Once one has that, saving a few bytes is not worth a long certificate.
_LATER_CERTIFICATE_STEPS = 400_000
# A student that is fragile or chatters gives way to one of up to this many times its size, and at
# most this many bytes larger.
_FLAW_COST, _MAX_FLAW_BYTES = 1.5, 256
# Failed episodes are counterexamples only if they are at most this share of all.
_RARE_FAILURE_RATE = 0.25
# A student is erratic if it fails at least this often, while its best fifth of the episodes are
# within the tolerance.
_ERRATIC_FAILURE_RATE, _BEST_SHARE = 0.1, 0.2


@dataclass(frozen=True, eq=False)
class Candidate:
    """A policy, and how it was made. `tabulation` is the table that it was projected from."""

    method: str
    components: int | None
    format: str
    policy: Policy
    refined: bool = False
    tabulation: Tabulation | None = None

    def __str__(self) -> str:
        size = "" if self.components is None else f" {self.components}"
        remarks = ", memory" * bool(self.policy.memory) + ", refined" * self.refined
        return f"{self.method}{size}, {self.format}{remarks}"


@dataclass(frozen=True, eq=False)
class Trial:
    """The evaluation of a candidate on the selection seeds.

    Attributes:
        mean_return: As trained.
        score: In the case where it is lowest: 0 for the best trivial policy and 1 for the teacher.
        accepted: Whether it is forecast to pass every claim, in every case.
        loss: The largest share of any claim's allowance that it used. Above 1 it fails that claim.
        loss_error: The standard error of `loss`.
        median_loss: The share of the tolerance that its median episode lost.
        flaws: For an accepted candidate, where it is less robust than the teacher or chatters.
        seen: Its worst losses, which its certificate must take into account.
        counterexamples: The few scenarios in which it did much worse than the teacher.
        is_erratic: Whether its better episodes match the teacher's while many others fail.
    """

    candidate: Candidate
    episodes: int
    mean_return: float
    score: float
    loss: float
    loss_error: float
    median_loss: float
    accepted: bool
    flaws: tuple[str, ...] = ()
    seen: WorstSeen = field(default_factory=dict)
    counterexamples: list[Scenario] = field(default_factory=list)
    is_erratic: bool = False

    @property
    def nbytes(self) -> int:
        return self.candidate.policy.nbytes

    @property
    def cost(self) -> float:
        """The bytes, marked up for flaws. The accepted trial of least cost is the incumbent."""
        marked_up = min(_FLAW_COST * self.nbytes, self.nbytes + _MAX_FLAW_BYTES)
        return marked_up if self.flaws else self.nbytes

    @property
    def pessimistic_loss(self) -> float:
        """The loss plus its standard error, since a small loss over few episodes may be luck."""
        return self.loss + self.loss_error

    def __str__(self) -> str:
        remarks = ["within tolerance"] * self.accepted + list(self.flaws)
        return (
            f"{self.candidate!s:<28}{self.nbytes:>7,} bytes   score {max(self.score, -99):6.3f} "
            f"over {self.episodes:>4} episodes   {', '.join(remarks)}"
        ).rstrip()


class _CaseResult:
    """A candidate's episodes in one condition, compared with the teacher's on the same seeds."""

    def __init__(self, case: Case, teacher: Episodes, student: Episodes) -> None:
        self.case, self.student = case, student
        self.claims = case.acceptance.claims(teacher, student)
        self.score = case.baseline.score(self.claims[RETURN].mean)
        self._failed_seeds = failed_seeds(case, teacher, student)
        self.failure_rate = len(self._failed_seeds) / len(self.claims[RETURN].gains)

    def counterexamples(self) -> list[Scenario]:
        """The scenarios of its worst failures, if failures are rare."""
        if self.failure_rate > _RARE_FAILURE_RATE:
            return []
        return self.case.student_task.scenarios(self._failed_seeds[:MAX_COUNTEREXAMPLES])


class CandidateEvaluator:
    """Plays each candidate on the same seeds as the teacher, in stages, until the result is clear.

    Args:
        is_late: Once this is true, a candidate that is still undecided is not accepted.
    """

    def __init__(self, test_plan: TestPlan, is_late: Callable[[], bool]) -> None:
        self._test_plan, self._is_late = test_plan, is_late
        seeds = Seeds("selection", test_plan.seed)
        self._seeds = [seeds.take(stage.episodes) for stage in _STAGES]
        self._teacher_batches: dict[str, list[Episodes]] = defaultdict(list)
        self.regression_suite = RegressionSuite(test_plan)
        self.trials: list[Trial] = []

    def evaluate(self, candidate: Candidate) -> Trial:
        policy = candidate.policy
        results, accepted = self._play_until_decided(policy)
        regressions = self.regression_suite.counterexamples(policy) if accepted else []
        accepted = accepted and not regressions
        worst = min(results, key=lambda result: result.score)
        gains, as_trained = worst.claims[RETURN].gains, results[0].student
        claims = [claim for result in results for claim in result.claims.values()]
        loss, loss_error = max(map(_loss, claims))
        returns = [result.claims[RETURN] for result in results]
        trial = Trial(
            candidate=candidate,
            episodes=len(gains),
            mean_return=float(as_trained.returns.mean()),
            score=worst.case.baseline.score(float(gains.mean())),
            loss=loss,
            loss_error=loss_error,
            median_loss=max(_loss_at(0.5, claim) for claim in returns),
            accepted=accepted,
            flaws=self._flaws(policy, as_trained) if accepted else (),
            seen={
                result.case.name: result.case.acceptance.worst(result.claims, result.student)
                for result in results
            },
            counterexamples=regressions
            or [scenario for result in results for scenario in result.counterexamples()],
            is_erratic=max(result.failure_rate for result in results) >= _ERRATIC_FAILURE_RATE
            and all(_loss_at(1 - _BEST_SHARE, claim) <= 1 for claim in returns),
        )
        self.trials.append(trial)
        return trial

    def _play_until_decided(self, policy: Policy) -> tuple[list[_CaseResult], bool]:
        """The result in each condition, and whether the policy was accepted in all of them."""
        undecided = self._test_plan.passable_cases
        batches: dict[str, list[Episodes]] = defaultdict(list)
        results: dict[str, _CaseResult] = {}
        for stage in range(len(_STAGES)):
            self._play_stage(policy, undecided, stage, batches)
            for case in undecided:
                teacher = Episodes.join(self._teacher_batches[case.name][: stage + 1])
                results[case.name] = _CaseResult(case, teacher, Episodes.join(batches[case.name]))
            decisions = {case.name: self._decide(results[case.name], stage) for case in undecided}
            undecided = [case for case in undecided if decisions[case.name] is None]
            if False in decisions.values() or (undecided and self._is_late()):
                return list(results.values()), False
            if not undecided:
                break
        return list(results.values()), True

    def _play_stage(
        self, policy: Policy, cases: list[Case], stage: int, batches: dict[str, list[Episodes]]
    ) -> None:
        """Append the stage's episodes to `batches`, and to the teacher's if it lacks them."""
        test_plan, seeds = self._test_plan, self._seeds[stage]
        jobs = [Job(policy, case.student_task.scenarios(seeds)) for case in cases]
        destinations = [batches[case.name] for case in cases]
        for case in cases:
            if len(self._teacher_batches[case.name]) == stage:
                jobs.append(Job(test_plan.teacher, case.task.scenarios(seeds)))
                destinations.append(self._teacher_batches[case.name])
        played = test_plan.task.executor.run_split(jobs)
        for destination, episodes in zip(destinations, played, strict=True):
            destination.append(episodes)

    def _decide(self, result: _CaseResult, stage: int) -> bool | None:
        """Whether to accept the candidate in this condition, or None to play another stage."""
        teacher, claims = result.case.baseline.teacher, result.claims.values()
        if stage and result.student.all_alike and teacher.all_alike:
            return all(claim.exact_verdict() == "pass" for claim in claims)
        is_later = any(trial.accepted for trial in self.trials)
        affordable = _LATER_CERTIFICATE_STEPS if is_later else _CERTIFICATE_STEPS
        planned = max(_MIN_CERTIFICATE_EPISODES, int(affordable / teacher.lengths.mean()))
        planned = min(planned, self._test_plan.options.max_episodes)
        margins = [claim.forecast(planned) for claim in claims]
        _, drop_below, accept_above = _STAGES[stage]
        steps, may_accept = int(result.student.lengths.sum()), accept_above < math.inf
        if any(margin < drop_below * error for margin, error in margins):
            return False
        if stage == len(_STAGES) - 1 or (may_accept and 2 * steps > _MAX_STEPS):
            return all(margin >= error for margin, error in margins)
        is_clear = may_accept and all(margin >= accept_above * error for margin, error in margins)
        return True if is_clear and steps >= _MIN_STEPS else None

    def _flaws(self, policy: Policy, played: Episodes) -> tuple[str, ...]:
        test_plan = self._test_plan
        probes = test_plan.probe(policy, "selection")
        flaws = [f"worse under {name}" for name, probe in probes.items() if probe.worse]
        if chattering(compare_figures(test_plan.as_trained.baseline.teacher, played)):
            flaws.append("chatters")
        return tuple(flaws)


def _loss(claim: Claim) -> tuple[float, float]:
    """The share of the claim's allowance that was used, and its standard error.

    A limit on a number has no allowance, so a fiftieth of its cap stands in for one.
    """
    if claim.strict:
        return float(claim.worst_loss > 0) * (1 - claim.mean / (claim.allowance or 0.01)), 0.0
    unit = claim.allowance or claim.first_cap / 50
    error = float(claim.gains.std()) / math.sqrt(len(claim.gains)) if len(claim.gains) else 0.0
    return 1 - (claim.mean + claim.chance + claim.allowance) / unit, error / unit


def _loss_at(quantile: float, claim: Claim) -> float:
    return _loss(replace(claim, gains=np.quantile(claim.gains, [quantile])))[0]
