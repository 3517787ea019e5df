"""The environments of a VecEnv that keeps them in other processes."""

import uuid
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

import gymnasium as gym

from fuzzy_gym.runtime.errors import FuzzyGymError
from fuzzy_gym.simulation.copying import Borrowed, unwatched
from fuzzy_gym.simulation.recipe import Env
from fuzzy_gym.simulation.remote_calls import Result, call_in_slot, prepare_slots


class Remote(gym.Env[Any, Any]):
    """One slot's environment, played where it is, under wrappers that neither record nor learn."""

    def __init__(self, vector: Any, slot: int, view: Callable[[Env], Env] | None = None) -> None:
        self._vector, self._slot = vector, slot
        self._key, self._view = uuid.uuid4().hex, view or _lent
        call_in_slot(vector, slot, partial(_keep_view, self._key, self._view))
        self.observation_space, self.action_space, self.metadata, has_masks = self.call(_interface)
        if has_masks:
            self.action_masks = lambda: self.call(_masks)

    def call(self, function: Callable[[Env], Result]) -> Result:
        """`function(env)`, run in the process that holds the environment."""
        return call_in_slot(self._vector, self._slot, partial(_on_view, self._key, function))

    def wrapped(self, wrap: Callable[[Env], Env]) -> "Remote":
        """The same slot, with `wrap` applied in its process."""
        view = self._view
        return Remote(self._vector, self._slot, lambda env: wrap(view(env)))

    def reset(self, **kwargs: Any) -> Any:
        return self.call(methodcaller("reset", **kwargs))

    def step(self, action: Any) -> Any:
        return self.call(methodcaller("step", action))


def slot_envs(vector: Any) -> list[Env]:
    """The environment in each slot of a VecEnv that has no wrappers."""
    if hasattr(vector, "envs"):
        return list(vector.envs)
    try:
        prepare_slots(vector)
        return [Remote(vector, slot) for slot in range(vector.num_envs)]
    except Exception as error:
        raise FuzzyGymError(
            f"the environments of this {type(vector).__name__} cannot be played one by one "
            f"({error!r:.200}); pass a function that makes one environment"
        ) from error


def call_on(env: Env, function: Callable[[Env], Result]) -> Result:
    """`function(env)`, in whichever process holds the environment's insides."""
    base = env.unwrapped
    return base.call(function) if isinstance(base, Remote) else function(env)


# What follows runs in the process that holds the environment.

_views: dict[str, Env] = {}


def _keep_view(key: str, view: Callable[[Env], Env], env: Env) -> None:
    _views[key] = view(env)


def _on_view(key: str, function: Callable[[Env], Result], _: Env) -> Result:
    return function(_views[key])


def _lent(env: Env) -> Env:
    return Borrowed(unwatched(env))


def _interface(env: Env) -> tuple[Any, Any, dict[str, Any], bool]:
    has_masks = env.has_wrapper_attr("action_masks")
    return env.observation_space, env.action_space, env.metadata, has_masks


def _masks(env: Env) -> Any:
    return env.get_wrapper_attr("action_masks")()
