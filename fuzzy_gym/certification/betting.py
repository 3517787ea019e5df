"""Confidence bounds that assume no shape, and hold at whatever sample size one stops."""

import math

import numpy as np
from scipy.optimize import brentq

_BETS = np.array([1, 0.9, 0.7, 0.5, 0.3, 0.15, 0.07, 0.03])[:, None]
_LOWEST_LOG_MEAN = -40.0


def rejects(values: np.ndarray, mean: float, cap: float, delta: float) -> bool:
    """Whether the mean of max(values, -cap) is shown to be above `mean`.

    It is when a mixture of bets against `mean` would have multiplied its stake by 1 / delta. By
    Ville's inequality that ever happens wrongly with probability at most `delta`.
    """
    return mean <= -cap or _log_wealth(values, cap, math.log1p(mean / cap)) >= -math.log(delta)


def lower_confidence_bound(values: np.ndarray, cap: float, delta: float) -> float:
    """The highest mean that `rejects` rejects; -cap if there is none."""

    def excess(log_mean: float) -> float:
        return _log_wealth(values, cap, log_mean) + math.log(delta)

    if excess(_LOWEST_LOG_MEAN) < 0:
        return -cap
    highest = math.log1p(np.maximum(values / cap, -1).mean())
    return cap * math.expm1(brentq(excess, _LOWEST_LOG_MEAN, highest, xtol=1e-14))


def share_bound(events: np.ndarray, delta: float) -> float:
    """An upper bound on the chance of an event, from a flag for each trial."""
    return -lower_confidence_bound(-1.0 * events, 1, delta)


def unseen_share_bound(trials: int, delta: float) -> float:
    """The same for an event that has not happened yet: the chance that would have shown it."""
    return 1 - delta ** (1 / trials)


def _log_wealth(values: np.ndarray, cap: float, log_mean: float) -> float:
    shifted = np.maximum(values / cap, -1) + 1
    with np.errstate(divide="ignore"):
        growth = np.log(1 - _BETS + _BETS * shifted * math.exp(-log_mean)).sum(axis=1)
    return float(np.logaddexp.reduce(growth)) - math.log(len(_BETS))
