"""Scenarios in which a student failed, and on which later students are trained and tested."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from fuzzy_gym.certification.claims import Claim
from fuzzy_gym.certification.plan import Case, TestPlan
from fuzzy_gym.certification.sequential import SequentialTest
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.simulation.conditions import at_the_edges
from fuzzy_gym.simulation.episodes import Episodes
from fuzzy_gym.simulation.executor import Job
from fuzzy_gym.simulation.scenario import Scenario, Seeds

MAX_COUNTEREXAMPLES = 4  # from one student in one condition
_EDGE_EPISODES = 100
# At the edges, a student may fail this share of the scenarios that the rejected student failed, or
# this many if that is more.
_EDGE_FAILURE_SHARE, _EDGE_FAILURES = 0.25, 2


@dataclass
class _RegressionTest:
    """Scenarios, the teacher's episodes in them, and how many of them a student may fail."""

    case: Case
    scenarios: list[Scenario]
    teacher_episodes: Episodes
    allowed_failures: float = 0


class RegressionSuite:
    """Scenarios that every student must pass, once single episodes have cost one its certificate.

    Such failures are too rare for the selection seeds to show. The suite holds the scenarios that
    failed, and others whose random draws are at the edges of their ranges.
    """

    def __init__(self, test_plan: TestPlan) -> None:
        self._test_plan, self._edge_seeds = test_plan, Seeds("edges", test_plan.seed)
        self._tests: list[_RegressionTest] = []

    def __bool__(self) -> bool:
        return bool(self._tests)

    def learn_from(self, test: SequentialTest) -> list[Scenario]:
        """Add the scenarios that cost a certificate, and return the counterexamples to train on."""
        counterexamples = []
        for case in self._test_plan.passable_cases:
            evidence, task = test.evidence[case.name], case.student_task
            fatal = _fatal_episodes(evidence.claims)[:MAX_COUNTEREXAMPLES]
            fatal_seeds = evidence.student.seeds[fatal]
            if evidence.verdict != "pass":
                seeds = [*fatal_seeds, *failed_seeds(case, evidence.teacher, evidence.student)]
                counterexamples += task.scenarios([*dict.fromkeys(seeds)][:MAX_COUNTEREXAMPLES])
            if len(fatal) and evidence.attempt.paired:
                teacher_episodes = evidence.teacher.select(fatal)
                scenarios = task.scenarios(teacher_episodes.seeds)
                self._tests.append(_RegressionTest(case, scenarios, teacher_episodes))
                self._add_edges(case, test.student)
        return counterexamples

    def counterexamples(self, policy: Policy) -> list[Scenario]:
        """Some scenarios from the first test that the policy fails, or none if it passes all."""
        for test in self._tests:
            if len(failed := self._failed_scenarios(test, policy)) > test.allowed_failures:
                return failed[:MAX_COUNTEREXAMPLES]
        return []

    def _add_edges(self, case: Case, rejected: Policy) -> None:
        task = case.student_task.with_conditions(at_the_edges(case.condition))
        # The user did not ask for the edges, and not every teacher or task can run there.
        with suppress(Exception):
            seeds = self._edge_seeds.take(_EDGE_EPISODES)
            teacher_episodes = task.play(self._test_plan.teacher, seeds)
            test = _RegressionTest(case, task.scenarios(seeds), teacher_episodes)
            n_failed = len(self._failed_scenarios(test, rejected))
            test.allowed_failures = max(_EDGE_FAILURES, _EDGE_FAILURE_SHARE * n_failed)
            self._tests.append(test)

    def _failed_scenarios(self, test: _RegressionTest, policy: Policy) -> list[Scenario]:
        (episodes,) = self._test_plan.task.executor.run_split([Job(policy, test.scenarios)])
        claims = test.case.acceptance.claims(test.teacher_episodes, episodes)
        return [test.scenarios[index] for index in _fatal_episodes(claims)]


def failed_seeds(case: Case, teacher: Episodes, student: Episodes) -> np.ndarray:
    """The seeds of the student's episodes that went much worse than the teacher's, worst first."""
    acceptance = case.acceptance
    # Breaking a limit is a failure even where the teacher does so too.
    gains = acceptance.merit(student) - acceptance.merit(teacher) - acceptance.limit_costs(teacher)
    return student.seeds[
        np.argsort(gains, kind="stable")[: np.sum(gains < -acceptance.much_worse_threshold)]
    ]


def _fatal_episodes(claims: dict[str, Claim]) -> np.ndarray:
    """The indices of the episodes that each rule out a pass by themselves."""
    losses = [claim.gains < 0 for claim in claims.values() if claim.strict or claim.needs_no_loss]
    return np.flatnonzero(np.any(losses, axis=0))
