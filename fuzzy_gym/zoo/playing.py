"""Playing one of our agents with the flags and the output of the zoo's `enjoy`.

Nothing that a file or a run's folder names is imported or evaluated.
"""

import argparse
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from rl_zoo3.utils import get_wrapper_class
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import (
    SubprocVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecVideoRecorder,
)
from tqdm import trange

from fuzzy_gym import terminal
from fuzzy_gym.agents import load_agent
from fuzzy_gym.agents.base import PolicyAgent
from fuzzy_gym.agents.tidying import tidied
from fuzzy_gym.compression.teachers.zoo import ZooRun, read_run
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.interrupts import deferred_interrupt
from fuzzy_gym.runtime.locating import SavedModel
from fuzzy_gym.simulation.choosing import choose_env
from fuzzy_gym.simulation.recipe import WATCHERS, EnvRecipe, is_trusted_wrapper
from fuzzy_gym.yaml_files import is_plain, read_yaml
from fuzzy_gym.zoo import UnnamedModuleError, config, scripts

_WRAPPER_KEYS = ("env_wrapper", "vec_env_wrapper")


def parser() -> argparse.ArgumentParser:
    """The flags of the zoo's `enjoy` that `cli/enjoy.py` leaves over, with its defaults."""
    flags = argparse.ArgumentParser(prog="fuzzy-gym enjoy", usage="%(prog)s [FILE] [options]")
    add = flags.add_argument
    add("-n", "--n-timesteps", type=int, default=1000)
    add("--n-envs", type=int, default=1)
    add("--seed", type=int, default=0)
    add("--verbose", type=int, default=1)
    add("--reward-log")
    add("--load-checkpoint", type=int)
    add("-P", "--progress", action="store_true")
    for switch in ("--no-render", "--stochastic", "--load-best", "--load-last-checkpoint"):
        add(switch, action="store_true")
    # These change nothing for our agents.
    for switch in ("--deterministic", "--norm-reward", "--custom-objects"):
        add(switch, action="store_true")
    add("--num-threads", type=int)
    add("--device")
    return flags


def play(
    model: SavedModel, options: argparse.Namespace, flags: argparse.Namespace, videos: str | None
) -> None:
    """Print each episode's return, in a window or into a video in the folder `videos`."""
    require(flags.n_envs >= 1 and flags.seed >= 0, "--n-envs starts at 1, and --seed at 0")
    terminal.say(f"Loading {model.file}")
    agent = load_agent(model.file)
    env = _environment(agent, model, options, flags, videos is not None)
    if videos:
        steps, name = flags.n_timesteps, model.file.stem
        env = VecVideoRecorder(env, videos, lambda step: step == 0, steps, name)
    with closing(env):
        # Checks the spaces, and tells an agent from under VecNormalize that its inputs are now raw.
        agent.set_env(env)
        agent.set_random_seed(flags.seed)
        _run(agent, env, flags)


def _run(agent: PolicyAgent, env: VecEnv, flags: argparse.Namespace) -> None:
    say = print if flags.verbose else lambda _: None
    masked, state, starts = is_masking_supported(env), None, np.ones(env.num_envs, bool)
    totals, lengths = np.zeros(env.num_envs), np.zeros(env.num_envs, int)
    episodes, successes = [], []
    observations = env.reset()
    with suppress(KeyboardInterrupt), deferred_interrupt() as interrupted:
        for _ in trange(flags.n_timesteps, disable=not flags.progress):
            masks = get_action_masks(env) if masked else None
            actions, state = agent.predict(observations, state, starts, not flags.stochastic, masks)
            observations, rewards, starts, infos = env.step(actions)
            if env.render_mode == "human":
                env.render()
            totals, lengths = totals + rewards, lengths + 1
            for ended in np.flatnonzero(starts):
                say(f"Episode Reward: {totals[ended]:.2f}\nEpisode Length {lengths[ended]}")
                episodes.append((totals[ended], lengths[ended]))
                totals[ended] = lengths[ended] = 0
                if infos[ended].get("is_success") is not None:
                    successes.append(infos[ended]["is_success"])
            if interrupted:
                break
    if successes:
        say(f"Success rate: {np.mean(successes):.2%}")
    if episodes:
        means, spreads = np.mean(episodes, axis=0), np.std(episodes, axis=0)
        say(f"{len(episodes)} Episodes\nMean reward: {means[0]:.2f} +/- {spreads[0]:.2f}")
        say(f"Mean episode length: {means[1]:.2f} +/- {spreads[1]:.2f}")


