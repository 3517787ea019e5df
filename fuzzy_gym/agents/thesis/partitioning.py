"""Choosing and fitting the partition of a thesis agent, and compiling it for the kernels."""

import math

import numpy as np

from fuzzy_gym.agents.thesis.settings import (
    DEFAULT_CLUSTERS,
    CellSettings,
    SlopeSettings,
    ThesisSettings,
)
from fuzzy_gym.agents.value_based import lattice_of, value_counts
from fuzzy_gym.distributional.partitions import FUZZY, GRID, NEAREST, Reader
from fuzzy_gym.fuzzy.fitting import (
    default_fuzzifier,
    fade_width,
    feature_scale,
    fit_centers,
    fit_grid,
    slope_operator,
)
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.numbers import Numbers
from fuzzy_gym.runtime.partitions import (
    Grid,
    Lattice,
    Memberships,
    Partition,
    Voronoi,
    require_few_cells,
)
from fuzzy_gym.runtime.spaces import Space

MAX_TABLE_ENTRIES = 2**25  # cells x actions x atoms: 256 MiB
DEFAULT_BINS = 10
# Declared bounds this many times wider than what was seen are ignored.
LOOSE_BOUNDS = 20


class Partitioner:
    """Chooses the kind of partition and fits it. It refuses at once one that would be too large."""

    def __init__(self, settings: ThesisSettings, space: Space, n_actions: int) -> None:
        self._settings, self._space = settings, space
        self._max_cells = MAX_TABLE_ENTRIES // (n_actions * settings.n_atoms)
        self._is_hard = isinstance(settings, CellSettings)
        self._n_bins = getattr(settings, "n_bins", None) or DEFAULT_BINS
        self._value_counts = value_counts(space)
        self.kind = self._choose_kind()
        self.n_cells = self._count_cells()

    @property
    def needs_samples(self) -> bool:
        if self.kind == "uniform" and self._settings.learning_starts == 0:
            return not self._space.bounded
        return self.kind != "discrete" and self._settings.centers is None

    def without_samples(self) -> Partition:
        """The partition, or one cell to stand in for it if it has to be fitted."""
        space = self._space
        if self.needs_samples:
            return Grid.from_edges([np.empty(0)] * space.size)
        if self.kind == "discrete":
            return lattice_of(space)
        if self.kind == "uniform":
            return self._uniform(np.stack([space.low, space.high]))
        return self._from_centers(self._settings.centers, self._scale(self._settings.centers))

    def fit(self, samples: np.ndarray, seed: int, final: bool) -> Partition:
        """A fit that is not `final` makes do with the samples that there are."""
        if self.kind == "uniform":
            return self._uniform(samples)
        if self.kind == "quantile":
            return fit_grid(samples, self._n_bins)
        scale, n_clusters = self._scale(samples), self.n_cells
        if self._settings.n_clusters is not None and final:
            return self._from_centers(fit_centers(samples, n_clusters, scale, seed), scale)
        n_clusters = min(n_clusters, len(np.unique(samples * scale, axis=0)))
        centers = fit_centers(samples, n_clusters, scale, seed)
        # Samples that differ only by rounding error can give k-means the same centre twice.
        _, first_rows = np.unique(centers.astype(np.float32), axis=0, return_index=True)
        return self._from_centers(centers[np.sort(first_rows)], scale)

    def _choose_kind(self) -> str:
        settings = self._settings
        if isinstance(settings, CellSettings):
            if settings.partition != "auto":
                return settings.partition
            if settings.n_bins is not None:
                return "uniform"
        asks_for_centers = settings.n_clusters is not None or settings.centers is not None
        # A discrete state is its own representative, so every agent is then tabular.
        # A lone state number has no geometry to cluster, however many states there are.
        fits = self._space.kind == "discrete" or math.prod(self._value_counts) <= self._max_cells
        return "discrete" if fits and not asks_for_centers else "kmeans"

    def _count_cells(self) -> int:
        settings, space = self._settings, self._space
        if self.kind == "kmeans":
            for name in ("centers", "feature_scale"):
                given = getattr(settings, name)
                if given is not None:
                    require(
                        given.shape[-1] == space.size,
                        f"{name} has {given.shape[-1]} features and the observations {space.size}",
                    )
            given = None if settings.centers is None else len(settings.centers)
            n_cells = given or settings.n_clusters or DEFAULT_CLUSTERS
            require(
                n_cells <= self._max_cells,
                f"{n_cells:,} representatives are past the limit of {self._max_cells:,} for this "
                "many actions and atoms. Use fewer of one of the three",
            )
            if isinstance(settings, SlopeSettings):
                _require_few_slopes(n_cells, space.size)
            return n_cells
        if self.kind == "discrete":
            require(space.discrete.all(), "partition='discrete' needs discrete observations")
        limit = math.inf if self.kind == "discrete" else self._n_bins
        counts = tuple(int(min(values, limit)) for values in self._value_counts)
        require_few_cells(counts, self._max_cells)
        return math.prod(counts)

    def _scale(self, samples: np.ndarray) -> np.ndarray:
        given = self._settings.feature_scale
        return feature_scale(samples) if given is None else given

    def _from_centers(self, centers: np.ndarray, scale: np.ndarray) -> Partition:
        stored = Numbers.of(centers), Numbers.of(scale)
        require(
            len(np.unique(stored[0].values * stored[1].values, axis=0)) == len(centers),
            "two centers coincide; remove one, or ask for fewer clusters",
        )
        if self._is_hard:
            return Voronoi(*stored)
        fuzzifier = getattr(self._settings, "fuzzifier", None) or default_fuzzifier(len(scale))
        return Memberships(*stored, Numbers.of(fuzzifier))

    def _uniform(self, samples: np.ndarray) -> Grid:
        """Even bins over each feature's declared bounds, or else over the samples."""
        edges = []
        for feature, column in enumerate(samples.T):
            low, high = self._space.low[feature], self._space.high[feature]
            n_bins = int(min(self._value_counts[feature], self._n_bins))
            if self._space.discrete[feature]:
                low, high = low - 0.5, high + 0.5
            elif not high - low <= LOOSE_BOUNDS * np.ptp(column):
                low, high = column.min(), column.max()
            edges.append(np.linspace(low, high, n_bins + 1)[1:-1] if high > low else np.empty(0))
        return Grid.from_edges(edges)


