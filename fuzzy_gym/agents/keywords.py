"""Functions that name every keyword, and still suggest the right one for a misspelt one."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any, ParamSpec, TypeVar

from fuzzy_gym.runtime.errors import unknown

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def checked(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Refuse an unknown keyword with the closest known one, where Python only names it."""
    known = [name for name in inspect.signature(function).parameters if name != "self"]

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        require_known(kwargs, known)
        return function(*args, **kwargs)

    return call


def require_known(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise unknown("setting", name, (one for one in known if not one.startswith("_")))


def arguments(local_names: dict[str, Any]) -> dict[str, Any]:
    """A constructor's arguments, from the `locals()` of its first statement."""
    return {name: value for name, value in local_names.items() if name not in ("self", "__class__")}
