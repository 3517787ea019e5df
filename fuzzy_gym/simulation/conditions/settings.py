"""Each kind of change that a condition can make."""

import copy
import inspect
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from gymnasium import wrappers

from fuzzy_gym.runtime.errors import require, unknown
from fuzzy_gym.runtime.spaces import Space
from fuzzy_gym.simulation.conditions import attributes
from fuzzy_gym.simulation.conditions.values import (
    drawn,
    ends_of,
    like,
    number,
    require_same_type,
    shown,
    with_ranges,
)
from fuzzy_gym.simulation.recipe import Env
from fuzzy_gym.simulation.spaces import features_of
from fuzzy_gym.simulation.wrapper_stack import limiting_layers

Rng = np.random.Generator
MAX_DELAY = 1000


@dataclass(frozen=True)
class Site:
    """What a setting may look at before any episode."""

    env: Env
    observation_space: Space
    spread: np.ndarray  # each feature's standard deviation as trained
    masked: bool


@dataclass(frozen=True)
class Setting:
    """One change. To add a kind, subclass this and list it in `KINDS`."""

    key: ClassVar[str]
    target: Any  # the feature, attribute or argument, if it names one
    value: Any

    @classmethod
    def entries(cls, given: Any) -> Iterator[tuple[Any, Any]]:
        """The targets and values that are written under `key`."""
        require(isinstance(given, Mapping), f"must be {{name: value}}, not {given!r:.60}")
        return iter(given.items())

    @classmethod
    def of(cls, target: Any, value: Any) -> Self:
        return cls(str(target), with_ranges(value))

    @property
    def time_limit(self) -> int:
        """The most steps that it asks for, or 0. `gym.make` takes the limit as an argument too."""
        steps = ends_of(self.value)[1] if Length.key in (self.key, self.target) else 0
        return max(steps, 0) if isinstance(steps, int) else 0

    def bound(self, site: Site) -> Self:
        """Checked against the environment, with whatever it needs from there."""
        return self

    def apply(self, env: Env, rng: Rng, undo: ExitStack) -> Env:
        """The environment for one episode, before its reset."""
        return env

    def __str__(self) -> str:
        name = self.key if self.target is None else self.target
        return f"{name} = {shown(self.value, name)}"


