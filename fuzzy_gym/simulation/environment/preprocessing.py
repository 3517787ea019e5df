"""Observation wrappers as a function of the raw observation, which a teacher can apply itself."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import NormalizeObservation

from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.simulation.environment.recipe import Layer, layer_of, wrapper_class
from fuzzy_gym.simulation.environment.remote import RemoteEnv
from fuzzy_gym.simulation.environment.spaces import features_of, from_gymnasium
from fuzzy_gym.simulation.environment.wrapper_stack import BorrowedEnv, Env, layers_of

OUR_WRAPPERS = "fuzzy_gym.wrappers."
_NORMALIZATION = "gymnasium.wrappers.NormalizeObservation"


class PreprocessingError(FuzzyGymError):
    """An environment's wrappers gave an observation that the raw one does not decide."""


@dataclass(frozen=True, eq=False)
class Preprocessing:
    """Copies of observation wrappers, innermost first, cut off from their environment.

    `space` is that of the observations that they take. Statistics are frozen.
    """

    space: gym.Space[Any]
    wrappers: tuple[Any, ...] = ()

    @classmethod
    def of(cls, env: Env, start: int) -> "Preprocessing":
        """The observation wrappers of `env`, from its foldable wrapper number `start` outwards."""
        layers = layers_of(env)
        first = foldable_wrappers(env)[start]
        mapping = filter(_only_maps_observations, layers[layers.index(first) :])
        return cls(first.env.observation_space, tuple(map(_detached, mapping)))

    @classmethod
    def from_layers(cls, layers: Sequence[Layer], space: gym.Space[Any]) -> "Preprocessing":
        """The inverse of `layers`."""
        env: Any = _PlaceholderEnv(space)
        for path, kwargs in layers:
            require(
                kwargs is not None,
                f"the teacher acted under {path}, which a file cannot hold. Build its environment "
                "in Python, with its wrappers, and pass it as `env`",
            )
            try:
                env = _rebuilt(env, path, **(kwargs or {}))
            except (AssertionError, LookupError, TypeError, ValueError) as error:
                raise FuzzyGymError(f"cannot rebuild the teacher's {path}: {error}") from error
        return cls(space, tuple(layers_of(env)[1:]))

    def __call__(self, observation: Any) -> Any:
        for wrapper in self.wrappers:
            observation = wrapper.observation(observation)
        return observation

    @property
    def output_space(self) -> gym.Space[Any]:
        return self.wrappers[-1].observation_space if self.wrappers else self.space

    @property
    def names(self) -> list[str]:
        return [type(wrapper).__name__ for wrapper in self.wrappers]

    @property
    def is_untrained(self) -> bool:
        """Whether a `NormalizeObservation` still has the statistics that it starts with."""
        return any(
            not wrapper.obs_rms.mean.any() and np.all(wrapper.obs_rms.var == 1)
            for wrapper in self.wrappers
            if isinstance(wrapper, NormalizeObservation)
        )

    @property
    def keeps_features(self) -> bool:
        """Whether each feature that it gives is still the raw one, on another scale."""
        normalizes = any(isinstance(first, NormalizeObservation) for first in self.wrappers[:1])
        return normalizes and self.output_space.shape == self.space.shape

    def layers(self) -> tuple[Layer, ...]:
        """As data for a recipe, with the statistics among the arguments."""
        return tuple(map(_as_layer, self.wrappers))

    def around(self, env: Env) -> Env:
        return gym.wrappers.TransformObservation(env, self, self.output_space)


class RawObservations(gym.Wrapper[Any, Any, Any, Any]):
    """Gives the observations that `tap` passes on, further inside the same environment.

    The wrappers between them stay, as they may shape rewards or actions by what they see. Each
    step checks that `preprocessing` turns the raw observation into what they gave.
    """

    def __init__(self, env: Env, tap: "_Tap", preprocessing: Preprocessing) -> None:
        super().__init__(env)
        self.observation_space = tap.observation_space
        self._tap, self._preprocessing = tap, preprocessing
        self._wrapped_space = from_gymnasium(env.observation_space)

    def reset(self, **kwargs: Any) -> Any:
        observation, info = self.env.reset(**kwargs)
        return self._raw(observation), info

    def step(self, action: Any) -> Any:
        observation, *outcome = self.env.step(action)
        return self._raw(observation), *outcome

    def _raw(self, observation: Any) -> Any:
        raw = self._tap.latest
        try:
            mapped = self._preprocessing(copy.deepcopy(raw))
            given, expected = features_of(self._wrapped_space, [observation, mapped])
        except Exception as error:  # a wrapper needs its environment, or another changed the shape
            raise self._error() from error
        if given.tobytes() != expected.tobytes():
            raise self._error()
        return raw

    def _error(self) -> PreprocessingError:
        name = self._preprocessing.names[0]
        return PreprocessingError(
            f"a wrapper around {name} changed an observation in a way that the raw observation "
            f"does not decide. Put that wrapper inside {name}"
        )


