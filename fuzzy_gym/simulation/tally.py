"""Reading one episode's `info` and actions into rows of figures."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum, Flag
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np

from fuzzy_gym.runtime.spaces import NO_BOUND, Space
from fuzzy_gym.simulation.figures import ABSENT, CHATTER, FLAG, NUMBER, SATURATION, WHOLE
from fuzzy_gym.simulation.secrets import is_secret_name

MOST_ARRAY_ENTRIES = 32
_MOST_DEPTH = 8
_SCALARS = frozenset({bool, int, float, np.bool_, np.int64, np.float32, np.float64})
# A few words or a short code, such as "docked" or "E12", and no path, address, time or long id.
_WORDS = r"(?:[^\W\d]|[ .,:;!?'()-])*"
_LABEL, _MOST_LETTERS = re.compile(rf"{_WORDS}\d{{0,3}}{_WORDS}"), 40
_NEAR_BOUND = 0.005  # of the action's range; a squashed action never quite arrives


class Tally:
    """Nested keys become `outer.inner`, arrays `key[i]`, and a label the flag `key=label`."""

    def __init__(self) -> None:
        self._values: dict[Any, list[Any]] = defaultdict(list)
        self._steps: dict[Any, list[int]] = defaultdict(list)

    def add(self, info: Mapping[Any, Any], step: int, depth: int = 0) -> None:
        """`step` counts from 1."""
        for key, value in info.items():
            if type(value) in _SCALARS:
                self._values[key].append(value)
                self._steps[key].append(step)
            elif depth < _MOST_DEPTH:
                self.add(_unpacked(key, value), step, depth + 1)

    def summary(self, space: Space, actions: np.ndarray) -> dict[str, tuple[float, ...]]:
        """The episode's row for each key. A key in `info` hides one of ours."""
        rows = {}
        for key, steps in _action_figures(space, actions).items():
            each = np.tile((0.0, 0, 0, 0, 0, 1, 1, NUMBER), (space.size, 1))
            each[:, :4] = np.column_stack([steps.mean(0), steps.max(0), steps.min(0), steps[-1]])
            rows[key] = tuple(each.max(axis=0))  # the worst actuator's, lest the others hide it
            if space.size > 1:
                rows |= {f"{key}[{i}]": tuple(row) for i, row in enumerate(each.tolist())}
        return rows | {
            str(key): _row(np.array(values), self._steps[key], len(actions))
            for key, values in self._values.items()
        }


def _unpacked(key: Any, value: Any) -> Mapping[Any, Any]:
    """What a value holds, one level down, by key. It is empty for what cannot be read."""
    if isinstance(value, Enum):
        members = list(value) if isinstance(value, Flag) else [value]
        labels = {f"{key}={member.name}": True for member in members}
        return labels | ({key: float(value)} if isinstance(value, int | float) else {})
    if isinstance(value, str):
        return {_label_key(key, value): True} if value else {}
    if isinstance(value, Real):
        return {key: float(value)}
    if is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name, None) for field in fields(value)}
    if isinstance(value, Mapping):
        return {f"{key}.{name}": member for name, member in value.items()}
    if isinstance(value, list | tuple | set | frozenset) and len(value) <= MOST_ARRAY_ENTRIES:
        if isinstance(value, set | frozenset) or all(isinstance(one, str | Enum) for one in value):
            each = (_unpacked(key, one) for one in value if isinstance(one, str | Enum))
            return {name: member for unpacked in each for name, member in unpacked.items()}
        return {f"{key}[{i}]": member for i, member in enumerate(value)}
    with suppress(AttributeError, TypeError, ValueError):  # an array, a tensor or a pandas Series
        if math.prod(value.shape) <= MOST_ARRAY_ENTRIES:
            entries = dict(value.items()) if hasattr(value, "items") else value.reshape(-1).tolist()
            return {key: entries[0] if isinstance(entries, list) and len(entries) == 1 else entries}
    return {}


@lru_cache(maxsize=1024)
def _label_key(key: Any, text: str) -> Any:
    """Any other text is kept out of reports, and only sets the key itself."""
    is_label = len(text) <= _MOST_LETTERS and _LABEL.fullmatch(text) and not is_secret_name(key)
    return f"{key}={text}" if is_label else key


def _row(values: np.ndarray, steps: list[int], length: int) -> tuple[float, ...]:
    numbers = values.astype(np.float64)
    if math.isnan(total := numbers.sum()):
        numbers = numbers[~np.isnan(numbers)]
        if not len(numbers):
            return ABSENT
        total = math.inf if math.isnan(total := numbers.sum()) else total
    high, low = numbers.max(), numbers.min()
    changes = int(np.count_nonzero(numbers[1:] != numbers[:-1]))
    if low == high == 1 and len(steps) < length:  # it may be given only while it is set
        changes = 2 * int(np.count_nonzero(np.diff(steps) > 1))
    is_whole = math.isfinite(total) and (numbers == numbers.round()).all()
    kind = FLAG if values.dtype == bool else WHOLE if is_whole else NUMBER
    given = min(len(steps) / length, 1), steps[-1] == length
    return total / len(numbers), high, low, numbers[-1], changes, *given, kind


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
