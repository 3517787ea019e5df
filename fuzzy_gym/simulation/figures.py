"""Per-episode figures: every number in `info`, and how the actions moved."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

STATISTICS = ("mean", "max", "min", "last")
CHATTER, SATURATION = "action_chatter", "action_saturation"
# What a key's values were, from the most general kind to the least.
NUMBER, WHOLE, FLAG = 0, 1, 2
_COLUMNS = (*STATISTICS, "changes", "share given", "given last", "kind")
ABSENT = (math.nan,) * len(_COLUMNS)
_MOST_LABELS = 16  # a key with more holds ids or messages


@dataclass(frozen=True)
class Figures:
    """For each key, a row an episode, which begins with `STATISTICS` over the steps that gave it.

    Then come how often it changed, the share of steps that gave it, whether the last did, and its
    kind. A NaN counts as no value, and the row is NaN where the key had none.
    """

    count: int
    table: dict[str, np.ndarray]

    @classmethod
    def of(cls, episodes: Sequence[Mapping[str, tuple[float, ...]]]) -> "Figures":
        keys = dict.fromkeys(key for own in episodes for key in own)
        table = {key: np.array([own.get(key, ABSENT) for own in episodes]) for key in keys}
        return cls(len(episodes), table)

    @classmethod
    def join(cls, parts: Sequence["Figures"]) -> "Figures":
        keys = dict.fromkeys(key for part in parts for key in part.table)
        table = {key: np.concatenate([part.rows(key) for part in parts]) for key in keys}
        return cls(sum(part.count for part in parts), table)

    def select(self, positions: np.ndarray) -> "Figures":
        return Figures(len(positions), {key: rows[positions] for key, rows in self.table.items()})

    def values(self, key: str, statistic: str) -> np.ndarray:
        return self.rows(key)[:, _COLUMNS.index(statistic)]

    def outcome_keys(self) -> list[str]:
        """Without the labels of any key that has too many for them to name outcomes."""
        labelled = Counter(key.partition("=")[0] for key in self.table if "=" in key)
        return [key for key in self.table if labelled[key.partition("=")[0]] <= _MOST_LABELS]

    def is_given_only_when_set(self, key: str) -> bool:
        """As a label is, and some environments' flags."""
        extremes = np.hstack([self.values(key, "min"), self.values(key, "max")])
        return bool(np.all(np.isnan(extremes) | (extremes == 1)))

    def values_over_all_steps(self, key: str, statistic: str) -> np.ndarray:
        """For such a key, which is 0 wherever it is missing."""
        share, last = (
            np.nan_to_num(self.values(key, one)) for one in ("share given", "given last")
        )
        return 1.0 * {"mean": share, "max": share > 0, "min": share == 1, "last": last}[statistic]

    def gave(self, key: str) -> np.ndarray:
        """Which episodes gave the key a value."""
        return ~np.isnan(self.values(key, "kind"))

    def was_set(self, key: str) -> np.ndarray:
        """Which episodes gave the key a value other than 0."""
        return (self.values(key, "max") > 0) | (self.values(key, "min") < 0)

    def kind(self, key: str) -> int:
        """The most general kind that was seen. A key that never appeared is an unset flag."""
        return int(np.nanmin(self.values(key, "kind"), initial=FLAG))

    def rows(self, key: str) -> np.ndarray:
        return self.table[key] if key in self.table else np.tile(ABSENT, (self.count, 1))


def is_action_figure(key: str) -> bool:
    return key.partition("[")[0] in (CHATTER, SATURATION)
