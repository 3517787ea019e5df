"""The keywords of `AdaptiveFCDRL`."""

from dataclasses import dataclass
from typing import Any

from fuzzy_gym.agents.settings import ValueSettings
from fuzzy_gym.distributional.q_learning import UpdateRule
from fuzzy_gym.distributional.sampling import LONGEST_HOLD

MAX_NEIGHBORS = 64
_LIMITS = {
    "n_neighbors": MAX_NEIGHBORS,
    "buffer_size": 10_000_000,
    "n_atoms": 10_001,
    "longest_hold": LONGEST_HOLD,
}
# Long traces, sharing and recent replay stabilise a coarse approximation at the price of bias. They
# are needed less with few features, and not at all with a cell for each state.
_TRACE_PER_FEATURE, _MAX_TRACE = 1 / 8, 0.9
# A multiple of the mean TD error. Without this limit, a crash that a random action caused is traced
# back to the states before it, and a lander learns to avoid the ground. With a much lower limit, a
# balancing policy keeps no margin from a fall.
_MAX_TRACED_LOSS = 5.0
TABULAR_DEFAULTS: dict[str, Any] = {
    "off_policy_trace": 0.0,
    "sharing": 0.0,
    "recency": 1.0,
    "exploration_initial_eps": 0.4,
    "exploration_final_eps": 0.05,
    "exploration_fraction": 0.9,
}


@dataclass(frozen=True, kw_only=True, eq=False)
class AdaptiveSettings(ValueSettings):
    """`TABULAR_DEFAULTS` replace some of these defaults where each state has its own cell."""

    exploration_final_eps: float = 0.01
    exploration_fraction: float = 0.33
    n_action_levels: int = 5
    n_clusters: int = 512
    n_neighbors: int | None = None
    refit_until: float = 0.7
    relevance: float = 0.0
    slope_gain: float = 1.0
    sharing: float = 0.8
    trace_decay: float = 0.9
    off_policy_trace: float | None = None
    updates_per_step: float = 24
    recency: float = 3.0
    buffer_size: int = 300_000
    learning_starts: int = 1000
    longest_hold: int = 32
    n_atoms: int = 101

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("refit_until", "relevance", "sharing", "trace_decay"):
            self._check_number(name, 0, 1)
        if self.off_policy_trace is not None:
            self._check_number("off_policy_trace", 0, 1)
        self._check_number("slope_gain", 0, 100)
        self._check_number("updates_per_step", 0, 1000)
        self._check_number("recency", 1, 100)
        self._check_count("n_clusters", 2)
        if self.n_neighbors is not None:
            self._check_count("n_neighbors", 1)
        self._check_count("buffer_size", 100)
        self._check_count("learning_starts", 0)
        self._check_count("longest_hold", 1)
        self._check_count("n_atoms", 2)
        self._check_limits(_LIMITS)

    def rule(self, n_features: int, mean_td_error: float) -> UpdateRule:
        """The update's constants, given the number of used features and the mean TD error."""
        trace = self.off_policy_trace
        if trace is None:
            trace = min(_TRACE_PER_FEATURE * n_features, _MAX_TRACE)
        max_traced_loss = _MAX_TRACED_LOSS * mean_td_error
        return UpdateRule(
            self.gamma, self.trace_decay, trace, self.sharing, self.recency, max_traced_loss
        )

    @staticmethod
    def suggest(trial: Any) -> dict[str, Any]:
        rates = ["lin_0.03", "lin_0.1", "lin_0.3", "lin_0.6"]
        return {
            "gamma": trial.suggest_categorical("gamma", [0.98, 0.99, 0.995, 0.999]),
            "learning_rate": trial.suggest_categorical("learning_rate", rates),
            "exploration_fraction": trial.suggest_float("exploration_fraction", 0.1, 0.9),
            "relevance": trial.suggest_categorical("relevance", [0.0, 0.5, 1.0]),
            "n_clusters": trial.suggest_categorical("n_clusters", [64, 128, 256, 512, 1024, 2048]),
            "n_neighbors": trial.suggest_int("n_neighbors", 4, 32, log=True),
            "sharing": trial.suggest_float("sharing", 0.0, 0.95),
            "trace_decay": trial.suggest_float("trace_decay", 0.5, 0.98),
            "off_policy_trace": trial.suggest_float("off_policy_trace", 0.0, 1.0),
        }
