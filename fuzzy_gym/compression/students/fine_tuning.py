"""Fine-tuning on return: the refinement of one policy, and the family that proposes it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter

import numpy as np
from scipy.special import stdtrit

from fuzzy_gym.compression.candidates import Candidate, Trial
from fuzzy_gym.compression.students.family import Proposal, SearchContext, cheapest
from fuzzy_gym.compression.students.policy_search import (
    CmaEs,
    Merit,
    NaturalGradient,
    Objective,
    Optimizer,
    Outcome,
    float_model,
    stable_episodes,
)
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.simulation.episodes import RUIN, Episodes
from fuzzy_gym.simulation.scenario import Seeds
from fuzzy_gym.simulation.task import Task

_FIRST_EPISODES, _FIRST_STEPS, _MAX_FIRST_EPISODES = 8, 500, 200
# CMA-ES takes policies of up to this many numbers, and more where the gradient is a poor guide.
_FEW_NUMBERS, _FEW_WITH_POOR_GRADIENT = 60, 250
_COARSE_BITS = 4
_EFFORT_GROWTH, _MAX_EFFORT = 1.5, 4.0
_TESTING_SHARE = 0.35  # the episodes of a test, relative to those of the search before it
_LOOKS, _MIN_PAIRS, _MAX_PAIRS = 3, 8, 64  # a test's interim analyses, and the pairs for each
_CONFIDENCE = 0.95

# Refinement can move a few numbers far, or many a little: its reach is in tolerances times bytes. A
# larger student gains too little for a step, unless it is erratic, which more bytes seldom cure.
_REACH, _MAX_BYTES, _MIN_SCORE = 800, 200, 0.6
# In tolerances: a loss at which a certificate comes easily, and the least gap to it that counts.
_SAFE_LOSS, _MIN_GAP = 0.5, 0.2
# Imitation is cheaper, so it first gets to try this many times the size: more for each tolerance
# that is left to gain, and for each round so far. Past a typical gap the penalty grows faster.
_PENALTY, _PER_TOLERANCE, _PER_ROUND, _TYPICAL_GAP = 1.3, 0.125, 0.15, 2.5
_ERRATIC_PENALTY, _ERRATIC_PATIENCE = 2.0, 2.5
# The steps in a round, and the most that it takes while it has found nothing better.
_ROUND_STEPS, _MAX_ROUND_STEPS = 60_000, 200_000
# A student is given up after the most rounds, or when the last few leave this share of its gap.
_MAX_ROUNDS, _STALLED_ROUNDS, _PROGRESS = 12, 2, 0.85


class Refinement:
    """Improves a policy: an optimiser proposes, and a paired test on new seeds decides.

    Iterating plays batches of episodes without end, and yields `best` after each. Every policy has
    the formats and the bytes of the first, and depends on neither the clock nor `n_jobs`.

    Args:
        policy: Any policy, as it is stored.
        task: Where it plays.
        merit: Gives a number for each episode, whose mean is maximised. None for the return.
        seeds: The source of the episodes' seeds.
        seed: Seeds the optimiser.

    Attributes:
        best: The same object until another has done significantly better on the same new seeds.
        leader: `best`, or the last proposal that was ahead of it, if by too little to be sure.
    """

    def __init__(
        self, policy: Policy, task: Task, merit: Merit | None, seeds: Seeds, seed: int
    ) -> None:
        self.best = self.leader = policy
        self.objective = Objective(task, merit or attrgetter("returns"), seeds)
        visited = self.objective.record([policy], max(_FIRST_EPISODES, len(task.conditions)))
        if visited.lengths.sum() < _FIRST_STEPS:  # too few states to take scales from
            count = min(_MAX_FIRST_EPISODES, int(_FIRST_STEPS / visited.lengths.mean()))
            visited = Episodes.join([visited, self.objective.record([policy], count)])
        kind = NaturalGradient if suits_gradient(policy, visited, self.objective.merit) else CmaEs
        rng = np.random.default_rng(seed)
        self.optimizer: Optimizer = kind(policy, self.objective, visited, rng)
        self._effort, self._looks = 1.0, 1 if visited.all_alike else _LOOKS
        self._searched = 0  # episodes since the last challenge

    def __iter__(self) -> Iterator[Policy]:
        yield self.best
        while True:
            for _ in range(self.optimizer.batches_per_proposal):
                self.optimizer.advance(self._effort)
                self._searched += len(self.objective.returns)
                yield self.best
            yield from self.challenge()

    def challenge(self) -> Iterator[Policy]:
        """Test the optimiser's proposal against `best`, and yield `best` after each batch."""
        if not self._searched:
            return
        proposal, gains, extra_divergences = self.optimizer.propose(self._effort), np.empty(0), 0
        affordable = _TESTING_SHARE * self._searched / (2 * _LOOKS)
        pairs = int(np.clip(affordable, _MIN_PAIRS, _MAX_PAIRS))
        for look in range(1, self._looks + 1):
            old, new = self.objective.compare([self.best, proposal], pairs)
            gains = np.append(gains, new - old)
            before, after = np.sum(self.objective.returns.reshape(2, -1) <= RUIN, axis=1)
            extra_divergences += after - before
            outcome = Outcome.WORSE if extra_divergences > 0 else outcome_of(gains)
            # Only a loss ends it early: a few good episodes say nothing of a rare failure.
            if outcome in (Outcome.BEHIND, Outcome.WORSE) or look == self._looks:
                break
            yield self.best
        if outcome in (Outcome.BETTER, Outcome.AHEAD):
            self.leader = proposal
        if outcome is Outcome.BETTER:
            self.best = proposal
        else:  # noise hides what is left to gain
            self._effort = min(_MAX_EFFORT, _EFFORT_GROWTH * self._effort)
        self._searched = 0
        self.optimizer.observe(outcome, self.best)
        yield self.best


