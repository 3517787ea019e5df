"""Walking the objects that an environment refers to, to find the numbers that it holds."""

import ctypes
import random
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from fuzzy_gym.simulation.environment.wrapper_stack import Env, layers_of

_MAX_DEPTH, _MAX_OBJECTS, _MAX_MEMBERS = 7, 5000, 256
# No environment's setting or generator hides in the code of these.
_LIBRARIES = frozenset({"numpy", "scipy", "torch", "mujoco", "Box2D", *sys.stdlib_module_names})
_SPACES_AND_BASES = ("gymnasium.spaces", "gymnasium.core", "gymnasium.utils", "gymnasium.logger")


def numbers_in(env: Env, in_code: bool) -> dict[str, np.ndarray]:
    """By path, the numbers in its classes and modules, or else those in the instance."""
    return {
        path: np.array(value, dtype=np.float64)
        for path, value, found_in_code in reachable(env)
        if found_in_code == in_code
        and isinstance(value, int | float | np.number | np.bool_ | np.ndarray)
        and np.asarray(value).dtype.kind in "biuf"
    }


def changed_paths(
    before: Mapping[str, np.ndarray], after: Mapping[str, np.ndarray], share: float = 0
) -> list[str]:
    """The paths of the numbers that are new, or differ by more than `share` of 1 or themselves."""
    return [
        path
        for path, now in after.items()
        if path not in before
        or before[path].shape != now.shape
        or not np.allclose(before[path], now, share, share, equal_nan=True)
    ]


def reachable(env: Env, code: bool = True) -> Iterator[tuple[str, Any, bool]]:
    """Each value within reach, as (path, value, whether a class or a function holds it).

    A value's path is the same in every copy of the environment.
    Without `code`, classes and functions are not looked into, which is much quicker.
    """
    layers = layers_of(env)
    seen = {id(layer): layer for layer in layers}
    for layer in layers:
        queue = deque([(type(layer).__name__, layer, False, 0)])
        while queue and len(seen) < _MAX_OBJECTS:
            path, holder, in_code, depth = queue.popleft()
            for name, value in _members(holder):
                if not code and isinstance(value, type | FunctionType):
                    continue
                entry = f"{path}.{name}", value, in_code or isinstance(holder, type | FunctionType)
                if value is None or isinstance(value, int | float | str | np.generic):
                    yield entry
                elif id(value) not in seen:
                    seen[id(value)] = value
                    yield entry
                    if depth < _MAX_DEPTH and not is_generator(value):
                        queue.append((*entry, depth + 1))


def _members(holder: Any) -> list[tuple[Any, Any]]:
    if isinstance(holder, gym.Space):
        parts = getattr(holder, "spaces", ())
        return [("np_random", holder.np_random), *_members(parts)]
    if isinstance(holder, dict):
        named = (item for item in holder.items() if isinstance(item[0], str | int))
        return list(named) if len(holder) <= _MAX_MEMBERS else []
    if isinstance(holder, list | tuple | deque):
        return list(enumerate(holder)) if len(holder) <= _MAX_MEMBERS else []
    if isinstance(holder, partial):
        return [("func", holder.func), ("args", holder.args), ("keywords", holder.keywords)]
    if isinstance(holder, MethodType) or is_generator(getattr(holder, "__self__", None)):
        return [("self", holder.__self__), ("func", getattr(holder, "__func__", None))]
    if isinstance(holder, FunctionType | type) and is_library(holder):
        return []
    if isinstance(holder, FunctionType):
        return _used_by(holder)
    if isinstance(holder, type):
        members = [
            (name, getattr(member, "fget", member))
            for name, member in vars(holder).items()
            if name == "__call__" or not name.startswith("__")
        ]
        return members + [(base.__name__, base) for base in holder.__bases__]
    # A C library's only number is its address, which is another in each process.
    if isinstance(holder, ModuleType | ctypes.CDLL | gym.envs.registration.EnvSpec):
        return []
    return [*getattr(holder, "__dict__", {}).items(), ("class", type(holder))]


def _used_by(function: FunctionType) -> list[tuple[str, Any]]:
    """The globals, closure variables and defaults that the function refers to."""
    code, names = function.__code__, function.__code__.co_names
    used = [(name, function.__globals__[name]) for name in names if name in function.__globals__]
    for module in [value for _, value in used if isinstance(value, ModuleType)]:
        if module.__name__.partition(".")[0] not in _LIBRARIES:
            used += [(name, vars(module)[name]) for name in names if name in vars(module)]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            used.append((name, cell.cell_contents))
        except ValueError:  # not bound yet
            continue
    return [*used, ("defaults", function.__defaults__)]


def is_library(code: Any) -> bool:
    """Whether a class or function belongs to a library, and so holds no environment's state."""
    module = getattr(code, "__module__", None) or "builtins"
    return module.partition(".")[0] in _LIBRARIES or module.startswith(_SPACES_AND_BASES)


def is_generator(value: Any) -> bool:
    if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        return not isinstance(value, random.SystemRandom)
    return type(value) is getattr(sys.modules.get("torch"), "Generator", None)
