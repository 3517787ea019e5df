"""Launching the zoo's `train`."""

import argparse
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import optuna
from filelock import FileLock
from rl_zoo3.train import train as zoo_train

from fuzzy_gym.runtime.locating import find_model
from fuzzy_gym.zoo import DEFAULT_ENVIRONMENT, config, registry, scripts


def train(options: argparse.Namespace, zoo_flags: list[str]) -> None:
    """`options` are the flags that `cli/train.py` knows, and `zoo_flags` all the others."""
    registry.register()
    if options.zoo_help:
        scripts.run_script("train", zoo_train, ["--help"])
    registry.require_trainable(options.algo)
    scripts.import_packages(options.gym_packages)
    env_id = scripts.registered_id(options.env or DEFAULT_ENVIRONMENT)
    argv: list[object] = ["--algo", options.algo, "--env", env_id, "-f", options.log_folder]
    argv += scripts.flag("--gym-packages", options.gym_packages)
    if options.trained_agent:
        argv += ["-i", find_model(options.trained_agent, prefer_trained=True).file]
    if options.storage:
        argv += ["--storage", options.storage]
    with ExitStack() as stack:
        argv += stack.enter_context(_hyperparameter_flags(options, env_id))
        stack.enter_context(
            _one_start_at_a_time(options.log_folder / options.algo, options.storage)
        )
        scripts.run_script("train", zoo_train, argv + list(zoo_flags))


@contextmanager
def _hyperparameter_flags(options: argparse.Namespace, env_id: str) -> Iterator[list[str]]:
    pairs, env_pairs = options.hyperparams or [], options.env_kwargs or []
    changes = scripts.parse_pairs(pairs)
    scripts.parse_pairs(env_pairs)
    path = Path(options.conf_file or config.default_config(options.algo))
    if path.suffix == ".py" or not (path.is_file() or path.suffix.lower() in (".yml", ".yaml")):
        # Hyperparameters in Python, which are the zoo's to run.
        steps = [] if options.n_timesteps is None else ["-n", str(int(options.n_timesteps))]
        flags = scripts.flag("-params", pairs) + scripts.flag("--env-kwargs", env_pairs)
        yield [*flags, *steps, "-conf", options.conf_file]
        return
    if options.n_timesteps is not None:
        changes["n_timesteps"] = options.n_timesteps
    entry = config.hyperparameters(options.algo, env_id, path, changes)
    if options.trained_agent and not options.conf_file and options.algo in registry.LEARNERS:
        # The saved table has its shape already, whatever our file says of a new one.
        for key in set(registry.LEARNERS[options.algo].settings_class.structural) - set(changes):
            entry.pop(key, None)
    # The zoo gives a file's env_kwargs neither to its evaluations nor to its videos.
    env_pairs = [
        f"{key}:{value!r}" for key, value in entry.get("env_kwargs", {}).items()
    ] + env_pairs
    # Already in the entry, but only as -params do they outrank those of a --trial-id.
    pairs = [pair for pair in pairs if pair.partition(":")[0] not in config.ZOO_KEYS]
    flags = scripts.flag("-params", pairs) + scripts.flag("--env-kwargs", env_pairs)
    with config.offered(entry, env_id, path) as name:
        yield [*flags, "-conf", name]


@contextmanager
def _one_start_at_a_time(folder: Path, storage: str | None) -> Iterator[None]:
    """Hold a lock until the zoo has made this run's folder.

    It numbers a run after the folders that it sees, so two that start together would share one.
    """
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", thread_local=False)
    lock.acquire()
    earlier, over = set(folder.glob("*/")), threading.Event()

    def release_once_numbered() -> None:
        while not over.wait(0.02) and set(folder.glob("*/")) <= earlier:
            pass
        lock.release()

    watcher = threading.Thread(target=release_once_numbered, daemon=True)
    watcher.start()
    try:
        if storage and not storage.endswith(".log"):
            with scripts.plain_errors():
                optuna.storages.RDBStorage(storage)  # two at once race to create its tables
        yield
    finally:
        over.set()
        watcher.join()
