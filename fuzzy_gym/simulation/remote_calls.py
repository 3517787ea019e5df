"""Running a function on the environment in one slot of a VecEnv, in whichever process it is.

A VecEnv can only call an environment's methods, and a `SubprocVecEnv`'s worker dies of any error,
even one in pickling its answer. So each environment is given a method that runs what it is sent.
"""

import gc
import io
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import cloudpickle
import gymnasium as gym

Result = TypeVar("Result")

_METHOD = "_fuzzy_gym_call"


def prepare_slots(vector: Any) -> None:
    """Needed once before `call_in_slot`. Raises whatever the VecEnv raises."""
    if not vector.has_attr(_METHOD):
        for slot in range(vector.num_envs):
            vector.set_attr(_METHOD, _Method(), slot)


def call_in_slot(vector: Any, slot: int, function: Callable[[Any], Result]) -> Result:
    """`function(env)`. An error that it raises is raised here."""
    [answer] = vector.env_method(_METHOD, cloudpickle.dumps(function), indices=slot)
    result, error = pickle.loads(answer)
    if error is not None:
        raise error
    return result


class _Method:
    __slots__ = ("_env",)

    def __init__(self) -> None:
        self._env: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Method, ()  # a copy of the environment must not take the original along

    def __call__(self, message: bytes) -> bytes:
        try:
            if self._env is None:  # an attribute is not told what holds it
                envs = (one for one in gc.get_objects() if issubclass(type(one), gym.Env))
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
