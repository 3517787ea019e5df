"""Transitions, and discounted sums along them."""

from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dtbtrs


class Transitions(NamedTuple):
    """n steps, in stretches of consecutive ones. A stretch may begin or end within an episode."""

    features: np.ndarray  # (n, d)
    rewards: np.ndarray  # (n,)
    next_features: np.ndarray  # (n, d): at an episode's end, its last observation
    terminated: np.ndarray  # (n,) bool: nothing follows. False where time merely ran out
    last: np.ndarray  # (n,) bool: the next row does not continue this one

    @property
    def ends(self) -> np.ndarray:
        """The rows (n,) whose next state is not the next row's state."""
        return np.append((self.last | self.terminated)[:-1], True)

    def discounts(self, discount: float) -> np.ndarray:
        """What each next state's value counts for, (n,)."""
        return np.where(self.terminated, 0.0, discount)

    def links(self, decay: float) -> np.ndarray:
        """`decay` between a row and the next one of its stretch, and otherwise 0, (n - 1,)."""
        return np.where(self.ends, 0.0, decay)[:-1]


def sums_ahead(terms: np.ndarray, links: np.ndarray) -> np.ndarray:
    """y[t] = terms[t] + links[t] y[t + 1], for terms (n,) or (n, k) and links (n - 1,)."""
    return _unrolled(terms, links, "N")


def sums_behind(terms: np.ndarray, links: np.ndarray) -> np.ndarray:
    """y[t] = terms[t] + links[t - 1] y[t - 1]: eligibility traces."""
    return _unrolled(terms, links, "T")


def _unrolled(terms: np.ndarray, links: np.ndarray, transposition: str) -> np.ndarray:
    """Such a recurrence is a triangular system of two bands."""
    bands = np.stack([np.append(0.0, -links), np.ones(len(terms))])
    return dtbtrs(bands, terms, trans=transposition, diag="U")[0]


def generalized_advantages(
    steps: Transitions,
    values: np.ndarray,
    next_values: np.ndarray,
    discount: float,
    lambda_: float,
) -> np.ndarray:
    """A[t] = sum over l of (discount lambda)^l delta[t + l], to the end of t's stretch.

    Schulman et al. 2016, "High-Dimensional Continuous Control Using Generalized Advantage
    Estimation". `values`, `next_values` and the result have shape (n,).
    """
    deltas = steps.rewards + steps.discounts(discount) * next_values - values
    return sums_ahead(deltas, steps.links(discount * lambda_))