class _Tap(gym.ObservationWrapper[Any, Any, Any]):
    """Keeps the latest observation that passed through it."""

    latest: Any = None

    def observation(self, observation: Any) -> Any:
        self.latest = copy.deepcopy(observation)  # a wrapper may change it in place
        return observation


class _PlaceholderEnv(gym.Env[Any, Any]):
    """Stands in for the environment of a wrapper that only maps observations."""

    def __init__(self, observation_space: gym.Space[Any]) -> None:
        self.observation_space, self.action_space = observation_space, gym.spaces.Discrete(1)


def foldable_wrappers(env: Env) -> list[Any]:
    """Its `NormalizeObservation`s and wrappers of ours, innermost first."""
    return [
        layer
        for layer in visible_layers(env)
        if _only_maps_observations(layer)
        and (
            isinstance(layer, NormalizeObservation)
            or any(kind.__module__.startswith(OUR_WRAPPERS) for kind in type(layer).__mro__)
        )
    ]


def with_raw_observations(env: Env, start: int, preprocessing: Preprocessing) -> Env:
    """`env` with the observations that its foldable wrapper number `start` is given."""
    if isinstance(env, RemoteEnv):
        return env.wrapped(partial(with_raw_observations, start=start, preprocessing=preprocessing))
    layers, first = layers_of(env), foldable_wrappers(env)[start]
    tap = _Tap(first.env)
    return RawObservations(_relinked(tap, layers[layers.index(first) :]), tap, preprocessing)


def visible_layers(env: Env) -> list[Any]:
    """The environment and its wrappers, innermost first, less those that a teacher took over."""
    layers, is_tapped = [], False
    for layer in layers_of(env):
        if isinstance(layer, _Tap | RawObservations):
            is_tapped = isinstance(layer, _Tap)
        elif not (isinstance(layer, BorrowedEnv) or (is_tapped and _only_maps_observations(layer))):
            layers.append(layer)
    return layers


def visible_env(env: Env) -> Env:
    """`visible_layers` as an environment of their own, to be described."""
    base, *wrappers = visible_layers(env)
    return _relinked(base, wrappers)


def _only_maps_observations(layer: Any) -> bool:
    kind, plain = type(layer), gym.ObservationWrapper
    return kind.step is plain.step and kind.reset is plain.reset


def _relinked(env: Env, wrappers: Sequence[Any]) -> Env:
    """Shallow copies of the wrappers around `env`, so that the originals stay as they are."""
    for wrapper in wrappers:
        layer = copy.copy(wrapper)
        layer.env, env = env, layer
        if isinstance(layer, NormalizeObservation):
            layer.update_running_mean = False
    return env


def _detached(wrapper: Any) -> Any:
    layer: Any = _relinked(_PlaceholderEnv(wrapper.env.observation_space), [wrapper])
    return copy.deepcopy(layer)


def _as_layer(wrapper: Any) -> Layer:
    if type(wrapper) is NormalizeObservation:
        moments = {"mean": wrapper.obs_rms.mean, "var": wrapper.obs_rms.var}
        arrays = {name: np.asarray(value) for name, value in moments.items()}
        return Layer(_NORMALIZATION, {"epsilon": wrapper.epsilon, **arrays})
    layer = layer_of(wrapper)
    return layer if layer.is_savable else Layer(layer.path, None)


def _rebuilt(env: Env, path: str, /, **kwargs: Any) -> Env:
    if path != _NORMALIZATION:
        wrapper = wrapper_class(path)(env, **kwargs)
        require(_only_maps_observations(wrapper), "it does more than map observations")
        return wrapper
    wrapper = NormalizeObservation(env, kwargs["epsilon"])
    wrapper.update_running_mean, shape = False, wrapper.obs_rms.mean.shape
    wrapper.obs_rms.mean, wrapper.obs_rms.var = (
        np.reshape(kwargs[name], shape) for name in ("mean", "var")
    )
    return wrapper
