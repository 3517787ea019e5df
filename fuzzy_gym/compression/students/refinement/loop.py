"""A search proposes, and a paired test on new seeds decides."""

from collections.abc import Iterator
from operator import attrgetter

import numpy as np
from scipy.special import stdtrit

from fuzzy_gym.compression.students.refinement.evolution import Evolution
from fuzzy_gym.compression.students.refinement.gradient import Ascent
from fuzzy_gym.compression.students.refinement.ground import Ground, Merit, tame
from fuzzy_gym.compression.students.refinement.search import Outcome, Search
from fuzzy_gym.compression.students.refinement.shadow import shadow_of
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.simulation.episodes import RUIN, Episodes
from fuzzy_gym.simulation.seeds import Seeds
from fuzzy_gym.simulation.task import Task

_FIRST_EPISODES, _FIRST_STEPS, _MOST_FIRST_EPISODES = 8, 500, 200
# CMA-ES takes policies of up to so many numbers; more of them where a gradient is a poor guide.
_FEW_NUMBERS, _FEW_WITHOUT_A_GUIDE = 60, 250
_COARSE_BITS = 4
_MORE_EFFORT, _MOST_EFFORT = 1.5, 4.0
_TESTING_SHARE = 0.35  # the episodes of a test, against those of the search before it
_LOOKS, _LEAST_PAIRS, _MOST_PAIRS = 3, 8, 64  # pairs for each look
_CONFIDENCE = 0.95


class Refinement:
    """Iterating plays batches of episodes without end, and yields `best` after each.

    Every policy has the formats and the bytes of the first. They depend on no clock, nor on
    `n_jobs`.

    Args:
        policy: Any policy, as it is stored.
        task: Where it plays.
        merit: Gives a number for each episode, whose mean is to rise. None for the return.
        seeds: The source of the episodes' seeds.
        seed: Seeds the search.

    Attributes:
        best: The same object until another has done significantly better on the same new seeds.
        leader: `best`, or the last proposal that was ahead of it, if by too little to be sure.
    """

    def __init__(
        self, policy: Policy, task: Task, merit: Merit | None, seeds: Seeds, seed: int
    ) -> None:
        self.best, self.ground = policy, Ground(task, merit or attrgetter("returns"), seeds)
        visited = self.ground.record([policy], max(_FIRST_EPISODES, len(task.conditions)))
        if visited.lengths.sum() < _FIRST_STEPS:  # too few states to take scales from
            count = min(_MOST_FIRST_EPISODES, int(_FIRST_STEPS / visited.lengths.mean()))
            visited = Episodes.join([visited, self.ground.record([policy], count)])
        self.leader = policy
        kind = Ascent if suits_gradient(policy, visited, self.ground.merit) else Evolution
        self.search: Search = kind(policy, self.ground, visited, np.random.default_rng(seed))
        self._effort, self._looks = 1.0, 1 if visited.all_alike else _LOOKS
        self._searched = 0  # episodes since the last challenge

    def __iter__(self) -> Iterator[Policy]:
        yield self.best
        while True:
            for _ in range(self.search.rounds):
                self.search.advance(self._effort)
                self._searched += len(self.ground.returns)
                yield self.best
            yield from self.challenge()

    def challenge(self) -> Iterator[Policy]:
        """Test the search's proposal against the best, yielding the best after each look."""
        if not self._searched:
            return
        proposal, gains, new_ruins = self.search.propose(self._effort), np.empty(0), 0
        affordable = _TESTING_SHARE * self._searched / (2 * _LOOKS)
        pairs = int(np.clip(affordable, _LEAST_PAIRS, _MOST_PAIRS))
        for look in range(1, self._looks + 1):
            old, new = self.ground.compare([self.best, proposal], pairs)
            gains = np.append(gains, new - old)
            before, after = np.sum(self.ground.returns.reshape(2, -1) <= RUIN, axis=1)
            new_ruins += after - before
            outcome = Outcome.WORSE if new_ruins > 0 else outcome_of(gains)
            # Only a loss ends it early: a few good episodes say nothing of a rare failure.
            if outcome in (Outcome.BEHIND, Outcome.WORSE) or look == self._looks:
                break
            yield self.best
        if outcome in (Outcome.BETTER, Outcome.AHEAD):
            self.leader = proposal
        if outcome is Outcome.BETTER:
            self.best = proposal
        else:  # noise hides what is left to gain
            self._effort = min(_MOST_EFFORT, _MORE_EFFORT * self._effort)
        self._searched = 0
        self.search.hear(outcome, self.best)
        yield self.best


def outcome_of(gains: np.ndarray) -> Outcome:
    """By a one-sided t test of the paired differences, each way."""
    margin = stdtrit(len(gains) - 1, _CONFIDENCE) * gains.std(ddof=1) / np.sqrt(len(gains))
    if gains.mean() > 0:
        return Outcome.BETTER if gains.mean() > margin else Outcome.AHEAD
    return Outcome.WORSE if gains.mean() < -margin else Outcome.BEHIND


def suits_gradient(policy: Policy, visited: Episodes, merit: Merit) -> bool:
    """Whether natural gradient should do better than CMA-ES, from the policy's own episodes."""
    if shadow_of(policy) is None or 2 * len(tame(visited)) <= len(visited):
        return False
    arrays = policy.tunable().values()
    largest = max(arrays, key=lambda numbers: numbers.codes.size)
    is_coarse = largest.format == "float8" or largest.bits <= _COARSE_BITS
    # A gradient cannot tell which steps broke a limit, and does not move a memory's numbers.
    breaks_limits = np.any((merit(visited) != visited.returns) & ~visited.terminated)
    has_integrals = policy.memory is not None and bool(policy.memory.integrals)
    few = _FEW_WITHOUT_A_GUIDE if is_coarse or breaks_limits or has_integrals else _FEW_NUMBERS
    return sum(numbers.codes.size for numbers in arrays) > few
