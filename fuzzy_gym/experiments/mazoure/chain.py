"""Section 5.1: how far a Fourier reconstruction moves a chain's coverage, and the bounds on it."""

import numpy as np

from fuzzy_gym.compression import bounds
from fuzzy_gym.envs.chain import ChainEnv
from fuzzy_gym.experiments.mazoure import reconstructed
from fuzzy_gym.experiments.run import Results, Run, gather
from fuzzy_gym.experiments.tables import mean_std
from fuzzy_gym.reports.drawing import GREY

LENGTHS = (10, 25, 50)
CURVES = ("L2 error", "Theorem 4.3", "L1 error", "ergodic bound")
# Coefficients are stored as float32, so this is an exact reconstruction.
ROUNDING = 1e-5


def reproduce(run: Run) -> Results:
    trials = run.trials(_trial)
    rows, curves = [], {}
    with run.figure("bounds", 1, len(LENGTHS), size=(3.5, 3.2), sharey=True) as panels:
        for axes, length in zip(panels, LENGTHS, strict=True):
            values = gather(trials, str(length), "curves")[:, :-1].transpose(2, 0, 1)
            curves[f"{length} states"] = dict(zip(CURVES, map(mean_std, values), strict=True))
            for index, (name, runs) in enumerate(zip(CURVES, values, strict=True)):
                look = {"color": f"C{index // 2}", "linestyle": "--" if index % 2 else "-"}
                axes.plot(_components(length)[:-1], np.median(runs, axis=0), label=name, **look)
                axes.fill_between(
                    _components(length)[:-1], runs.min(0), runs.max(0), alpha=0.15, lw=0, **look
                )
            axes.axhline(2**0.5, color=GREY, linewidth=0.8, label="largest possible L2")
            axes.set(title=f"{length} states", xlabel="Fourier coefficients", yscale="log")
            errors, limits = values[::2], values[1::2]
            looseness = np.median(limits / errors, axis=2)
            rows.append(
                {
                    "states": length,
                    "Theorem 4.3 / truth": mean_std(looseness[0]),
                    "vacuous, %": mean_std(100 * (limits[0] >= 2**0.5).mean(axis=1)),
                    "ergodic / truth": mean_std(looseness[1]),
                    "violations": int((errors > limits + ROUNDING).sum()),
                    "L1, all kept": gather(trials, str(length), "curves")[:, -1, 2].max(),
                    "L1, constant policy": gather(trials, str(length), "constant").max(),
                }
            )
        panels[0].set_ylabel("shift in coverage: median and range")
        panels[0].legend()
    return {
        "settings": {"states": LENGTHS, "chance of moving right": "0.5 + three random waves"},
        "tables": {"Coverage bounds (the median over the number of coefficients)": rows},
        "curves": curves,
    }


def _components(length: int) -> np.ndarray:
    """Up to all that are not 0: the mean, and each frequency of left minus right."""
    return np.arange(1, length // 2 + 3)


def _policy(right: np.ndarray) -> np.ndarray:
    return np.column_stack([1 - right, right])


def _trial(run: Run, seed: int) -> Results:
    rng = np.random.default_rng(seed)
    results = {}
    for length in LENGTHS:
        transitions = ChainEnv(n_states=length).transitions
        # The paper's policy is the same in every state, which two coefficients already give.
        u = rng.uniform(0.4, 0.6)
        closed_form = (u / (1 - u)) ** np.arange(length)
        constant = reconstructed(_policy(np.full(length, u)), "dft", 2)
        miss = (
            bounds.stationary_distribution(transitions, constant) - closed_form / closed_form.sum()
        )

        angles = np.linspace(0, 1, length)[:, None] * rng.uniform(2, 20, 3) + rng.uniform(0, 7, 3)
        p = _policy(0.5 + 0.06 * np.sin(angles).sum(axis=1))
        curves = [_shifts(transitions, p, reconstructed(p, "dft", k)) for k in _components(length)]
        results[str(length)] = {"curves": np.array(curves), "constant": np.abs(miss).sum()}
    return results


def _shifts(transitions: np.ndarray, p: np.ndarray, q: np.ndarray) -> tuple[float, ...]:
    before, after = (bounds.stationary_distribution(transitions, policy) for policy in (p, q))
    return (
        float(np.linalg.norm(after - before)),
        bounds.coverage_bound(transitions, p, q),
        float(np.abs(after - before).sum()),
        bounds.ergodic_coverage_bound(transitions, p, q),
    )
