"""Values that may be drawn anew for each episode."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Number
from typing import Any

import numpy as np

from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.simulation import arguments
from fuzzy_gym.simulation.secrets import is_secret_name
from fuzzy_gym.yaml_files import as_kind, meaning


@dataclass(frozen=True)
class Range:
    """Uniform from `low` to `high`, which are numbers or lists of them."""

    low: Any
    high: Any
    whole: bool

    def draw(self, rng: np.random.Generator) -> Any:
        if self.whole:
            return np.asarray(rng.integers(self.low, self.high, endpoint=True)).tolist()
        return np.asarray(rng.uniform(self.low, self.high)).tolist()


def with_ranges(value: Any) -> Any:
    """The value with a `Range` for each {low, high} in it."""
    if isinstance(value, Mapping) and value and set(value) <= {"low", "high"}:
        require(len(value) == 2, f"a range needs both low and high, not only {min(value)}")
        low, high = (_end(value[end]) for end in ("low", "high"))
        require(is_numeric([low, high]), "a range's low and high must be numbers, as many of each")
        require(np.isfinite([low, high]).all(), "a range's low and high must be finite")
        require(np.all(np.less_equal(low, high)), f"a range's low {low} is above its high {high}")
        return Range(low, high, np.array([low, high]).dtype.kind == "i")
    return _mapped(with_ranges, value)


def drawn(value: Any, rng: np.random.Generator) -> Any:
    if isinstance(value, Range):
        return value.draw(rng)
    return _mapped(lambda member: drawn(member, rng), value)


def ranges_in(value: Any) -> list[Range]:
    found = [value] if isinstance(value, Range) else []
    _mapped(lambda member: found.extend(ranges_in(member)), value)
    return found


def like(value: Any, usual: Any) -> Any:
    """The value as it was meant, given the one that it replaces.

    Quotes round a number or a flag are dropped. A range is of whole numbers only if the usual
    value is one too.
    """
    kind = np.asarray(usual).dtype.kind if isinstance(usual, int | float | np.generic) else None
    kind = usual.dtype.kind if isinstance(usual, np.ndarray) else kind
    if isinstance(value, Range):
        return replace(value, whole=value.whole and kind in ("i", "u", "b"))
    if isinstance(value, str) and kind in ("i", "u", "b", "f"):
        require(isinstance(meaning(value), int | float), f"must be a number, not {value!r:.60}")
        return meaning(value)
    require(kind != "f" or not isinstance(value, bool), f"must be a number, not {value}")
    if isinstance(value, list) and isinstance(usual, tuple):
        value = tuple(value)
    return _mapped(lambda member: like(member, usual if kind else None), value)


def require_same_type(value: Any, usual: Any) -> None:
    """Nothing else checks what is put in an attribute, and Python computes with `True` as 1."""
    for end in ends_of(value):
        if isinstance(usual, str):
            require(isinstance(end, str), f"must be text, not {end!r:.60}")
        elif isinstance(usual, bool | np.bool_):
            require(np.isscalar(end) and end in (0, 1), f"must be true or false, not {end!r:.60}")
        elif is_numeric(usual) and np.size(usual):
            is_flag = np.asarray(usual).dtype.kind == "b"
            fits = is_numeric(end) and (is_flag or np.asarray(end).dtype.kind != "b")
            what = "numbers" if np.ndim(usual) else "a number"
            fits = fits and not np.isnan(end).any() and (np.ndim(usual) > 0 or np.ndim(end) == 0)
            require(fits, f"must be {what}, not {end!r:.60}")


def ends_of(value: Any) -> list[Any]:
    """The value with every range in it at its low end, and at its high end."""

    def at(end: str, part: Any) -> Any:
        if not isinstance(part, Range):
            return _mapped(partial(at, end), part)
        return getattr(part, end) if part.whole else np.add(getattr(part, end), 0.0).tolist()

    return [at("low", value), at("high", value)]


def is_numeric(value: Any) -> bool:
    """Whether it is a number, or an array or a regular list of them."""
    if not isinstance(value, Number | np.generic | np.ndarray | list | tuple):
        return False
    try:
        return np.asarray(value).dtype.kind in "biufc"
    except (RuntimeError, TypeError, ValueError):
        return False


def same_value(first: Any, second: Any) -> bool:
    """Whether they are equal but for rounding to float32. Other objects are taken to be."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return all(key in second and same_value(first[key], second[key]) for key in first)
    if not (is_numeric(first) and is_numeric(second)):
        is_plain = any(is_numeric(one) or isinstance(one, str) for one in (first, second))
        return not is_plain or (isinstance(first, str) and first == second)
    try:
        return bool(np.allclose(first, second, rtol=2e-7, atol=0, equal_nan=True))
    except ValueError:
        return False


def number(value: Any, kind: type, least: float = -np.inf) -> Any:
    """A number or a range of them, of which none is below `least`."""
    value = with_ranges(value)
    ends = (value.low, value.high) if isinstance(value, Range) else (value,)
    numbers = [as_kind(end.item() if isinstance(end, np.generic) else end, kind) for end in ends]
    require(np.isfinite(numbers).all(), f"must be finite, not {numbers[-1]}")
    require(numbers[0] >= least, f"must be at least {least:g}, not {numbers[0]}")
    return Range(numbers[0], numbers[1], kind is int) if len(numbers) == 2 else numbers[0]


def shown(value: Any, name: str = "") -> str:
    """For reports, which are passed around: without secrets, or text, which may hide one."""
    if isinstance(value, Range):
        ends = f"{shown(value.low, name)} to {shown(value.high, name)}"
        return ends + " in whole steps" * value.whole
    if is_secret_name(name) or not ranges_in(value):
        return arguments.shown(value, name)
    if isinstance(value, Mapping):
        items = (f"{key}: {shown(member, str(key))}" for key, member in value.items())
        return "{" + ", ".join(items) + "}"
    return f"[{', '.join(map(shown, value))}]"


def _end(value: Any) -> Any:
    if isinstance(value, list | tuple | np.ndarray):
        return [_end(member) for member in value]
    meant = meaning(value) if isinstance(value, str) else value
    if not isinstance(meant, int | float | np.number):
        raise FuzzyGymError(f"a range's low and high must be numbers, not {value!r:.60}")
    return meant


def _mapped(change: Any, value: Any) -> Any:
    if type(value) is dict:
        return {key: change(member) for key, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)(change(member) for member in value)
    return value