@dataclass(frozen=True)
class Sensor(Setting):
    """In a feature's own units or, for all features, as a share of each one's spread."""

    least: ClassVar[float]
    space: Space | None = None
    units: Any = field(default=None, compare=False)

    @classmethod
    def entries(cls, given: Any) -> Iterator[tuple[Any, Any]]:
        is_named = isinstance(given, Mapping) and not set(given) <= {"low", "high"}
        return iter(given.items() if is_named else [(None, given)])

    @classmethod
    def of(cls, target: Any, value: Any) -> Self:
        return cls(target, number(value, float, cls.least))

    def bound(self, site: Site) -> Self:
        space, names = site.observation_space, site.observation_space.names()
        if self.target is None:
            return replace(self, space=space, units=site.spread * ~space.discrete)
        unnamed = replace(space, labels=()).names()
        chosen = np.array(
            [
                self.target in (name, plain, index) or name.startswith(f"{self.target}[")
                for index, (name, plain) in enumerate(zip(names, unnamed, strict=True))
            ]
        )
        if not chosen.any():
            raise unknown("feature", self.target, names)
        require(not space.discrete[chosen].any(), f"the feature {self.target!r} is discrete")
        return replace(self, space=space, units=1.0 * chosen)

    def apply(self, env: Env, rng: Rng, undo: ExitStack) -> Env:
        space, value = self.space, drawn(self.value, rng)
        assert space is not None

        def measured(observation: Any) -> Any:
            features = self.disturbed(features_of(space, [observation])[0], value, rng)
            return _shaped_as(observation, space.unflatten(features))

        return wrappers.TransformObservation(env, measured, None)

    def disturbed(self, features: np.ndarray, value: float, rng: Rng) -> np.ndarray:
        """Integers are rounded, and saturate at their bounds as a converter's counts do."""
        measured = features + self._error(value * self.units, rng)
        is_integer, low, high = self._integers
        if not is_integer.any():
            return measured
        counts = np.clip(np.rint(measured), np.minimum(low, features), np.maximum(high, features))
        return np.where(is_integer, counts, measured)

    @cached_property
    def _integers(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        assert self.space is not None
        # As a float64, the largest int64 is out of range.
        return _is_integer(self.space), self.space.low, np.minimum(self.space.high, 2**63 - 1024)

    def _error(self, sizes: np.ndarray, rng: Rng) -> np.ndarray:
        raise NotImplementedError

    def __str__(self) -> str:
        where = "of each feature's spread" if self.target is None else f"on {self.target}"
        return f"{self.key} {shown(self.value)} {where}"


class Noise(Sensor):
    key, least = "noise", 0

    def _error(self, sizes: np.ndarray, rng: Rng) -> np.ndarray:
        return sizes * rng.standard_normal(len(sizes))


class Bias(Sensor):
    key, least = "bias", -np.inf

    def _error(self, sizes: np.ndarray, rng: Rng) -> np.ndarray:
        return sizes


class _Steps(Setting):
    least: ClassVar[int]

    @classmethod
    def entries(cls, given: Any) -> Iterator[tuple[Any, Any]]:
        return iter([(None, given)])

    @classmethod
    def of(cls, target: Any, value: Any) -> Self:
        return cls(None, number(value, int, cls.least))


class Delay(_Steps):
    """The controller was already running: until its first action arrives, the plant gets the same.

    Zero would be no resting action for a quadrotor or a valve.
    """

    key, least = "delay", 0

    def bound(self, site: Site) -> Self:
        require(not site.masked, "a late action could be one that its mask forbids")
        longest = ends_of(self.value)[1]
        require(longest <= MAX_DELAY, f"{longest:,} steps are past the limit of {MAX_DELAY:,}")
        return self

    def apply(self, env: Env, rng: Rng, undo: ExitStack) -> Env:
        steps, queue = drawn(self.value, rng), deque[Any]()

        def late(action: Any) -> Any:
            if not queue:
                queue.extend(copy.copy(action) for _ in range(steps))
            queue.append(action)
            return queue.popleft()

        return wrappers.TransformAction(env, late, None)


class Length(_Steps):
    key, least = "max_episode_steps", 1

    def apply(self, env: Env, rng: Rng, undo: ExitStack) -> Env:
        steps = drawn(self.value, rng)
        limits = limiting_layers(env)
        for limit in limits:
            undo.callback(setattr, limit, "_max_episode_steps", limit._max_episode_steps)
            limit._max_episode_steps = steps
        return env if limits else wrappers.TimeLimit(env, steps)


class Attribute(Setting):
    """A condition's attributes are written together, by its `PlantEdit`."""

    key = "set"

    def bound(self, site: Site) -> Self:
        usual = attributes.read(site.env.unwrapped, attributes.steps_of(self.target))
        require(not inspect.isroutine(usual), "is a method, not a setting")
        value = like(self.value, usual)
        require_same_type(value, usual)
        return replace(self, value=value)


class Argument(Setting):
    """Takes effect when the environment is made."""

    key = "env_kwargs"

    def bound(self, site: Site) -> Self:
        base = site.env.unwrapped
        taken = inspect.signature(type(base)).parameters
        usual = taken[self.target].default if self.target in taken else None
        if not isinstance(usual, int | float | tuple):
            usual = getattr(base, self.target, None)
        value = like(self.value, usual)
        if isinstance(usual, bool):  # anything at all would pass for true or false
            require_same_type(value, usual)
        return replace(self, value=value)


KINDS: dict[str, type[Setting]] = {
    kind.key: kind for kind in (Argument, Attribute, Length, Delay, Bias, Noise)
}


def _is_integer(space: Space) -> np.ndarray:
    if space.parts:
        return np.concatenate([_is_integer(part) for part in space.parts])
    return np.full(space.size, np.dtype(space.dtype).kind != "f")


def _shaped_as(original: Any, value: Any) -> Any:
    """A teacher gets its observation in the shape that it is used to."""
    if isinstance(value, dict):
        return {key: _shaped_as(original[key], member) for key, member in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_shaped_as, original, value))
    return value.reshape(np.shape(original))[()]
