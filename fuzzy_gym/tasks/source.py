"""Where an environment's instances come from."""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gymnasium as gym

from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.tasks.copying import Borrowed, Remote, Template, unwatched
from fuzzy_gym.tasks.recipe import Env, EnvRecipe, stacked, unwrap_vector


@dataclass(frozen=True)
class EnvSource:
    """Makes instances of one environment.

    Attributes:
        build: Makes one, or is None if the given environment cannot be copied.
        recipe: The environment as data, or None if a file cannot describe it.
        given: The user's live environment, if that is what they passed.
        from_recipe: Whether `build` only follows the recipe.
        warned: Not empty once an instance has been made, and has had its chance to warn.
    """

    build: Callable[..., Env] | None
    recipe: EnvRecipe | None
    given: Env | None = None
    from_recipe: bool = False
    warned: list[bool] = field(default_factory=list, compare=False)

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
    """From an id, a recipe, an Env, a VecEnv (its first environment) or a factory."""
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
        if hasattr(inner, "envs"):
            return _copies(inner.envs[0], frames, described)
        build = partial(described.make, described.spec()) if described else None
        return EnvSource(build, described, stacked(Remote(inner), frames))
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
    own = unwatched(env)
    try:
        build = partial(_lend, Template(own), frames)
    except Exception:  # it holds a file, a lock or a connection
        build = None
    return EnvSource(build, recipe, _lend(lambda: own, frames), warned=[True])


def _lend(make: Callable[[], Env], frames: int) -> Env:
    return stacked(Borrowed(make()), frames)


def _takes(factory: Any, arguments: dict[str, Any]) -> bool:
    try:
        inspect.signature(factory).bind(**arguments)
    except (TypeError, ValueError):
        return False
    return True
