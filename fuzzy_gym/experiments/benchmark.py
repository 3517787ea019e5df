"""`fuzzy-gym benchmark`: trains algorithms x environments x seeds, and compares them.

`plan` lists the jobs, `run_job` trains and measures one in a worker, and `write_summary` writes the
table and the picture.
"""

import argparse
import itertools
import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from huggingface_sb3 import EnvironmentName
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, NullFormatter
from sb3_contrib.common.maskable import evaluation as masked_evaluation
from sb3_contrib.common.maskable.utils import is_masking_supported
from stable_baselines3.common import evaluation
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import sync_envs_normalization

from fuzzy_gym.agents.base import PolicyAgent
from fuzzy_gym.compression.teachers import load_teacher
from fuzzy_gym.experiments.harness import Result, measure_missing, read_result
from fuzzy_gym.experiments.tables import markdown, t_margin
from fuzzy_gym.folders import claim_folder
from fuzzy_gym.reports import drawing
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.files import write_text
from fuzzy_gym.simulation.scenario import Seeds
from fuzzy_gym.zoo import config, lookup, registry
from fuzzy_gym.zoo.training import Manager

FILES = ("results.csv", "results.md", "results.png")
CURVE_POINTS = 40
EVALUATION_ENVS = 20
WARM_UP_STEPS = 2000

_warmed_up: set[str] = set()


@dataclass(frozen=True)
class Job:
    """One training run. A worker needs nothing else, not even a shared folder."""

    algo: str
    env: str
    seed: int
    episodes: int
    hyperparameters: dict[str, Any]
    gym_packages: tuple[str, ...]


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
    lookup.import_packages(gym_packages)
    require(episodes >= 1, f"episodes must be at least 1, not {episodes}")
    require(seeds and 0 <= min(seeds) <= max(seeds) < 2**31, "give at least one seed, from 0 up")
    conf_files = conf_files or {}
    for algo in conf_files:
        require(algo in algos, f"--conf names {algo!r}, which is not among the algorithms")
    packages = tuple(lookup.modules_named(envs, gym_packages))
    changes = {} if n_timesteps is None else {"n_timesteps": n_timesteps}
    entries = {}
    for env, algo in itertools.product(map(lookup.registered_id, envs), algos):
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

    Returns:
        The table's rows, and the error of each pair of algorithm and environment that failed.
    """
    # A summary is rebuilt from the runs beside it. One without runs belongs to something else.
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


def run_job(job: Job) -> dict[str, Any]:
    """The job's own fields, and its measurements."""
    registry.register()
    lookup.import_packages(job.gym_packages)
    lookup.registered_id(job.env)
    _warm_up(job)
    return asdict(job) | _measure(job)


def _warm_up(job: Job) -> None:
    """Compile the kernels before the timing starts, once in each process."""
    if job.algo in registry.LEARNERS and job.algo not in _warmed_up:
        with _experiment(replace(job, seed=0)) as (_, model):
            model.learn(WARM_UP_STEPS)
        _warmed_up.add(job.algo)


def _measure(job: Job) -> dict[str, Any]:
    with _experiment(job) as (manager, model):
        start = time.process_time()
        # Not the zoo's `learn`, which would pass off a run cut short by Ctrl-C as finished.
        model.learn(manager.n_timesteps, callback=manager.callbacks)
        seconds = time.process_time() - start
        return {
            "steps": model.num_timesteps,
            "cpu_seconds": seconds,
            "returns": _greedy_returns(manager, model, job.episodes),
            "bytes": _policy_bytes(model),
            "curve": _training_curve(manager.save_path),
        }


@contextmanager
def _experiment(job: Job) -> Iterator[tuple[Manager, Any]]:
    """The model that `fuzzy-gym train` would start from with this seed."""
    with tempfile.TemporaryDirectory() as folder:
        set_random_seed(job.seed)
        manager = Manager(
            argparse.Namespace(),
            job.algo,
            job.env,
            folder,
            eval_freq=-1,
            seed=job.seed,
            verbose=0,
            device="cpu",
            entry=job.hyperparameters,
        )
        model: Any = (manager.setup_experiment() or [None])[0]
        try:
            yield manager, model
        finally:
            model.env.close()


def _greedy_returns(manager: Manager, model: Any, episodes: int) -> list[float]:
    """Every algorithm and training seed meets the same episodes, which none has trained on.

    They are played by the zoo's evaluation and not by a `Task`, since any of the zoo's agents must
    be measured, including those that read images.
    """
    manager.seed = int(Seeds("evaluation", 0).take(1)[0])
    env = manager.create_envs(min(episodes, EVALUATION_ENVS), eval_env=True)
    try:
        if model.get_vec_normalize_env() is not None:
            sync_envs_normalization(model.get_env(), env)
        masked = isinstance(model, PolicyAgent) and is_masking_supported(env)
        evaluate: Any = (masked_evaluation if masked else evaluation).evaluate_policy
        returns, _ = evaluate(model, env, episodes, return_episode_rewards=True)
    finally:
        env.close()
    return [float(total) for total in returns]


