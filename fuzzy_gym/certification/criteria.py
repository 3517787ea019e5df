"""What a user can ask of a certificate. Light to import, so that `--help` can read it."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from fuzzy_gym.runtime.errors import require

MOST_EPISODES = 10**7


@dataclass(frozen=True)
class Criteria:
    """What a certificate must show, and what it may spend.

    `tolerance` is a share of the baseline's scale. `return_tolerance`, in the task's own units,
    takes its place.
    """

    tolerance: float = 0.02
    return_tolerance: float | None = None
    confidence: float = 0.95
    max_episodes: int = 2000
    time_limit: float = 780.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_left_out = name == "return_tolerance" and value is None
            require(is_left_out or isinstance(value, Real), f"{name} is a number, not {value!r}")
        require(
            0 <= self.tolerance < 1,
            f"tolerance is a share of the teacher's lead, from 0 to below 1, not {self.tolerance}; "
            "for the task's own units use return_tolerance (--return-tolerance)",
        )
        require(
            0 <= (self.return_tolerance or 0) < math.inf,
            f"return_tolerance must be 0 or more, not {self.return_tolerance}",
        )
        require(0 < self.confidence < 1, f"confidence must be in (0, 1), not {self.confidence}")
        require(self.time_limit > 0, f"time_limit must be positive, not {self.time_limit}")
        require_counts(2, max_episodes=self.max_episodes)
        require(
            self.max_episodes <= MOST_EPISODES,
            f"max_episodes is past the limit of {MOST_EPISODES:,}",
        )

    def flags(self) -> list[str]:
        """Those that ask for the same tolerance and confidence, where they are not the defaults."""
        asked = "tolerance" if self.return_tolerance is None else "return_tolerance"
        return [
            f"--{name.replace('_', '-')} {float(value)}"
            for name in (asked, "confidence")
            if (value := getattr(self, name)) != getattr(Criteria, name)
        ]


def require_counts(least: int, **counts: object) -> None:
    for name, count in counts.items():
        require(
            count is None or (isinstance(count, Integral) and int(count) >= least),
            f"{name} must be a whole number of at least {least}, not {count!r}",
        )
