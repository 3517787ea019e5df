"""Checks of the options and actions that the environments receive."""

import math
from numbers import Real
from operator import index
from typing import Any, SupportsIndex

from gymnasium.error import Error, InvalidAction


class InvalidOption(Error, ValueError):
    """An environment was given a keyword argument that it cannot use."""


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """`value` as a float, if it is finite and between `low` and `high`."""
    if not isinstance(value, Real) or not math.isfinite(value) or not low <= float(value) <= high:
        raise InvalidOption(f"{name} must be a finite number in [{low:g}, {high:g}], not {value!r}")
    return float(value)


def records(name: str, rows: Any, fields: tuple[str, ...]) -> list[tuple[Any, ...]]:
    """`rows` as tuples, if each has one entry for each field."""
    problem = f"{name} must be a list of ({', '.join(fields)}), not {rows!r}"
    try:
        tuples = [tuple(row) for row in rows]
    except TypeError:
        raise InvalidOption(problem) from None
    if any(len(record) != len(fields) for record in tuples):
        raise InvalidOption(problem)
    return tuples


def discrete_action(action: SupportsIndex, count: int) -> int:
    """`action` as an int. Much cheaper than `Discrete.contains`, which would dominate a step."""
    try:
        if 0 <= (chosen := index(action)) < count:
            return chosen
    except TypeError:
        pass
    raise InvalidAction(f"the action must be an integer from 0 to {count - 1}, not {action!r}")
