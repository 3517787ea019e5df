"""Hard episodes that a student must get through, once an earlier one has lost its certificate."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from fuzzy_gym.certification.claims import Claim
from fuzzy_gym.certification.plan import Case, TestPlan
from fuzzy_gym.certification.sequential import SequentialTest
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.simulation.conditions.edges import at_the_edges
from fuzzy_gym.simulation.episodes import Episodes
from fuzzy_gym.simulation.seeds import Seeds
from fuzzy_gym.simulation.task import Task

Setbacks = tuple[tuple[Task, np.ndarray], ...]  # seeds to train on, each with their task

MOST_SETBACKS = 4
_EDGE_EPISODES = 100
# At the edges, a student may go wrong in this share of the episodes that the rejected one did, or
# in so many.
_EDGE_PROGRESS, _EDGE_FAILURES = 0.25, 2


@dataclass(frozen=True)
class _Screen:
    """The teacher's episodes, in `allowed` of which a student may go fatally wrong."""

    case: Case
    task: Task
    teacher: Episodes
    allowed: float = 0

    def fatal_seeds(self, policy: Policy) -> np.ndarray:
        student = self.task.play(policy, self.teacher.seeds)
        return student.seeds[_fatal(self.case.acceptance.claims(self.teacher, student))]


class Counterexamples:
    """Where single episodes forbade a pass, they and the task's edges screen every later student.

    Such a failure is too rare for the selection seeds to show, or they would have.
    """

    def __init__(self, test_plan: TestPlan) -> None:
        self._test_plan, self._seeds = test_plan, Seeds("edges", test_plan.seed)
        self._screens: list[_Screen] = []

    def __bool__(self) -> bool:
        return bool(self._screens)

    def learn_from(self, test: SequentialTest) -> Setbacks:
        """Note where its student lost the certificate, and give the episodes to train on."""
        setbacks = []
        for case in self._test_plan.open_cases:
            evidence, task = test.evidence[case.name], case.student_task
            fatal = _fatal(evidence.claims)[:MOST_SETBACKS]
            worse = failures(case, evidence.teacher, evidence.student)
            seeds = [*dict.fromkeys([*evidence.student.seeds[fatal], *worse])][:MOST_SETBACKS]
            if seeds and evidence.verdict != "pass":
                setbacks.append((task, np.array(seeds)))
            if len(fatal) and evidence.attempt.paired:
                self._screens.append(_Screen(case, task, evidence.teacher.select(fatal)))
                self._screen_the_edges(case, task, test.student)
        return tuple(setbacks)

    def relapses(self, policy: Policy) -> Setbacks:
        """The episodes in which it goes wrong, of the first screen that it does not get through."""
        for screen in self._screens:
            if len(seeds := screen.fatal_seeds(policy)) > screen.allowed:
                return ((screen.task, seeds[:MOST_SETBACKS]),)
        return ()

    def _screen_the_edges(self, case: Case, task: Task, rejected: Policy) -> None:
        task = task.under(at_the_edges(case.condition))
        # Nobody asked for the edges, and not every teacher or task can take them.
        with suppress(Exception):
            teacher = task.play(self._test_plan.teacher, self._seeds.take(_EDGE_EPISODES))
            failed = len(_Screen(case, task, teacher).fatal_seeds(rejected))
            allowed = max(_EDGE_FAILURES, _EDGE_PROGRESS * failed)
            self._screens.append(_Screen(case, task, teacher, allowed))


def failures(case: Case, teacher: Episodes, student: Episodes) -> np.ndarray:
    """The seeds of the episodes that went much worse than the teacher's, the worst first."""
    acceptance = case.acceptance
    # Breaking a limit is a failure even where the teacher does so too.
    gains = acceptance.merit(student) - acceptance.merit(teacher) - acceptance.limit_costs(teacher)
    return student.seeds[np.argsort(gains, kind="stable")[: np.sum(gains < -acceptance.margin)]]


def _fatal(claims: dict[str, Claim]) -> np.ndarray:
    """The positions of the episodes that each forbid a pass by themselves."""
    losses = [claim.gains < 0 for claim in claims.values() if claim.strict or claim.needs_no_loss]
    return np.flatnonzero(np.any(losses, axis=0))
