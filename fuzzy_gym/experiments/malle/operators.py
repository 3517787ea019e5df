"""Chapter 6: Theorems 1 and 2 and Eq. 6.7, measured on random walks along a line."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import softmax

from fuzzy_gym.distributional.operators import (
    CategoricalBellman,
    categorical_projection,
    cramer_distance,
    interpolate,
    project_on_representatives,
    smoothing_radius,
)
from fuzzy_gym.experiments.run import Results, Run, gather
from fuzzy_gym.experiments.tables import mean_std
from fuzzy_gym.reports.drawing import draw_band
from fuzzy_gym.runtime.partitions import memberships

STATES = np.linspace(0, 1, 64)[:, None]
GAMMA, FUZZIFIER, ATOMS, CELLS = 0.8, 1.75, 33, 8
# The truth is solved on atoms that include every coarser set. Projecting through them changes
# nothing, so the inequalities hold for it exactly as for the true return distribution.
FINE_ATOMS = np.linspace(0, 1 / (1 - GAMMA), 513)
KINDS = ("hard", "fuzzy")
CHECKS = {  # the title, what is varied, and its values
    "contraction": ("Theorem 1: contraction", "discount", (0.1, 0.3, 0.5, 0.7, 0.9, 0.99)),
    "error": ("Eq. 6.4: error of the fixed point", "representatives", (2, 4, 8, 16, 32)),
    "atoms": ("Eq. 6.7: error from atoms, squared", "atoms", (3, 5, 9, 17, 33, 65)),
    "cells": ("Theorem 2: error from cells", "representatives", (2, 4, 8, 16, 32)),
}


def reproduce(run: Run) -> Results:
    trials = run.trials(_trial)
    rows, curves = [], {}
    with run.figure("bounds", 2, 2, size=(4.2, 3)) as panels:
        for axes, (check, (title, varied, values)) in zip(panels.flat, CHECKS.items(), strict=True):
            for index, kind in enumerate(KINDS):
                measured, bound = gather(trials, kind, check).transpose(2, 0, 1)
                _draw(axes, np.array(values), measured, bound, kind, f"C{index}")
                curves[f"{check}, {kind}"] = {
                    varied: values,
                    "measured": mean_std(measured),
                    "bound": mean_std(bound),
                }
                rows.append(
                    {
                        "check": title,
                        "cells": kind,
                        "bound / measured": mean_std(np.median(bound / measured, axis=1)),
                        "tightest": (bound / measured).min(),
                        "violations": int((measured > bound * (1 + 1e-9)).sum()),
                    }
                )
            scale = "linear" if check == "contraction" else "log"
            axes.set(title=title, xlabel=varied, xscale=scale, yscale=scale)
            axes.set_xticks(values, map(str, values))
            axes.set_xticks([], minor=True)
        panels[0, 0].legend()
    return {
        "settings": {"states": len(STATES), "gamma": GAMMA, "atoms": ATOMS, "fuzzifier": FUZZIFIER},
        "tables": {"Each bound against what it bounds (the median over a trial's settings)": rows},
        "curves": curves,
    }


def _draw(axes: Any, x: np.ndarray, measured: Any, bound: Any, kind: str, color: str) -> None:
    draw_band(axes, x, measured, color=color, marker="o", label=f"{kind}: measured")
    draw_band(axes, x, bound, color=color, linestyle="--", label=f"{kind}: bound")


def _random_walk(rng: np.random.Generator) -> CategoricalBellman:
    """Two actions drift left and right. Rewards, in [0, 1], and the policy vary smoothly."""
    drifts, noise = rng.uniform(0.02, 0.2) * np.array([-1, 1]), rng.uniform(0.03, 0.1)
    jumps = STATES.T - (STATES + drifts)[:, :, None]
    waves = np.sin(rng.uniform(3, 9, (2, 1, 2)) * STATES + rng.uniform(0, 2 * np.pi, (2, 1, 2)))
    transitions = softmax(-((jumps / noise) ** 2) / 2, axis=2)
    return CategoricalBellman(
        transitions, (1 + waves[0]) / 2, softmax(waves[1], 1), GAMMA, _atoms()
    )


def _atoms(count: int = ATOMS) -> np.ndarray:
    return np.linspace(FINE_ATOMS[0], FINE_ATOMS[-1], count)


def _memberships(kind: str, count: int = CELLS) -> np.ndarray:
    squared = (STATES - (np.arange(count) + 0.5) / count) ** 2
    return np.eye(count)[squared.argmin(1)] if kind == "hard" else memberships(squared, FUZZIFIER)


def _trial(run: Run, seed: int) -> Results:
    rng = np.random.default_rng(seed)
    bellman = _random_walk(rng)
    truth = replace(bellman, atoms=FINE_ATOMS).fixed_point()
    # On a line, the steepest step between neighbours is the Lipschitz constant.
    lipschitz = cramer_distance(truth[1:], truth[:-1], FINE_ATOMS).max() * (len(STATES) - 1)

    def blurred(mu: np.ndarray) -> np.ndarray:
        return interpolate(project_on_representatives(truth, mu), mu)

    def of_atoms(mu: np.ndarray, atoms: np.ndarray) -> float:
        projected = categorical_projection(FINE_ATOMS, blurred(mu), atoms)
        return cramer_distance(projected, blurred(mu), atoms, FINE_ATOMS).max()

    def of_cells(mu: np.ndarray) -> float:
        return cramer_distance(blurred(mu), truth, FINE_ATOMS).max()

    def contraction(kind: str, gamma: float) -> tuple[float, float]:
        operator = replace(bellman, gamma=gamma).on_representatives(_memberships(kind))
        # Pairs of tables of point masses a fixed distance apart, which contract the least.
        ratios = []
        for gap in rng.integers(1, ATOMS // 2, 20):
            low = rng.integers(0, rng.integers(1, ATOMS // 2), (CELLS, 2))
            first, second = np.eye(ATOMS)[[low, low + gap]]
            after = cramer_distance(operator(first), operator(second), bellman.atoms).max()
            ratios.append(after / cramer_distance(first, second, bellman.atoms).max())
        return max(ratios), np.sqrt(gamma)

    def error(kind: str, count: int) -> tuple[float, float]:
        mu = _memberships(kind, count)
        learned = interpolate(bellman.fixed_point(mu), mu)
        bound = (of_atoms(mu, bellman.atoms) + of_cells(mu)) / (1 - np.sqrt(GAMMA))
        return cramer_distance(learned, truth, bellman.atoms, FINE_ATOMS).max(), bound

    def atoms(kind: str, count: int) -> tuple[float, float]:
        return of_atoms(_memberships(kind), _atoms(count)) ** 2, np.diff(_atoms(count)).max()

    def cells(kind: str, count: int) -> tuple[float, float]:
        mu = _memberships(kind, count)
        return of_cells(mu), lipschitz * smoothing_radius(STATES, mu)

    checks: Results = {"contraction": contraction, "error": error, "atoms": atoms, "cells": cells}
    return {
        kind: {name: [checks[name](kind, value) for value in CHECKS[name][2]] for name in CHECKS}
        for kind in KINDS
    }
