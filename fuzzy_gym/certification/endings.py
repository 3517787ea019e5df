"""The kinds of ending that a task's episodes can be told to have."""

from dataclasses import dataclass, replace

import numpy as np

from fuzzy_gym.certification.baseline import Baseline
from fuzzy_gym.simulation.episodes import Ending, Episodes

TERMINATED, TRUNCATED, DIVERGED = "terminated", "truncated", "diverged"
EARLY, BADLY = "ended early", "terminated badly"
# Each kind, and what a policy does in such an episode.
ENDINGS = {
    TERMINATED: "terminates",
    TRUNCATED: "is truncated",
    DIVERGED: "diverges",
    EARLY: "ends before the time limit",
    BADLY: "terminates on a low reward",
}
_LEAST_SHARE_AT_A_LIMIT = 0.25


@dataclass(frozen=True)
class EndingKinds:
    """What tells endings apart where `terminated` and `truncated` do not.

    Attributes:
        time_limit: In steps. Many environments report it as a termination, and some report a fall
            as a truncation.
        low_reward: Where a goal and a crash both terminate, a crash's last reward is below this.
    """

    time_limit: int | None = None
    low_reward: float | None = None

    @classmethod
    def of(cls, baseline: Baseline) -> "EndingKinds":
        longest = int(baseline.every.lengths.max())
        is_limit = not baseline.every.terminated[baseline.every.lengths == longest].all() or any(
            np.mean(played.lengths == longest) >= _LEAST_SHARE_AT_A_LIMIT
            for played in (baseline.teacher, baseline.random, baseline.trivial)
        )
        return cls(longest if is_limit else None, _low_reward(baseline, longest + (not is_limit)))

    def occurrences(self, played: Episodes) -> dict[str, np.ndarray]:
        """For each kind, which episodes ended so."""
        terminated = played.endings == Ending.TERMINATED
        kinds = {
            TERMINATED: terminated,
            TRUNCATED: ~played.terminated,
            DIVERGED: played.endings == Ending.DIVERGED,
        }
        if self.time_limit is not None:
            kinds[EARLY] = played.lengths < self.time_limit
        if self.low_reward is not None:
            kinds[BADLY] = terminated & (played.last_rewards < self.low_reward)
        return kinds

    def trivial_occurrences(self, played: Episodes) -> dict[str, np.ndarray]:
        """The same, with a crash counted as a missed goal, lest it make terminating look bad."""
        if (crashed := self.occurrences(played).get(BADLY)) is None:
            return self.occurrences(played)
        missed = replace(
            played,
            endings=np.where(crashed, Ending.TRUNCATED, played.endings),
            lengths=np.where(crashed, self.time_limit or 0, played.lengths),
        )
        return self.occurrences(missed) | {BADLY: crashed}


def _low_reward(baseline: Baseline, time_limit: int) -> float | None:
    """Midway between a goal's last reward and a crash's, if the task has both.

    It has if the teacher mostly terminates on its episode's best reward, and the trivial policies
    mostly on less than the teacher gets in an average step.
    """
    teacher, trivial = (
        played.select(
            np.flatnonzero((played.endings == Ending.TERMINATED) & (played.lengths < time_limit))
        )
        for played in (baseline.teacher, Episodes.join(baseline.trivials))
    )
    is_goal = teacher.last_rewards >= teacher.best_rewards
    if not len(trivial) or not len(teacher) or is_goal.mean() <= 0.5:
        return None
    goal, crash = np.median(teacher.last_rewards[is_goal]), np.median(trivial.last_rewards)
    average = teacher.returns.sum() / teacher.lengths.sum()
    return float(goal + crash) / 2 if crash < min(average, goal) else None
