"""The search over methods, sizes and number formats."""

from fuzzy_gym.compression.clock import Clock
from fuzzy_gym.compression.judging import Candidate, Judge, Trial
from fuzzy_gym.compression.progress import Progress
from fuzzy_gym.compression.selection import Selector
from fuzzy_gym.compression.students.rule_search import RuleSearch
from fuzzy_gym.compression.students.tables.family import GridSearch
from fuzzy_gym.compression.workshop import Workshop


class Search:
    """Offers the selector candidates from each method that the request allows."""

    def __init__(self, workshop: Workshop, judge: Judge, clock: Clock, progress: Progress) -> None:
        request = workshop.request
        self._selector = selector = Selector(judge, request.max_bytes, clock, progress)
        self._methods: list[RuleSearch | GridSearch] = []
        if request.uses_rules:
            self._methods.append(RuleSearch(workshop, selector))
        if request.method != "rules":
            self._methods.append(GridSearch(workshop, selector))
        if workshop.teacher.observation_space.discrete.all():
            self._methods.reverse()  # a table of states beats rules over their numbers

    def run(self, rejecting: Trial | None = None) -> Trial:
        """The best trial. After a rejection the search goes on among larger candidates."""
        if rejecting is not None:
            self._selector.reject(rejecting)
        for method in self._methods:
            method.run()
        return self._selector.choice()

    def best(self) -> Trial | None:
        """The choice so far."""
        return self._selector.choice() if self._selector.trials else None

    def first(self) -> Candidate:
        """A candidate chosen without playing, for when there is nothing to choose by."""
        for method in self._methods:
            for candidate in method.unplayed():
                if self._selector.wants(candidate.policy.nbytes):
                    return candidate
        raise self._selector.nothing_fits()
