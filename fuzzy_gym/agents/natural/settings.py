"""The keywords of `NaturalActorCritic`."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fuzzy_gym.agents.settings import BaseSettings, Schedule

_LIMITS = {"n_units": 512, "batch_size": 100_000}
_LEAST_SHARE_OF_DEVIATION = 0.1  # with less noise, the critic's errors drown what an action did


@dataclass(frozen=True, kw_only=True, eq=False)
class NaturalSettings(BaseSettings):
    gamma: float | None = None
    learning_rate: float | str | Schedule = "lin_0.02"
    gae_lambda: float | None = None
    n_units: int = 24
    batch_size: int = 1000
    initial_deviation: float = 1.0
    final_deviation: float = 0.25
    damping: float = 0.06

    structural: ClassVar[tuple[str, ...]] = ("n_units",)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("gamma", "gae_lambda"):
            if getattr(self, name) is not None:
                self._check_number(name, 0, 1)
        for name in ("initial_deviation", "final_deviation", "damping"):
            self._check_number(name, 1e-6, 1e6)
        self._check_count("n_units", 0)
        self._check_count("batch_size", 16)
        self._check_limits(_LIMITS)

    def trace_decay(self, discount: float) -> float:
        """By default, measured rewards fill a fifth of the horizon and the critic the rest."""
        return discount**4 if self.gae_lambda is None else self.gae_lambda

    def most_deviation(self, remaining: float) -> float:
        """It falls over the second half of a run, so that the mean must do without noise."""
        fall = self.initial_deviation - self.final_deviation
        return self.final_deviation + fall * min(2 * remaining, 1)

    def allowed_deviation(self, learned: np.ndarray, remaining: float, halved: bool) -> np.ndarray:
        """Halving stops at `final_deviation`."""
        if halved:
            learned = np.minimum(learned, np.maximum(learned / 2, self.final_deviation))
        most = self.most_deviation(remaining)
        return learned.clip(_LEAST_SHARE_OF_DEVIATION * most, most)

    @staticmethod
    def suggest(trial: Any) -> dict[str, Any]:
        rates = ["lin_0.005", "lin_0.01", "lin_0.02", "lin_0.05", "lin_0.1"]
        return {
            "gamma": trial.suggest_categorical("gamma", [0.9, 0.95, 0.98, 0.99, 0.995, 0.998]),
            "learning_rate": trial.suggest_categorical("learning_rate", rates),
            "n_units": trial.suggest_categorical("n_units", [0, 8, 16, 24, 48]),
            "batch_size": trial.suggest_categorical("batch_size", [500, 1000, 2000, 4000]),
            "initial_deviation": trial.suggest_float("initial_deviation", 0.25, 1.0),
            "damping": trial.suggest_float("damping", 0.01, 1.0, log=True),
        }
