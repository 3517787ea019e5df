"""Runs measurements in worker processes or on a cluster, and saves each result as it arrives."""

import io
import json
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import joblib
import torch
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.files import write_text
from fuzzy_gym.simulation.workers import connect

Result = dict[str, Any]

# Seeds, the CPU clock and standard output belong to a process, so its threads take turns.
_ONE_AT_A_TIME = threading.Lock()


def measure_missing(
    trials: Mapping[Path, Callable[[], Result]], n_jobs: int = -1, scheduler: str | None = None
) -> dict[Path, str]:
    """Run each trial whose file is not there, on one thread, and write its result as JSON.

    Only this process writes, so workers need no shared folder.

    Returns:
        The error of each trial that failed, by its path.
    """
    require(n_jobs != 0, "--jobs cannot be 0")
    waiting, failures = [path for path in trials if not path.exists()], {}
    if waiting:
        with _workers(n_jobs, scheduler) as parallel:
            finished = parallel(joblib.delayed(_attempt)(path, trials[path]) for path in waiting)
            done = len(trials) - len(waiting)
            for path, outcome in tqdm(finished, total=len(trials), initial=done, disable=None):
                if isinstance(outcome, str):
                    failures[path] = outcome
                else:
                    write_text(path, json.dumps(outcome, default=str) + "\n")
    return failures


def read_result(path: Path) -> Result:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise FuzzyGymError(f"{path} is damaged ({error}); delete it to run it again") from error


def _attempt(path: Path, trial: Callable[[], Result]) -> tuple[Path, Result | str]:
    """The trial's result or its error as text, so that a failure does not stop the others."""
    with _ONE_AT_A_TIME, threadpool_limits(1), redirect_stdout(io.StringIO()):
        try:
            torch.set_num_threads(1)
            return path, trial()
        except Exception as error:
            return path, f"{type(error).__name__}: {' '.join(str(error).split())}"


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
