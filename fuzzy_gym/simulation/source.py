"""Where an environment's instances come from."""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gymnasium as gym

from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.simulation.copying import Borrowed, Template, unwatched
from fuzzy_gym.simulation.preprocessing import Preprocessing
from fuzzy_gym.simulation.recipe import Env, EnvRecipe, shared_recipe, stacked, unwrap_vector
from fuzzy_gym.simulation.remote import Remote, call_on, slot_envs
from fuzzy_gym.simulation.remote_calls import Result


@dataclass(frozen=True)
class EnvSource:
    """Makes instances of one environment, which for a VecEnv is that of its first slot.

    Attributes:
        build: Makes one, or is None if the given environment cannot be copied.
        recipe: The environment as data, or None if a file cannot describe it.
        given: The user's live environment, if that is what they passed.
        from_recipe: Whether `build` only follows the recipe.
        warned: Not empty once an instance has been made, and has had its chance to warn.
        other_slots: The sources of a VecEnv's further slots. `recipe` stands for them too.
        preprocessing: What turns its observations into those that the teacher reads.
    """

    build: Callable[..., Env] | None
    recipe: EnvRecipe | None
    given: Env | None = None
    from_recipe: bool = False
    warned: list[bool] = field(default_factory=list, compare=False)
    other_slots: tuple["EnvSource", ...] = ()
    preprocessing: Preprocessing | None = None

    @classmethod
    def of_slots(cls, slots: Sequence["EnvSource"]) -> "EnvSource":
        """One source for all. Unless each can be copied, none is."""
        if any(slot.build is None for slot in slots):
            slots = [replace(slot, build=None) for slot in slots]
        recipe = shared_recipe([slot.recipe for slot in slots])
        return replace(slots[0], recipe=recipe, other_slots=tuple(slots[1:]))

    @property
    def slots(self) -> list["EnvSource"]:
        """A source for each slot. Anything but a VecEnv has one."""
        every = (self, *self.other_slots)
        return [replace(slot, recipe=self.recipe, other_slots=()) for slot in every]

    def wrapped(self, wrap: Callable[[Env], Env]) -> "EnvSource":
        """With `wrap` applied to each instance of each slot. The caller must update the recipe."""
        slots = [
            replace(
                slot,
                build=slot.build and partial(_wrapped_copy if slot.given else _wrapped, slot, wrap),
                given=slot.given and wrap(slot.given),
            )
            for slot in self.slots
        ]
        return replace(slots[0], other_slots=tuple(slots[1:]))

    @property
    def name(self) -> str:
        return self.recipe.id if self.recipe else "a custom environment"

    def make(self) -> Env:
        """A new instance or, if there can be no other, the given one. Only the first may warn."""
        if self.build is None:
            assert self.given is not None
            return self.given
        with quietly() if self.warned else nullcontext():
            self.warned[:] = [True]
            return self.build()

    def inspected(self, function: Callable[[Env], Result]) -> Result:
        """`function` of an instance, which it must leave as it is."""
        if self.given is not None:
            return call_on(self.given, function)
        with closing(self.make()) as example:
            return function(example)

    def remade(self, arguments: dict[str, Any]) -> Env:
        """A new instance with other arguments for its constructor."""
        with quietly():
            if self.from_recipe and self.build:
                return self.build(**arguments)
            if self.given is None and self.build and _takes(self.build, arguments):
                return self.build(**arguments)
            if self.recipe:
                return self.recipe.make(**arguments)
        raise FuzzyGymError(
            f"this environment cannot be made again with {', '.join(arguments)}. Give its id, or a "
            "class or function that takes that argument; or change an attribute with `set`"
        )

    def __getstate__(self) -> dict[str, Any]:
        """The user's own instance stays in their process."""
        return vars(self) | {"given": None}


def env_source(env: Any, env_kwargs: dict[str, Any] | None = None) -> EnvSource:
    """From an id, a recipe, an Env, a VecEnv or a factory."""
    if isinstance(env, EnvSource):
        if not env_kwargs:
            return env
        is_factory = env.given is None and not env.from_recipe and _takes(env.build, env_kwargs)
        return env_source(
            env.build if is_factory else env.recipe or env.given or env.build, env_kwargs
        )
    if isinstance(env, str):
        env = EnvRecipe(env)
    if isinstance(env, EnvRecipe):
        recipe = replace(env, kwargs=env.kwargs | (env_kwargs or {}))
        return EnvSource(partial(recipe.make, recipe.spec()), recipe, from_recipe=True)
    if env_kwargs:
        require(
            callable(env) and _takes(env, env_kwargs),
            f"env_kwargs need an id, or a class or function that takes {', '.join(env_kwargs)}",
        )
        env = partial(env, **env_kwargs)
    if isinstance(env, gym.Env):
        return _copies(env, 1, EnvRecipe.from_env(env))
    if hasattr(env, "get_attr"):
        (inner, frames), described = unwrap_vector(env), EnvRecipe.from_env(env)
        return EnvSource.of_slots([_copies(one, frames, described) for one in slot_envs(inner)])
    require(callable(env), f"expected an environment, an id or a factory, not {env!r:.80}")
    source = EnvSource(env, None)
    example = source.make()
    require(isinstance(example, gym.Env), f"the factory made {example!r:.80}, not an environment")
    example.close()
    return replace(source, recipe=EnvRecipe.from_env(example))


@contextmanager
def quietly() -> Iterator[None]:
    """Without the warnings that every copy would repeat, from Python or from MuJoCo's C."""
    mujoco = sys.modules.get("mujoco")
    with warnings.catch_warnings(action="ignore"):
        if mujoco is None:
            yield
            return
        handler = mujoco.get_mju_user_warning()
        mujoco.set_mju_user_warning(lambda _: None)
        try:
            yield
        finally:
            mujoco.set_mju_user_warning(handler)


def _copies(env: Env, frames: int, recipe: EnvRecipe | None) -> EnvSource:
    """Copying keeps what was changed after `gym.make`, which the recipe would lose."""
    is_remote = isinstance(env, Remote)
    given = env if is_remote else Borrowed(unwatched(env))
    build: Callable[..., Env] | None
    try:
        build = partial(_lend, call_on(given, _template), frames)
    except Exception:  # it holds a file, a lock or a connection
        build = partial(recipe.make, recipe.spec()) if is_remote and recipe else None
    return EnvSource(build, recipe, stacked(given, frames), warned=[True])


def _template(borrowed: Any) -> Template:
    return Template(borrowed.env)


def _wrapped_copy(source: EnvSource, wrap: Callable[[Env], Env]) -> Env:
    return wrap(source.make())


def _wrapped(source: EnvSource, wrap: Callable[[Env], Env], /, **arguments: Any) -> Env:
    return wrap(source.remade(arguments) if arguments else source.make())


def _lend(make: Callable[[], Env], frames: int) -> Env:
    return stacked(Borrowed(make()), frames)


def _takes(factory: Any, arguments: dict[str, Any]) -> bool:
    try:
        inspect.signature(factory).bind(**arguments)
    except (TypeError, ValueError):
        return False
    return True
