"""Fig. 2.1: the random start of fuzzy c-means, and whether it is what makes centres collapse."""

import itertools
import warnings
from typing import Any

import numpy as np
from scipy import integrate, stats
from sklearn.exceptions import ConvergenceWarning

from fuzzy_gym.experiments.run import Results, Run, gather, summarize
from fuzzy_gym.experiments.tables import mean_std
from fuzzy_gym.fuzzy.cmeans import FuzzyCMeans, random_memberships
from fuzzy_gym.reports.drawing import GREEN, GREY, RED, draw_band

POINTS, CLUSTERS = 5000, 50
DIMENSIONS = (2, 5, 10)
FUZZIFIERS = {"2": 2.0, "1.5": 1.5, "1 + 1/d": None}
STARTS = ("random", "k-means++")
FOLLOWED_ITERATIONS = 40


def reproduce(run: Run) -> Results:
    trials = run.trials(_trial)
    _draw(run, trials)
    start = {
        "largest membership": summarize(trials, "largest"),
        "normalised over points": summarize(trials, "largest_over_points"),
        "spread of centres": mean_std(gather(trials, "growth")[:, 0]),
        "iterations to reach 0.9": mean_std((gather(trials, "growth") < 0.9).sum(axis=1)),
    }
    final = [
        {"d": d, "m": m} | {s: summarize(trials, f"{d} {m} {s}") for s in STARTS}
        for d, m in itertools.product(DIMENSIONS, FUZZIFIERS)
    ]
    return {
        "settings": {"points": POINTS, "clusters": CLUSTERS, "iterations": _iterations(run)},
        "tables": {
            "The random start in two dimensions, m = 2": [start],
            "Final spread of the centres over that of the data (0 is a collapse)": final,
        },
    }


def membership_density(memberships: np.ndarray, n_clusters: int) -> np.ndarray:
    """Eq. 2.8: the density of one membership under the random start."""
    totals = np.linspace(0, n_clusters - 1, 2001)
    weighted = totals * stats.irwinhall(n_clusters - 1).pdf(totals)
    partial_means = integrate.cumulative_trapezoid(weighted, totals, initial=0)
    return np.interp(1 / memberships - 1, totals, partial_means) / (1 - memberships) ** 2


def _iterations(run: Run) -> int:
    return 20 if run.quick else 150


def _trial(run: Run, seed: int) -> Results:
    rng = np.random.RandomState(seed)
    results: Results = {}
    for d, m, start in itertools.product(DIMENSIONS, FUZZIFIERS, STARTS):
        points = rng.uniform(size=(POINTS, d))
        centers = _centers(points, FUZZIFIERS[m], start, _iterations(run), seed)
        results[f"{d} {m} {start}"] = _relative_spread(centers, points)

    points = rng.uniform(size=(POINTS, 2))
    path = [_centers(points, 2, "random", 0, seed)]
    for _ in range(FOLLOWED_ITERATIONS):
        path.append(_centers(points, 2, path[-1], 1, seed))
    draws = rng.uniform(size=(POINTS, CLUSTERS))
    return results | {
        "growth": [_relative_spread(centers, points) for centers in path],
        "largest": random_memberships(POINTS, CLUSTERS, rng).max(),
        "largest_over_points": (draws / draws.sum(axis=0)).max(),
    }


def _centers(points: np.ndarray, m: float | None, start: Any, steps: int, seed: int) -> np.ndarray:
    model = FuzzyCMeans(CLUSTERS, fuzzifier=m, init=start, max_iter=steps, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return model.fit(points).cluster_centers_


def _relative_spread(centers: np.ndarray, points: np.ndarray) -> float:
    return float(np.sqrt(centers.var(axis=0).sum() / points.var(axis=0).sum()))


def _draw(run: Run, trials: list[Results]) -> None:
    seed = run.seeds[0]
    rng = np.random.RandomState(seed)
    points, start = rng.uniform(size=(POINTS, 2)), random_memberships(POINTS, CLUSTERS, rng)
    with run.figure("start", 2, 3, size=(3.5, 2.9)) as panels:
        total, density, largest, centers, growth, final = panels.flat
        sums = np.linspace(14, 35, 200)
        total.plot(sums, stats.irwinhall(CLUSTERS - 1).pdf(sums))
        total.set(title="(a) Irwin-Hall density", xlabel=f"sum of {CLUSTERS - 1} uniform draws")

        levels = np.linspace(1e-4, 0.06, 300)
        density.hist(start.ravel(), 60, density=True, color=GREY, label="sampled")
        density.plot(levels, membership_density(levels, CLUSTERS), label="Eq. 2.8")
        density.set(title="(b) One membership", xlabel="membership")
        density.legend()

        largest.hist(start.max(axis=1), 50)
        largest.set(title="(c) Each point's largest", xlabel="membership", ylabel="points")

        centers.scatter(*points.T, s=1, color="#d5d8de")
        for name, color in zip(STARTS, (RED, GREEN), strict=True):
            centers.scatter(*_centers(points, 2, name, 0, seed).T, s=14, color=color, label=name)
        centers.set(title="(d) Initial centres", aspect="equal")
        centers.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=2)

        draw_band(growth, np.arange(FOLLOWED_ITERATIONS + 1), gather(trials, "growth"), color=RED)
        growth.set(title="From the random start, d = 2", xlabel="iteration", ylabel="spread")

        for m in FUZZIFIERS:
            spreads = np.array([gather(trials, f"{d} {m} k-means++") for d in DIMENSIONS])
            draw_band(final, np.array(DIMENSIONS), spreads.T, marker="o", label=f"m = {m}")
        final.set(title="From k-means++, at the end", xlabel="dimension", ylabel="spread")
        final.legend(loc="lower left")
