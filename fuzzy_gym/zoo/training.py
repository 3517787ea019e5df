"""Launching the zoo's `train`."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import rl_zoo3.train

from fuzzy_gym.compression.teachers.zoo import read_run
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.locating import SavedModel, find_model
from fuzzy_gym.yaml_files import is_plain, read_yaml
from fuzzy_gym.zoo import DEFAULT_ALGORITHM, DEFAULT_ENVIRONMENT, config, registry, scripts
from fuzzy_gym.zoo.manager import Entry, Manager


def train(options: argparse.Namespace, zoo_flags: list[str]) -> None:
    """`options` are the flags that `cli/train.py` knows, and `zoo_flags` all the others."""
    registry.register()
    if options.zoo_help:
        scripts.run_script("train", rl_zoo3.train.train, ["--help"])
    scripts.import_packages(options.gym_packages)
    earlier = options.trained_agent and find_model(options.trained_agent, prefer_trained=True)
    saved_kwargs = _continue_as_begun(options, earlier) if earlier else {}
    algo = options.algo or DEFAULT_ALGORITHM
    registry.require_trainable(algo)
    env_id = scripts.registered_id(options.env or DEFAULT_ENVIRONMENT)
    conf = options.conf_file or config.default_config(algo)
    entry = _entry(options, algo, env_id, Path(conf), saved_kwargs)

    argv = ["--algo", algo, "--env", env_id, "-f", options.log_folder, "-conf", conf]
    # args.yml then records the modules, so that later commands can suggest them.
    argv += scripts.flag(
        "--gym-packages", scripts.modules_named([options.env], options.gym_packages)
    )
    argv += scripts.flag("-params", options.hyperparams)
    argv += scripts.flag("--env-kwargs", options.env_kwargs)
    if earlier:
        argv += ["-i", earlier.file]
    if entry is None and options.n_timesteps is not None:
        argv += ["-n", int(options.n_timesteps)]
    # The zoo's script has its flags and its tracking, and no argument for the manager's class.
    with patch.object(rl_zoo3.train, "ExperimentManager", partial(Manager, entry=entry)):
        scripts.run_script("train", rl_zoo3.train.train, argv + zoo_flags)


def _continue_as_begun(options: argparse.Namespace, model: SavedModel) -> dict[str, Any]:
    """Fill in the algorithm and environment of a run. Returns the environment's options."""
    if model.settings is None:
        return {}
    arguments = read_yaml(model.settings / "args.yml", written_by_zoo=True)
    options.algo = options.algo or arguments.get("algo", kind=str)
    run = None if options.env else read_run(model)
    if run is None:
        return {}
    options.env = scripts.id_of_run(run)
    require(
        is_plain(run.env_kwargs),
        f"only code could rebuild this run's environment. Give --env {options.env} and its options",
    )
    return run.env_kwargs


def _entry(
    options: argparse.Namespace, algo: str, env_id: str, path: Path, saved_kwargs: dict[str, Any]
) -> Entry | None:
    """The checked hyperparameters. None for those in Python, which are the zoo's to run."""
    changes = scripts.parse_pairs(options.hyperparams)
    env_kwargs = config.env_arguments(env_id, scripts.parse_pairs(options.env_kwargs))
    if path.suffix == ".py" or not (path.is_file() or path.suffix.lower() in (".yml", ".yaml")):
        require(not saved_kwargs, f"with {path}, give --env {env_id} and its options")
        return None
    if options.n_timesteps is not None:
        changes["n_timesteps"] = options.n_timesteps
    entry = config.hyperparameters(algo, env_id, path, changes)
    if env_kwargs := saved_kwargs | entry.pop("env_kwargs", {}) | env_kwargs:
        entry["env_kwargs"] = env_kwargs
    if options.trained_agent and not options.conf_file and algo in registry.LEARNERS:
        # The saved table has its shape already, whatever our file says of a new one.
        for key in set(registry.LEARNERS[algo].settings_class.structural) - set(changes):
            entry.pop(key, None)
    return entry
