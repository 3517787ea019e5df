"""The three approximations of Malle (2021), chapter 3, as scikit-learn regressors.

Each holds one value at each k-means centre and is linear in those values. Features are scaled
by their spread, so their units do not matter.
"""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from fuzzy_gym.fuzzy.fitting import (
    as_samples,
    fade_width,
    feature_scale,
    fit_centers,
    resolve_fuzzifier,
    slope_operator,
)
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.partitions import memberships

_THESIS_CLUSTERS = 50


class ConstantRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """The mean target of each k-means cell (section 3.1), which is also the least-squares fit.

    Args:
        n_clusters: The number of centres. By default 50, or half the distinct samples if fewer.
        random_state: Seeds k-means.

    Attributes:
        centers_: (C, d), in the features' own units.
        values_: (C,) or (C, targets), the prediction at each centre.

    Examples:
        >>> ConstantRegressor(2).fit([[0], [1], [8], [9]], [1, 3, 5, 5]).predict([[2]])
        array([2.])
    """

    def __init__(
        self, n_clusters: int | None = None, *, random_state: int | np.random.RandomState | None = 0
    ) -> None:
        self.n_clusters = n_clusters
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit to X (n, d) and y, (n,) or (n, targets)."""
        samples, targets = validate_data(
            self, X, y, dtype=np.float64, multi_output=True, y_numeric=True
        )
        # Centres are fitted in float32, which would lose features far from 0, such as timestamps.
        self._mean = samples.mean(axis=0)
        centred = as_samples(samples - self._mean)
        n_clusters = self.n_clusters
        if n_clusters is None:
            n_clusters = min(_THESIS_CLUSTERS, (len(np.unique(centred, axis=0)) + 1) // 2)
        seed = check_random_state(self.random_state).randint(2**31 - 1)
        self._scale = feature_scale(centred)
        self.centers_ = self._mean + fit_centers(centred, n_clusters, self._scale, seed)
        self._centers = self._scaled(self.centers_)
        self._prepare()
        self.values_ = self._fit_values(self._scaled(samples), np.asarray(targets, np.float64))
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The targets of X (n, d), shaped as in `fit`."""
        check_is_fitted(self, "values_")
        samples = validate_data(self, X, dtype=np.float64, reset=False)
        return self._design(self._scaled(samples)) @ self.values_

    def _scaled(self, samples: np.ndarray) -> np.ndarray:
        return (samples - self._mean) * self._scale

    def _prepare(self) -> None:
        """Work out what depends on the centres alone."""

    def _weights(self, squared: np.ndarray) -> np.ndarray:
        return np.eye(squared.shape[1])[squared.argmin(axis=1)]

    def _design(self, points: np.ndarray) -> np.ndarray:
        """The matrix (n, C) that turns the centres' values into predictions."""
        return self._weights(cdist(points, self._centers, "sqeuclidean"))

    def _fit_values(self, points: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Eq. 3.3 and 3.8: weighted means of the targets."""
        weights = self._weights(cdist(points, self._centers, "sqeuclidean"))
        return (weights / weights.sum(axis=0).clip(min=np.finfo(float).tiny)).T @ targets


class FuzzyRegressor(ConstantRegressor):
    """The centres' values, blended by membership (Eq. 3.4).

    Args:
        n_clusters: The number of centres. By default 50, or half the distinct samples if fewer.
        fuzzifier: m > 1; by default min(1.75, 1 + 1/d).
        form: "least-squares" fits the values to the targets. "thesis" takes membership-weighted
            means (Eq. 3.8), which flatten peaks but never leave the targets' range.
        random_state: Seeds k-means.

    Examples:
        >>> X = np.linspace(0, 1, 200)[:, None]
        >>> FuzzyRegressor(10).fit(X, X[:, 0] ** 2).score(X, X[:, 0] ** 2) > 0.99
        True
    """

    def __init__(
        self,
        n_clusters: int | None = None,
        *,
        fuzzifier: float | None = None,
        form: str = "least-squares",
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        super().__init__(n_clusters, random_state=random_state)
        self.fuzzifier = fuzzifier
        self.form = form

    def _prepare(self) -> None:
        require(
            self.form in ("least-squares", "thesis"),
            f"form must be 'least-squares' or 'thesis', not {self.form!r}",
        )
        varying = max(1, int(np.count_nonzero(self._scale)))
        self.fuzzifier_ = resolve_fuzzifier(self.fuzzifier, varying)

    def _weights(self, squared: np.ndarray) -> np.ndarray:
        return memberships(squared, self.fuzzifier_)

    def _fit_values(self, points: np.ndarray, targets: np.ndarray) -> np.ndarray:
        if self.form == "thesis":
            return super()._fit_values(points, targets)
        return np.linalg.lstsq(self._design(points), targets)[0]


class GradientFuzzyRegressor(FuzzyRegressor):
    """`FuzzyRegressor` with a fading slope at each centre, taken from its neighbours (Eq. 3.5).

    The slopes add no parameters. With `form="thesis"` they follow Eq. 3.6, which finds about 1/d
    of the true slope; by default they are corrected to find all of it.

    Its arguments are those of `FuzzyRegressor`.

    Examples:
        >>> X = np.linspace(0, 1, 200)[:, None]
        >>> GradientFuzzyRegressor(5).fit(X, X[:, 0]).score(X, X[:, 0]) > 0.99
        True
    """

    def _prepare(self) -> None:
        super()._prepare()
        corrected = self.form != "thesis"
        self._slopes = slope_operator(self._centers, self.fuzzifier_, corrected=corrected)
        self._fade_width = fade_width(self._centers)

    def _design(self, points: np.ndarray) -> np.ndarray:
        squared = cdist(points, self._centers, "sqeuclidean")
        design = self._weights(squared)
        faded = design * np.exp(-squared / self._fade_width**2)
        for axis in range(points.shape[1]):
            offsets = points[:, axis, None] - self._centers[:, axis]
            design += (faded * offsets) @ self._slopes[:, axis]
        return design
