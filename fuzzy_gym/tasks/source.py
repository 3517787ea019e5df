"""Where an environment's instances come from."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gymnasium as gym

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.tasks.recipe import (
    LEARNING_WRAPPERS,
    WATCHERS,
    Env,
    EnvRecipe,
    stacked,
    unwrap_vector,
)


@dataclass(frozen=True)
class EnvSource:
    """Makes fresh copies of one environment. `recipe` is None if a file cannot describe it."""

    make: Callable[[], Env]
    recipe: EnvRecipe | None

    @property
    def name(self) -> str:
        return self.recipe.id if self.recipe else "a custom environment"


def env_source(env: Any, env_kwargs: dict[str, Any] | None = None) -> EnvSource:
    """From an id, a recipe, an Env, a VecEnv or a factory. The one given is never stepped."""
    if isinstance(env, EnvSource):
        return env_source(env.recipe or env.make, env_kwargs) if env_kwargs else env
    if isinstance(env, str):
        env = EnvRecipe(env)
    if isinstance(env, EnvRecipe):
        recipe = replace(env, kwargs=env.kwargs | (env_kwargs or {}))
        return EnvSource(partial(recipe.make, recipe.spec()), recipe)
    require(not env_kwargs, "env_kwargs need an environment id, not a ready-made environment")
    if isinstance(env, gym.Env):
        return _copies(env, 1, EnvRecipe.from_env(env))
    if hasattr(env, "get_attr"):
        inner, frame_stack = unwrap_vector(env)
        return _copies(getattr(inner, "envs", [None])[0], frame_stack, EnvRecipe.from_env(env))
    require(callable(env), f"expected an environment, an id or a factory, not {env!r:.80}")
    with env() as example:
        return EnvSource(env, EnvRecipe.from_env(example))


def _copies(env: Env | None, frame_stack: int, recipe: EnvRecipe | None) -> EnvSource:
    """Copying keeps what was changed after `gym.make`, so it is preferred to the recipe."""
    try:
        template = copy.deepcopy(_unwatched(env))
    except (TypeError, ValueError):  # it holds a file, a window or a connection
        template = None
    if template is None:
        require(recipe, "this environment cannot be copied; pass a function that makes it")
        return env_source(recipe)
    template.unwrapped.render_mode = None
    for layer in _layers(template):
        if type(layer).__name__ in LEARNING_WRAPPERS:
            layer.update_running_mean = False
    return EnvSource(lambda: stacked(copy.deepcopy(template), frame_stack), recipe)


def _unwatched(env: Any) -> Any:
    """The same environment without its watchers. The original keeps them."""
    if not isinstance(env, gym.Wrapper):
        return env
    if type(env).__name__ in WATCHERS:
        return _unwatched(env.env)
    layer = copy.copy(env)
    layer.env = _unwatched(env.env)
    return layer


def _layers(env: Any) -> Iterator[Any]:
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env
