"""The environments of a VecEnv that keeps them in other processes.

A VecEnv can only call an environment's methods, and a `SubprocVecEnv`'s worker dies of any error,
even one in pickling its answer. So each environment is given a method that runs what it is sent.
"""

import gc
import io
import os
import pickle
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any, TypeVar

import cloudpickle
import gymnasium as gym

from fuzzy_gym.runtime.errors import FuzzyGymError
from fuzzy_gym.simulation.environment.wrapper_stack import Env, borrow

Result = TypeVar("Result")

_METHOD = "_fuzzy_gym_call"


class RemoteEnv(gym.Env[Any, Any]):
    """The environment in one slot of a VecEnv, played in the process that holds it.

    `view` is applied to it there. By default it leaves out the wrappers that record or learn.
    """

    def __init__(self, vector: Any, slot: int, view: Callable[[Env], Env] | None = None) -> None:
        self._vector, self._slot = vector, slot
        self._key, self._view = os.urandom(16), view or borrow
        call_in_slot(vector, slot, partial(_keep_view, self._key, self._view))
        self.observation_space, self.action_space, self.metadata, has_masks = self.call(_interface)
        if has_masks:
            self.action_masks = lambda: self.call(_masks)

    def call(self, function: Callable[[Env], Result]) -> Result:
        """`function(env)`, run in the process that holds the environment."""
        return call_in_slot(self._vector, self._slot, partial(_on_view, self._key, function))

    def wrapped(self, wrap: Callable[[Env], Env]) -> "RemoteEnv":
        """The same slot, with `wrap` applied in its process."""
        view = self._view
        return RemoteEnv(self._vector, self._slot, lambda env: wrap(view(env)))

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
        return [RemoteEnv(vector, slot) for slot in range(vector.num_envs)]
    except Exception as error:
        raise FuzzyGymError(
            f"the environments of this {type(vector).__name__} cannot be played one by one "
            f"({error!r:.200}); pass a function that makes one environment"
        ) from error


def call_on(env: Env, function: Callable[[Env], Result]) -> Result:
    """`function(env)`, in whichever process holds the base environment."""
    base = env.unwrapped
    return base.call(function) if isinstance(base, RemoteEnv) else function(env)


def prepare_slots(vector: Any) -> None:
    """Needed once before `call_in_slot`. Raises whatever the VecEnv raises."""
    if not vector.has_attr(_METHOD):
        for slot in range(vector.num_envs):
            vector.set_attr(_METHOD, _Dispatcher(), slot)


def call_in_slot(vector: Any, slot: int, function: Callable[[Any], Result]) -> Result:
    """`function(env)` for the environment in one slot. An error that it raises is raised here."""
    [answer] = vector.env_method(_METHOD, cloudpickle.dumps(function), indices=slot)
    result, error = pickle.loads(answer)
    if error is not None:
        raise error
    return result


# What follows runs in the process that holds the environment.

_views: dict[bytes, Env] = {}


def _keep_view(key: bytes, view: Callable[[Env], Env], env: Env) -> None:
    _views[key] = view(env)


def _on_view(key: bytes, function: Callable[[Env], Result], _: Env) -> Result:
    return function(_views[key])


def _interface(env: Env) -> tuple[Any, Any, dict[str, Any], bool]:
    has_masks = env.has_wrapper_attr("action_masks")
    return env.observation_space, env.action_space, env.metadata, has_masks


def _masks(env: Env) -> Any:
    return env.get_wrapper_attr("action_masks")()


class _Dispatcher:
    """Unpickles a function, calls it on the environment, and pickles the result or the error."""

    __slots__ = ("_env",)

    def __init__(self) -> None:
        self._env: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Dispatcher, ()  # a copy of the environment must not take the original along

    def __call__(self, message: bytes) -> bytes:
        try:
            if self._env is None:  # an attribute is not told what holds it
                envs = (item for item in gc.get_objects() if issubclass(type(item), gym.Env))
                self._env = next(env for env in envs if vars(env).get(_METHOD) is self)
            return _pickled((pickle.loads(message)(self._env), None))
        except Exception as error:
            return _pickled((None, error))


class _UntrackedPickler(cloudpickle.Pickler):
    """Sends a class that goes by value as a new one.

    cloudpickle would recognise a class that the parent had sent, and overwrite the user's own with
    this process's version of it. It does so by an id, the last argument but one of the reduction.
    """

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(reduced, tuple) and reduced[0].__name__.startswith("_make_skeleton"):
            make, (*arguments, _, extra), *state = reduced
            return make, (*arguments, None, extra), *state
        return reduced


def _pickled(value: Any) -> bytes:
    _UntrackedPickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()
