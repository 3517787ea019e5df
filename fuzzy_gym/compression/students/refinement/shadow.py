"""A stored policy's core as a differentiable function in floats, and the way back."""

import numpy as np

from fuzzy_gym.compression.students.refinement.search import holding
from fuzzy_gym.policy_gradient import Mean, Network, Rules
from fuzzy_gym.policy_gradient.fisher import inverse_spread
from fuzzy_gym.runtime.heads import Continuous
from fuzzy_gym.runtime.numbers import Numbers
from fuzzy_gym.runtime.partitions import Memberships, Whole
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.tables import Sloped

_DAMPING = 0.01


def shadow_of(policy: Policy) -> Mean | None:
    """It reads the core's inputs at `policy.positions`. None for tables and for choices."""
    partition, table, layers = policy.partition, policy.table, policy.layers
    if not (isinstance(policy.head, Continuous) and isinstance(table, Sloped)):
        return None
    values, slopes = table.values.values, table.slopes.values
    if isinstance(partition, Whole):
        pairs = zip(layers.weights, layers.biases, strict=True) if layers else ()
        hidden = [np.c_[weights.values, biases.values] for weights, biases in pairs]
        bypass = bool(hidden and layers and layers.bypass)
        return Network((*hidden, np.c_[slopes[0], values[0]]), bypass)
    if isinstance(partition, Memberships) and table.fade is None:
        centers, scale = partition.centers.values, partition.scale.values
        return Rules.of(values, slopes, centers, scale, partition.m)
    return None


def stored(shadow: Mean, like: Policy, features: np.ndarray) -> Policy | None:
    """The shadow in the formats of `like`, if they can hold it. `features` are usual ones."""
    if isinstance(shadow, Rules):
        names = ("values", "slopes", "centers", "scale")
        return holding(like, {name: getattr(shadow, name) for name in names})
    assert isinstance(shadow, Network)
    numbers, values = like.tunable(), {}
    pairs = [(f"weights_{n}", f"biases_{n}") for n in range(1, len(shadow.matrices))]
    layers = zip(
        [*pairs, ("slopes", "values")], shadow.matrices, shadow.inputs(features), strict=True
    )
    for (weights, biases), matrix, inputs in layers:
        exact = matrix[:, :-1].reshape(numbers[weights].shape)
        grid = numbers[weights].holding(exact, keep_exponents=like.is_integer)
        values[weights] = rounded_together(exact, grid, inputs)
        made_up = (exact - values[weights]) @ inputs.mean(axis=0)
        values[biases] = matrix[:, -1] + made_up
    return holding(like, values)


def rounded_together(weights: np.ndarray, grid: Numbers, inputs: np.ndarray) -> np.ndarray:
    """Weights (..., d) on `grid`, rounded a column at a time so that their sums change little.

    The columns still to come make up for each one's error, as far as their `inputs` (n, d) vary
    with its own: Babai's nearest plane, under the inputs' covariance.
    """
    spacing = np.ldexp(1.0, grid.powers) if grid.is_whole else np.abs(weights)
    coarseness = spacing.reshape(-1, spacing.shape[-1]).mean(axis=0) * inputs.std(axis=0)
    order = np.argsort(-coarseness, kind="stable")  # the finest are left to make up for the rest
    scale = inverse_spread(inputs)[order]
    standard = (inputs - inputs.mean(axis=0))[:, order] * scale
    correlation = standard.T @ standard / len(inputs) + _DAMPING * np.eye(len(scale))
    factor = np.linalg.cholesky(np.linalg.inv(correlation), upper=True)
    shares = factor / factor.diagonal()[:, None] * scale / np.where(scale > 0, scale, 1)[:, None]
    weights = weights.copy()
    for column, share in zip(order, shares, strict=True):
        rounded = grid.holding(weights, keep_exponents=True).values[..., column]
        weights[..., order] -= (weights[..., column] - rounded)[..., None] * share
        weights[..., column] = rounded
    return weights
