"""What the lengths of the episodes say: their time limit, and how to learn from their falls."""

import math
from dataclasses import dataclass

import numpy as np

from fuzzy_gym.policy_gradient import Transitions

_USUAL_STEPS, _FAR_STEPS = 100, 200
_TIES_THAT_SHOW_A_LIMIT = 3
_ENOUGH_OUTCOMES, _ENOUGH_FALLS, _MOST_SHARE = 10, 4, 4


@dataclass
class Longest:
    """The longest episodes so far. Many environments report their time limit as a termination."""

    length: int = 0
    n_truncated: int = 0
    n_terminated: int = 0
    latest_end: int = 0  # the longest among the shorter episodes that terminated

    def note(self, length: int, terminated: bool) -> None:
        if length > self.length:
            self.latest_end = self.length if self.n_terminated else self.latest_end
            self.length, self.n_truncated, self.n_terminated = length, 0, 0
        if length == self.length:
            self.n_terminated += terminated
            self.n_truncated += not terminated
        elif terminated:
            self.latest_end = max(self.latest_end, length)

    @property
    def ends_on_time(self) -> bool:
        return self.n_terminated >= _TIES_THAT_SHOW_A_LIMIT and not self.n_truncated

    @property
    def time_limit(self) -> int | None:
        return self.length if self.n_truncated or self.ends_on_time else None

    @property
    def discount(self) -> float:
        """A fall beyond the horizon costs nothing, so a robot that sees too little dives for speed.

        But values that reach far past the time limit rest on states that no episode shows.
        """
        farthest = 1 - 1 / (_FAR_STEPS if self.latest_end > _FAR_STEPS else _USUAL_STEPS)
        limit = self.time_limit
        return min(farthest, limit / (limit + 2)) if limit else farthest


def horizon(discount: float, most: int) -> float:
    """The steps that a value reaches over. `most` stands in where there is no discount."""
    return 1 / (1 - discount) if discount < 1 else most


def share_of_step(steps: Transitions, discount: float, longest: int, n_actions: int) -> float:
    """A factor on the KL divergence, for a batch from `stretches`.

    One that spans few horizons holds few independent outcomes, and is trusted less. Many falls bear
    a longer step where one action takes the blame. With several, haste settles on a poor gait; and
    without falls to bound the states, it makes a regulator unstable in the rare ones.
    """
    count = len(steps.rewards)
    n_falls = int(np.sum(steps.next_features[steps.terminated, -1] < longest))
    n_outcomes = max(count * (1 - discount), count / (longest or count), n_falls)
    plenty = min(max(n_falls / _ENOUGH_FALLS, 1), _MOST_SHARE) if n_actions == 1 else 1
    return math.sqrt(min(n_outcomes / _ENOUGH_OUTCOMES, 1)) * plenty