def _environment(
    agent: PolicyAgent,
    model: SavedModel,
    options: argparse.Namespace,
    flags: argparse.Namespace,
    records: bool,
) -> VecEnv:
    """From the file's recipe. One with wrappers of the user's has none, but its run lists them."""
    saved, wrappers, frames = agent.recipe, {}, 1
    given = scripts.parse_pairs(options.env_kwargs)
    if saved is None and (run := read_run(model)):
        kept = {key: run.env_kwargs[key] for key in run.env_kwargs.keys() - given.keys()}
        saved = replace(run, env_kwargs=kept, wrappers=[], vec_wrappers=[], frame_stack=1).recipe()
        wrappers, frames = _wrappers_of(model, run, options), run.frame_stack
    require(
        saved or options.env, f"{model.file} does not say how to make its environment; add --env"
    )
    recipe = choose_env(options.env, None, saved)[0].recipe
    assert recipe is not None
    spec = recipe.spec()
    kwargs = config.env_arguments(spec.id, given)
    if records:
        kwargs["render_mode"] = "rgb_array"
    elif not flags.no_render and _has_window(spec.id):
        kwargs.setdefault("render_mode", "human")
    env = make_vec_env(
        partial(_make, recipe, spec, get_wrapper_class(wrappers), kwargs),
        flags.n_envs,
        flags.seed,
        monitor_dir=flags.reward_log,
        vec_env_cls=SubprocVecEnv if flags.n_envs > 1 else None,
    )
    wrap: Any = get_wrapper_class(wrappers, "vec_env_wrapper")
    env = wrap(env) if wrap else env
    return VecFrameStack(env, frames) if frames > 1 else env


def _make(recipe: EnvRecipe, spec: EnvSpec, wrap: Any, kwargs: dict[str, Any]) -> gym.Env[Any, Any]:
    env = recipe.make(spec, **kwargs)
    return tidied(wrap(env) if wrap else env)


def _has_window(env_id: str) -> bool:
    metadata = getattr(scripts.env_creator(env_id), "metadata", None)
    modes = metadata.get("render_modes", ()) if isinstance(metadata, dict) else ["human"]
    if {"human", "rgb_array"} & set(modes):
        return True
    terminal.say(f"{env_id} declares no way to render, so there is no window")
    return False


def _wrappers_of(model: SavedModel, run: ZooRun, options: argparse.Namespace) -> dict[str, Any]:
    """The run's wrappers as the zoo takes them, if each is a known one or the user names it."""
    assert model.settings is not None
    file = read_yaml(model.settings / "config.yml", written_by_zoo=True)
    wrappers = {key: file.data.get(key) for key in _WRAPPER_KEYS}
    require(is_plain(wrappers), f"only code could rebuild the wrappers in {file.path}")
    named = scripts.modules_named([options.env], options.gym_packages)

    def is_named(path: str) -> bool:
        return any(f"{path}.".startswith(f"{module}.") for module in named)

    paths = [*(path for path, _ in run.wrappers), *run.vec_wrappers]
    known = [p for p in paths if is_trusted_wrapper(p) and p.rpartition(".")[2] not in WATCHERS]
    if others := [path for path in paths if path not in known and not is_named(path)]:
        modules = list(dict.fromkeys(path.rpartition(".")[0] for path in others))
        raise UnnamedModuleError(
            f"this run used {', '.join(others)}, and what a file names is never imported. "
            "If you trust it, name its module",
            ["--gym-packages", *options.gym_packages, *modules],
        )
    for path in paths:
        found = scripts.named_object(path)
        is_wrapper = isinstance(found, type) and issubclass(found, gym.Wrapper | VecEnvWrapper)
        # Not whatever a named module happens to import, such as `system`.
        is_users = is_named(str(getattr(found, "__module__", "")))
        require(is_wrapper or is_users, f"{path}, in {file.path}, is not a wrapper")
    return wrappers