def outcome_of(gains: np.ndarray) -> Outcome:
    """The outcome of a one-sided t test on the paired differences, in each direction."""
    margin = stdtrit(len(gains) - 1, _CONFIDENCE) * gains.std(ddof=1) / np.sqrt(len(gains))
    if gains.mean() > 0:
        return Outcome.BETTER if gains.mean() > margin else Outcome.AHEAD
    return Outcome.WORSE if gains.mean() < -margin else Outcome.BEHIND


def suits_gradient(policy: Policy, visited: Episodes, merit: Merit) -> bool:
    """Whether natural gradient should do better than CMA-ES, from the policy's own episodes."""
    if float_model(policy) is None or 2 * len(stable_episodes(visited)) <= len(visited):
        return False
    arrays = policy.tunable().values()
    largest = max(arrays, key=lambda numbers: numbers.codes.size)
    is_coarse = largest.format == "float8" or largest.bits <= _COARSE_BITS
    # The gradient cannot tell which steps broke a limit, and does not move a memory's numbers.
    breaks_limits = np.any((merit(visited) != visited.returns) & ~visited.terminated)
    has_integrals = policy.memory is not None and bool(policy.memory.integrals)
    few = _FEW_WITH_POOR_GRADIENT if is_coarse or breaks_limits or has_integrals else _FEW_NUMBERS
    return sum(numbers.codes.size for numbers in arrays) > few


@dataclass
class _Run:
    """The refinement of one student, and the candidate that each round of it ended with."""

    policies: Iterator[Policy]
    rounds: list[Candidate] = field(default_factory=list)


class FineTuning:
    """Proposes to refine trained students that fell a little short, a round at a time."""

    def __init__(self, context: SearchContext) -> None:
        self._context, self._leaderboard = context, context.leaderboard
        self._seeds = Seeds("refinement", context.options.seed)
        self._runs: dict[Trial, _Run] = {}

    def propose(self) -> Proposal | None:
        leaderboard = self._leaderboard
        starts = [
            trial
            for trial in leaderboard.trials
            if not trial.candidate.refined
            and trial.candidate.tabulation is None
            and trial.nbytes >= leaderboard.min_bytes
        ]
        if not starts or leaderboard.matches_teacher:
            return None
        seeks_smallest = self._context.options.max_bytes is None
        proposals = [
            self._proposal(start, self._penalty(start))
            for start in starts
            if seeks_smallest and self._may_continue(start) and self._is_promising(start, starts)
        ]
        best = min(starts, key=lambda trial: trial.pessimistic_loss)
        if not leaderboard.incumbent and self._may_continue(best):
            proposals.append(self._proposal(best, math.inf))
        return cheapest(proposals)

    def _proposal(self, start: Trial, penalty: float) -> Proposal:
        description = f"refining {start.candidate}"
        return Proposal(description, start.nbytes, partial(self._refine, start), penalty)

    def _penalty(self, start: Trial) -> float:
        gaps = self._gaps(start)
        gap = min(gaps) * max(1, min(gaps) / _TYPICAL_GAP)
        is_small = start.nbytes <= _MAX_BYTES
        initial = _PENALTY + _PER_TOLERANCE * gap if is_small else _ERRATIC_PENALTY
        return initial + _PER_ROUND * (len(gaps) - 1)

    def _may_continue(self, start: Trial) -> bool:
        gaps = self._gaps(start)
        earlier, latest = gaps[:-_STALLED_ROUNDS], gaps[-_STALLED_ROUNDS:]
        is_stalled = bool(earlier) and min(latest) > _PROGRESS * min(earlier)
        could_win = self._leaderboard.could_win(start.nbytes)
        return could_win and len(gaps) <= _MAX_ROUNDS and not is_stalled

    def _is_promising(self, start: Trial, starts: list[Trial]) -> bool:
        gap = min(self._gaps(start))
        is_dominated = start not in self._runs and any(
            other.nbytes <= start.nbytes and other.loss < start.loss and self._may_continue(other)
            for other in starts
        )
        is_near = gap * start.nbytes <= _REACH if start.nbytes <= _MAX_BYTES else start.is_erratic
        return is_near and start.score >= _MIN_SCORE and not is_dominated and not start.accepted

    def _gaps(self, start: Trial) -> list[float]:
        """The tolerances that were left to gain at the start, and after each round."""
        rounds = self._runs[start].rounds if start in self._runs else []
        trials = (self._leaderboard.trial_of(candidate) or start for candidate in rounds)
        return [max(trial.loss - _SAFE_LOSS, _MIN_GAP) for trial in (start, *trials)]

    def _refine(self, start: Trial) -> Iterator[Candidate]:
        context, task = self._context, self._context.task
        if start not in self._runs:
            policy, seed = start.candidate.policy, context.options.seed
            refinement = Refinement(policy, task, context.merit, self._seeds, seed)
            # The evaluator plays more episodes than refinement's test, so it can judge the leader.
            self._runs[start] = _Run(refinement.leader for _ in refinement)
        run, first_step = self._runs[start], task.steps
        before = run.rounds[-1] if run.rounds else start.candidate
        run.rounds.append(before)
        patience = 1 if start.nbytes <= _MAX_BYTES else _ERRATIC_PATIENCE
        for policy in run.policies:
            if policy is not run.rounds[-1].policy:
                run.rounds[-1] = replace(before, policy=policy, refined=True)
            yield run.rounds[-1]
            steps = _MAX_ROUND_STEPS if run.rounds[-1] is before else _ROUND_STEPS
            if task.steps - first_step >= context.step_budget(patience * steps):
                return
