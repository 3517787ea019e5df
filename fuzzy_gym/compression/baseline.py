"""What the teacher and a random policy return: the scale on which students are judged."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from fuzzy_gym.compression.certificate import Terms
from fuzzy_gym.compression.options import Criteria
from fuzzy_gym.compression.workers import Workers
from fuzzy_gym.tasks.episodes import Episodes
from fuzzy_gym.tasks.seeds import Seeds

EPISODES = 64
_SIGNIFICANCE = 0.01


@dataclass(frozen=True)
class Baseline:
    teacher: Episodes  # with every step recorded
    random: Episodes

    @classmethod
    def measure(cls, workers: Workers, seed: int, rollouts: int = EPISODES) -> "Baseline":
        seeds = Seeds("imitation", seed)
        teacher = workers.play(None, seeds.take(rollouts), record=True)
        return cls(teacher, workers.play_at_random(seeds.take(EPISODES)))

    @property
    def gap(self) -> float:
        return float(self.teacher.returns.mean() - self.random.returns.mean())

    @property
    def beats_random(self) -> bool:
        error = np.hypot(stats.sem(self.teacher.returns), stats.sem(self.random.returns))
        freedom = min(len(self.teacher.returns), len(self.random.returns)) - 1
        return bool(self.gap > stats.t.isf(_SIGNIFICANCE, freedom) * error)

    def score(self, mean_difference: float) -> float:
        """0 is a random policy and 1 the teacher."""
        return 1 + mean_difference / self.gap

    def terms(self, criteria: Criteria) -> Terms:
        tolerance = criteria.return_tolerance
        if tolerance is None:
            tolerance = criteria.tolerance * self.gap
        return Terms(tolerance, self.gap, criteria.confidence, criteria.max_episodes)

    def sentence(self) -> str:
        return (
            f"The teacher returns {self.teacher.returns.mean():.5g} and a random policy "
            f"{self.random.returns.mean():.5g}."
        )

    def no_verdict(self) -> list[str]:
        return [
            "No verdict: the teacher is no better than a random policy, so matching it shows "
            "nothing.",
            self.sentence(),
            "Check the environment and its wrappers. If the teacher was trained under "
            "VecNormalize, pass its statistics with --vec-normalize.",
        ]
