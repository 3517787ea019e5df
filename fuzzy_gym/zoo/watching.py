"""`enjoy`: finding the agent that is meant, and who plays it.

The zoo's script runs code from a run's files, so it gets only the zoo's own algorithms.
"""

import argparse
import runpy
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym
from huggingface_sb3 import EnvironmentName
from rl_zoo3 import ALGOS
from rl_zoo3.enjoy import enjoy as zoo_enjoy

from fuzzy_gym.agents import ALGORITHMS
from fuzzy_gym.compression.teachers.zoo import read_run
from fuzzy_gym.runtime.archive import is_archive
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.locating import (
    BEST,
    COMPRESSED,
    SavedModel,
    checkpoints,
    find_model,
    numbered_runs,
)
from fuzzy_gym.terminal import say
from fuzzy_gym.trained import shipped
from fuzzy_gym.zoo import DEFAULT_ALGORITHM, DEFAULT_ENVIRONMENT, config, playing, registry, scripts

LOGS = Path("logs")


def enjoy(path: str | None, options: argparse.Namespace, zoo_flags: list[str]) -> None:
    """`options` are the flags that `cli/enjoy.py` knows, and `zoo_flags` all the others."""
    registry.register()
    if options.zoo_help:
        scripts.run_script("enjoy", zoo_enjoy, ["--help"])
    require(
        not options.video or find_spec("moviepy"),
        "--video needs moviepy: install fuzzy-gym's `video` extra",
    )
    scripts.import_packages(options.gym_packages)
    flags = playing.parser().parse_args(zoo_flags)
    if path is None and options.folder and (options.folder / COMPRESSED).is_file():
        path = str(options.folder)
    place, model = _named(path, flags) if path else _from_logs(options, flags)
    with _video_folder(options.video) as videos:
        if model and (place is None or is_archive(model.file)):
            playing.play(model, options, flags, videos)
            return
        argv = [*(place or []), *scripts.flag("--env-kwargs", options.env_kwargs), *zoo_flags]
        if model:
            argv += _checked_for_zoo(model, options, path is not None)
        _launch(argv, videos)


def _launch(argv: list[object], videos: str | None) -> None:
    script: Callable[[], object] = zoo_enjoy
    if videos:
        script = partial(runpy.run_module, "rl_zoo3.record_video", run_name="__main__")
        argv = [*argv, "-o", videos, "--no-render"]
    try:
        scripts.run_script("enjoy", script, argv)
    except ModuleNotFoundError as error:  # often the retired `gym`, in an old agent's pickles
        raise FuzzyGymError(f"the zoo needs the module {error.name} to play this agent") from error


# The flags that name a run to the zoo, if it may be one of its own; and the model, if it is here.
Found = tuple[list[object] | None, SavedModel | None]


def _named(path: str, flags: argparse.Namespace) -> Found:
    folder = Path(path).expanduser().resolve()
    model, number = _chosen(path, flags), folder.name.rpartition("_")[2]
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


def _from_logs(options: argparse.Namespace, flags: argparse.Namespace) -> Found:
    algo, logs = options.algo or DEFAULT_ALGORITHM, options.folder or LOGS
    registry.require_known(algo)
    env_id = scripts.registered_id(options.env or DEFAULT_ENVIRONMENT)
    name, is_ours = EnvironmentName(env_id), algo in ALGORITHMS
    number = options.exp_id or max(numbered_runs(logs / algo, name), default=0)
    place: list[object] = ["--algo", algo, "--env", env_id, "--exp-id", number]
    if number:
        run = logs / algo / (f"{name}_{number}" if number > 0 else f"{name}.zip")
        model = _chosen(str(run), flags, prefer_trained=algo != "compressed")
        return None if is_ours else [*place, "-f", logs], model
    if options.folder is None and not is_ours:
        return place, None  # the zoo fetches its published agent
    if options.folder is None and f"{algo}/{env_id}" in shipped():
        say(f"No run in {logs / algo}, so this is the shipped agent {algo}/{env_id}")
        return None, _chosen(str(shipped()[f"{algo}/{env_id}"]), flags)
    if is_ours and algo not in registry.LEARNERS:
        fix = "Name the output folder of `compress`: fuzzy-gym enjoy DIR"
    else:
        fix = f"Train one: fuzzy-gym train --algo {algo} --env {options.env or env_id}"
    raise FuzzyGymError(f"{logs} holds no {algo} agent for {env_id}. {fix}")


def _chosen(path: str, flags: argparse.Namespace, prefer_trained: bool = False) -> SavedModel:
    """The model at a path, or the one of its run that the flags ask for."""
    if not (flags.load_best or flags.load_last_checkpoint or flags.load_checkpoint is not None):
        return find_model(path, prefer_trained=prefer_trained)
    run = Path(path).expanduser()
    run = run if run.is_dir() else find_model(path).file.parent
    if flags.load_best:
        return find_model(run / BEST)
    saved = checkpoints(run)
    steps = max(saved, default=0) if flags.load_checkpoint is None else flags.load_checkpoint
    others = f"only at {', '.join(map(str, sorted(saved)))} steps" if saved else "none at all"
    require(steps in saved, f"{run} has no such checkpoint: {others}")
    return find_model(saved[steps])


def _checked_for_zoo(model: SavedModel, options: argparse.Namespace, by_path: bool) -> list[str]:
    """Refuse what would end the zoo's script in a traceback. Returns further flags for it."""
    require(zipfile.is_zipfile(model.file), f"{model.file} is damaged: it is not a zip")
    run = read_run(model)
    require(
        not (run and run.normalized) or model.statistics,
        f"{model.settings} has no vecnormalize.pkl, without which the agent cannot act",
    )
    env_id = scripts.registered_id(options.env) if options.env else None
    if by_path:
        name = model.file.resolve().parent.name.rpartition("_")[0]
        named = (known for known in gym.registry if EnvironmentName(known) == name)
        env_id = scripts.id_of_run(run) if run else next(named, name)
    env_id = scripts.registered_id(env_id or DEFAULT_ENVIRONMENT)
    config.env_arguments(env_id, scripts.parse_pairs(options.env_kwargs))
    return ["--env", env_id, *["--load-best"] * (model.file.name == BEST)]


@contextmanager
def _video_folder(folder: Path | None) -> Iterator[str | None]:
    """A scratch folder whose videos are then moved. Every take comes with the same name."""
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
