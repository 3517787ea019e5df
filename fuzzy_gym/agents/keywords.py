"""Constructors that name every keyword, and still suggest the right one for a misspelt one."""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any, ParamSpec

from fuzzy_gym.runtime.errors import FuzzyGymError

_Parameters = ParamSpec("_Parameters")


def checked(constructor: Callable[_Parameters, None]) -> Callable[_Parameters, None]:
    """Refuse an unknown keyword with the closest known one, where Python only names it."""
    known = list(inspect.signature(constructor).parameters)[1:]

    @functools.wraps(constructor)
    def construct(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> None:
        require_known(kwargs, known)
        constructor(*args, **kwargs)

    return construct


def require_known(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            public = [one for one in known if not one.startswith("_")]
            close = difflib.get_close_matches(name, public, n=1)
            hint = f"Did you mean {close[0]!r}? " if close else ""
            raise FuzzyGymError(
                f"unknown setting {name!r}. {hint}The settings are {', '.join(public)}."
            )


def arguments(local_names: dict[str, Any]) -> dict[str, Any]:
    """A constructor's arguments, from the `locals()` of its first statement."""
    return {name: value for name, value in local_names.items() if name not in ("self", "__class__")}
