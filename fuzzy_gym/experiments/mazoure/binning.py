"""Section 7.1: quantile against uniform bins, on samples and on an agent's visits."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm
from scipy.stats import entropy

from fuzzy_gym.compression.tabulation import bin_bounds
from fuzzy_gym.compression.teachers import Teacher, load_teacher
from fuzzy_gym.experiments.run import Results, Run, summarize
from fuzzy_gym.fuzzy.fitting import fit_grid
from fuzzy_gym.reports.drawing import INK, RED
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.partitions import Grid
from fuzzy_gym.simulation.actors import Act, FunctionActor
from fuzzy_gym.simulation.scenario import Seeds
from fuzzy_gym.simulation.task import Task

ENV_ID, DEFAULT_TEACHER = "MountainCar-v0", "afcdrl/MountainCar-v0"
POINTS, BINS = 4000, 10
AGENT_BINS = (10, 20, 40)
UNIFORM_SHARES = {"quantile": 0.0, "70% uniform": 0.7, "uniform": 1.0}
PAIR = (POINTS, 2)
DISTRIBUTIONS: dict[str, Callable[[np.random.Generator], np.ndarray]] = {
    "uniform": lambda rng: rng.uniform(size=PAIR),
    "normal": lambda rng: rng.normal(size=PAIR),
    "exponential": lambda rng: rng.exponential(size=PAIR),
    "two modes": lambda rng: rng.normal(6 * rng.integers(2, size=(POINTS, 1)), size=PAIR),
}


def reproduce(run: Run) -> Results:
    trials = run.trials(_trial)
    _draw(run, trials[0]["states"])
    samples = [
        {"samples": name} | {kind: summarize(trials, name, kind) for kind in UNIFORM_SHARES}
        for name in DISTRIBUTIONS
    ]
    agent = [
        {"bins": bins, "edges": kind}
        | {key: summarize(trials, f"{bins} {kind}", key) for key in ("cells in use", "return")}
        for bins in AGENT_BINS
        for kind in UNIFORM_SHARES
    ]
    unbinned = {"bins": None, "edges": "the agent", "cells in use": None}
    return {
        "settings": {"teacher": run.source or DEFAULT_TEACHER, "rollouts": _episodes(run)[0]},
        "tables": {
            f"Cells in use (exp of the entropy of visits), of {BINS**2}": samples,
            f"An agent's visits on {ENV_ID}, and its return once binned": [
                unbinned | {"return": summarize(trials, "teacher")},
                *agent,
            ],
        },
    }


def _episodes(run: Run) -> tuple[int, int]:
    """To fit the bins, and to measure each return."""
    return (50, 10) if run.quick else (500, 100)


def _cells_in_use(grid: Grid, points: np.ndarray) -> float:
    return float(np.exp(entropy(np.bincount(grid.cell(points)))))


def _binned(teacher: Teacher, grid: Grid, states: np.ndarray) -> Act:
    """A policy that takes, throughout each cell, the teacher's action at the cell's middle."""
    middles = [ends.mean(axis=1) for ends in bin_bounds(grid, states.min(0), states.max(0))]
    centers = np.stack(np.meshgrid(*middles, indexing="ij"), axis=-1, dtype=np.float32)
    actions = teacher.act(centers.reshape(grid.n_cells, -1))
    return lambda features: actions[grid.cell(features)]


def _trial(run: Run, seed: int) -> Results:
    results: Results = {}
    for name, draw in DISTRIBUTIONS.items():
        points = draw(np.random.default_rng(seed))
        grids = {kind: fit_grid(points, BINS, share) for kind, share in UNIFORM_SHARES.items()}
        results[name] = {kind: _cells_in_use(grid, points) for kind, grid in grids.items()}

    teacher = load_teacher(run.source or DEFAULT_TEACHER, ENV_ID)
    require(teacher.observation_space.size == 2, "the teacher must see position and velocity only")
    rollouts, episodes = _episodes(run)
    test_seeds = Seeds("evaluation", seed).take(episodes)
    with Task(teacher.env) as task:
        visits = task.play(teacher, Seeds("imitation", seed).take(rollouts), True)
        states = visits.features.astype(np.float32)
        for bins in AGENT_BINS:
            for kind, share in UNIFORM_SHARES.items():
                grid = fit_grid(states, bins, share)
                binned = FunctionActor(_binned(teacher, grid, states))
                results[f"{bins} {kind}"] = {
                    "cells in use": _cells_in_use(grid, states),
                    "return": task.play(binned, test_seeds).returns.mean(),
                }
        return results | {
            "states": states,
            "teacher": task.play(teacher, test_seeds).returns.mean(),
        }


def _draw(run: Run, states: np.ndarray) -> None:
    with run.figure("samples", 2, len(DISTRIBUTIONS), size=(2.6, 2.4)) as panels:
        for column, (name, draw) in zip(panels.T, DISTRIBUTIONS.items(), strict=True):
            points = draw(np.random.default_rng(run.seeds[0]))
            for axes, kind in zip(column, ("quantile", "uniform"), strict=True):
                axes.scatter(*points.T, s=1, color=INK, alpha=0.4)
                _draw_edges(axes, fit_grid(points, BINS, UNIFORM_SHARES[kind]))
                axes.set_title(f"{name}: {kind} bins")
    with run.figure("visits", 1, len(UNIFORM_SHARES), size=(3.5, 3), sharey=True) as panels:
        for axes, (kind, share) in zip(panels, UNIFORM_SHARES.items(), strict=True):
            *_, image = axes.hist2d(*states.T, bins=80, norm=LogNorm())
            _draw_edges(axes, fit_grid(states, BINS, share))
            axes.set(title=f"{kind} bins", xlabel="position")
        panels[0].set_ylabel("velocity")
        axes.figure.colorbar(image, ax=panels, label="visits")


def _draw_edges(axes: Any, grid: Grid) -> None:
    for draw_line, edges in zip((axes.axvline, axes.axhline), grid.feature_edges, strict=True):
        for edge in edges:
            draw_line(edge, color=RED, linewidth=0.8, linestyle=":")
