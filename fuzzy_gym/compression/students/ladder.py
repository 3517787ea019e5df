"""Rules or networks as a family: up through the sizes until one passes, and then back down."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from fuzzy_gym.compression.candidates import Candidate, Trial
from fuzzy_gym.compression.students.family import Bench, Offer
from fuzzy_gym.compression.students.imitation import FEW_BYTES, Draft, Imitation, Kind
from fuzzy_gym.runtime.memory import Memory

# In tolerances. Past the first a size is skipped, and past the second none is tried again.
_FAR, _HOPELESS = 1.2, 8.0
# A student is unlucky if its median episode loses at most the first, and its mean the second. It
# gets another try at its size if it is small, or if its mean is within the third.
_USUAL_LOSS, _UNLUCKY_LOSS, _NEAR = 0.5, 4.0, 1.5
_LEAST_SKIPPED_BYTES = 64
# The climb ends once this many sizes have not brought loss or error down to this share.
_STALLED_SIZES, _PROGRESS = 3, 0.85
_LEAST_SAVING = 1.08  # on the way down, a size must be so many times smaller to be worth a try
_MOST_VISITS = 3
# For each size in a row at which another family did better with about as few bytes.
_HANDICAP, _ABOUT = 2.5, 1.15
_AS_GOOD = 0.7  # losses are noisy: one of this share of a rival's or more is no clear lead


@dataclass
class _Visit:
    rung: int
    draft: Draft
    had_answer: bool


class Ladder:
    """With a `memory`, its students stand behind that and read its terms too."""

    def __init__(self, bench: Bench, kind: type[Kind], memory: Memory | None = None) -> None:
        request, head = bench.workshop.request, bench.store.head
        size = bench.workshop.task.observation_space.size
        parts = [head, memory] if memory else [head]
        overhead = sum(own.nbytes for part in parts for own in part.constants().values())
        n_features = memory.n_outputs if memory else size
        self._kind = kind(request, n_features, head.n_outputs, overhead + size * request.integer)
        self._bench, self._standings = bench, bench.standings
        self._imitation = Imitation(bench, self._kind, memory)
        self._bytes = [self._kind.nbytes(size) for size in self._kind.sizes]
        self._visits: list[_Visit] = []

    def offer(self) -> Offer | None:
        rungs = (rung for rung in self._rungs() if self._bytes[rung] >= self._standings.least_bytes)
        rung = next((rung for rung in rungs if self._standings.wants(self._bytes[rung])), None)
        if rung is None:
            return None
        beaten = len(list(takewhile(self._is_beaten, reversed(self._visits))))
        title = f"{self._kind.method} of about {self._bytes[rung]:,} bytes"
        offer = Offer(title, self._bytes[rung], partial(self._make, rung), _HANDICAP**beaten)
        return (
            None if self._standings.answer and offer.rank > self._standings.answer.cost else offer
        )

    def _rungs(self) -> Iterator[int]:
        """Those worth trying, the likeliest first."""
        if not self._visits:
            yield 0
            return
        last, rungs = self._visits[-1], [visit.rung for visit in self._visits]
        if self._bench.workshop.request.components:
            yield from [0] * (len(rungs) < _MOST_VISITS and not self._is_settled())
            return
        if self._bytes[max(rungs)] < self._standings.least_bytes:
            yield from range(max(rungs) + 1, len(self._bytes))
        if not self._is_settled() and rungs.count(last.rung) < self._visits_deserved(last):
            yield last.rung
        top, stride = max(reversed(self._visits), key=lambda visit: visit.rung), self._kind.stride
        if not self._is_stalled():
            leap = self._leap(top)
            climb = range(min(top.rung + leap, len(self._bytes) - 1), top.rung, -1)
            yield from climb if self._standings.answer is None else climb[::stride]
        if answer := self._standings.answer:
            smaller = [
                i for i, own in enumerate(self._bytes) if own * _LEAST_SAVING < answer.nbytes
            ]
            if smaller and smaller[-1] <= top.rung:
                yield from (own for own in smaller[-stride:] if not self._is_floor(own))

    def _leap(self, top: _Visit) -> int:
        """How many sizes to climb: more from far away, and one at a time among the smallest."""
        trial, nbytes = self._trial(top), self._bytes[top.rung]
        if trial and trial.loss > _FAR:
            skips = nbytes >= _LEAST_SKIPPED_BYTES and not _is_unlucky(trial)
            return self._kind.stride * (1 + skips)
        return self._kind.stride if nbytes > FEW_BYTES else 1

    def _visits_deserved(self, visit: _Visit) -> int:
        """More training at one size may mend rare failures, and finer numbers a coarse student."""
        trial = self._trial(visit)
        if trial and _is_unlucky(trial) and not visit.had_answer:
            if trial.nbytes <= FEW_BYTES:  # a race is cheap, and its winner is partly luck
                return 2
            if trial.loss <= _NEAR:
                return _MOST_VISITS
        return 1 + visit.draft.is_coarse

    def _is_floor(self, rung: int) -> bool:
        """Whether that size has had its chance, or one a little larger has failed at its own.

        A second one needs luck, a lesson learned, or a student that passes to be pruned from.
        """
        for visit in (own for own in self._visits if 0 <= own.rung - rung < self._kind.stride):
            trial = self._trial(visit)
            if trial is None or (visit.had_answer and not trial.accepted):
                return True
            if visit.rung > rung or (trial.accepted and not self._standings.stands(trial)):
                continue
            hopeless = _NEAR if trial.nbytes > FEW_BYTES else _HOPELESS
            if visit.had_answer or (not trial.counterexamples and trial.loss > hopeless):
                return True
        return False

    def _is_settled(self) -> bool:
        trial = self._trial(self._visits[-1])
        return bool(trial and self._standings.stands(trial) and not trial.flaws)

    def _is_stalled(self) -> bool:
        judged = (trial for visit in self._visits if (trial := self._trial(visit)))
        trials = [trial for trial in judged if trial.nbytes >= self._standings.least_bytes]
        losses = [max(trial.loss, 0) for trial in trials]
        errors = [self._bench.store.error(trial.candidate.policy) for trial in trials]
        return self._standings.is_matched or (
            len(trials) > _STALLED_SIZES + 1
            and all(
                min(own[-_STALLED_SIZES:]) >= _PROGRESS * min(own[:-_STALLED_SIZES])
                for own in (losses, errors)
            )
        )

    def _is_beaten(self, visit: _Visit) -> bool:
        trial, error = self._trial(visit), self._bench.store.error
        if trial is None or trial.accepted:
            return False
        rivals = [own for own in self._standings.trials if own.nbytes <= _ABOUT * trial.nbytes]
        remembering = (own.loss for own in rivals if own.candidate.policy.memory)
        if not trial.candidate.policy.memory and any(
            loss < _PROGRESS * trial.loss for loss in remembering
        ):
            return True  # no size makes up for what it cannot know
        return bool(visit.rung) and any(
            other.candidate.method != trial.candidate.method
            and _AS_GOOD * other.loss <= trial.loss
            and error(other.candidate.policy) < error(trial.candidate.policy)
            for other in rivals
        )

    def _trial(self, visit: _Visit) -> Trial | None:
        return self._standings.trial_of(visit.draft.candidate)

    def _make(self, rung: int) -> Iterator[Candidate]:
        # Of two that are as near, the larger: pruning finds better models than growing does.
        visits, had_answer = self._visits[::-1], self._standings.answer is not None
        nearest = min(visits, key=lambda own: abs(own.rung - rung - 0.6), default=None)
        precise = any(own.rung == rung and own.draft.is_coarse for own in visits)
        size = self._kind.sizes[rung]
        for draft in self._imitation.drafts(
            size, nearest.draft.model if nearest else None, precise
        ):
            self._visits[len(visits) :] = [_Visit(rung, draft, had_answer)]
            yield draft.candidate


def _is_unlucky(trial: Trial) -> bool:
    return (
        bool(trial.counterexamples)
        and trial.usual_loss <= _USUAL_LOSS
        and trial.loss <= _UNLUCKY_LOSS
    )
