"""Judging candidates on selection seeds: is this one likely to earn a certificate?"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fuzzy_gym.certification.acceptance import RETURN
from fuzzy_gym.certification.certificate import compare_figures
from fuzzy_gym.certification.claims import Claim
from fuzzy_gym.certification.plan import Case, TestPlan
from fuzzy_gym.certification.robustness import chattering
from fuzzy_gym.certification.sequential import Seen
from fuzzy_gym.compression.counterexamples import MAX_COUNTEREXAMPLES, RegressionSuite, failed_seeds
from fuzzy_gym.compression.students.tables.tabulation import Tabulation
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.simulation.episodes import Episodes
from fuzzy_gym.simulation.executor import Job
from fuzzy_gym.simulation.scenario import Scenario
from fuzzy_gym.simulation.seeds import Seeds


class _Stage(NamedTuple):
    """More episodes, and the leads over the bar, in standard errors, that then decide."""

    episodes: int
    to_drop: float
    to_accept: float


# None is accepted early: few episodes can hide a crash.
_STAGES = (
    _Stage(8, -4, math.inf),
    _Stage(16, -2, math.inf),
    _Stage(32, -1.5, math.inf),
    _Stage(72, -0.5, 2),
    _Stage(128, 0, 2),
    _Stage(256, 0, 1.5),
    _Stage(512, 0, 1),
)
# Steps for one candidate in one condition. Below the first, more episodes are too cheap to go
# without; past the second, a close call is decided as it stands.
_LEAST_STEPS, _MOST_STEPS = 10_000, 250_000
# A candidate should be clear enough for a certificate of about this many steps a side. Once one
# is, a few bytes less are not worth a long certificate, and the second number holds.
_CERTIFICATE_STEPS, _LATER_CERTIFICATE_STEPS, _LEAST_CERTIFICATE_EPISODES = 1_000_000, 400_000, 500
# A student that is fragile or chatters gives way to one up to this many times its size, and at
# most so many bytes larger.
_FLAW_COST, _MOST_FLAW_BYTES = 1.5, 256
# Episodes that go much worse are setbacks if they are at most this share.
_RARE = 0.25
# A student is erratic if at least the first share go much worse, and the second are in tolerance.
_OFTEN, _BETTER_SHARE = 0.1, 0.2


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
        remarks = ", memory" * bool(self.policy.memory) + ", refined" * self.refined
        return f"{self.method}{size}, {self.format}{remarks}"


@dataclass(frozen=True, eq=False)
class Trial:
    """How a candidate did, in the condition where it did worst.

    Attributes:
        score: 0 for the best trivial policy and 1 for the teacher.
        loss: The largest part of any claim's allowance that it used: above 1 it breaks the terms.
        loss_error: The standard error of that.
        usual_loss: The part of the tolerance that its median episode lost.
        flaws: Of an accepted one: how it holds up worse than its teacher, or that it chatters.
        seen: Its worst losses, which its certificate must own up to.
        counterexamples: The few scenarios in which it did much worse than the teacher.
        is_erratic: Whether its better episodes match the teacher's, and many others go much worse.
    """

    candidate: Candidate
    episodes: int
    mean_return: float
    score: float
    score_error: float
    loss: float
    loss_error: float
    usual_loss: float
    accepted: bool
    flaws: tuple[str, ...] = ()
    seen: Seen = field(default_factory=dict)
    counterexamples: list[Scenario] = field(default_factory=list)
    is_erratic: bool = False

    @property
    def nbytes(self) -> int:
        return self.candidate.policy.nbytes

    @property
    def cost(self) -> float:
        """The bytes, marked up for flaws. The accepted trial of least cost is the answer."""
        marked_up = min(_FLAW_COST * self.nbytes, self.nbytes + _MOST_FLAW_BYTES)
        return marked_up if self.flaws else self.nbytes

    @property
    def cautious_loss(self) -> float:
        """A small loss over few episodes is luck as much as merit."""
        return self.loss + self.loss_error

    def __str__(self) -> str:
        remarks = ["within tolerance"] * self.accepted + list(self.flaws)
        return (
            f"{self.candidate!s:<28}{self.nbytes:>7,} bytes   score {max(self.score, -99):6.3f} "
            f"over {self.episodes:>4} episodes   {', '.join(remarks)}"
        ).rstrip()


class CandidateEvaluator:
    """Plays every candidate on the same seeds as the teacher, until its case is clear."""

    def __init__(self, test_plan: TestPlan) -> None:
        self._test_plan, seeds = test_plan, Seeds("selection", test_plan.seed)
        self._seeds = [seeds.take(stage.episodes) for stage in _STAGES]
        self._teacher: dict[str, list[Episodes]] = {case.name: [] for case in test_plan.cases}
        self.regression_suite = RegressionSuite(test_plan)
        self.trials: list[Trial] = []

    def judge(self, candidate: Candidate, is_late: Callable[[], bool] = lambda: False) -> Trial:
        """Once it `is_late`, a candidate whose case is still open is not accepted."""
        cases = undecided = self._test_plan.open_cases
        played: dict[str, list[Episodes]] = {case.name: [] for case in cases}
        claims: dict[str, dict[str, Claim]] = {}
        failed: dict[str, np.ndarray] = {}
        dropped = False
        for stage in range(len(_STAGES)):
            self._play(candidate.policy, undecided, stage, played)
            decisions = []
            for case in undecided:
                teacher = Episodes.join(self._teacher[case.name][: stage + 1])
                student = Episodes.join(played[case.name])
                claims[case.name] = case.acceptance.claims(teacher, student)
                failed[case.name] = failed_seeds(case, teacher, student)
                decisions.append(self._decide(case, stage, student, claims[case.name]))
            undecided = [
                case for case, one in zip(undecided, decisions, strict=True) if one is None
            ]
            if (dropped := False in decisions or bool(undecided and is_late())) or not undecided:
                break
        worst = min(cases, key=lambda case: case.baseline.score(claims[case.name][RETURN].mean))
        gains = claims[worst.name][RETURN].gains
        usual = Episodes.join(played[cases[0].name])
        loss, loss_error = max(_used(claim) for own in claims.values() for claim in own.values())
        relapses = [] if dropped else self.regression_suite.counterexamples(candidate.policy)
        dropped = dropped or bool(relapses)
        shares = {name: len(own) / len(claims[name][RETURN].gains) for name, own in failed.items()}
        returns = [own[RETURN] for own in claims.values()]
        trial = Trial(
            candidate=candidate,
            episodes=len(gains),
            mean_return=float(usual.returns.mean()),
            score=worst.baseline.score(float(gains.mean())),
            score_error=float(gains.std() / math.sqrt(len(gains)) / worst.baseline.unit),
            loss=loss,
            loss_error=loss_error,
            usual_loss=max(_used_at(0.5, own) for own in returns),
            accepted=not dropped,
            flaws=() if dropped else self._flaws(candidate.policy, usual),
            seen={
                case.name: case.acceptance.worst(
                    claims[case.name], Episodes.join(played[case.name])
                )
                for case in cases
            },
            counterexamples=relapses
            or [
                scenario
                for case in cases
                if shares[case.name] <= _RARE
                for scenario in case.student_task.scenarios(failed[case.name][:MAX_COUNTEREXAMPLES])
            ],
            is_erratic=max(shares.values()) >= _OFTEN
            and all(_used_at(1 - _BETTER_SHARE, own) <= 1 for own in returns),
        )
        self.trials.append(trial)
        return trial

    def _play(
        self, policy: Policy, cases: list[Case], stage: int, played: dict[str, list[Episodes]]
    ) -> None:
        test_plan, seeds = self._test_plan, self._seeds[stage]
        jobs = [Job(policy, case.student_task.scenarios(seeds)) for case in cases]
        homes = [played[case.name] for case in cases]
        for case in cases:
            if len(self._teacher[case.name]) == stage:
                jobs.append(Job(test_plan.teacher, case.task.scenarios(seeds)))
                homes.append(self._teacher[case.name])
        for home, episodes in zip(homes, test_plan.task.executor.spread(jobs), strict=True):
            home.append(episodes)

    def _decide(
        self, case: Case, stage: int, student: Episodes, claims: dict[str, Claim]
    ) -> bool | None:
        """Whether to accept it in this case; None to play on."""
        teacher = case.baseline.teacher
        if stage and student.all_alike and teacher.all_alike:
            return all(claim.exact_verdict() == "pass" for claim in claims.values())
        is_later = any(trial.accepted for trial in self.trials)
        affordable = _LATER_CERTIFICATE_STEPS if is_later else _CERTIFICATE_STEPS
        planned = max(_LEAST_CERTIFICATE_EPISODES, int(affordable / teacher.lengths.mean()))
        planned = min(planned, self._test_plan.criteria.max_episodes)
        outlooks = [claim.outlook(planned) for claim in claims.values()]
        _, to_drop, to_accept = _STAGES[stage]
        steps = int(student.lengths.sum())
        is_last = stage == len(_STAGES) - 1 or (to_accept < math.inf and 2 * steps > _MOST_STEPS)
        if any(lead < to_drop * error for lead, error in outlooks):
            return False
        if is_last:
            return all(lead >= error for lead, error in outlooks)
        is_clear = to_accept < math.inf and all(lead >= to_accept * own for lead, own in outlooks)
        return True if is_clear and steps >= _LEAST_STEPS else None

    def _flaws(self, policy: Policy, played: Episodes) -> tuple[str, ...]:
        test_plan = self._test_plan
        probes = test_plan.probe(policy, "selection")
        flaws = [f"worse under {name}" for name, probe in probes.items() if probe.worse]
        if chattering(compare_figures(test_plan.as_trained.baseline.teacher, played)):
            flaws.append("chatters")
        return tuple(flaws)


def _used(claim: Claim) -> tuple[float, float]:
    """The share of its allowance that was used, and the standard error of that.

    A limit on a number has no allowance, so a fiftieth of its cap stands in for one.
    """
    if claim.strict:
        return float(claim.worst_loss > 0) * (1 - claim.mean / (claim.allowance or 0.01)), 0.0
    unit = claim.allowance or claim.first_cap / 50
    error = float(claim.gains.std()) / math.sqrt(len(claim.gains)) if len(claim.gains) else 0.0
    return 1 - (claim.mean + claim.chance + claim.allowance) / unit, error / unit


def _used_at(quantile: float, claim: Claim) -> float:
    return _used(replace(claim, gains=np.quantile(claim.gains, [quantile])))[0]
