"""Chapter 3: approximating functions on [-2, 2]^d from 50 clusters."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from scipy.spatial import Voronoi, voronoi_plot_2d
from scipy.spatial.distance import cdist
from sklearn.base import clone

from fuzzy_gym.distributional.operators import interpolate, project_on_representatives
from fuzzy_gym.experiments.run import Results, Run, gather
from fuzzy_gym.experiments.tables import mean_std
from fuzzy_gym.fuzzy.fitting import fit_centers
from fuzzy_gym.fuzzy.regression import ConstantRegressor, FuzzyRegressor, GradientFuzzyRegressor
from fuzzy_gym.reports.drawing import GREY, ORANGE, SEQUENTIAL, draw_field
from fuzzy_gym.runtime.partitions import memberships

POINTS, CLUSTERS, FUZZIFIER = 4000, 50, 1.5
FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {  # of r = |x|^2
    "exp(-r)": lambda r: np.exp(-r),
    "tanh r": np.tanh,
    "1/(1+r)": lambda r: 1 / (1 + r),
    "sin r": np.sin,
    "r": lambda r: r,
}
MODELS = {
    "constant": ConstantRegressor(CLUSTERS),
    "fuzzy": FuzzyRegressor(CLUSTERS, fuzzifier=FUZZIFIER, form="thesis"),
    "gradients": GradientFuzzyRegressor(CLUSTERS, fuzzifier=FUZZIFIER, form="thesis"),
    "fuzzy, least squares": FuzzyRegressor(CLUSTERS, fuzzifier=FUZZIFIER),
    "gradients, least squares": GradientFuzzyRegressor(CLUSTERS, fuzzifier=FUZZIFIER),
}
PUBLISHED = {
    "constant": (0.072, 0.076, 0.056, 0.36, 0.54),
    "fuzzy": (0.053, 0.054, 0.038, 0.32, 0.41),
    "gradients": (0.037, 0.036, 0.024, 0.28, 0.28),
}
PLOTTED_FUZZIFIERS = (1.2, 1.5, 1.8, 2.0)

_X, _Y = np.meshgrid(*[np.linspace(-2, 2, 100)] * 2)
_GRID = np.column_stack([_X.ravel(), _Y.ravel()])
DIMENSIONS = np.arange(1, 9)
SWEPT_FUZZIFIERS = np.linspace(1.05, 2.2, 24)
# The thesis's function is nearly 0 on most of a cube of many dimensions; the second is not.
SWEPT_FUNCTIONS = ("exp(-r)", "r")


def compare_models(run: Run) -> Results:
    """Figs. 3.1 to 3.5 and Table 3.1: constant, fuzzy and sloped models in two dimensions."""
    trials = run.trials(_models_trial)
    _draw(run)
    rows = []
    for name in MODELS:
        if name in PUBLISHED:
            published = dict(zip(FUNCTIONS, PUBLISHED[name], strict=True))
            rows.append({"method": f"{name}, as published", **published})
        errors = map(mean_std, gather(trials, name).T)
        rows.append({"method": name, **dict(zip(FUNCTIONS, errors, strict=True))})
    return {
        "settings": {"points": POINTS, "clusters": CLUSTERS, "fuzzifier": FUZZIFIER},
        "tables": {"Table 3.1: RMS error, with r = |x|^2": rows},
    }


def _targets(points: np.ndarray, names: Iterable[str] = FUNCTIONS) -> np.ndarray:
    return np.column_stack([FUNCTIONS[name](np.square(points).sum(axis=1)) for name in names])


def _rms(residuals: np.ndarray) -> np.ndarray:
    """Eq. 3.7, for each function."""
    return np.sqrt(np.square(residuals).mean(axis=0))


def _samples(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).uniform(-2, 2, (POINTS, 2))


def _fitted(name: str, seed: int, **changes: float) -> ConstantRegressor:
    points = _samples(seed)
    return (
        clone(MODELS[name]).set_params(random_state=seed, **changes).fit(points, _targets(points))
    )


def _errors(model: ConstantRegressor) -> np.ndarray:
    return _rms(model.predict(_GRID) - _targets(_GRID))


def _models_trial(run: Run, seed: int) -> Results:
    return {name: _errors(_fitted(name, seed)) for name in MODELS}


def _draw(run: Run) -> None:
    seed = run.seeds[0]
    with run.figure("clusters") as axes:
        axes.scatter(*_samples(seed).T, s=1, color=GREY)
        voronoi_plot_2d(Voronoi(_fitted("constant", seed).centers_), axes, show_vertices=False)
        axes.set(title="Samples and k-means cells", xlim=(-2, 2), ylim=(-2, 2), aspect="equal")

    in_3d = {"size": (3.2, 2.7), "subplot_kw": {"projection": "3d"}}
    with run.figure("methods", 2, 3, **in_3d) as panels:
        _draw_surface(panels[0, 0], _targets(_GRID)[:, 0], "exp(-|x|²)")
        for axes, name in zip(panels.flat[1:], MODELS, strict=True):
            _draw_model(axes, _fitted(name, seed), name)
    with run.figure("fuzzifiers", 1, len(PLOTTED_FUZZIFIERS), **in_3d) as panels:
        for axes, m in zip(panels, PLOTTED_FUZZIFIERS, strict=True):
            _draw_model(axes, _fitted("fuzzy", seed, fuzzifier=m), f"m = {m}")


def _draw_model(axes: Any, model: ConstantRegressor, name: str) -> None:
    _draw_surface(axes, model.predict(_GRID)[:, 0], f"{name}: {_errors(model)[0]:.3f}")


def _draw_surface(axes: Any, heights: np.ndarray, title: str) -> None:
    look = {"cmap": SEQUENTIAL, "vmin": 0, "vmax": 1, "antialiased": False}
    axes.plot_surface(_X, _Y, heights.reshape(_X.shape), rcount=100, ccount=100, **look)
    axes.set(title=title, zlim=(0, 1), xticks=(-2, 0, 2), yticks=(-2, 0, 2), zticks=(0, 1))


def best_fuzzifier(run: Run) -> Results:
    """Fig. 3.6: the error of the thesis's fuzzy approximation by dimension and fuzzifier."""
    trials = run.trials(_fuzzifier_trial)
    errors = gather(trials, "errors")  # (trials, dimensions, fuzzifiers and the rule, functions)
    relative = errors / errors.min(axis=2, keepdims=True)
    best = SWEPT_FUZZIFIERS[errors[:, :, :-1].argmin(axis=2)]

    with run.figure("errors", 1, len(SWEPT_FUNCTIONS)) as panels:
        for index, axes in enumerate(panels):
            field = relative[:, :, :-1, index].mean(axis=0).T
            draw_field(axes, DIMENSIONS, SWEPT_FUZZIFIERS, field, "error / best", vmin=1, vmax=1.5)
            axes.plot(DIMENSIONS, 1 + 1 / DIMENSIONS, color=ORANGE, label="1 + 1/d")
            axes.plot(DIMENSIONS, best[..., index].mean(axis=0), "wo", label="best")
            axes.set(
                title=SWEPT_FUNCTIONS[index].replace("r", "|x|²"),
                xlabel="dimension",
                ylabel="fuzzifier",
            )
        panels[0].legend(frameon=True, facecolor="#c4c8d0")

    rows: list[Results] = [{"d": int(d), "1 + 1/d": 1 + 1 / d} for d in DIMENSIONS]
    for place, row in enumerate(rows):
        for index, name in enumerate(SWEPT_FUNCTIONS):
            row[f"best m, {name}"] = mean_std(best[:, place, index])
            row[f"rule / best, {name}"] = mean_std(relative[:, place, -1, index])
    return {
        "settings": {"points": POINTS, "clusters": CLUSTERS, "fuzzifiers": SWEPT_FUZZIFIERS},
        "tables": {"The best fuzzifier, and the error of the rule m = 1 + 1/d over the best": rows},
        "errors": {
            name: mean_std(errors[:, :, :-1, index]) for index, name in enumerate(SWEPT_FUNCTIONS)
        },
    }


def _fuzzifier_trial(run: Run, seed: int) -> Results:
    rng = np.random.default_rng(seed)
    errors = []
    for d in DIMENSIONS:
        train, test = (rng.uniform(-2, 2, (n, d)) for n in (POINTS, 1000 if run.quick else 10_000))
        centers = fit_centers(train, CLUSTERS, np.ones(d), seed)
        to_train, to_test = (cdist(points, centers, "sqeuclidean") for points in (train, test))
        known, truth = _targets(train, SWEPT_FUNCTIONS), _targets(test, SWEPT_FUNCTIONS)
        for m in (*SWEPT_FUZZIFIERS, 1 + 1 / d):
            values = project_on_representatives(known, memberships(to_train, m))
            residuals = interpolate(values, memberships(to_test, m)) - truth
            errors.append(_rms(residuals))
    return {"errors": np.reshape(errors, (len(DIMENSIONS), -1, len(SWEPT_FUNCTIONS)))}