def reader_for(partition: Partition, settings: ThesisSettings) -> Reader:
    n_cells = partition.n_cells
    if isinstance(partition, Lattice | Grid):
        if isinstance(partition, Lattice):
            pairs = zip(partition.starts, partition.counts, strict=True)
            edges = np.concatenate([start + np.arange(count - 1) + 0.5 for start, count in pairs])
        else:
            edges = partition.edges.values
        starts = np.cumsum([0, *(count - 1 for count in partition.counts)])
        return Reader(GRID, n_cells, edges=edges, edge_starts=starts)
    if not isinstance(partition, Voronoi | Memberships):
        raise TypeError(f"a thesis agent cannot read a {type(partition).__name__}")
    centers, scale = partition.centers.values, partition.scale.values
    reader = Reader(NEAREST, n_cells, centers=np.ascontiguousarray(centers.T), scale=scale)
    if isinstance(partition, Memberships):
        reader = reader._replace(kind=FUZZY, exponent=1 / (partition.m - 1))
        if isinstance(settings, SlopeSettings) and n_cells > 1:
            _require_few_slopes(n_cells, len(scale))
            scaled = centers * scale
            slopes = slope_operator(scaled, partition.m, corrected=settings.corrected_slopes)
            reader = reader._replace(slopes=slopes.copy("C"), fade_width=fade_width(scaled))
    return reader


def _require_few_slopes(n_cells: int, n_features: int) -> None:
    limit = math.isqrt(MAX_TABLE_ENTRIES // 4 // n_features)
    require(
        n_cells <= limit,
        f"GFCDRL relates every pair of representatives, so with {n_features} features it takes at "
        f"most {limit:,}, not {n_cells:,}. Use fewer, or AdaptiveFCDRL, which learns its slopes",
    )
