"""Planning a benchmark's jobs, sharing them out, and keeping each result as it arrives."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import joblib
from huggingface_sb3 import EnvironmentName
from tqdm import tqdm

from fuzzy_gym.experiments.benchmark.job import Job, run_job
from fuzzy_gym.experiments.benchmark.summary import FILES, write_summary
from fuzzy_gym.folders import claim_folder
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.files import write_text
from fuzzy_gym.tasks.workers import connect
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
    require(n_jobs != 0, "--jobs cannot be 0")
    # A summary beside runs is rebuilt from them, so nothing is lost. Any other is not ours.
    with claim_folder(out) as folder:
        require(
            (folder / "runs").is_dir() or not any((folder / name).exists() for name in FILES),
            f"{folder} holds results that are not a benchmark's; choose another folder",
        )
        _require_same_settings(jobs, folder)
        waiting = [job for job in jobs if not _result_path(folder, job).exists()]
        failures = {}
        if waiting:
            with _workers(n_jobs, scheduler) as parallel:
                finished = parallel(joblib.delayed(run_job)(job) for job in waiting)
                done = len(jobs) - len(waiting)
                for job, outcome in tqdm(finished, total=len(jobs), initial=done, disable=None):
                    if isinstance(outcome, str):
                        failures[f"{job.algo} on {job.env}"] = outcome
                    else:
                        text = json.dumps(asdict(job) | outcome, default=str)
                        write_text(_result_path(folder, job), text + "\n")
        results = [_read(path) for path in folder.glob("runs/*/*/*.json")]
        return write_summary(results, folder) if results else [], failures


def _result_path(folder: Path, job: Job) -> Path:
    return folder / "runs" / job.algo / EnvironmentName(job.env) / f"{job.seed}.json"


def _read(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise FuzzyGymError(f"{path} is damaged ({error}); delete it to run it again") from error


def _require_same_settings(jobs: Sequence[Job], folder: Path) -> None:
    """Seeds run under other settings must be neither replaced nor averaged with these."""
    for job in {(job.algo, job.env): job for job in jobs}.values():
        wanted = json.loads(json.dumps(job.hyperparameters, default=str))
        wanted["episodes"] = job.episodes
        for path in _result_path(folder, job).parent.glob("*.json"):
            result = _read(path)
            found = result["hyperparameters"] | {"episodes": result["episodes"]}
            for key in sorted(wanted | found):
                require(
                    wanted.get(key) == found.get(key),
                    f"{path} was run with {key}={found.get(key)}, not {wanted.get(key)}. "
                    "Choose another folder",
                )


@contextmanager
def _workers(n_jobs: int, scheduler: str | None) -> Iterator[joblib.Parallel]:
    options: dict[str, Any] = {"return_as": "generator_unordered", "batch_size": 1}
    lost = "a worker died. Finished runs are kept: repeat the command to go on"
    if scheduler is None:
        try:
            yield joblib.Parallel(n_jobs, **options)
        except BrokenProcessPool as error:
            raise FuzzyGymError(lost) from error
        return
    with connect(scheduler) as client, joblib.parallel_config("dask", client=client):
        from distributed import KilledWorker

        try:
            yield joblib.Parallel(-1, pre_dispatch="all", **options)
        except KilledWorker as error:
            raise FuzzyGymError(lost) from error
