"""Per-episode figures: every number in `info`, and how the actions moved."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import Any

import numpy as np

from fuzzy_gym.runtime.spaces import NO_BOUND, Space
from fuzzy_gym.tasks.secrets import is_secret_name

STATISTICS = ("mean", "max", "min", "last")
CHATTER, SATURATION = "action_chatter", "action_saturation"
# What a key's values were, from the most general kind to the least.
NUMBER, WHOLE, FLAG = 0, 1, 2
MOST_ARRAY_ENTRIES = 32
_COLUMNS = (*STATISTICS, "changes", "kind")
_SCALARS = frozenset({bool, int, float, np.bool_, np.int64, np.float32, np.float64})
# A word or a few, such as "docked". Ids, times and messages are new each time, and have digits.
_LABEL = re.compile(r"[^\W\d](?:[^\W\d]|[ -]){0,31}")
_NEAR_BOUND = 0.005  # of the action's range; a squashed action never quite arrives
_ABSENT = (math.nan,) * len(_COLUMNS)


@dataclass(frozen=True)
class Figures:
    """For each key, a row an episode: `STATISTICS` over its steps, its changes and its kind.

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
        return self.rows(key)[:, _COLUMNS.index(statistic)]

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
        return self.table[key] if key in self.table else np.tile(_ABSENT, (self.count, 1))


class Tally:
    """Gathers one episode's `info`.

    Nested keys become `outer.inner`, arrays `key[i]`, and a word or an Enum the flag `key=word`.
    """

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
            elif isinstance(value, Enum | str):
                if flag := _label_flag(key, value.name if isinstance(value, Enum) else value):
                    self._values[flag].append(True)
            elif isinstance(value, int | float):
                self._values[key].append(float(value))
            elif hasattr(value, "tolist") and math.prod(value.shape) <= MOST_ARRAY_ENTRIES:
                self.add({key: _entries(value)})

    def summary(self, space: Space, actions: np.ndarray) -> dict[str, tuple[float, ...]]:
        """The episode's row for each key. A key in `info` hides one of ours."""
        rows = {}
        for key, steps in _action_figures(space, actions).items():
            columns = steps.mean(0), steps.max(0), steps.min(0), steps[-1], np.zeros(space.size)
            each = np.column_stack([*columns, np.full(space.size, NUMBER)])
            rows[key] = tuple(each.max(axis=0))  # the worst actuator's, lest the others hide it
            if space.size > 1:
                rows |= {f"{key}[{i}]": tuple(row) for i, row in enumerate(each.tolist())}
        return rows | {str(key): _row(np.array(values)) for key, values in self._values.items()}


@lru_cache(maxsize=1024)
def _label_flag(key: Any, label: str) -> str | None:
    return f"{key}={label}" if _LABEL.fullmatch(label) and not is_secret_name(key) else None


def _entries(array: Any) -> Any:
    """An array or a tensor as one value or a list of them, and a pandas Series by its labels."""
    if hasattr(array, "items"):
        return dict(array.items())
    entries = array.reshape(-1).tolist()
    return entries[0] if len(entries) == 1 else entries


def is_action_figure(key: str) -> bool:
    return key.partition("[")[0] in (CHATTER, SATURATION)


def _action_figures(space: Space, actions: np.ndarray) -> dict[str, np.ndarray]:
    """Chatter is the change from step to step, and saturation whether an action is at a bound.

    A Box's change is a share of its range if it has one, and any other change counts as 1. Each
    array has a row for each step and a column for each actuator.
    """
    flat = actions.reshape(len(actions), -1)
    if space.kind != "box":
        return {CHATTER: flat[1:] != flat[:-1]} if len(flat) > 1 else {}
    width = space.high - space.low
    width = np.where((width > 0) & (width < NO_BOUND), width, 1)
    flat = flat.clip(space.low, space.high)
    figures = {CHATTER: np.abs(flat[1:] - flat[:-1]) / width} if len(flat) > 1 else {}
    if np.abs([space.low, space.high]).min() < NO_BOUND:
        room = np.minimum(flat - space.low, space.high - flat)
        # An actuator whose bounds meet has nowhere else to be.
        figures[SATURATION] = (room <= _NEAR_BOUND * width) & (space.low < space.high)
    return figures


def _row(values: np.ndarray) -> tuple[float, ...]:
    numbers = values.astype(np.float64)
    if math.isnan(total := numbers.sum()):
        numbers = numbers[~np.isnan(numbers)]
        if not len(numbers):
            return _ABSENT
        total = math.inf if math.isnan(total := numbers.sum()) else total
    mean, changes = total / len(numbers), int(np.count_nonzero(numbers[1:] != numbers[:-1]))
    is_whole = math.isfinite(total) and (numbers == numbers.round()).all()
    kind = FLAG if values.dtype == bool else WHOLE if is_whole else NUMBER
    return mean, numbers.max(), numbers.min(), numbers[-1], changes, kind
