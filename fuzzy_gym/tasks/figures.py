"""Per-episode figures: every number in `info`, and how the actions moved."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuzzy_gym.runtime.spaces import NO_BOUND, Space

STATISTICS = ("mean", "max", "min", "last")
CHATTER, SATURATION = "action_chatter", "action_saturation"
# What a key's values were, from the most general kind to the least.
NUMBER, ZERO_OR_ONE, FLAG = 0, 1, 2
MOST_ARRAY_ENTRIES = 32
_SCALARS = frozenset({bool, int, float, np.bool_, np.int64, np.float32, np.float64})
_NEAR_BOUND = 0.005  # of the action's range; a squashed action never quite arrives
_ABSENT = (math.nan,) * (len(STATISTICS) + 1)


@dataclass(frozen=True)
class Figures:
    """For each key, a row an episode: `STATISTICS` over its steps, then the kind of its values.

    A NaN counts as no value, and the row is NaN where the key had none.
    """

    count: int
    table: dict[str, np.ndarray]

    @classmethod
    def of(cls, episodes: Sequence[Mapping[str, tuple[float, ...]]]) -> "Figures":
        keys = dict.fromkeys(key for own in episodes for key in own)
        table = {key: np.array([own.get(key, _ABSENT) for own in episodes]) for key in keys}
        return cls(len(episodes), table)

    @classmethod
    def join(cls, parts: Sequence["Figures"]) -> "Figures":
        keys = dict.fromkeys(key for part in parts for key in part.table)
        table = {key: np.concatenate([part.rows(key) for part in parts]) for key in keys}
        return cls(sum(part.count for part in parts), table)

    def select(self, positions: np.ndarray) -> "Figures":
        return Figures(len(positions), {key: rows[positions] for key, rows in self.table.items()})

    def values(self, key: str, statistic: str) -> np.ndarray:
        return self.rows(key)[:, STATISTICS.index(statistic)]

    def kind(self, key: str) -> int:
        """The most general kind that was seen. A key that never appeared is an unset flag."""
        return int(np.nanmin(self.rows(key)[:, -1], initial=FLAG))

    def rows(self, key: str) -> np.ndarray:
        return self.table[key] if key in self.table else np.tile(_ABSENT, (self.count, 1))


class Tally:
    """Gathers one episode's `info`. Nested keys become `outer.inner`, and arrays `key[i]`."""

    def __init__(self) -> None:
        self._values: dict[Any, list[Any]] = defaultdict(list)

    def add(self, info: Mapping[Any, Any]) -> None:
        for key, value in info.items():
            if type(value) in _SCALARS:
                self._values[key].append(value)
            elif isinstance(value, Mapping):
                self.add({f"{key}.{name}": member for name, member in value.items()})
            elif isinstance(value, list | tuple) and len(value) <= MOST_ARRAY_ENTRIES:
                self.add({f"{key}[{i}]": member for i, member in enumerate(value)})
            elif isinstance(value, int | float):
                self._values[key].append(float(value))
            elif hasattr(value, "tolist") and math.prod(value.shape) <= MOST_ARRAY_ENTRIES:
                entries = value.reshape(-1).tolist()
                self.add({key: entries[0] if len(entries) == 1 else entries})

    def summary(self, space: Space, actions: np.ndarray) -> dict[str, tuple[float, ...]]:
        """The episode's row for each key. A key in `info` hides one of ours."""
        moves = _action_figures(space, actions)
        own = {key: (*_row(values)[:-1], NUMBER) for key, values in moves.items()}
        return own | {str(key): _row(np.array(values)) for key, values in self._values.items()}


def _action_figures(space: Space, actions: np.ndarray) -> dict[str, np.ndarray]:
    """Chatter is the change from step to step, and saturation the share of actions at a bound.

    A Box's change is a share of its range if it has one, and any other change counts as 1.
    """
    flat = actions.reshape(len(actions), -1)
    if space.kind != "box":
        return {CHATTER: (flat[1:] != flat[:-1]).mean(axis=1)} if len(flat) > 1 else {}
    width = space.high - space.low
    width = np.where((width > 0) & (width < NO_BOUND), width, 1)
    flat = flat.clip(space.low, space.high)
    figures = (
        {CHATTER: (np.abs(flat[1:] - flat[:-1]) / width).mean(axis=1)} if len(flat) > 1 else {}
    )
    if np.abs([space.low, space.high]).min() < NO_BOUND:
        room = np.minimum(flat - space.low, space.high - flat)
        figures[SATURATION] = (room <= _NEAR_BOUND * width).mean(axis=1)
    return figures


def _row(values: np.ndarray) -> tuple[float, ...]:
    numbers = values.astype(np.float64)
    if math.isnan(total := numbers.sum()):
        numbers = numbers[~np.isnan(numbers)]
        if not len(numbers):
            return _ABSENT
        total = math.inf if math.isnan(total := numbers.sum()) else total
    mean, high, low = total / len(numbers), numbers.max(), numbers.min()
    kind = ZERO_OR_ONE if low >= 0 and high <= 1 and not (numbers % 1).any() else NUMBER
    return mean, high, low, numbers[-1], FLAG if values.dtype == bool else kind
