"""`Findings`: all that a test plan shows of one student, as data."""

from dataclasses import dataclass, field, replace
from typing import Literal

from fuzzy_gym.certification import wording
from fuzzy_gym.certification.certificate import Certificate, Figure, LimitResult
from fuzzy_gym.certification.claims import Verdict, worst_of
from fuzzy_gym.certification.plan import TestPlan
from fuzzy_gym.certification.robustness import Probe
from fuzzy_gym.certification.sequential import SequentialTest


@dataclass(frozen=True)
class ConditionResult:
    """`teacher` and `student` are mean returns. Where the teacher fails, `failure` says how."""

    verdict: Verdict | Literal["teacher fails"]
    description: str
    failure: str | None
    teacher: float
    student: float
    certificate: Certificate


@dataclass(frozen=True)
class Findings:
    """The part of a report that a verdict rests on. Without one, it has only a summary.

    Attributes:
        verdict: A pass only if every claim passes, as trained and in each condition.
        terms: How the tolerance was set, in a sentence.
        certificate: As trained.
        limits: Each limit where the student kept it least well.
        figures: Each key of `info`, and chatter and saturation, as trained.
        robustness: Both sides under small disturbances, when no condition was given.
        replay: What the replay check found, where that was anything but agreement.
    """

    summary: list[str]
    verdict: Verdict | None = None
    terms: str | None = None
    score: float | None = None
    certificate: Certificate | None = None
    conditions: dict[str, ConditionResult] = field(default_factory=dict)
    limits: list[LimitResult] = field(default_factory=list)
    figures: dict[str, Figure] = field(default_factory=dict)
    robustness: dict[str, Probe] = field(default_factory=dict)
    replay: list[str] = field(default_factory=list)

    @property
    def open_certificates(self) -> list[Certificate]:
        """As trained, and in each condition in which the teacher holds up."""
        others = [one.certificate for one in self.conditions.values() if not one.failure]
        return [self.certificate, *others] if self.certificate else []

    @classmethod
    def of(cls, test_plan: TestPlan, test: SequentialTest) -> "Findings":
        certificates = {name: own.certificate() for name, own in test.evidence.items()}
        usual = test_plan.as_trained
        certificate = certificates[usual.name]
        conditions = {
            case.name: ConditionResult(
                verdict="teacher fails" if case.failure else certificates[case.name].verdict,
                description=str(case.condition),
                failure=case.failure,
                teacher=float(test.evidence[case.name].teacher.returns.mean()),
                student=float(test.evidence[case.name].student.returns.mean()),
                certificate=certificates[case.name],
            )
            for case in test_plan.cases[1:]
        }
        tried = [
            [
                replace(limit, condition=None if case is usual else case.name)
                for limit in certificates[case.name].limits
            ]
            for case in test_plan.open_cases
        ]
        limits = []
        for limit, results in zip(usual.acceptance.limits, zip(*tried, strict=True), strict=True):
            verdict = worst_of([result.verdict for result in results])
            is_upper = limit.at_most or limit.in_each_episode
            alike = [result for result in results if result.verdict == verdict]
            limits.append((max if is_upper else min)(alike, key=lambda result: result.bound))
        findings = cls(
            summary=[],
            verdict=test.verdict,
            terms=wording.terms(usual.acceptance),
            score=usual.baseline.score(certificate.mean_difference),
            certificate=certificate,
            conditions=conditions,
            limits=limits,
            figures=certificate.figures,
            robustness=test_plan.probe(test.student, "robustness"),
            replay=list(test_plan.task.notes),
        )
        return replace(findings, summary=wording.summary(findings, test_plan.criteria))

    @classmethod
    def withheld(cls, test_plan: TestPlan, reason: str) -> "Findings":
        notes = list(test_plan.task.notes)
        baseline = wording.baseline(test_plan.as_trained.baseline)
        return cls([f"No verdict: {reason.rstrip('.')}.", baseline, *notes], replay=notes)
