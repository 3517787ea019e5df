"""Choosing a teacher's environment from what its files say and what the caller asked for."""

from dataclasses import replace
from typing import Any

import gymnasium as gym

from fuzzy_gym.compression.teachers.damage import every_value
from fuzzy_gym.compression.teachers.zoo import ZooRun
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.tasks.recipe import EnvRecipe
from fuzzy_gym.tasks.source import EnvSource, env_source
from fuzzy_gym.yaml_files import PythonObject

_VERSION = "-v"
_USUAL_WRAPPERS = ("PassiveEnvChecker", "OrderEnforcing", "TimeLimit", "Monitor")
_HARMLESS_VEC_WRAPPERS = ("VecMonitor", "VecCheckNan")


def recipe_of_run(run: ZooRun) -> EnvRecipe:
    arguments = [*every_value(run.env_kwargs), *every_value([own for _, own in run.wrappers])]
    needs_code = [value.tag for value in arguments if isinstance(value, PythonObject)]
    needs_code += [name for name in run.vec_wrappers if not name.endswith(_HARMLESS_VEC_WRAPPERS)]
    require(
        not needs_code,
        f"the teacher's environment used {', '.join(needs_code)}, which cannot be rebuilt from "
        "its folder. Build the environment in Python and pass it as `env`",
    )
    wrappers = [(_current_path(path), kwargs) for path, kwargs in run.wrappers]
    return EnvRecipe.from_tree(
        {
            "id": run.env_id,
            "kwargs": run.env_kwargs,
            "wrappers": wrappers,
            "frame_stack": run.frame_stack,
        }
    )


def choose_env(
    asked: Any, env_kwargs: dict[str, Any] | None, trained_in: Any
) -> tuple[EnvSource, list[str]]:
    """An id replaces only the id: the teacher keeps the wrappers that it was trained under.

    `trained_in` is a recipe, a live environment or None. Returns notes for the report too.
    """
    if not (asked is None or isinstance(asked, str)):
        return env_source(asked, env_kwargs), []
    require(
        asked is not None or trained_in is not None,
        "this teacher does not say which environment it acts in. Name one with --env "
        "(`env` in Python), or give the RL Zoo run folder",
    )
    notes, recipe = [], trained_in
    if trained_in is not None and not isinstance(trained_in, EnvRecipe):
        if asked is None and not env_kwargs:
            return env_source(trained_in), []
        recipe = EnvRecipe.from_env(trained_in)
        if recipe is None:
            require(asked, "env_kwargs need an environment id, and the teacher's has none")
            notes.append(f"{asked} is used without the wrappers of the teacher's own environment.")
    recipe = recipe or EnvRecipe(str(asked))
    if asked and _family(asked) != _family(recipe.id):
        settings = f" with {_listed(recipe.kwargs)}" if recipe.kwargs else ""
        notes.append(f"The teacher was trained in {recipe.id}{settings} and acts here in {asked}.")
        recipe = replace(recipe, kwargs={})
    if recipe.kwargs:
        changed = f", except that {_listed(env_kwargs)}" if env_kwargs else ""
        notes.append(
            f"The environment is made with {_listed(recipe.kwargs)}, as in the teacher's "
            f"training{changed}."
        )
    named = asked or recipe.id
    current = successor(named)
    if current != named:
        notes.append(f"{named} is retired, so its successor {current} is used.")
    return env_source(replace(recipe, id=current), env_kwargs), notes


def wrapper_names(env: Any) -> list[str]:
    """From the inside out, less those that `gym.make` adds."""
    names = []
    while isinstance(env, gym.Wrapper):
        names.append(type(env).__name__)
        env = env.env
    return [name for name in reversed(names) if not name.endswith(_USUAL_WRAPPERS)]


def describe_input(source: EnvSource, wrappers: list[str], n_features: int) -> str:
    frames = source.recipe.frame_stack if source.recipe else 1
    steps = wrappers[:-1] if frames > 1 else wrappers
    what = f"the raw observation of {source.name}"
    if steps:
        what = f"the observation of {source.name} under {' and then '.join(steps)}"
    if frames > 1:
        what += f", the last {frames} frames, oldest first and zero before the start"
    return f"The student's input is {what} ({n_features} feature{'s' * (n_features != 1)})."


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


def _listed(kwargs: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r:.60}" for name, value in kwargs.items())


def _current_path(path: str) -> str:
    """Older runs name wrappers by the modules that held them then."""
    name = path.rpartition(".")[2]
    if path.startswith(("gym.wrappers.", "gymnasium.wrappers.")):
        return f"gymnasium.wrappers.{name}"
    if path.startswith("utils.wrappers."):
        return f"rl_zoo3.wrappers.{name}"
    return path
