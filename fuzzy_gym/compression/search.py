"""The search: build and evaluate the families' cheapest proposal, until none could win."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pkgutil import resolve_name

import cloudpickle

from fuzzy_gym.certification.plan import TestPlan
from fuzzy_gym.certification.sequential import SequentialTest
from fuzzy_gym.compression.candidates import Candidate, CandidateEvaluator, Trial
from fuzzy_gym.compression.clock import Clock
from fuzzy_gym.compression.progress import Progress
from fuzzy_gym.compression.students.family import Proposal, Proposer, SearchContext, cheapest
from fuzzy_gym.compression.students.fine_tuning import FineTuning
from fuzzy_gym.compression.students.memory import MemorySearch
from fuzzy_gym.compression.students.size_search import FEW_BYTES, SizeSearch
from fuzzy_gym.compression.students.tables import TableSearch
from fuzzy_gym.compression.teachers import Teacher
from fuzzy_gym.options import FAMILIES, TABLE_METHODS, SearchOptions
from fuzzy_gym.simulation.scenario import Scenario

# Once a student passes, the search spends this many more steps on smaller ones. Evaluating a large
# student takes a good part of them, so each large one that passes starts the count again.
_SHRINKING_STEPS = 500_000
# After a rare failure the next student must be this many times larger: the selection episodes are
# too few to show that one of about the same size has got rid of it.
_GROWTH_AFTER_A_RARE_FAILURE = 2


class Search:
    """Finds the student to certify.

    Effort is counted in steps, so the clock changes nothing unless it runs out.

    Attributes:
        trials: Every evaluation so far, in order.
    """

    def __init__(
        self,
        test_plan: TestPlan,
        teacher: Teacher,
        options: SearchOptions,
        clock: Clock,
        progress: Progress,
    ) -> None:
        if not test_plan.task.execution.teacher_repeats:
            # Labelling poor students' episodes could wind up the teacher that the certificate uses.
            with suppress(Exception):
                teacher = cloudpickle.loads(cloudpickle.dumps(teacher))
        self._clock, self._progress = clock, progress
        self._evaluator = CandidateEvaluator(test_plan, clock.is_late)
        self._context = SearchContext.of(test_plan, teacher.expert, options)
        self._leaderboard = self._context.leaderboard
        self._proposers = list(_proposers(self._context, teacher))
        self.trials = self._evaluator.trials

    def run(self) -> Trial:
        """Search on, and return the best trial that has not been rejected."""
        leaderboard, task = self._leaderboard, self._context.task
        incumbent, last_step = None, math.inf
        budget = self._context.step_budget(_SHRINKING_STEPS) / (2 if leaderboard.trials else 1)
        with self._progress.searching(self._clock):
            while proposal := self._next_proposal():
                previous, incumbent = incumbent, leaderboard.incumbent
                is_new = incumbent is not previous
                if incumbent and is_new and (not previous or incumbent.nbytes > FEW_BYTES):
                    last_step = task.steps + budget
                if task.steps >= last_step or (leaderboard.trials and self._clock.is_late()):
                    break
                self._progress.set_status(proposal.description, leaderboard.best())
                self._build_and_evaluate(proposal)
        if (best := leaderboard.best()) is None:
            raise leaderboard.nothing_fits()
        return best

    def reject(self, trial: Trial, test: SequentialTest) -> None:
        """Train on the scenarios that cost the trial its certificate, and require a larger one."""
        suite, leaderboard = self._evaluator.regression_suite, self._leaderboard
        self._train_on(suite.learn_from(test), trial.candidate)
        if suite:
            self._context.dataset.include_edges()
        leaderboard.require_larger_than(trial, _GROWTH_AFTER_A_RARE_FAILURE if suite else 1)
        for other in filter(leaderboard.is_eligible, leaderboard.trials):
            if suite.counterexamples(other.candidate.policy):
                leaderboard.add(replace(other, accepted=False))

    def best(self) -> Trial | None:
        """The best trial so far."""
        return self._leaderboard.best()

    def first(self) -> Candidate:
        """The first candidate that fits, unevaluated: for when the teacher sets no standard."""
        while proposal := self._next_proposal():
            candidate = next(proposal.build(), None)
            if candidate and self._leaderboard.could_win(candidate.policy.nbytes):
                return candidate
        raise self._leaderboard.nothing_fits()

    def _next_proposal(self) -> Proposal | None:
        return cheapest(proposer.propose() for proposer in self._proposers)

    def _build_and_evaluate(self, proposal: Proposal) -> None:
        leaderboard, candidate = self._leaderboard, None
        for candidate in proposal.build():  # noqa: B007
            if self._clock.is_late():
                break
        if candidate is None or not leaderboard.could_win(candidate.policy.nbytes):
            return
        if leaderboard.trial_of(candidate) is None:
            leaderboard.add(trial := self._evaluator.evaluate(candidate))
            self._progress.say(str(trial))
            self._train_on(trial.counterexamples, candidate)

    def _train_on(self, counterexamples: list[Scenario], candidate: Candidate) -> None:
        is_useful = not (self._context.options.needs_table or self._clock.stopped_early)
        if counterexamples and is_useful:
            self._context.dataset.add_counterexamples(candidate.policy, counterexamples)


def _proposers(context: SearchContext, teacher: Teacher) -> Iterator[Proposer]:
    """The proposers for the allowed methods. Of two equal proposals, the earlier one's wins."""
    methods = context.options.methods
    paths = [FAMILIES[name].path for name in methods if name in FAMILIES]
    classes = [resolve_name(f"fuzzy_gym.compression.students.{path}") for path in paths]
    yield from (family(context) for family in classes if issubclass(family, Proposer))
    if architectures := [family for family in classes if not issubclass(family, Proposer)]:
        yield from (SizeSearch(context, architecture) for architecture in architectures)
        is_stateless = teacher.batched and not teacher.has_memory
        yield MemorySearch(context, architectures, teacher.expert, is_stateless)
        yield FineTuning(context)
    if set(methods) & set(TABLE_METHODS):
        yield TableSearch(context, teacher)
