"""The search over methods, sizes and number formats."""

from fuzzy_gym.compression.options import Request
from fuzzy_gym.compression.selection import Candidate, Selector, Trial
from fuzzy_gym.compression.students.rule_search import RuleSearch
from fuzzy_gym.compression.students.tables.family import GridSearch
from fuzzy_gym.compression.workers import Workers
from fuzzy_gym.tasks.episodes import Episodes


class Search:
    """Offers the selector candidates from each method that the request allows."""

    def __init__(
        self, workers: Workers, demonstrations: Episodes, selector: Selector, request: Request
    ) -> None:
        self._selector = selector
        self._methods: list[RuleSearch | GridSearch] = []
        if request.uses_rules:
            self._methods.append(RuleSearch(workers, demonstrations, selector, request))
        if request.method != "rules":
            self._methods.append(GridSearch(workers.bench, demonstrations, selector, request))
        if workers.bench.teacher.observation_space.discrete.all():
            self._methods.reverse()  # a table of states beats rules over their numbers

    def run(self, rejecting: Trial | None = None) -> Trial:
        """The best trial. After a rejection the search goes on among larger candidates."""
        if rejecting is not None:
            self._selector.reject(rejecting)
        for method in self._methods:
            method.run()
        return self._selector.choice()

    def first(self) -> Candidate:
        """A candidate chosen without playing, for when there is nothing to choose by."""
        for method in self._methods:
            for candidate in method.unplayed():
                if self._selector.wants(candidate.policy.nbytes):
                    return candidate
        raise self._selector.nothing_fits()
