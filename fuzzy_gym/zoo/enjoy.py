"""`fuzzy-gym enjoy`: finding the agent that is meant, and playing it.

The zoo's script runs code from a run's files, so it plays only the zoo's own algorithms. Ours are
played here, with the same flags and output, and nothing that a file names is imported or evaluated.
"""

import argparse
import ast
import runpy
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from huggingface_sb3 import EnvironmentName
from rl_zoo3 import ALGOS
from rl_zoo3.enjoy import enjoy as zoo_enjoy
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

from fuzzy_gym.agents import ALGORITHMS, load_agent
from fuzzy_gym.agents.base import PolicyAgent
from fuzzy_gym.agents.vec_env import with_safe_steps
from fuzzy_gym.compression.teachers.zoo import ZooRun, read_run
from fuzzy_gym.runtime.archive import is_archive
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.interrupts import deferred_interrupt
from fuzzy_gym.runtime.model_paths import (
    BEST,
    COMPRESSED,
    SavedModel,
    checkpoints,
    find_model,
    numbered_runs,
)
from fuzzy_gym.simulation.environment.recipe import EnvRecipe, is_trusted_wrapper
from fuzzy_gym.simulation.environment.source import choose_env
from fuzzy_gym.simulation.environment.wrapper_stack import MONITOR_WRAPPERS
from fuzzy_gym.terminal import say
from fuzzy_gym.trained import shipped
from fuzzy_gym.yaml_files import is_plain, read_yaml
from fuzzy_gym.zoo import (
    DEFAULT_ALGORITHM,
    DEFAULT_ENVIRONMENT,
    UnnamedModuleError,
    config,
    lookup,
    registry,
)

LOGS = Path("logs")
_WRAPPER_KEYS = ("env_wrapper", "vec_env_wrapper")

# The flags that name a run to the zoo's script, if it may be one of the zoo's algorithms; and the
# model, unless the zoo has to download it.
Selection = tuple[list[object] | None, SavedModel | None]


def enjoy(path: str | None, options: argparse.Namespace, zoo_argv: list[str]) -> None:
    """Play the agent at `path`, or else the one that `options` describe.

    Args:
        path: A file, a folder or a shipped agent's name.
        options: The flags, as `cli/enjoy.py` parses them.
        zoo_argv: The words of the command line that the zoo's script can take as they are.
    """
    registry.register()
    if options.zoo_help:
        registry.run_script("enjoy", zoo_enjoy, ["--help"])
    require(
        not options.video or find_spec("moviepy"),
        "--video needs moviepy: install fuzzy-gym's `video` extra",
    )
    lookup.import_packages(options.gym_packages)
    if path is None and options.folder and (options.folder / COMPRESSED).is_file():
        path = str(options.folder)
    run_flags, model = _select_by_path(path, options) if path else _select_from_logs(options)
    with _video_folder(options.video) as videos:
        if model and (run_flags is None or is_archive(model.file)):
            _play(model, options, videos)
        else:
            checked = _checked_for_zoo(model, options, by_path=path is not None)
            _play_with_zoo([*(run_flags or []), *zoo_argv, *checked], videos)


def _select_by_path(path: str, options: argparse.Namespace) -> Selection:
    folder = Path(path).expanduser().resolve()
    model, number = _select_model(path, options), folder.name.rpartition("_")[2]
    algo = folder.parent.name
    is_run = folder.is_dir() and model.file.resolve().parent == folder and number.isdigit()
    if is_run and algo in ALGOS and algo not in ALGORITHMS:
        return ["--algo", algo, "-f", folder.parents[1], "--exp-id", number], model
    require(
        is_archive(model.file) or not zipfile.is_zipfile(model.file),
        f"{model.file} is not a file that fuzzy-gym saved. To play one of the zoo's algorithms, "
        "name its run's folder, laid out as logs/ppo/CartPole-v1_1",
    )
    return None, model


def _select_from_logs(options: argparse.Namespace) -> Selection:
    algo, logs = options.algo or DEFAULT_ALGORITHM, options.folder or LOGS
    registry.require_known(algo)
    env_id = lookup.registered_id(options.env or DEFAULT_ENVIRONMENT)
    name, is_ours = EnvironmentName(env_id), algo in ALGORITHMS
    number = options.exp_id or max(numbered_runs(logs / algo, name), default=0)
    run_flags: list[object] = ["--algo", algo, "--env", env_id, "--exp-id", number]
    if number:
        run = logs / algo / (f"{name}_{number}" if number > 0 else f"{name}.zip")
        model = _select_model(str(run), options, prefer_trained=algo != "compressed")
        return None if is_ours else [*run_flags, "-f", logs], model
    if options.folder is None and not is_ours:
        return run_flags, None  # the zoo fetches its published agent
    if options.folder is None and f"{algo}/{env_id}" in shipped():
        say(f"No run in {logs / algo}, so this is the shipped agent {algo}/{env_id}")
        return None, _select_model(str(shipped()[f"{algo}/{env_id}"]), options)
    if is_ours and algo not in registry.LEARNERS:
        fix = "Name the output folder of `compress`: fuzzy-gym enjoy DIR"
    else:
        fix = f"Train one: fuzzy-gym train --algo {algo} --env {options.env or env_id}"
    raise FuzzyGymError(f"{logs} holds no {algo} agent for {env_id}. {fix}")


