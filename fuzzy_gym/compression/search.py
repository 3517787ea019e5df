"""The search: take the families' cheapest offer, judge it, and stop at the smallest that passes."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fuzzy_gym.certification.plan import TestPlan
from fuzzy_gym.certification.sequential import SequentialTest
from fuzzy_gym.compression.candidates import Candidate, CandidateEvaluator, Trial
from fuzzy_gym.compression.clock import Clock
from fuzzy_gym.compression.dataset import DaggerDataset
from fuzzy_gym.compression.options import TABLE_METHODS, Request
from fuzzy_gym.compression.progress import Progress
from fuzzy_gym.compression.selection import Leaderboard
from fuzzy_gym.compression.students.family import Bench, Family, Offer
from fuzzy_gym.compression.students.imitation import FEW_BYTES
from fuzzy_gym.compression.students.ladder import Ladder
from fuzzy_gym.compression.students.memory.family import Remembering
from fuzzy_gym.compression.students.networks import Networks
from fuzzy_gym.compression.students.polishing import Polishing
from fuzzy_gym.compression.students.rules import Rules
from fuzzy_gym.compression.students.tables.family import Tables
from fuzzy_gym.compression.teachers import Teacher
from fuzzy_gym.compression.workshop import Workshop
from fuzzy_gym.simulation.scenario import Scenario

# Each family, after the methods that it serves.
FAMILIES: list[tuple[tuple[str, ...], Callable[[Bench], Family]]] = [
    (("rules",), partial(Ladder, kind=Rules)),
    (("network",), partial(Ladder, kind=Networks)),
    (("rules", "network"), Remembering),
    (("rules", "network"), Polishing),
    (TABLE_METHODS, Tables),
]
# Once a student passes, no further offer is taken after this many more steps. Judging a large one
# takes a good part of them, so each of those that passes starts the count again.
_SHRINKING_STEPS = 500_000
# Selection cannot tell students of about one size apart by a failure that it never saw.
_GROWTH_AFTER_A_RARE_FAILURE = 2


class Search:
    """Its effort is counted in steps, so the clock changes nothing unless it runs out."""

    def __init__(
        self,
        test_plan: TestPlan,
        teacher: Teacher,
        request: Request,
        clock: Clock,
        progress: Progress,
    ) -> None:
        self._judge, self._clock, self._progress = CandidateEvaluator(test_plan), clock, progress
        self.trials = self._judge.trials
        workshop = Workshop.of(test_plan, teacher, request)
        self._standings = Leaderboard(workshop.request.max_bytes)
        self._bench = bench = Bench(workshop, DaggerDataset(workshop), self._standings)
        allowed = set(workshop.request.methods)
        self._families = [family(bench) for methods, family in FAMILIES if allowed & set(methods)]

    def run(self) -> Trial:
        """The best trial, other than those that were rejected."""
        standings, task = self._standings, self._bench.workshop.task
        answer, last_step = None, math.inf
        shrinking = self._bench.paced(_SHRINKING_STEPS) / (2 if standings.trials else 1)
        with self._progress.searching(self._clock):
            while offer := self._cheapest():
                before, answer = answer, standings.answer
                if answer and answer is not before and (not before or answer.nbytes > FEW_BYTES):
                    last_step = task.steps + shrinking
                if task.steps >= last_step or (standings.trials and self._clock.is_late()):
                    break
                self._progress.show(offer.title, standings.choice())
                self._try(offer)
        if (choice := standings.choice()) is None:
            raise standings.nothing_fits()
        return choice

    def reject(self, trial: Trial, test: SequentialTest) -> None:
        """Train on where it lost its certificate, and look among larger students."""
        counterexamples = self._judge.regression_suite
        self._revisit(trial.candidate, counterexamples.learn_from(test))
        if counterexamples:
            self._bench.store.include_edges()
        self._standings.reject(trial, _GROWTH_AFTER_A_RARE_FAILURE if counterexamples else 1)
        for other in filter(self._standings.stands, self._standings.trials):
            if counterexamples.counterexamples(other.candidate.policy):
                self._standings.add(replace(other, accepted=False))

    def best(self) -> Trial | None:
        """The choice so far."""
        return self._standings.choice()

    def first(self) -> Candidate:
        """A candidate chosen without playing, for when there is nothing to choose by."""
        while offer := self._cheapest():
            candidate = next(offer.make(), None)
            if candidate and self._standings.wants(candidate.policy.nbytes):
                return candidate
        raise self._standings.nothing_fits()

    def _cheapest(self) -> Offer | None:
        offers = (offer for family in self._families if (offer := family.offer()))
        return min(offers, key=lambda offer: offer.rank, default=None)

    def _try(self, offer: Offer) -> None:
        standings, candidate = self._standings, None
        for candidate in offer.make():  # noqa: B007
            if self._clock.is_late():
                break
        if candidate and standings.wants(candidate.policy.nbytes):
            if standings.trial_of(candidate):
                return
            standings.add(trial := self._judge.judge(candidate, self._clock.is_late))
            self._progress.say(str(trial))
            self._revisit(candidate, trial.counterexamples)

    def _revisit(self, candidate: Candidate, scenarios: list[Scenario]) -> None:
        if not self._bench.workshop.request.needs_table and not self._clock.stopped_early:
            self._bench.store.revisit(candidate.policy, scenarios)
