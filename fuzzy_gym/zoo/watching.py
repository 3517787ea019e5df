"""Launching the zoo's `enjoy` and `record_video`."""

import argparse
import re
import runpy
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from huggingface_sb3 import EnvironmentName
from rl_zoo3 import ALGOS
from rl_zoo3.enjoy import enjoy as zoo_enjoy

from fuzzy_gym.agents import ALGORITHMS, load_agent
from fuzzy_gym.agents.masking import ObeyMasks
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.locating import find_model
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.tasks.recipe import Env, EnvRecipe
from fuzzy_gym.trained import shipped
from fuzzy_gym.zoo import DEFAULT_ENVIRONMENT, registry, scripts

LOGS = Path("logs")


def enjoy(file: Path | None, options: argparse.Namespace, zoo_flags: list[str]) -> None:
    """`options` are the flags that `cli/enjoy.py` knows, and `zoo_flags` all the others."""
    registry.register()
    if options.zoo_help:
        scripts.run_script("enjoy", zoo_enjoy, ["--help"])
    scripts.import_packages(options.gym_packages)
    env_id = options.env and scripts.registered_id(options.env)
    if file is None and options.folder and (options.folder / "policy.zip").is_file():
        file = options.folder
    elif file is not None and (run_flags := _as_run(file)):
        file, env_id = None, run_flags.pop("env")
        vars(options).update(run_flags)
    if file is None:
        registry.require_known(options.algo)
        env_id = env_id or DEFAULT_ENVIRONMENT
        folder, algo = options.folder or LOGS, options.algo
        models = _saved_models(folder / algo, env_id)
        run = options.exp_id or max(models, default=0)
        if run in models and not _zoo_can_play(algo, models[run]):
            file = models[run]
        elif run or (algo not in ALGORITHMS and options.folder is None):
            scripts.parse_pairs(options.env_kwargs)
            flags = ["--algo", algo, "--env", env_id, "--exp-id", run]
            # With no folder, the zoo fetches the published agent of one of its own algorithms.
            flags += ["-f", folder] if run else []
            flags += scripts.flag("--env-kwargs", options.env_kwargs)
            _launch([*flags, *zoo_flags], options.video)
            return
        else:
            file = _shipped_instead(options.folder, algo, env_id)
    with _staged(find_model(file).file, env_id, options.env_kwargs) as staged_flags:
        _launch([*staged_flags, *zoo_flags], options.video)


def _as_run(path: Path) -> dict[str, Any] | None:
    """The options that name a folder such as logs/fcdrl/CartPole-v1_2, if it is one."""
    path = path.resolve()
    name, _, number = path.name.rpartition("_")
    ids = [env_id for env_id in gym.registry if EnvironmentName(env_id) == name]
    if not (path.is_dir() and ids and number.isdigit() and path.parent.name in ALGOS):
        return None
    return {
        "folder": path.parents[1],
        "algo": path.parent.name,
        "env": ids[0],
        "exp_id": int(number),
    }


def _saved_models(folder: Path, env_id: str) -> dict[int, Path]:
    """By run number, its final model or else another. A search or a failed start saves none."""
    name = EnvironmentName(env_id)
    return {
        int(match[1]): model
        for model in sorted(folder.glob("*/*.zip"), key=lambda model: model.stem == name)
        if (match := re.fullmatch(rf"{re.escape(name)}_(\d+)", model.parent.name))
    }


def _zoo_can_play(algo: str, model: Path) -> bool:
    """It knows nothing of action masks, or of how a compressed policy's folder is laid out."""
    if algo in registry.LEARNERS:
        return not load_agent(model).uses_masks
    return algo not in ALGORITHMS


def _shipped_instead(folder: Path | None, algo: str, env_id: str) -> Path:
    name = f"{algo}/{env_id}"
    if folder is None and name in shipped():
        print(f"No run in {LOGS / algo}, so this is the shipped agent {name}")
        return shipped()[name]
    if algo in ALGORITHMS and algo not in registry.LEARNERS:
        fix = "Name the output folder of `compress`: fuzzy-gym enjoy DIR"
    else:
        fix = f"Train one: fuzzy-gym train --algo {algo} --env {env_id}"
    raise FuzzyGymError(f"{folder or LOGS} holds no {algo} agent for {env_id}. {fix}")


@contextmanager
def _staged(file: Path, env_id: str | None, pairs: list[str] | None) -> Iterator[list[object]]:
    """Flags for a temporary zoo run that holds the file, in the environment that it describes."""
    agent = load_agent(file)
    require(agent.recipe or env_id, f"{file} does not say how to make its environment; add --env")
    recipe = agent.recipe or EnvRecipe(env_id or "")
    if env_id and env_id != recipe.id:
        recipe = replace(recipe, id=env_id, kwargs={})
    recipe = replace(recipe, kwargs=recipe.kwargs | scripts.parse_pairs(pairs))
    spec = recipe.spec()
    # Checks the spaces, and tells an agent from under VecNormalize that its inputs are now raw.
    with recipe.make(spec) as env:
        agent.set_env(env)
    algo = next(name for name, known in ALGORITHMS.items() if known is type(agent))
    staged_id = f"saved/{spec.name}-v{spec.version or 0}"
    gym.register(staged_id, partial(_make, recipe, spec, agent.policy), disable_env_checker=True)
    try:
        with tempfile.TemporaryDirectory() as folder:
            agent.save(Path(folder, algo, f"{EnvironmentName(staged_id)}.zip"))
            print(f"Playing {file} in {recipe.id}")
            yield ["--algo", algo, "--env", staged_id, "-f", folder, "--exp-id", -1]
    finally:
        del gym.registry[staged_id]


def _make(recipe: EnvRecipe, spec: EnvSpec, policy: Policy, **kwargs: Any) -> Env:
    env = recipe.make(spec, **kwargs)
    return ObeyMasks(env, policy) if env.has_wrapper_attr("action_masks") else env


def _launch(argv: list[object], video_folder: Path | None) -> None:
    if video_folder is None:
        scripts.run_script("enjoy", zoo_enjoy, argv)
        return
    require(find_spec("moviepy"), "--video needs moviepy: install fuzzy-gym's `video` extra")
    record = partial(runpy.run_module, "rl_zoo3.record_video", run_name="__main__")
    with tempfile.TemporaryDirectory() as scratch:
        scripts.run_script("enjoy", record, [*argv, "-o", scratch, "--no-render"])
        video_folder.mkdir(parents=True, exist_ok=True)
        for video in Path(scratch).glob("*.mp4"):
            target, copies = video_folder / video.name, 1
            while target.exists():  # the zoo gives every take the same name
                copies += 1
                target = video_folder / f"{video.stem}-{copies}.mp4"
            print(f"Wrote {shutil.move(video, target)}")
