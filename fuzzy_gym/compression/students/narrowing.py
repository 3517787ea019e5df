"""Rounding rules to a narrower number format with as little change of behaviour as possible."""

from dataclasses import replace

import numpy as np

from fuzzy_gym.runtime.heads import Scores
from fuzzy_gym.runtime.numbers import FLOAT8_MAGNITUDES, Numbers
from fuzzy_gym.runtime.partitions import Memberships
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.tables import Sloped

_MULTIPLIERS = 2.0 ** -np.linspace(0, 1, 24, endpoint=False)


def narrow(policy: Policy, format: str, features: np.ndarray) -> Policy:
    """`features` are states at which the rounded policy should act like the original."""
    if format == "float32":
        return policy
    partition, table = policy.partition, policy.table
    assert isinstance(table, Sloped)
    values, slopes = table.values.values, table.slopes.values
    if isinstance(partition, Memberships):
        centers = Numbers.of(partition.centers.values, format)
        values = values + np.matvec(slopes, centers.values - partition.centers.values)
        # Memberships depend on ratios of distances, so the metric may be put where it fits best.
        scale = Numbers.of(partition.scale.values * _fill(partition.scale.values), format)
        partition = replace(partition, centers=centers, scale=scale)
    _, weights, offsets, _ = partition.locate(features)
    assert offsets is not None
    usual_offsets = np.einsum("nr,nrd->rd", weights, offsets) / (weights.sum(0)[:, None] + 1e-12)

    def rounded(multiplier: float) -> Policy:
        narrow_slopes = Numbers.of(multiplier * slopes, format)
        lost = np.matvec(multiplier * slopes - narrow_slopes.values, usual_offsets)
        narrow_table = Sloped(Numbers.of(multiplier * values + lost, format), narrow_slopes)
        return replace(policy, partition=partition, table=narrow_table)

    if not isinstance(policy.head, Scores):
        return rounded(1.0)
    # Scaling every score changes no choice, and some scales round better than others.
    wanted, fill = policy.act(features), _fill(np.append(values, slopes)) / 2
    options = (rounded(fill * multiplier) for multiplier in _MULTIPLIERS)
    return max(options, key=lambda option: float(np.mean(option.act(features) == wanted)))


def _fill(values: np.ndarray) -> float:
    """The multiplier that leaves the largest value a factor of 2 below float8's limit."""
    return FLOAT8_MAGNITUDES[-1] / 2 / (np.abs(values).max(initial=0) or 1)
