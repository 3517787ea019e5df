"""How a teacher's episodes end, and which other episodes do not end that way."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fuzzy_gym.certification.baseline import Baseline
from fuzzy_gym.tasks.episodes import Ending, Episodes

_ALL_BUT_ALWAYS = 0.95
_LEAST_SHARE_AT_A_LIMIT = 0.25


@dataclass(frozen=True)
class Habit:
    """An episode lasts its full time, or terminates sooner, or does neither.

    The flags alone do not tell which: many environments report their time limit as a termination,
    and some a fall as a truncation.

    Attributes:
        full_length: The fewest steps that count as the full time.
        limit_terminates: Whether the environment sets `terminated` at that point.
        usual: The teacher's way or, if it has both, the one that pays better.
        is_settled: Whether the teacher all but always ends that way.
    """

    full_length: int
    limit_terminates: bool
    usual: Literal["truncated", "terminated"] = "truncated"
    is_settled: bool = False

    @classmethod
    def of(cls, baseline: Baseline) -> "Habit":
        teacher, longest = baseline.teacher, int(baseline.teacher.lengths.max())
        at_longest = teacher.lengths == longest
        others = max(baseline.random.lengths.max(), baseline.trivial.lengths.max())
        terminates = bool(teacher.terminated[at_longest].mean() > 0.5)
        # From a single start, a goal is reached after the same number of steps every time too.
        is_goal = terminates and (others > longest or (teacher.all_alike and others < longest))
        if at_longest.mean() >= _LEAST_SHARE_AT_A_LIMIT and not is_goal:
            clock = cls(longest, terminates)
        else:
            clock = cls(int(teacher.lengths[~teacher.terminated].min(initial=longest)), False)
        ways = {"truncated": clock._lasts(teacher), "terminated": clock._terminates(teacher)}
        usual = max(
            (way for way, own in ways.items() if own.any()),
            key=lambda way: (
                ways[way].mean() >= _ALL_BUT_ALWAYS,
                teacher.returns[ways[way]].mean(),
            ),
            default="truncated",
        )
        return cls(
            clock.full_length,
            clock.limit_terminates,
            "terminated" if usual == "terminated" else "truncated",
            bool(ways[usual].mean() >= _ALL_BUT_ALWAYS),
        )

    def broken_by(self, played: Episodes) -> np.ndarray:
        return ~(self._lasts(played) if self.usual == "truncated" else self._terminates(played))

    def _lasts(self, played: Episodes) -> np.ndarray:
        is_long = (played.lengths >= self.full_length) & (played.endings != Ending.DIVERGED)
        return is_long & (played.terminated == self.limit_terminates)

    def _terminates(self, played: Episodes) -> np.ndarray:
        return (played.endings == Ending.TERMINATED) & ~self._lasts(played)
