"""What an environment keeps inside: generators that ignore its seed, and plain numbers."""

import ctypes
import pickle
import random
import sys
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from fuzzy_gym.simulation.wrapper_stack import layers_of

_MOST_DEPTH, _MOST_OBJECTS, _MOST_MEMBERS = 7, 5000, 256
# No environment's setting or generator hides in the code of these.
_LIBRARIES = frozenset({"numpy", "scipy", "torch", "mujoco", "Box2D", *sys.stdlib_module_names})
_SPACES_AND_BASES = ("gymnasium.spaces", "gymnasium.core", "gymnasium.utils", "gymnasium.logger")


class Generators:
    """The global generators, and those that an environment reaches, seeded with each episode.

    `reset(seed=...)` seeds `np_random` alone. Without this, copies would repeat one another's
    draws, and a teacher and its student would not meet the same ones.
    """

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        _ = env.unwrapped.np_random  # made on first use
        self.own = {path: value for path, value, _ in reachable(env) if _is_generator(value)}

    def seed(self, seed: int) -> None:
        for path, generator in (global_generators() | self.own).items():
            _seed(generator, zlib.crc32(path.encode(), seed % 2**32))

    def drawn_from(self, seed: int) -> set[str]:
        """The paths of those that have been used since they were given this seed."""
        every = global_generators() | self.own
        after = {path: _digest(one) for path, one in every.items()}
        self.seed(seed)
        return {path for path, one in every.items() if _digest(one) != after[path]}


def global_generators() -> dict[str, Any]:
    torch = sys.modules.get("torch")
    found = {"numpy.random": np.random, "Python's random": random}
    return found | ({"torch's generator": torch.default_generator} if torch else {})


@contextmanager
def kept_as_they_are(by_path: Mapping[str, Any]) -> Iterator[None]:
    """The user's program goes on with the draws that it would have had."""
    generators = list(by_path.values())
    states = [_state(generator) for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            else:
                (getattr(generator, "setstate", None) or generator.set_state)(state)


def numbers_in(env: gym.Env[Any, Any], in_code: bool) -> dict[str, np.ndarray]:
    """By path, the numbers in its classes and modules, or else those in the instance."""
    return {
        path: np.array(value, dtype=np.float64)
        for path, value, found_in_code in reachable(env)
        if found_in_code == in_code
        and isinstance(value, int | float | np.number | np.bool_ | np.ndarray)
        and np.asarray(value).dtype.kind in "biuf"
    }


def changed(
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


def reachable(env: gym.Env[Any, Any], code: bool = True) -> Iterator[tuple[str, Any, bool]]:
    """Each value's path, which is the same in every copy, and whether code holds it.

    Without `code`, classes and functions are not looked into, which is much quicker.
    """
    layers = layers_of(env)
    seen = {id(layer): layer for layer in layers}
    for layer in layers:
        queue = deque([(type(layer).__name__, layer, False, 0)])
        while queue and len(seen) < _MOST_OBJECTS:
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
                    if depth < _MOST_DEPTH and not _is_generator(value):
                        queue.append((*entry, depth + 1))


def _members(holder: Any) -> list[tuple[Any, Any]]:
    if isinstance(holder, gym.Space):
        parts = getattr(holder, "spaces", ())
        return [("np_random", holder.np_random), *_members(parts)]
    if isinstance(holder, dict):
        named = (item for item in holder.items() if isinstance(item[0], str | int))
        return list(named) if len(holder) <= _MOST_MEMBERS else []
    if isinstance(holder, list | tuple | deque):
        return list(enumerate(holder)) if len(holder) <= _MOST_MEMBERS else []
    if isinstance(holder, partial):
        return [("func", holder.func), ("args", holder.args), ("keywords", holder.keywords)]
    if isinstance(holder, MethodType) or _is_generator(getattr(holder, "__self__", None)):
        return [("self", holder.__self__), ("func", getattr(holder, "__func__", None))]
    if isinstance(holder, FunctionType | type) and is_library(holder):
        return []
    if isinstance(holder, FunctionType):
        return _used_by(holder)
    if isinstance(holder, type):
        own = [(name, getattr(one, "fget", one)) for name, one in vars(holder).items()]
        bases = [(base.__name__, base) for base in holder.__bases__]
        return [item for item in own if item[0] == "__call__" or item[0][:2] != "__"] + bases
    # A C library's only number is its address, which is another in each process.
    if isinstance(holder, ModuleType | ctypes.CDLL | gym.envs.registration.EnvSpec):
        return []
    return [*getattr(holder, "__dict__", {}).items(), ("class", type(holder))]


def _used_by(function: FunctionType) -> list[tuple[str, Any]]:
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
    module = getattr(code, "__module__", None) or "builtins"
    return module.partition(".")[0] in _LIBRARIES or module.startswith(_SPACES_AND_BASES)


def _is_generator(value: Any) -> bool:
    if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        return not isinstance(value, random.SystemRandom)
    return type(value) is getattr(sys.modules.get("torch"), "Generator", None)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        (getattr(generator, "manual_seed", None) or generator.seed)(seed)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return (getattr(generator, "getstate", None) or generator.get_state)()


def _digest(generator: Any) -> bytes:
    state = _state(generator)
    return pickle.dumps(state.tolist() if hasattr(state, "tolist") else state)
