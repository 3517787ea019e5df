"""Each kind of change that a condition can make, and the condition that combines them."""

import copy
import inspect
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from gymnasium import wrappers

from fuzzy_gym.runtime.errors import FuzzyGymError, require, unknown
from fuzzy_gym.runtime.spaces import Space
from fuzzy_gym.tasks.conditions import attributes
from fuzzy_gym.tasks.conditions.values import drawn, like, number, ranges_in, shown, with_ranges
from fuzzy_gym.tasks.copying import Borrowed
from fuzzy_gym.tasks.insides import layers_of
from fuzzy_gym.tasks.recipe import Env
from fuzzy_gym.tasks.spaces import features_of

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

    def bound(self, site: Site) -> Self:
        """Checked against the environment, with whatever it needs from there."""
        return self

    def apply(self, env: Env, rng: Rng, undo: ExitStack) -> Env:
        """The environment for one episode, before its reset."""
        raise NotImplementedError

    def __str__(self) -> str:
        return f"{self.key if self.target is None else self.target} = {shown(self.value)}"


@dataclass(frozen=True)
class _Sensor(Setting):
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
        space, sizes = self.space, drawn(self.value, rng) * self.units
        assert space is not None

        def measured(observation: Any) -> Any:
            features = features_of(space, [observation])[0] + self._error(sizes, rng)
            return _shaped_as(observation, space.unflatten(features))

        return wrappers.TransformObservation(env, measured, None)

    def _error(self, sizes: np.ndarray, rng: Rng) -> np.ndarray:
        raise NotImplementedError

    def __str__(self) -> str:
        where = "of each feature's spread" if self.target is None else f"on {self.target}"
        return f"{self.key} {shown(self.value)} {where}"


class Noise(_Sensor):
    key, least = "noise", 0

    def _error(self, sizes: np.ndarray, rng: Rng) -> np.ndarray:
        return sizes * rng.standard_normal(len(sizes))


class Bias(_Sensor):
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
    """Until the first action arrives, a Box action is zero and any other is that first one."""

    key, least = "delay", 0

    def bound(self, site: Site) -> Self:
        require(not site.masked, "a late action could be one that its mask forbids")
        longest = getattr(self.value, "high", self.value)
        require(longest <= MAX_DELAY, f"{longest:,} steps are past the limit of {MAX_DELAY:,}")
        return self

    def apply(self, env: Env, rng: Rng, undo: ExitStack) -> Env:
        space: Any = env.action_space
        steps, queue = drawn(self.value, rng), deque[Any]()

        def late(action: Any) -> Any:
            if not queue:
                idle = (
                    np.clip(0 * action, space.low, space.high) if hasattr(space, "low") else action
                )
                queue.extend(copy.copy(idle) for _ in range(steps))
            queue.append(action)
            return queue.popleft()

        return wrappers.TransformAction(env, late, None)


class Length(_Steps):
    key, least = "max_episode_steps", 1

    def apply(self, env: Env, rng: Rng, undo: ExitStack) -> Env:
        steps = drawn(self.value, rng)
        limits = [layer for layer in layers_of(env) if "_max_episode_steps" in vars(layer)]
        for limit in limits:
            undo.callback(setattr, limit, "_max_episode_steps", limit._max_episode_steps)
            limit._max_episode_steps = steps
        return env if limits else wrappers.TimeLimit(env, steps)


@dataclass(frozen=True)
class Attribute(Setting):
    key = "set"
    usual: Any = field(default=None, compare=False)

    def bound(self, site: Site) -> Self:
        usual = attributes.read(site.env.unwrapped, self._steps)
        require(not inspect.isroutine(usual), "is a method, not a setting")
        bound = replace(self, value=like(self.value, usual), usual=copy.copy(usual))
        with ExitStack() as undo:
            bound.apply(site.env, np.random.default_rng(0), undo)
        return bound

    def apply(self, env: Env, rng: Rng, undo: ExitStack) -> Env:
        attributes.write(env.unwrapped, self._steps, copy.copy(drawn(self.value, rng)))
        # Not the value found there, which may be another episode's if copies share it.
        undo.callback(attributes.write, env.unwrapped, self._steps, copy.copy(self.usual))
        return env

    @cached_property
    def _steps(self) -> tuple[attributes.Step, ...]:
        return attributes.steps_of(self.target)


class Argument(Setting):
    """Takes effect when the environment is made."""

    key = "env_kwargs"

    def bound(self, site: Site) -> Self:
        base = site.env.unwrapped
        taken = inspect.signature(type(base)).parameters
        usual = taken[self.target].default if self.target in taken else None
        if not isinstance(usual, int | float | tuple):
            usual = getattr(base, self.target, None)
        return replace(self, value=like(self.value, usual))

    def apply(self, env: Env, rng: Rng, undo: ExitStack) -> Env:
        return env


KINDS: dict[str, type[Setting]] = {
    kind.key: kind for kind in (Argument, Attribute, Length, Delay, Bias, Noise)
}


@dataclass(frozen=True)
class Condition:
    """Settings that hold together. A seed decides every draw, whoever plays the episode.

    `definition` is what the user wrote, from which `read_conditions` makes it again.
    """

    name: str
    settings: tuple[Setting, ...] = ()
    definition: Mapping[str, Any] = field(default_factory=dict, compare=False)

    def bound(self, site: Site) -> "Condition":
        settings = []
        for setting in self.settings:
            try:
                settings.append(setting.bound(site))
            except FuzzyGymError as error:
                raise self.error(setting, str(error)) from None
        return replace(self, settings=tuple(settings))

    def error(self, setting: Setting, problem: str) -> FuzzyGymError:
        target = "" if setting.target is None else f" {setting.target}"
        return FuzzyGymError(f"condition {self.name!r}, {setting.key}{target}: {problem}")

    def arguments(self, seed: int) -> dict[str, Any]:
        """What the environment's constructor gets for this episode."""
        return {one.target: drawn(one.value, _rng(seed, one)) for one in self._arguments}

    @cached_property
    def instances(self) -> str | None:
        """Episodes with the same such text can share an environment; with None, none can."""
        values = {one.target: one.value for one in self._arguments}
        return None if ranges_in(values) else repr(values)

    @property
    def longest(self) -> int:
        """The most steps that it asks for, or 0."""
        lengths = [one.value for one in self.settings if isinstance(one, Length)]
        return max((getattr(value, "high", value) for value in lengths), default=0)

    def apply(self, env: Env, seed: int, undo: ExitStack) -> Env:
        env = Borrowed(env) if self.settings else env
        for setting in self.settings:
            env = setting.apply(env, _rng(seed, setting), undo)
        return env

    def __str__(self) -> str:
        return ", ".join(map(str, self.settings))

    @cached_property
    def _arguments(self) -> list[Setting]:
        return [one for one in self.settings if isinstance(one, Argument)]


AS_TRAINED = Condition("as trained")


def _rng(seed: int, setting: Setting) -> Rng:
    return np.random.default_rng([seed, zlib.crc32(f"{setting.key} {setting.target}".encode())])


def _shaped_as(original: Any, value: Any) -> Any:
    """A teacher gets its observation in the shape that it is used to."""
    if isinstance(value, dict):
        return {key: _shaped_as(original[key], member) for key, member in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_shaped_as, original, value))
    return value.reshape(np.shape(original))[()]
