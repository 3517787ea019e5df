"""Fitting Gaussian mixtures to a table, learned or with fixed random components."""

import math
import warnings
from dataclasses import replace

import numpy as np
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.numbers import Numbers
from fuzzy_gym.runtime.tables import Mixture

MAX_GAUSSIANS = 512
_SAMPLES = 10_000
_EM_STEPS = 60
# Unvisited cells still need a sensible row.
_UNIFORM_SHARE = 0.1
_RIDGE = 1e-6


def fit_mixture(
    entries: np.ndarray,
    components: int,
    *,
    action_axes: int,
    is_density: bool,
    fixed: bool,
    visits: np.ndarray | None,
    format: str,
    seed: int,
) -> Mixture:
    """A density is fitted jointly over state and action bins, as in the paper.

    Any other table gets Gaussians over its states, each with a row found by least squares.
    """
    require(components <= MAX_GAUSSIANS, f"a mixture has at most {MAX_GAUSSIANS} components")
    rng = np.random.default_rng(seed)
    cell_shape, action_shape = entries.shape[:-action_axes], entries.shape[-action_axes:]
    rows = entries.reshape(math.prod(cell_shape), -1)
    weights = np.full(len(rows), 1 / len(rows))
    if visits is not None:
        weights = _UNIFORM_SHARE * weights + (1 - _UNIFORM_SHARE) * visits / visits.sum()

    shape = entries.shape if is_density else cell_shape
    mass = (weights[:, None] * rows).ravel() if is_density else weights
    drawn = rng.choice(len(mass), _SAMPLES, p=mass / mass.sum())
    points = np.stack(np.unravel_index(drawn, shape), axis=1).astype(np.float64)
    points += rng.uniform(-0.5, 0.5, points.shape) * (np.array(shape) > 1)
    if fixed:
        shares, means, deviations = _fixed_components(points, shape, components, rng)
    else:
        # Clustering on the rows as well puts components where the policy changes.
        extra = points[:, :0] if is_density else rows[drawn] * max(shape) / 4
        shares, means, deviations = _learned_components(points, extra, components, seed)

    log_weights = np.log(np.maximum(shares, 1e-30)) - np.log(deviations).sum(axis=1)
    numbers = (
        Numbers.of(log_weights - log_weights.max(), format),
        Numbers.of(means, format),
        Numbers.of(1 / deviations, format),
    )
    if is_density:
        return Mixture(cell_shape, action_shape, *numbers)
    mixture = Mixture(cell_shape, (), *numbers, Numbers.of(np.zeros((components, rows.shape[1]))))
    design = mixture.responsibilities(drawn)
    gram = design.T @ design + _RIDGE * _SAMPLES * np.eye(components)
    return replace(mixture, rows=Numbers.of(np.linalg.solve(gram, design.T @ rows[drawn]), format))


def _learned_components(
    points: np.ndarray, extra: np.ndarray, components: int, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    axes = points.shape[1]
    model = GaussianMixture(
        components,
        covariance_type="diag",
        reg_covar=1.0 if extra.size else 0.01,
        max_iter=_EM_STEPS,
        random_state=seed,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the return judges the fit
        model.fit(np.hstack([points, extra]))
    return model.weights_, model.means_[:, :axes], np.sqrt(model.covariances_[:, :axes])


def _fixed_components(
    points: np.ndarray, shape: tuple[int, ...], components: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Random means and widths; only the mixing weights are learned."""
    last = np.array(shape) - 1
    means = rng.uniform(0, last, (components, len(shape)))
    deviations = rng.uniform(0.5, 0.5 + last / 4, means.shape)
    log_density = np.tile(-np.log(deviations).sum(axis=1), (len(points), 1))
    for axis in range(len(shape)):
        log_density -= ((points[:, axis, None] - means[:, axis]) / deviations[:, axis]) ** 2 / 2
    likelihood = softmax(log_density, axis=1)
    shares = np.full(components, 1 / components)
    for _ in range(_EM_STEPS):
        shares *= likelihood.T @ (1 / (likelihood @ shares)) / len(points)
    return shares, means, deviations
