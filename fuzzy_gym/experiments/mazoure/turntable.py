"""Sections 5.2.1 and 2.3: Fourier series and Gaussian mixtures on a bandit, and their rates."""

import time

import numpy as np
from scipy.special import rel_entr, softmax

from fuzzy_gym.compression import bounds
from fuzzy_gym.envs.turntable import TurntableEnv
from fuzzy_gym.experiments.mazoure import NAMES, reconstructed
from fuzzy_gym.experiments.run import Results, Run, gather, stack, summarize
from fuzzy_gym.experiments.tables import mean_std
from fuzzy_gym.reports.drawing import INK, draw_band

METHODS = ("dft", "gmm", "fixed-gmm")
COMPONENTS = np.array([1, 2, 3, 5, 7, 10, 15, 20, 30, 50, 75, 100])
BINS, TEMPERATURE, PLOTTED_COMPONENTS = 256, 0.25, 10
ANGLES = (np.arange(BINS) + 0.5) / BINS * 2 * np.pi - np.pi
REWARDS = TurntableEnv().mean_reward(ANGLES)
POLICY = softmax(REWARDS / TEMPERATURE)
# Rates are fitted below and above 10 components. Past 50, Fourier is down to float32 rounding.
RATE_RANGES = ((1, 10), (10, 50))


def reproduce(run: Run) -> Results:
    trials = run.trials(_trial)
    components = _components(run)
    _draw(run, trials)
    curves = {
        NAMES[method]: {key: summarize(trials, method, key) for key in trials[0][method]}
        for method in METHODS
    }
    distances = [
        {"components": k} | {NAMES[m]: mean_std(gather(trials, m, "W1")[:, i]) for m in METHODS}
        for i, k in enumerate(components)
    ]
    rates = [
        {"method": NAMES[method], "components": f"{low} to {high}"}
        | {e: _rate(run, trials, method, e, low, high) for e in ("W1", "largest error", "KL")}
        for method in METHODS
        for low, high in RATE_RANGES
    ]
    rewards = []
    for method in METHODS:
        gaps, limits = gather(trials, method, "reward gap"), gather(trials, method, "bound")
        rewards.append(
            {
                "method": NAMES[method],
                "Lemma 4.1 / gap in reward": mean_std(np.median(limits / gaps, axis=1)),
                "violations": int((gaps > limits).sum()),
                "CPU ms, largest fit": mean_std(1e3 * gather(trials, method, "seconds")[:, -1]),
            }
        )
    return {
        "settings": {"bins": BINS, "temperature": TEMPERATURE, "components": components},
        "tables": {
            "W1 from the Boltzmann policy, in radians": distances,
            "Rates: the exponent p in error ~ components^p": rates,
            "Reward and time": rewards,
        },
        "curves": curves,
    }


def _components(run: Run) -> np.ndarray:
    return COMPONENTS[COMPONENTS <= 20] if run.quick else COMPONENTS


def _rate(
    run: Run, trials: list[Results], method: str, error: str, low: int, high: int
) -> Results | None:
    if error not in trials[0][method]:
        return None
    components, errors = _components(run), gather(trials, method, error)
    within = (low <= components) & (components <= high)
    return mean_std(np.polyfit(np.log(components[within]), np.log(errors[:, within].T), 1)[0])


def _trial(run: Run, seed: int) -> Results:
    sizes = _components(run).tolist()
    return {method: stack([_measure(method, k, seed) for k in sizes]) for method in METHODS}


def _measure(method: str, components: int, seed: int) -> Results:
    start = time.process_time()
    [q] = reconstructed(POLICY[None], method, components, seed)
    measures = {
        "seconds": time.process_time() - start,
        "W1": bounds.wasserstein(POLICY, q, ANGLES),
        "largest error": np.abs(q - POLICY).max(),
        "reward gap": abs((q - POLICY) @ REWARDS),
        "bound": min(bounds.bandit_bounds(POLICY, q, REWARDS, ANGLES)),
    }
    if method != "dft":  # a clipped series gives some actions no chance, so its KL is infinite
        measures["KL"] = rel_entr(POLICY, q.clip(min=np.finfo(np.float32).tiny)).sum()
    return measures


def _draw(run: Run, trials: list[Results]) -> None:
    with run.figure("errors", 1, 3, size=(3.6, 3.2)) as (table, fits, distances):
        table.remove()
        circle = fits.figure.add_subplot(1, 3, 1, projection="polar")
        circle.fill_between(ANGLES, 0, REWARDS, color=INK, alpha=0.6)
        circle.set(title="Reward by angle", rorigin=-0.6, rticks=(0.5, 1), xticks=[])

        per_radian = BINS / (2 * np.pi)
        fits.fill_between(ANGLES, POLICY * per_radian, color=INK, alpha=0.15, lw=0, label="policy")
        for method in METHODS:
            [q] = reconstructed(POLICY[None], method, PLOTTED_COMPONENTS, run.seeds[0])
            fits.plot(ANGLES, q * per_radian, linewidth=1.1, label=NAMES[method])
            draw_band(distances, _components(run), gather(trials, method, "W1"), marker=".")
        fits.set(title=f"With {PLOTTED_COMPONENTS} components", xlabel="angle", ylabel="density")
        fits.legend(loc="upper left")
        distances.set(title="W1 from the policy", xlabel="components", xscale="log", yscale="log")
