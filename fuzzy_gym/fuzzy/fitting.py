"""Fitting partitions to sample observations (n, d), and slopes to the centres of a partition."""

import numpy as np

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.partitions import Grid, memberships

# A rare flag has a tiny deviation, and would otherwise swamp every other feature.
_MIN_SPREAD_OF_RANGE = 0.1
_MAX_KMEANS_SAMPLES = 50_000


def default_fuzzifier(n_features: int) -> float:
    """Malle's rule of thumb, 1 + 1/d, capped because it does poorly in one dimension."""
    return min(1.75, 1 + 1 / n_features)


def resolve_fuzzifier(fuzzifier: float | None, n_features: int) -> float:
    """The given fuzzifier once it is checked, or the default."""
    m = default_fuzzifier(n_features) if fuzzifier is None else fuzzifier
    require(1 < m < np.inf, f"the fuzzifier must be finite and above 1, not {m}")
    return m


def as_samples(samples: np.ndarray) -> np.ndarray:
    """Validate samples and round them to float32, which a policy sees. The result is float64."""
    rounded = np.asarray(samples, dtype=np.float32).astype(np.float64)
    require(rounded.ndim == 2 and rounded.size, f"samples need shape (n, d), not {rounded.shape}")
    require(np.isfinite(rounded).all(), "the samples hold a non-finite value (NaN or inf)")
    return rounded


def feature_scale(samples: np.ndarray) -> np.ndarray:
    """Multipliers that take the units out of each feature; 0 for a constant one."""
    samples = as_samples(samples)
    extent = np.ptp(samples, axis=0)
    spread = np.maximum(samples.std(axis=0), _MIN_SPREAD_OF_RANGE * extent)
    return np.divide(1, spread, out=np.zeros_like(spread), where=extent > 0)


def fit_centers(
    samples: np.ndarray, n_clusters: int, scale: np.ndarray, seed: int | None
) -> np.ndarray:
    """K-means centres under the metric `scale`, in the samples' own units."""
    from sklearn.cluster import KMeans  # slow to import, and grids do without it
    from threadpoolctl import threadpool_limits

    samples = as_samples(samples)
    require(n_clusters >= 1, f"the number of clusters must be at least 1, not {n_clusters}")
    points, counts = np.unique(samples, axis=0, return_counts=True)
    require(
        n_clusters <= len(points),
        f"cannot fit {n_clusters} clusters to {len(points)} distinct points; "
        "ask for fewer clusters or give more samples",
    )
    rng = np.random.default_rng(seed)
    limit = max(_MAX_KMEANS_SAMPLES, 10 * n_clusters)
    if len(points) > limit:
        kept = rng.choice(len(points), limit, replace=False)
        points, counts = points[kept], counts[kept]
    mean = samples.mean(axis=0)
    kmeans = KMeans(n_clusters, n_init=1, max_iter=50, random_state=rng.integers(2**31))
    with threadpool_limits(1):  # threads reorder sums, which changes the centres
        kmeans.fit((points - mean) * scale, sample_weight=counts)
    return mean + kmeans.cluster_centers_ / np.where(scale == 0, 1, scale)


def fit_edges(column: np.ndarray, n_bins: int, uniform_share: float = 0.0) -> np.ndarray:
    """Inner edges of at most `n_bins` bins, as float32 values.

    They are quantiles of a mixture: the samples, and `uniform_share` of a uniform distribution
    over their range. A feature with at most `n_bins` distinct values gets a bin for each.
    """
    require(n_bins >= 1, f"the number of bins must be at least 1, not {n_bins}")
    values, counts = np.unique(column, return_counts=True)
    # Rounded up, so that the edge between neighbouring floats still separates them.
    between = np.maximum(
        ((values[1:] + values[:-1]) / 2).astype(np.float32),
        np.nextafter(values[:-1].astype(np.float32), np.float32(np.inf)),
    )
    if len(values) <= n_bins:
        return between.astype(np.float64)
    levels = np.arange(1, n_bins) / n_bins
    below = np.cumsum(counts) / counts.sum()
    if uniform_share == 0:
        # Each edge goes in the gap between values whose share below is nearest its level.
        gaps = np.searchsorted((below[:-2] + below[1:-1]) / 2, levels)
        return np.unique(between[gaps]).astype(np.float64)
    uniform = (values - values[0]) / (values[-1] - values[0])
    mixed = (1 - uniform_share) * (below - counts / counts.sum() / 2) + uniform_share * uniform
    edges = np.unique(np.interp(levels, mixed, values).astype(np.float32))
    return edges[edges > values[0]].astype(np.float64)


def fit_grid(samples: np.ndarray, n_bins: int, uniform_share: float = 0.0) -> Grid:
    """Quantile bins along each feature; uniform bins at `uniform_share=1`."""
    edges = [fit_edges(column, n_bins, uniform_share) for column in as_samples(samples).T]
    return Grid.from_edges(edges)


def slope_operator(centers: np.ndarray, fuzzifier: float, *, corrected: bool = True) -> np.ndarray:
    """The linear map G, (C, d, C), from values at distinct centres to slopes: G[j] @ values.

    This is Eq. 3.6 of Malle (2021), weighting neighbour k by |z_k - z_j|^(-2 / (m - 1)). As
    printed it finds about 1 / d of a linear function's slope; `corrected` finds all of it.
    """
    n_centers, n_features = centers.shape
    if n_centers == 1:
        return np.zeros((1, n_features, 1))
    squared = _squared_gaps(centers)
    weights = memberships(squared, fuzzifier)
    offsets = centers[None, :, :] - centers[:, None, :]
    operator = (offsets * (weights / squared)[:, :, None]).transpose(0, 2, 1)
    if corrected:
        operator = np.linalg.pinv(operator @ offsets, rtol=1e-8, hermitian=True) @ operator
    diagonal = np.arange(n_centers)
    operator[diagonal, :, diagonal] = -operator.sum(axis=2)
    return operator


def fade_width(centers: np.ndarray) -> float:
    """h in the fade exp(-|x - z|^2 / h^2) of Eq. 3.9: twice the usual gap between neighbours."""
    return 2 * float(np.sqrt(np.median(_squared_gaps(centers).min(axis=1))))


def _squared_gaps(centers: np.ndarray) -> np.ndarray:
    """Squared distances between centres, (C, C), with infinity on the diagonal."""
    from scipy.spatial.distance import cdist  # slow to import, and most callers do without it

    squared = cdist(centers, centers, "sqeuclidean")
    np.fill_diagonal(squared, np.inf)
    return squared
