"""Memory as a family: it chooses what to remember, and offers rules or networks behind that."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product

import numpy as np

from fuzzy_gym.compression.candidates import Candidate
from fuzzy_gym.compression.students.family import Bench, Offer
from fuzzy_gym.compression.students.imitation import Kind
from fuzzy_gym.compression.students.ladder import Ladder
from fuzzy_gym.compression.students.memory.choosing import Chooser
from fuzzy_gym.compression.students.memory.history import History, Kept, memory_of
from fuzzy_gym.compression.students.memory.signs import longest_delay, window
from fuzzy_gym.compression.students.networks import Networks
from fuzzy_gym.compression.students.rules import Rules
from fuzzy_gym.runtime.memory import EarlierAction

_KINDS: tuple[type[Kind], ...] = (Rules, Networks)
# While nothing passes the terms are chosen again, along better students' episodes, each time after
# this many more trials. A change starts the ladders anew, so it must leave clearly less error.
_WAITS, _CLEARLY_LESS = (1, 2, 4, 8, 16), 0.6
# The share of the error that a term must remove: at first, and each time that the ladders run out.
# Within a teacher's window there is less to mistake for the cause, and the first is left out.
_LEAST_GAINS = (0.2, 0.1, 0.05, 0.025)
_LESSONS = 3
# A small student is tried without its last term, if that leaves at most this many times the error.
_SMALL_BYTES, _DOUBTFUL = 32, 2.0
# Under delay, only refinement can give the actions that are on their way a use, and it is dear.
_MOST_PENDING_ACTIONS, _PENDING_HANDICAP = 12, 3.0


class _Line:
    """The ladders behind one memory."""

    def __init__(self, bench: Bench, terms: Sequence[Kept], handicap: float = 1.0) -> None:
        self._handicap = handicap
        self.memory = memory_of(bench.workshop.task.observation_space.size, terms)
        methods = bench.workshop.request.methods
        self._ladders = [Ladder(bench, own, self.memory) for own in _KINDS if own.method in methods]

    def offers(self) -> Iterator[Offer]:
        for ladder in self._ladders:
            if offer := ladder.offer():
                title, handicap = f"{offer.title}, with memory", offer.handicap * self._handicap
                yield replace(offer, title=title, handicap=handicap)


class Remembering:
    """It offers nothing once a student without memory passes."""

    def __init__(self, bench: Bench) -> None:
        self._bench, self._standings = bench, bench.standings
        self._rng = np.random.default_rng([bench.workshop.request.seed, *b"memory"])
        self._waits, self._trials_seen = list(_WAITS), 0
        self._terms: list[Kept] = []
        self._lines = self._pending_lines()
        # The sets of terms to try once the present one passes, each a term shorter.
        self._leaner: list[list[Kept]] = []

    def offer(self) -> Offer | None:
        standings, answer = self._standings, self._standings.answer
        memory = answer and answer.candidate.policy.memory
        is_wanted = self._bench.workshop.request.memory != "none" and not standings.is_matched
        if not (is_wanted and standings.trials) or (answer and not memory):
            return None
        offers = [offer for line in self._lines for offer in line.offers()]
        if answer:
            if self._leaner and memory is self._lines[0].memory and answer.nbytes <= _SMALL_BYTES:
                return Offer("trying with less memory", 0, self._trim)
            offers = [offer for offer in offers if offer.rank <= answer.cost]
        elif self._window > 1:
            if self._waits and len(standings.trials) - self._trials_seen >= self._waits[0]:
                return Offer("choosing what to remember", 0, self._choose_again)
            if not offers and len(self._least_gains) > 1:
                return Offer("choosing more to remember", 1, self._choose_more, math.inf)
        return min(offers, key=lambda offer: offer.rank, default=None)

    @cached_property
    def _window(self) -> float:
        return window(self._bench.workshop.teacher, self._bench.store.shown)

    @cached_property
    def _least_gains(self) -> list[float]:
        return list(_LEAST_GAINS[self._window < math.inf :])

    def _choose_again(self) -> Iterator[Candidate]:
        del self._waits[0]
        self._choose(_CLEARLY_LESS if self._terms else 1)
        yield from ()

    def _choose_more(self) -> Iterator[Candidate]:
        del self._least_gains[0]
        self._choose(1 - self._least_gains[0])
        yield from ()

    def _choose(self, allowed: float) -> None:
        """Take new terms if they leave less than this share of the error that the old ones do."""
        store, self._trials_seen = self._bench.store, len(self._standings.trials)
        history = History(store.shown, list(store.lessons)[-_LESSONS:], store.head, self._rng)
        chooser = Chooser(history, int(self._rng.integers(2**31)), self._window)
        terms = chooser.choose(self._least_gains[0])
        if terms and (error := chooser.error(terms)) < allowed * chooser.error(self._terms):
            self._terms = terms
            self._lines = [_Line(self._bench, terms), *self._pending_lines()]
            shorter = (terms[:count] for count in range(len(terms) - 1, 0, -1))
            self._leaner = [own for own in shorter if chooser.error(own) < _DOUBTFUL * error]

    def _trim(self) -> Iterator[Candidate]:
        self._lines.insert(0, _Line(self._bench, self._leaner.pop(0)))
        yield from ()

    def _pending_lines(self) -> list[_Line]:
        """With the actions that a delay keeps on their way, if there is one and they are few."""
        task = self._bench.workshop.task
        places = product(range(task.action_space.size), range(1, longest_delay(task) + 1))
        known = [repr(term) for term in self._terms]
        pending = [own for place in places if repr(own := EarlierAction(*place)) not in known]
        if not 0 < len(pending) <= _MOST_PENDING_ACTIONS:
            return []
        return [_Line(self._bench, [*self._terms, *pending], _PENDING_HANDICAP)]