def _policy_bytes(model: Any) -> int:
    """What acting needs: a table's constants, or an actor's weights as float32."""
    if isinstance(model, PolicyAgent):
        return model.policy.nbytes
    try:
        count = load_teacher(model).n_parameters
    except FuzzyGymError:  # recurrent or reading images: there is no actor to tell apart
        count = None
    return 4 * (count or sum(weights.numel() for weights in model.policy.parameters()))


def _training_curve(folder: str) -> list[float]:
    """Mean returns of the training episodes, exploration included, at even shares of the run."""
    episodes = load_results(folder)
    if episodes.empty:
        return []
    ends = episodes["l"].cumsum().to_numpy()
    slots = (ends - 1) * CURVE_POINTS // ends[-1]
    means = episodes["r"].groupby(slots).mean()
    return np.interp(np.arange(CURVE_POINTS), means.index, means).tolist()


def write_summary(results: list[Result], folder: Path) -> list[dict[str, str]]:
    """Write `FILES`, and return the table as text."""
    groups = defaultdict(list)
    for result in sorted(results, key=lambda run: (run["env"], run["algo"], run["seed"])):
        groups[result["env"], result["algo"]].append(result)
    table = pd.DataFrame([_row(runs) for runs in groups.values()])
    write_text(folder / "results.csv", table.to_csv(index=False))
    rows = [_format_row(row) for row in table.to_dict("records")]
    write_text(folder / "results.md", markdown(rows))
    _draw(table, groups, folder / "results.png")
    return rows


def _row(runs: list[Result]) -> Result:
    """A training run is the unit: its episodes share one policy, so they count once."""
    means = np.array([np.mean(run["returns"]) for run in runs])
    margin = t_margin(means)
    low, high = (np.nan, np.nan) if margin is None else means.mean() + np.array([-margin, margin])
    return {
        "env": runs[0]["env"],
        "algo": runs[0]["algo"],
        "seeds": len(runs),
        "steps": round(np.mean([run["steps"] for run in runs])),
        "return": means.mean(),
        "return_low": low,
        "return_high": high,
        "worst_seed": means.min(),
        "cpu_seconds": np.mean([run["cpu_seconds"] for run in runs]),
        "bytes": round(np.mean([run["bytes"] for run in runs])),
        "most_cpu_seconds": max(run["cpu_seconds"] for run in runs),
    }


def _format_row(row: Result) -> dict[str, str]:
    low, high = row["return_low"], row["return_high"]
    return {
        "Environment": row["env"],
        "Algorithm": row["algo"],
        "Seeds": str(row["seeds"]),
        "Steps": f"{row['steps']:,}",
        "Return": f"{row['return']:.4g}",
        "95% interval": "" if np.isnan(low) else f"{low:.4g} to {high:.4g}",
        "Worst": f"{row['worst_seed']:.4g}",
        "CPU s": f"{row['cpu_seconds']:.1f}",
        "Slowest": f"{row['most_cpu_seconds']:.1f}",
        "Bytes": f"{row['bytes']:,}",
    }


def _draw(table: pd.DataFrame, groups: dict[tuple[str, str], list[Result]], path: Path) -> None:
    colors = {
        algo: drawing.COLORS[index % len(drawing.COLORS)]
        for index, algo in enumerate(sorted(set(table["algo"])))
    }
    size = (3.6, 2.7)
    with drawing.panels(table["env"].nunique(), 3, size, squeeze=False) as (figure, grid):
        for (curves, times, sizes), (env, rows) in zip(grid, table.groupby("env"), strict=True):
            for row in rows.to_dict("records"):
                look = {"color": colors[row["algo"]], "label": row["algo"]}
                if runs := [run["curve"] for run in groups[env, row["algo"]] if run["curve"]]:
                    steps = np.linspace(0, row["steps"], len(runs[0]) + 1)[1:]
                    drawing.draw_band(curves, steps, np.array(runs), **look)
                _draw_return(times, row["cpu_seconds"], row, look)
                _draw_return(sizes, row["bytes"], row, look)
            curves.set_title(env, parse_math=False)
            curves.set(xlabel="steps", ylabel="training return")
            times.set(xlabel="CPU seconds", ylabel="greedy return")
            sizes.set(xlabel="policy bytes", ylabel="greedy return")
            for axes, column in ((times, "cpu_seconds"), (sizes, "bytes")):
                powers = np.log10(rows[column].clip(lower=0.01))
                limits = 10 ** np.floor(powers.min() - 0.05), 10 ** np.ceil(powers.max() + 0.05)
                axes.set(xscale="log", xlim=limits)
                axes.xaxis.set_minor_formatter(NullFormatter())
            times.xaxis.set_major_formatter("{x:g}")
            for axes in (curves, sizes):
                axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            sizes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
        drawing.save(figure, path)


def _draw_return(axes: Axes, x: float, row: Result, look: dict[str, str]) -> None:
    axes.plot([x, x], [row["return_low"], row["return_high"]], color=look["color"])
    axes.plot(x, row["return"], "o", color=look["color"], label=look["label"])
