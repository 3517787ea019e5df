"""Describing an environment as data, so that a saved file can rebuild it."""

import re
import sys
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from fuzzy_gym.runtime.errors import FuzzyGymError, require

Env = gym.Env[Any, Any]

# A recipe comes from a file, so it may name wrappers from these packages only.
_TRUSTED_WRAPPER = re.compile(
    r"(gymnasium\.wrappers|stable_baselines3\.common|sb3_contrib\.common\.wrappers"
    r"|rl_zoo3\.wrappers|fuzzy_gym\.wrappers)(\.[A-Za-z]\w*)+"
)
# These only watch, and some of them write files. They are left out.
WATCHERS = frozenset(
    [
        "Monitor",
        "RecordEpisodeStatistics",
        "RecordVideo",
        "HumanRendering",
        "RenderCollection",
        "PassiveEnvChecker",
        "OrderEnforcing",
        "VecMonitor",
        "VecCheckNan",
        "VecVideoRecorder",
    ]
)
# Their running statistics are not among their arguments.
LEARNING_WRAPPERS = frozenset({"NormalizeObservation", "NormalizeReward"})
_EXTRAS = ("box2d", "mujoco")


@dataclass(frozen=True)
class EnvRecipe:
    """`gym.make(id, **kwargs)`, then `wrappers` from the inside out, then frame stacking."""

    id: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: tuple[tuple[str, dict[str, Any]], ...] = ()  # dotted class path and arguments
    frame_stack: int = 1

    @classmethod
    def from_env(cls, env: Any) -> "EnvRecipe | None":
        """The recipe of a live Env or VecEnv; None if data alone cannot rebuild it."""
        if isinstance(env, gym.Env):
            return cls._from_spec(env.spec)
        try:
            inner, frame_stack = unwrap_vector(env)
        except FuzzyGymError:
            return None
        recipe = cls._from_spec(inner.get_attr("spec", 0)[0])
        return recipe and replace(recipe, frame_stack=frame_stack)

    @classmethod
    def _from_spec(cls, spec: EnvSpec | None) -> "EnvRecipe | None":
        if spec is None or spec.id not in gym.registry:
            return None
        registered = gym.registry[spec.id]
        kwargs = {
            name: value
            for name, value in spec.kwargs.items()
            if name != "render_mode" and repr(value) != repr(registered.kwargs.get(name, ...))
        }
        if spec.max_episode_steps != registered.max_episode_steps:
            kwargs["max_episode_steps"] = spec.max_episode_steps or -1
        wrappers = []
        for wrapper in spec.additional_wrappers[len(registered.additional_wrappers) :]:
            path = wrapper.entry_point.replace(":", ".")
            if wrapper.name in WATCHERS:
                continue
            if wrapper.kwargs is None or not _is_trusted(path):
                return None
            wrappers.append((path, wrapper.kwargs))
        return cls(spec.id, kwargs, tuple(wrappers)) if _is_data([kwargs, wrappers]) else None

    def to_tree(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_tree(cls, tree: Any) -> "EnvRecipe":
        """A `module:` prefix on the id is dropped: a file may not choose what is imported."""
        try:
            wrappers = tuple((str(path), dict(kwargs)) for path, kwargs in tree["wrappers"])
            name = tree["id"].rpartition(":")[2]
            return cls(name, dict(tree["kwargs"]), wrappers, int(tree["frame_stack"]))
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise FuzzyGymError(f"the saved environment is malformed: {error}") from error

    def spec(self) -> EnvSpec:
        module, _, name = self.id.rpartition(":")
        try:
            if module:
                import_users_module(module)
            return gym.spec(name)
        except (ImportError, gym.error.Error) as error:
            raise FuzzyGymError(
                f"cannot find the environment {self.id!r}: {error} "
                "(name one of your own as --env module:Id)"
            ) from error

    def make(self, spec: EnvSpec | None = None, **kwargs: Any) -> Env:
        """Build it. `spec` stands in for the registry, which worker processes do not inherit."""
        spec = spec or self.spec()
        try:
            env = gym.make(spec, **{"disable_env_checker": True, **self.kwargs, **kwargs})
            for path, arguments in self.wrappers:
                if path.rpartition(".")[2] not in WATCHERS:
                    env = _wrapper_class(path)(env, **arguments)
            return stacked(env, self.frame_stack)
        except gym.error.DependencyNotInstalled as error:
            extras = [extra for extra in _EXTRAS if extra in str(spec.entry_point)]
            fix = f"install fuzzy-gym's `{extras[0]}` extra" if extras else str(error)
            raise FuzzyGymError(f"{self.id} needs a package that is missing: {fix}") from error
        except (AssertionError, ImportError, TypeError, ValueError) as error:
            raise FuzzyGymError(f"cannot make {self.id}: {error}") from error


def recipe_in(tree: dict[str, Any]) -> EnvRecipe | None:
    """The environment in the tree that `read_archive` gave, if it records one."""
    saved = tree.get("environment")
    return None if saved is None else EnvRecipe.from_tree(saved)


def import_users_module(name: str) -> None:
    """Import a module that the user named. As under `python -m`, it may be in this folder."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    import_module(name)


def unwrap_vector(env: Any) -> tuple[Any, int]:
    """The innermost VecEnv and its frame count. Normalisation belongs to the agent."""
    frame_stack = 1
    while hasattr(env, "venv"):
        name = type(env).__name__
        if name == "VecFrameStack":
            frame_stack *= env.stacked_obs.n_stack
        else:
            require(
                name == "VecNormalize" or name in WATCHERS,
                f"cannot rebuild {name}; pass a function that makes one wrapped environment",
            )
        env = env.venv
    return env, frame_stack


def stacked(env: Env, n_stack: int) -> Env:
    if n_stack == 1:
        return env
    from fuzzy_gym.tasks.frame_stack import FrameStack  # imports Stable-Baselines3

    require(1 < n_stack <= 1024, f"cannot stack {n_stack} frames")
    return FrameStack(env, n_stack)


def _is_trusted(path: str) -> bool:
    name = path.rpartition(".")[2]
    return bool(_TRUSTED_WRAPPER.fullmatch(path)) and name not in LEARNING_WRAPPERS


def _wrapper_class(path: str) -> Any:
    module, _, name = path.rpartition(".")
    found = getattr(import_module(module), name, None) if _is_trusted(path) else None
    require(
        isinstance(found, type) and issubclass(found, gym.Wrapper),
        f"{path} is not a stateless wrapper from Gymnasium, Stable-Baselines3, RL Zoo or "
        "fuzzy-gym. Build the environment in Python and pass it as `env`",
    )
    return found


def _is_data(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_data(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(_is_data(item) for item in value)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return value is None or isinstance(value, bool | int | float | str)