def _select_model(
    path: str, options: argparse.Namespace, prefer_trained: bool = False
) -> SavedModel:
    """The model at a path, or the one of its run that the flags ask for."""
    if not (
        options.load_best or options.load_last_checkpoint or options.load_checkpoint is not None
    ):
        return find_model(path, prefer_trained=prefer_trained)
    run = Path(path).expanduser()
    run = run if run.is_dir() else find_model(path).file.parent
    if options.load_best:
        return find_model(run / BEST)
    saved = checkpoints(run)
    steps = max(saved, default=0) if options.load_checkpoint is None else options.load_checkpoint
    others = f"only at {', '.join(map(str, sorted(saved)))} steps" if saved else "none at all"
    require(steps in saved, f"{run} has no such checkpoint: {others}")
    return find_model(saved[steps])


def _checked_for_zoo(
    model: SavedModel | None, options: argparse.Namespace, by_path: bool
) -> list[str]:
    """Refuse what would end the zoo's script in a traceback. Returns further flags for it."""
    env_id = lookup.registered_id(options.env or DEFAULT_ENVIRONMENT)
    if model:
        require(zipfile.is_zipfile(model.file), f"{model.file} is damaged: it is not a zip")
        run = read_run(model)
        require(
            not (run and run.normalized) or model.statistics,
            f"{model.settings} has no vecnormalize.pkl, without which the agent cannot act",
        )
        if by_path:
            trained_on = lookup.id_of_run(run) if run else _id_from_folder(model)
            require(
                not options.env or env_id == trained_on,
                f"the zoo plays this run only in {trained_on}, not in {env_id}",
            )
            env_id = trained_on
    flags = ["--env", env_id]
    if model and model.file.name == BEST:
        flags.append("--load-best")
    if kwargs := config.env_arguments(env_id, dict(options.env_kwargs)):
        # The zoo evaluates each value, so it gets a literal. `repr` gives none for infinity.
        literals = (f"{key}:{ast.unparse(ast.Constant(value))}" for key, value in kwargs.items())
        flags += ["--env-kwargs", *literals]
    return flags


def _id_from_folder(model: SavedModel) -> str:
    name = model.file.resolve().parent.name.rpartition("_")[0]
    matches = (known for known in gym.registry if EnvironmentName(known) == name)
    return lookup.registered_id(next(matches, name))


def _play_with_zoo(argv: list[object], videos: str | None) -> None:
    script: Callable[[], object] = zoo_enjoy
    if videos:
        script = partial(runpy.run_module, "rl_zoo3.record_video", run_name="__main__")
        argv = [*argv, "-o", videos, "--no-render"]
    try:
        registry.run_script("enjoy", script, argv)
    except ModuleNotFoundError as error:  # often the retired `gym`, in an old agent's pickles
        raise FuzzyGymError(f"the zoo needs the module {error.name} to play this agent") from error


@contextmanager
def _video_folder(folder: Path | None) -> Iterator[str | None]:
    """Yield a scratch folder, then move its videos into `folder` under names that are free."""
    if folder is None:
        yield None
        return
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        yield scratch
        for video in Path(scratch).glob("*.mp4"):
            target, copies = folder / video.name, 1
            while target.exists():
                copies += 1
                target = folder / f"{video.stem}-{copies}.mp4"
            say(f"Wrote {shutil.move(video, target)}")


def _play(model: SavedModel, options: argparse.Namespace, videos: str | None) -> None:
    """Print each episode's return, in a window or into a video in the folder `videos`."""
    require(options.n_envs >= 1 and options.seed >= 0, "--n-envs starts at 1, and --seed at 0")
    registry.require_cpu(options.device)
    require(
        not (options.norm_reward or options.custom_objects),
        "--norm-reward and --custom-objects do nothing for fuzzy-gym's agents, whose files hold "
        "neither reward statistics nor pickles",
    )
    if options.num_threads > 0:  # for an environment that uses PyTorch
        torch.set_num_threads(options.num_threads)
    say(f"Loading {model.file}")
    agent = load_agent(model.file)
    env = _make_vec_env(agent, model, options, videos is not None)
    if videos:
        steps, name = options.n_timesteps, model.file.stem
        env = VecVideoRecorder(env, videos, lambda step: step == 0, steps, name)
    with closing(env):
        # Checks the spaces, and tells an agent from under VecNormalize that its inputs are now raw.
        agent.set_env(env)
        agent.set_random_seed(options.seed)
        _run_episodes(agent, env, options)


