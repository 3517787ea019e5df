"""Which environment is meant, given what a file or a model says and what the caller asked for."""

from dataclasses import replace
from typing import Any

import gymnasium as gym

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.simulation.arguments import listed
from fuzzy_gym.simulation.recipe import EnvRecipe
from fuzzy_gym.simulation.source import EnvSource, env_source

_VERSION = "-v"


def choose_env(
    asked: Any, env_kwargs: dict[str, Any] | None, saved: Any
) -> tuple[EnvSource, list[str]]:
    """The environment to play in, and sentences on what was kept or replaced.

    Args:
        asked: What the caller named, or None. An id replaces only the saved id: wrappers and
            frame stacking stay, and so do the arguments if it is a version of the same
            environment. Anything else that `env_source` takes is used as it is.
        env_kwargs: Arguments for `gym.make`, which override the saved ones one by one.
        saved: What the agent was made in: a recipe, a live environment, an `EnvSource` or None.

    Raises:
        FuzzyGymError: If neither names an environment, or Gymnasium does not know it.
    """
    if not (asked is None or isinstance(asked, str)):
        return env_source(asked, env_kwargs), []
    require(
        asked is not None or saved is not None,
        "the agent does not say which environment it acts in. Name one with --env ID or "
        "--env module:Id. In Python, `env` may also be an environment with wrappers of your own",
    )
    notes, recipe = [], saved
    if saved is not None and not isinstance(saved, EnvRecipe):
        if asked is None and not env_kwargs:
            return env_source(saved), []
        recipe = saved.recipe if isinstance(saved, EnvSource) else EnvRecipe.from_env(saved)
        if recipe is None:
            require(asked, "env_kwargs need an environment id, and the agent's has none")
            notes.append(f"{asked} is used without the wrappers of the agent's own environment.")
    recipe = recipe or EnvRecipe(str(asked))
    if asked and _family(asked) != _family(recipe.id):
        notes.append(f"The agent was made in {recipe.shown()} and acts here in {asked}.")
        recipe = replace(recipe, kwargs={}, module=None)
    if recipe.kwargs:
        changed = f", except that {listed(env_kwargs)}" if env_kwargs else ""
        notes.append(
            f"The environment is made with {listed(recipe.kwargs)}, as in training{changed}."
        )
    named = asked or recipe.id
    current = successor(named)
    if current != named:
        notes.append(f"{named} is retired, so its successor {current} is used.")
    return env_source(replace(recipe, id=current), env_kwargs), notes


def successor(env_id: str) -> str:
    """The id itself if Gymnasium can still make it, or else the next version that it can."""
    family, _, version = env_id.rpartition(_VERSION)
    if not version.isdecimal():
        return env_id
    later = [
        spec
        for spec in gym.registry.values()
        if _family(spec.id) == family and (spec.version or 0) >= int(version)
        # Environments that needed mujoco-py stay registered, only to raise an error.
        if "mujoco_py" not in getattr(spec.entry_point, "__name__", "")
    ]
    return min(later, key=lambda spec: spec.version or 0).id if later else env_id


def _family(env_id: str) -> str:
    name = env_id.rpartition(":")[2]
    return name.rpartition(_VERSION)[0] or name
