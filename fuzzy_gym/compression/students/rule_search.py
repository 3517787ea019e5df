"""Searching for the fewest rules, in the narrowest numbers, that keep the return."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fuzzy_gym.compression.judging import Candidate, Trial
from fuzzy_gym.compression.selection import Selector
from fuzzy_gym.compression.students.narrowing import narrow
from fuzzy_gym.compression.students.refinement import refine
from fuzzy_gym.compression.students.tables.tabulation import action_head
from fuzzy_gym.compression.workshop import Workshop
from fuzzy_gym.runtime.numbers import REAL_FORMATS
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.tasks.seeds import Seeds

RULE_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
# More rules are not tried once this many sizes in a row have brought no gain.
_STALLED_SIZES = 3
_LEAST_GAIN = 0.005
# Budgets are in environment steps, so that the result does not depend on the machine's speed.
_REFINEMENT_STEPS = 1_200_000
_MOST_GENERATIONS = 150
_REFINEMENTS = 3  # twice as many while nothing passes
_STALLED_PLAYOFFS = 4
# Once something passes, a slow environment may spend only this much on shrinking it.
_SHRINKING_SHARE_OF_TIME = 0.1
_PROMISING_SCORE = 0.7
# A format that costs more score than this is too coarse to refine in.
_MOST_ROUNDING_LOSS = 0.1
# A format that moves actions by less than this share of their spread is as good as any wider.
_FAITHFUL = 0.02


class RuleSearch:
    """Imitates with more and more rules until some pass, then refines the smaller sets."""

    def __init__(self, workshop: Workshop, selector: Selector) -> None:
        request, demonstrations = workshop.request, workshop.demonstrations
        self._workshop, self._selector, self._request = workshop, selector, request
        self._demonstrations = demonstrations
        self._sample = demonstrations.sample(2000)
        self._sizes = (request.components,) if request.components else RULE_COUNTS
        self._refinement_seeds = Seeds("refinement", request.seed)
        self._trials: dict[int, list[Trial]] = {}
        self._refined: set[int | None] = set()

    def run(self) -> None:
        for n_rules in self._sizes:
            if self._wants(n_rules) and not self._selector.must_stop():
                self._try_formats(n_rules, self._imitate(n_rules))
        deadline = math.inf
        for done in range(2 * _REFINEMENTS if self._request.max_bytes is None else 1):
            start = self._next_to_refine()
            enough = done >= _REFINEMENTS and self._selector.has_answer()
            if self._selector.has_answer():
                allowed = _SHRINKING_SHARE_OF_TIME * 780
                deadline = min(deadline, time.time() + allowed)
            if start is None or enough or self._selector.must_stop(deadline):
                break
            self._refine(start.candidate, deadline)

    def unplayed(self) -> Iterator[Candidate]:
        n_rules = self._sizes[0]
        yield from reversed(self._formats(n_rules, self._imitate(n_rules)))

    def _imitate(self, n_rules: int) -> Policy:
        from fuzzy_gym.compression.students.imitation import (
            imitate,  # torch, which grids do without
        )

        seed, deadline = self._request.seed, self._selector.clock.deadline
        return imitate(self._workshop, n_rules, seed, deadline)

    def _wants(self, n_rules: int) -> bool:
        scores = [_best_score(trials) for trials in self._trials.values()]
        stalled = len(scores) >= 2 * _STALLED_SIZES and _stalled(scores, _STALLED_SIZES)
        teacher = self._workshop.teacher
        features, head = teacher.observation_space.size, action_head(teacher.action_space)
        least_bytes = (
            n_rules * head.n_outputs * (features + 1)
            + (n_rules > 1) * ((n_rules + 1) * features + 1)
            + sum(numbers.nbytes for numbers in head.constants().values())
        )
        return n_rules not in self._trials and not stalled and self._selector.wants(least_bytes)

    def _formats(self, n_rules: int, policy: Policy) -> list[Candidate]:
        options = (
            Candidate("rules", n_rules, format, narrow(policy, format, self._sample))
            for format in REAL_FORMATS
        )
        return sorted(options, key=lambda option: option.policy.nbytes)

    def _try_formats(self, n_rules: int, policy: Policy) -> None:
        trials = self._trials[n_rules] = []
        wanted = 1.0 * policy.act(self._sample)
        for option in self._formats(n_rules, policy):
            if not self._selector.wants(option.policy.nbytes) or self._selector.must_stop():
                return
            trials.append(self._selector.judge(option))
            if np.abs(option.policy.act(self._sample) - wanted).mean() <= _FAITHFUL * wanted.std():
                return

    def _next_to_refine(self) -> Trial | None:
        starts = [
            next(one for one in trials if one.score >= _best_score(trials) - _MOST_ROUNDING_LOSS)
            for n_rules, trials in self._trials.items()
            if trials and n_rules not in self._refined
        ]
        starts = [start for start in starts if self._selector.wants(start.nbytes)]
        if self._selector.has_answer():
            promising = [start for start in starts if start.score >= _PROMISING_SCORE]
            return min(promising, key=lambda start: start.nbytes, default=None)
        # Nothing passes yet, so the likeliest comes first, with a slight favour to the small.
        return max(starts, key=lambda one: one.score - 0.02 * math.log(one.nbytes), default=None)

    def _refine(self, start: Candidate, deadline: float) -> None:
        self._refined.add(start.components)
        task, merit = self._workshop.task, self._workshop.merit
        generations = refine(start.policy, task, merit, self._refinement_seeds, self._request.seed)
        before, judged = task.steps, start.policy
        scores: list[float] = []
        for generation, policy in enumerate(generations, 1):
            spent = task.steps - before
            if policy is not judged:
                judged = policy
                refined = replace(start, policy=policy, refined=True)
                scores.append(self._selector.judge(refined).score)
            exhausted = (
                spent >= _REFINEMENT_STEPS
                or generation >= _MOST_GENERATIONS
                or _stalled(scores, _STALLED_PLAYOFFS)
            )
            is_over = exhausted or not self._selector.wants(policy.nbytes)
            if is_over or self._selector.must_stop(deadline):
                return


def _stalled(scores: list[float], lately: int) -> bool:
    return len(scores) > lately and max(scores[-lately:]) < max(scores[:-lately]) + _LEAST_GAIN


def _best_score(trials: list[Trial]) -> float:
    return max((trial.score for trial in trials), default=-math.inf)
