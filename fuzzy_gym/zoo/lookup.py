"""Importing the modules that the user names, and looking up environments and classes in them."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from fuzzy_gym.compression.teachers.zoo import ZooRun
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.simulation.environment.recipe import EnvRecipe, import_users_module
from fuzzy_gym.zoo import standing_packages


def import_packages(modules: Sequence[str]) -> None:
    """Import the user's modules, which may be in the current folder."""
    for module in modules:
        try:
            import_users_module(module)
        except ModuleNotFoundError as error:
            raise FuzzyGymError(f"cannot import {module}: {error}") from error


def named_object(path: str) -> Any:
    """The class or function that a dotted name in the user's own file means."""
    module, _, name = path.rpartition(".")
    require(module, f"write {path!r} with its module, as in gymnasium.wrappers.ClipAction")
    import_packages([module])
    require(hasattr(sys.modules[module], name), f"{module} has no {name}")
    return getattr(sys.modules[module], name)


def registered_id(env: str) -> str:
    """The id alone. Gymnasium's `module:Id` form, which the zoo refuses, imports the module."""
    return EnvRecipe(env).spec().id


def env_creator(env_id: str) -> Any:
    """The class or function that makes a registered environment."""
    creator = gym.spec(env_id).entry_point
    require(creator, f"{env_id} is registered without an entry_point")
    return load_env_creator(creator) if isinstance(creator, str) else creator


def id_of_run(run: ZooRun) -> str:
    """The run's id. If it is unknown, the error suggests the module that `train` was given."""
    return replace(run, env_kwargs={}, wrappers=[], vec_wrappers=[]).recipe().spec().id


def modules_named(envs: Sequence[str | None], packages: Sequence[str]) -> list[str]:
    """Those in FUZZY_GYM_PACKAGES, in `--gym-packages` and in a `module:Id`."""
    prefixes = [env.rpartition(":")[0] for env in envs if env and ":" in env]
    return list(dict.fromkeys([*standing_packages(), *packages, *prefixes]))