def _run_episodes(agent: PolicyAgent, env: VecEnv, options: argparse.Namespace) -> None:
    report = print if options.verbose else lambda _: None
    masked, state, starts = is_masking_supported(env), None, np.ones(env.num_envs, bool)
    totals, lengths = np.zeros(env.num_envs), np.zeros(env.num_envs, int)
    episodes, successes = [], []
    observations = env.reset()
    with suppress(KeyboardInterrupt), deferred_interrupt() as interrupted:
        for _ in trange(options.n_timesteps, disable=not options.progress):
            masks = get_action_masks(env) if masked else None
            actions, state = agent.predict(
                observations, state, starts, not options.stochastic, masks
            )
            observations, rewards, starts, infos = env.step(actions)
            if env.render_mode == "human":
                env.render()
            totals, lengths = totals + rewards, lengths + 1
            for ended in np.flatnonzero(starts):
                report(f"Episode Reward: {totals[ended]:.2f}\nEpisode Length {lengths[ended]}")
                episodes.append((totals[ended], lengths[ended]))
                totals[ended] = lengths[ended] = 0
                if infos[ended].get("is_success") is not None:
                    successes.append(infos[ended]["is_success"])
            if interrupted:
                break
    if successes:
        report(f"Success rate: {np.mean(successes):.2%}")
    if episodes:
        means, spreads = np.mean(episodes, axis=0), np.std(episodes, axis=0)
        report(f"{len(episodes)} Episodes\nMean reward: {means[0]:.2f} +/- {spreads[0]:.2f}")
        report(f"Mean episode length: {means[1]:.2f} +/- {spreads[1]:.2f}")


def _make_vec_env(
    agent: PolicyAgent,
    model: SavedModel,
    options: argparse.Namespace,
    is_recording: bool,
) -> VecEnv:
    """Build the agent's environment from its recipe, or else from the wrappers in its run."""
    saved, wrappers, frames = agent.recipe, {}, 1
    given = dict(options.env_kwargs)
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
    if is_recording:
        kwargs["render_mode"] = "rgb_array"
    elif not options.no_render and _has_window(spec.id):
        kwargs.setdefault("render_mode", "human")
    env = make_vec_env(
        partial(_make_env, recipe, spec, get_wrapper_class(wrappers), kwargs),
        options.n_envs,
        options.seed,
        monitor_dir=options.reward_log,
        wrapper_class=with_safe_steps,
        vec_env_cls=SubprocVecEnv if options.n_envs > 1 else None,
    )
    wrap: Any = get_wrapper_class(wrappers, "vec_env_wrapper")
    env = wrap(env) if wrap else env
    return VecFrameStack(env, frames) if frames > 1 else env


def _make_env(
    recipe: EnvRecipe, spec: EnvSpec, wrap: Any, kwargs: dict[str, Any]
) -> gym.Env[Any, Any]:
    env = recipe.make(spec, **kwargs)
    return wrap(env) if wrap else env


def _has_window(env_id: str) -> bool:
    metadata = getattr(lookup.env_creator(env_id), "metadata", None)
    modes = metadata.get("render_modes", ()) if isinstance(metadata, dict) else ["human"]
    if {"human", "rgb_array"} & set(modes):
        return True
    say(f"{env_id} declares no way to render, so there is no window")
    return False


def _wrappers_of(model: SavedModel, run: ZooRun, options: argparse.Namespace) -> dict[str, Any]:
    """The run's wrappers as the zoo takes them, if each is a known one or the user names it."""
    assert model.settings is not None
    file = read_yaml(model.settings / "config.yml", written_by_zoo=True)
    wrappers = {key: file.data.get(key) for key in _WRAPPER_KEYS}
    require(is_plain(wrappers), f"only code could rebuild the wrappers in {file.path}")
    named = lookup.modules_named([options.env], options.gym_packages)

    def is_named(path: str) -> bool:
        return any(f"{path}.".startswith(f"{module}.") for module in named)

    paths = [*(path for path, _ in run.wrappers), *run.vec_wrappers]
    known = [
        p for p in paths if is_trusted_wrapper(p) and p.rpartition(".")[2] not in MONITOR_WRAPPERS
    ]
    if others := [path for path in paths if path not in known and not is_named(path)]:
        modules = list(dict.fromkeys(path.rpartition(".")[0] for path in others))
        raise UnnamedModuleError(
            f"this run used {', '.join(others)}, and what a file names is never imported. "
            "If you trust it, name its module",
            ["--gym-packages", *options.gym_packages, *modules],
        )
    for path in paths:
        found = lookup.named_object(path)
        is_wrapper = isinstance(found, type) and issubclass(found, gym.Wrapper | VecEnvWrapper)
        # Not whatever a named module happens to import, such as `system`.
        is_users = is_named(str(getattr(found, "__module__", "")))
        require(is_wrapper or is_users, f"{path}, in {file.path}, is not a wrapper")
    return wrappers
