"""Planning the jobs of `fuzzy-gym benchmark`, and keeping unlike runs out of one folder."""

import itertools
import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_sb3 import EnvironmentName

from fuzzy_gym.experiments.benchmark.harness import measure_missing, read_result
from fuzzy_gym.experiments.benchmark.job import Job, run_job
from fuzzy_gym.experiments.benchmark.summary import FILES, write_summary
from fuzzy_gym.folders import claim_folder
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.zoo import config, registry, scripts


def plan(
    algos: Sequence[str],
    envs: Sequence[str],
    seeds: Sequence[int],
    *,
    episodes: int = 100,
    n_timesteps: float | None = None,
    conf_files: Mapping[str, str] | None = None,
    gym_packages: Sequence[str] = (),
) -> list[Job]:
    """Every combination, a whole seed at a time so that an unfinished sweep is still balanced."""
    registry.register()
    scripts.import_packages(gym_packages)
    require(episodes >= 1, f"episodes must be at least 1, not {episodes}")
    require(seeds and 0 <= min(seeds) <= max(seeds) < 2**31, "give at least one seed, from 0 up")
    conf_files = conf_files or {}
    for algo in conf_files:
        require(algo in algos, f"--conf names {algo!r}, which is not among the algorithms")
    packages = tuple(scripts.modules_named(envs, gym_packages))
    changes = {} if n_timesteps is None else {"n_timesteps": n_timesteps}
    entries = {}
    for env, algo in itertools.product(map(scripts.registered_id, envs), algos):
        registry.require_trainable(algo)
        path = Path(conf_files.get(algo) or config.default_config(algo))
        entries[algo, env] = config.hyperparameters(algo, env, path, changes)
    return [
        Job(algo, env, seed, episodes, entry, packages)
        for seed in seeds
        for (algo, env), entry in entries.items()
    ]


def run_benchmark(
    jobs: Sequence[Job], out: Path, *, n_jobs: int = -1, scheduler: str | None = None
) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """Run the jobs that `out` has no result for, and summarise every result that it holds.

    Returns the table's rows, and why each pair of algorithm and environment that failed did.
    """
    # A summary beside runs is rebuilt from them, so nothing is lost. Any other is not ours.
    with claim_folder(out) as folder:
        require(
            (folder / "runs").is_dir() or not any((folder / name).exists() for name in FILES),
            f"{folder} holds results that are not a benchmark's; choose another folder",
        )
        _require_same_settings(jobs, folder)
        by_path = {_result_path(folder, job): job for job in jobs}
        trials = {path: partial(run_job, job) for path, job in by_path.items()}
        failures = {
            f"{by_path[path].algo} on {by_path[path].env}": why
            for path, why in measure_missing(trials, n_jobs, scheduler).items()
        }
        results = [read_result(path) for path in folder.glob("runs/*/*/*.json")]
        return write_summary(results, folder) if results else [], failures


def _result_path(folder: Path, job: Job) -> Path:
    return folder / "runs" / job.algo / EnvironmentName(job.env) / f"{job.seed}.json"


def _require_same_settings(jobs: Sequence[Job], folder: Path) -> None:
    """Seeds run under other settings must be neither replaced nor averaged with these."""
    for job in {(job.algo, job.env): job for job in jobs}.values():
        wanted = json.loads(json.dumps(job.hyperparameters, default=str))
        wanted["episodes"] = job.episodes
        for path in _result_path(folder, job).parent.glob("*.json"):
            result = read_result(path)
            found = result["hyperparameters"] | {"episodes": result["episodes"]}
            for key in sorted(wanted | found):
                require(
                    wanted.get(key) == found.get(key),
                    f"{path} was run with {key}={found.get(key)}, not {wanted.get(key)}. "
                    "Choose another folder",
                )
