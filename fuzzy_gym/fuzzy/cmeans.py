"""Fuzzy c-means (Malle 2021, section 2.2) as a scikit-learn estimator."""

import warnings
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    ClusterMixin,
    TransformerMixin,
)
from sklearn.cluster import kmeans_plusplus
from sklearn.exceptions import ConvergenceWarning
from sklearn.neighbors import NearestNeighbors
from sklearn.utils import check_array, check_random_state, gen_batches
from sklearn.utils.validation import check_is_fitted, validate_data

from fuzzy_gym.fuzzy.fitting import resolve_fuzzifier
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.partitions import TINY_DISTANCE, membership_terms, memberships

# Points are taken in batches of this many distances, which stay in the processor's cache.
_BATCH_DISTANCES = 2**15
# Centres closer than this share of the data's spread count as one.
_COINCIDENT = 1e-2


class FuzzyCMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """Soft clustering. `transform` gives memberships and `predict` the nearest centre.

    Distances are Euclidean, so scale features that differ in units first. Fitting needs memory
    for a copy of the data and little more, however many clusters there are.

    Args:
        n_clusters: The number of centres.
        fuzzifier: m > 1. The default, min(1.75, 1 + 1/d), avoids the collapse of all centres onto
            the mean that the customary 2 causes beyond a few dimensions.
        init: "k-means++", "random" for the random memberships of Eq. 2.7, or centres (C, d).
        max_iter: The most updates of the centres.
        tol: Stop once no centre moves by more than this share of the data's spread.
        random_state: Seeds the start.

    Attributes:
        cluster_centers_: (C, d).
        labels_: (n,), the nearest centre of each training point.
        objective_: Eq. 2.3 at the final centres.
        fuzzifier_: The fuzzifier used.
        n_iter_: The number of updates made.

    Examples:
        >>> FuzzyCMeans(2, random_state=0).fit_transform([[0], [1], [8], [9]]).shape
        (4, 2)
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        fuzzifier: float | None = None,
        init: str | ArrayLike = "k-means++",
        max_iter: int = 300,
        tol: float = 1e-4,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.fuzzifier = fuzzifier
        self.init = init
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: None = None) -> Self:
        """Find the centres of X (n, d). `y` is ignored."""
        samples = validate_data(self, X, dtype=np.float64)
        require(
            1 <= self.n_clusters <= len(samples),
            f"cannot fit {self.n_clusters} clusters to n_samples={len(samples)} points",
        )
        self.fuzzifier_ = resolve_fuzzifier(self.fuzzifier, samples.shape[1])
        self._mean = samples.mean(axis=0)
        self._spread = float(np.sqrt(samples.var(axis=0).sum())) or 1.0
        points = self._standardized(samples)

        centers = self._start(points)
        self.n_iter_, movement = 0, np.inf
        while self.n_iter_ < self.max_iter and movement > self.tol:
            previous, (centers, _) = centers, _update(points, centers, self.fuzzifier_)
            movement = np.linalg.norm(centers - previous, axis=1).max()
            self.n_iter_ += 1

        self.cluster_centers_ = self._mean + self._spread * centers
        self.objective_ = _update(points, centers, self.fuzzifier_)[1] * self._spread**2
        self.labels_ = _nearest(points, self._standardized(self.cluster_centers_))
        self._n_features_out = self.n_clusters
        self._warn_of_collapse(points, centers)
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        """Memberships (n, C), each row summing to 1."""
        return memberships(cdist(*self._points_and_centers(X), "sqeuclidean"), self.fuzzifier_)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The nearest centre (n,) of each row of X (n, d)."""
        return _nearest(*self._points_and_centers(X))

    def score(self, X: ArrayLike, y: None = None) -> float:
        """Minus the objective of Eq. 2.3 on X."""
        return -_update(*self._points_and_centers(X), self.fuzzifier_)[1] * self._spread**2

    def _standardized(self, samples: np.ndarray) -> np.ndarray:
        return (samples - self._mean) / self._spread

    def _points_and_centers(self, X: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        check_is_fitted(self, "cluster_centers_")
        samples = validate_data(self, X, dtype=np.float64, reset=False)
        return self._standardized(samples), self._standardized(self.cluster_centers_)

    def _start(self, points: np.ndarray) -> np.ndarray:
        if not isinstance(self.init, str):
            given, shape = check_array(self.init), (self.n_clusters, points.shape[1])
            require(given.shape == shape, f"init must have shape {shape}, not {given.shape}")
            return self._standardized(given)
        require(
            self.init in ("k-means++", "random"),
            f"init must be 'k-means++', 'random' or an array of centres, not {self.init!r}",
        )
        rng = check_random_state(self.random_state)
        if self.init == "k-means++":
            return kmeans_plusplus(points, self.n_clusters, random_state=rng)[0]
        weights = random_memberships(len(points), self.n_clusters, rng) ** self.fuzzifier_
        return weights.T @ points / weights.sum(axis=0)[:, None]

    def _warn_of_collapse(self, points: np.ndarray, centers: np.ndarray) -> None:
        if self.n_clusters == 1:
            return
        # Measured against the points around each centre, as clusters may be tight and far apart.
        squared = np.square(points - centers[self.labels_]).sum(axis=1)
        gaps = NearestNeighbors(n_neighbors=1).fit(centers).kneighbors()[0]
        coincident = int((gaps <= _COINCIDENT * np.sqrt(np.median(squared))).sum())
        if coincident:
            warnings.warn(
                f"{coincident} of {self.n_clusters} centres coincide with another. Ask for fewer "
                f"clusters, or a fuzzifier closer to 1 than {self.fuzzifier_:g}.",
                ConvergenceWarning,
                stacklevel=3,
            )


def random_memberships(n_samples: int, n_clusters: int, rng: np.random.RandomState) -> np.ndarray:
    """Eq. 2.7: independent uniform draws, normalised over the clusters."""
    draws = rng.uniform(size=(n_samples, n_clusters))
    return draws / draws.sum(axis=1, keepdims=True)


def _batches(points: np.ndarray, centers: np.ndarray) -> list[np.ndarray]:
    size = max(64, _BATCH_DISTANCES // len(centers))
    return [points[rows] for rows in gen_batches(len(points), size)]


def _nearest(points: np.ndarray, centers: np.ndarray) -> np.ndarray:
    distances = (cdist(batch, centers, "sqeuclidean") for batch in _batches(points, centers))
    return np.concatenate([squared.argmin(axis=1) for squared in distances])


def _update(points: np.ndarray, centers: np.ndarray, m: float) -> tuple[np.ndarray, float]:
    """The next centres by Eq. 2.5 and 2.4, and the objective at the present ones.

    With r = nearest d^2 / d^2, mu^m is r^(m / (m - 1)) over a total that all clusters share. So
    one power for each distance is enough, and the memberships themselves are never formed.
    """
    lifted = np.column_stack([-2 * centers, np.ones(len(centers)), np.square(centers).sum(axis=1)])
    sums, objective = np.zeros_like(lifted), 0.0
    for batch in _batches(points, centers):
        rows = np.vstack([batch.T, np.einsum("nd,nd->n", batch, batch), np.ones(len(batch))])
        squared = lifted @ rows
        np.maximum(squared, TINY_DISTANCE, out=squared)
        (nearest,), ratios, closeness = membership_terms(squared, m, axis=0)
        totals = closeness.sum(axis=0)
        sums += np.multiply(closeness, ratios, out=closeness) @ (rows / totals**m).T
        objective += nearest @ totals ** (1 - m)
    weights = sums[:, -1:]
    return np.divide(sums[:, :-2], weights, out=centers.copy(), where=weights > 0), float(objective)
