"""Calling the zoo's scripts as a command line would."""

import argparse
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
from rl_zoo3.utils import StoreDict

from fuzzy_gym.runtime.errors import FuzzyGymError
from fuzzy_gym.tasks.recipe import import_users_module

# These report bad input with asserts and built-in errors.
_LIBRARIES = ("rl_zoo3", "stable_baselines3", "sb3_contrib", "gymnasium", "optuna", "sqlalchemy")


def run_script(command: str, script: Callable[[], object], argv: Sequence[object]) -> None:
    """Call one of the zoo's entry points, which take their arguments from `sys.argv`."""
    before, sys.argv = sys.argv, [f"fuzzy-gym {command}", *map(str, argv)]
    try:
        with plain_errors():
            script()
    finally:
        sys.argv = before


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turn the zoo's complaints into one line. A fault in the user's code keeps its traceback."""
    try:
        yield
    except (FuzzyGymError, OSError):
        raise
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames]
        if [package for package in packages if package != "importlib"][-1] not in _LIBRARIES:
            raise
        raise FuzzyGymError(f"{type(error).__name__}: {' '.join(str(error).split())}") from error


def import_packages(modules: Sequence[str]) -> None:
    """Import the user's modules, which may be in the current folder."""
    for module in modules:
        try:
            import_users_module(module)
        except ModuleNotFoundError as error:
            raise FuzzyGymError(f"cannot import {module}: {error}") from error


def registered_id(env: str) -> str:
    """The id alone. Gymnasium's `module:Id` form, which the zoo refuses, imports the module."""
    module, _, env_id = env.rpartition(":")
    import_packages([module] if module else [])
    try:
        return gym.spec(env_id).id
    except gym.error.Error as error:
        raise FuzzyGymError(f"{error} For one of your own, add --gym-packages MODULE.") from error


def parse_pairs(pairs: Sequence[str] | None) -> dict[str, Any]:
    """KEY:VALUE arguments, read as the zoo reads them."""
    parsed: dict[str, Any] = {}
    for pair in pairs or ():
        found = argparse.Namespace()
        try:
            StoreDict([], "pair")(None, found, [pair])
        except (AttributeError, NameError, SyntaxError) as error:
            raise FuzzyGymError(
                f"cannot read {pair!r}: write KEY:VALUE, with the value in Python. "
                """Text needs quotes of its own, as in partition:"'quantile'" """.strip()
            ) from error
        parsed |= found.pair
    return parsed


def flag(name: str, values: Sequence[str] | None) -> list[str]:
    """A flag that takes several values, or nothing if there are none."""
    return [name, *values] if values else []
