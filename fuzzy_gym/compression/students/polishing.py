"""Refinement as a family: it offers students that fell short again, improved on return."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from fuzzy_gym.compression.candidates import Candidate, Trial
from fuzzy_gym.compression.students.family import Bench, Offer
from fuzzy_gym.compression.students.refinement import Refinement
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.simulation.seeds import Seeds

# Episodes can move few numbers far, or many a little: at most this many tolerances times bytes.
# A larger student gains too little for a step, unless it is erratic: more bytes seldom cure that.
_REACH, _MOST_BYTES, _LEAST_SCORE = 800, 200, 0.6
# In tolerances: a loss at which a certificate comes easily, and the least gap that is counted.
_SAFE_LOSS, _LEAST_GAP = 0.5, 0.2
# Imitation is cheaper, so it first gets to try this many times the size: more for each tolerance
# that is left to gain, and for each spell so far. Past a usual gap the chance falls ever faster.
_HANDICAP, _PER_TOLERANCE, _PER_SPELL, _USUAL_GAP = 1.3, 0.125, 0.15, 2.5
_ERRATIC_HANDICAP, _ERRATIC_PATIENCE = 2.0, 2.5
# A spell takes the first many steps, or up to the second if it has nothing to show by then.
_SPELL_STEPS, _LONGEST_SPELL = 60_000, 200_000
# A student is given up after the first many spells, or the second that leave the third of its gap.
_MOST_SPELLS, _STALLED_SPELLS, _PROGRESS = 12, 2, 0.85


@dataclass
class _Line:
    """A student and what each spell of refinement made of it."""

    start: Trial
    policies: Iterator[Policy]
    spells: list[Candidate] = field(default_factory=list)


class Polishing:
    def __init__(self, bench: Bench) -> None:
        self._bench, self._standings = bench, bench.standings
        self._seeds = Seeds("refinement", bench.workshop.request.seed)
        self._lines: dict[Trial, _Line] = {}

    def offer(self) -> Offer | None:
        standings = self._standings
        starts = [
            trial
            for trial in standings.trials
            if not trial.candidate.refined
            and trial.candidate.tabulation is None
            and trial.nbytes >= standings.least_bytes
        ]
        if not starts or standings.is_matched:
            return None
        seeks_smallest = self._bench.workshop.request.max_bytes is None
        offers = [
            self._offer(start, self._handicap(start))
            for start in starts
            if seeks_smallest and self._is_open(start) and self._is_promising(start, starts)
        ]
        best = min(starts, key=lambda trial: trial.cautious_loss)
        if not standings.answer and self._is_open(best):
            offers.append(self._offer(best, math.inf))
        return min(offers, key=lambda offer: offer.rank, default=None)

    def _offer(self, start: Trial, handicap: float) -> Offer:
        title = f"refining {start.candidate}"
        return Offer(title, start.nbytes, partial(self._make, start), handicap)

    def _handicap(self, start: Trial) -> float:
        gaps = self._gaps(start)
        gap = min(gaps) * max(1, min(gaps) / _USUAL_GAP)
        is_small = start.nbytes <= _MOST_BYTES
        first = _HANDICAP + _PER_TOLERANCE * gap if is_small else _ERRATIC_HANDICAP
        return first + _PER_SPELL * (len(gaps) - 1)

    def _is_open(self, start: Trial) -> bool:
        gaps = self._gaps(start)
        earlier, lately = gaps[:-_STALLED_SPELLS], gaps[-_STALLED_SPELLS:]
        is_stalled = bool(earlier) and min(lately) > _PROGRESS * min(earlier)
        return self._standings.wants(start.nbytes) and len(gaps) <= _MOST_SPELLS and not is_stalled

    def _is_promising(self, start: Trial, starts: list[Trial]) -> bool:
        gap = min(self._gaps(start))
        is_outdone = start not in self._lines and any(
            other.nbytes <= start.nbytes and other.loss < start.loss and self._is_open(other)
            for other in starts
        )
        is_near = gap * start.nbytes <= _REACH if start.nbytes <= _MOST_BYTES else start.is_erratic
        return is_near and start.score >= _LEAST_SCORE and not is_outdone and not start.accepted

    def _gaps(self, start: Trial) -> list[float]:
        """The tolerances left to gain: at the start, and after each spell."""
        spells = self._lines[start].spells if start in self._lines else []
        trials = (self._standings.trial_of(candidate) or start for candidate in spells)
        return [max(trial.loss - _SAFE_LOSS, _LEAST_GAP) for trial in (start, *trials)]

    def _make(self, start: Trial) -> Iterator[Candidate]:
        workshop, task = self._bench.workshop, self._bench.workshop.task
        if start not in self._lines:
            policy, seed = start.candidate.policy, workshop.request.seed
            refinement = Refinement(policy, task, workshop.merit, self._seeds, seed)
            # The judge tests each on more episodes than the refinement could afford.
            self._lines[start] = _Line(start, (refinement.leader for _ in refinement))
        line, began = self._lines[start], task.steps
        before = line.spells[-1] if line.spells else start.candidate
        line.spells.append(before)
        patience = 1 if start.nbytes <= _MOST_BYTES else _ERRATIC_PATIENCE
        for policy in line.policies:
            if policy is not line.spells[-1].policy:
                line.spells[-1] = replace(before, policy=policy, refined=True)
            yield line.spells[-1]
            steps = _LONGEST_SPELL if line.spells[-1] is before else _SPELL_STEPS
            if task.steps - began >= self._bench.paced(patience * steps):
                return
