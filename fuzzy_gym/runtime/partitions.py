"""Partitions: the stage of a policy that says which cells an observation is in, and how much.

Features have shape (..., d). Centres are in the observation's units. Distances are measured after
multiplying each feature by its `scale`.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.numbers import Component, Numbers, require_shape
from fuzzy_gym.runtime.parts import require_sizes

MAX_CELLS = 2**22
# Added to squared distances, so that a point on a centre needs no special case.
TINY_DISTANCE = 1e-30
# Added to the nearest few's weights, so that equidistant neighbours share the point evenly.
TINY_WEIGHT = 1e-9
ALL_CELLS = slice(None)
# Squared distances with smaller relative gaps cannot be ranked, or weighted, reliably in float32.
_RANKING_GAP, _WEIGHTING_GAP = 1e-5, 3e-3


class Location(NamedTuple):
    """The cells that some features fall in, and the weight of each."""

    cells: np.ndarray | slice  # (..., k), or ALL_CELLS
    weights: np.ndarray  # (..., k), summing to 1
    offsets: np.ndarray | None = None  # (..., k, d): the features minus each cell's centre
    squared_distances: np.ndarray | None = None  # (..., k)


def memberships(
    squared_distances: np.ndarray, fuzzifier: float, axis: int = -1, min_ratio: float = 0.0
) -> np.ndarray:
    """Fuzzy c-means memberships (Malle 2021, Eq. 2.5), which sum to 1 along `axis`.

    Args:
        squared_distances: From each point to each centre.
        fuzzifier: m > 1. A membership is proportional to distance^(-2 / (m - 1)).
        axis: The axis that runs over the centres.
        min_ratio: As for `membership_terms`.
    """
    weights = membership_terms(squared_distances + TINY_DISTANCE, fuzzifier, axis, min_ratio)[2]
    return weights / np.add.reduce(weights, axis, keepdims=True)


def membership_terms(
    squared: np.ndarray, fuzzifier: float, axis: int = -1, min_ratio: float = 0.0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The terms of `memberships` before they are normalised.

    Distances are taken relative to the nearest one, so that no power overflows.

    Args:
        squared: Positive squared distances. They are overwritten with the ratios.
        fuzzifier: m > 1.
        axis: The axis that runs over the centres.
        min_ratio: A floor on the ratios, which keeps float32 clear of slow subnormal numbers.

    Returns:
        The nearest squared distance, its ratio to each squared distance, and the weights
        ratio^(1 / (m - 1)).
    """
    nearest = np.minimum.reduce(squared, axis, keepdims=True)
    ratios = np.divide(nearest, squared, out=squared)
    if min_ratio:
        np.maximum(ratios, min_ratio, out=ratios)
    return nearest, ratios, ratios ** (1 / (fuzzifier - 1))


def require_few_cells(counts: tuple[int, ...], limit: int = MAX_CELLS) -> None:
    cells = math.prod(counts)
    require(
        cells <= limit,
        f"a grid over {len(counts)} features would have {cells:,} cells, past the limit of "
        f"{limit:,}. Use fewer bins, or representatives in place of a grid: k-means or "
        "AdaptiveFCDRL to learn, the rules method to compress",
    )


@dataclass(frozen=True, eq=False)
class Partition(Component):
    """Maps features to a `Location`, at which a `Table` is then read."""

    adjective: ClassVar[str] = "grid"  # describes the cells in reports and headers
    blends: ClassVar[bool] = False  # whether several cells contribute to one output

    @property
    def n_features(self) -> int:
        raise NotImplementedError

    @property
    def n_cells(self) -> int:
        raise NotImplementedError

    @property
    def n_visited(self) -> int:
        """The number of cells that `locate` looks at."""
        return self.n_cells

    @property
    def origins(self) -> np.ndarray | None:
        """The points (cells, d) from which a location's offsets are measured, if it has any."""
        return None

    @property
    def landmarks(self) -> list[np.ndarray]:
        """For each feature, the values at which it has a centre or an edge."""
        return [np.empty(0)] * self.n_features

    def cell(self, features: np.ndarray) -> np.ndarray:
        """The one cell of each observation, for a partition whose cells do not overlap."""
        raise NotImplementedError

    def locate(self, features: np.ndarray) -> Location:
        cells = self.cell(features)[..., None]
        return Location(cells, np.ones(cells.shape))

    def sample_points(self, count: int, rng: np.random.Generator) -> np.ndarray | None:
        """Random points (count, d) that cover the cells, or None if cells have no position."""
        return None

    def is_near_tie(self, features: np.ndarray) -> np.ndarray:
        """Whether rounding to float32 could change which cells are selected, (n,)."""
        return np.zeros(len(features), dtype=bool)


@dataclass(frozen=True, eq=False)
class Whole(Partition):
    """One cell, centred on the origin. With a sloped table it makes a linear policy."""

    size: int

    def __post_init__(self) -> None:
        require_sizes("the feature count", self.size)

    @property
    def n_features(self) -> int:
        return self.size

    @property
    def n_cells(self) -> int:
        return 1

    @property
    def origins(self) -> np.ndarray:
        return np.zeros((1, self.size))

    def locate(self, features: np.ndarray) -> Location:
        return Location(ALL_CELLS, np.ones((*features.shape[:-1], 1)), features[..., None, :])


@dataclass(frozen=True, eq=False)
class Boxes(Partition):
    """`counts[i]` bins along feature i. Cells are numbered in C order."""

    counts: tuple[int, ...]

    def __post_init__(self) -> None:
        require_sizes("bin counts", *self.counts)
        require_few_cells(self.counts)

    @property
    def n_features(self) -> int:
        return len(self.counts)

    @property
    def n_cells(self) -> int:
        return math.prod(self.counts)

    @property
    def n_visited(self) -> int:
        return 1

    @cached_property
    def strides(self) -> np.ndarray:
        return np.array([math.prod(self.counts[axis + 1 :]) for axis in range(self.n_features)])

    def bins(self, features: np.ndarray) -> np.ndarray:
        """The bin along each feature, (..., d)."""
        raise NotImplementedError

    def cell(self, features: np.ndarray) -> np.ndarray:
        return self.bins(features).dot(self.strides)


@dataclass(frozen=True, eq=False)
class Lattice(Boxes):
    """One cell for each discrete state. Other inputs go to the nearest state."""

    starts: tuple[int, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        require_sizes("first states", *self.starts, least=-(2**24))
        require(
            len(self.starts) == len(self.counts) and max(self.starts) <= 2**24,
            "a lattice needs a first state for each feature",
        )

    def sample_points(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.starts + rng.integers(self.counts, size=(count, self.n_features))

    def bins(self, features: np.ndarray) -> np.ndarray:
        steps = np.rint(features) - np.array(self.starts)
        return steps.clip(0, np.array(self.counts) - 1).astype(np.int64)


@dataclass(frozen=True, eq=False)
class Grid(Boxes):
    """Bins between edges. `edges` holds each feature's inner edges, one feature after another.

    A value on an edge belongs to the bin above it, and the end bins are unbounded.
    """

    edges: Numbers

    def __post_init__(self) -> None:
        super().__post_init__()
        require_shape("edges", self.edges, sum(self.counts) - len(self.counts))
        require(all(np.all(np.diff(edges) >= 0) for edges in self.feature_edges), "edges must rise")

    @classmethod
    def from_edges(cls, edges: list[np.ndarray], format: str = "float32") -> "Grid":
        counts = tuple(len(inner) + 1 for inner in edges)
        return cls(counts, Numbers.of(np.concatenate(edges), format))

    @cached_property
    def feature_edges(self) -> list[np.ndarray]:
        return np.split(self.edges.values, np.cumsum(np.array(self.counts) - 1)[:-1])

    @property
    def landmarks(self) -> list[np.ndarray]:
        return self.feature_edges

    def sample_points(self, count: int, rng: np.random.Generator) -> np.ndarray:
        points = np.zeros((count, self.n_features))
        for axis, edges in enumerate(self.feature_edges):
            if len(edges):
                margin = np.ptp(edges) / len(edges) or 1
                ends = [edges[0] - margin, *edges, edges[-1] + margin]
                points[:, axis] = np.interp(rng.random(count), np.linspace(0, 1, len(ends)), ends)
        return points

    def bins(self, features: np.ndarray) -> np.ndarray:
        bins = np.empty(features.shape, dtype=np.int64)
        for axis, edges in enumerate(self.feature_edges):
            bins[..., axis] = edges.searchsorted(features[..., axis], "right")
        return bins


@dataclass(frozen=True, eq=False)
class Representatives(Partition):
    """A partition with one cell for each centre, under a weighted Euclidean distance."""

    centers: Numbers  # (cells, d)
    scale: Numbers  # (d,)

    def __post_init__(self) -> None:
        require_sizes("the shape of the centres", *self.centers.shape)
        require_shape("centers", self.centers, self.n_cells, self.n_features)
        require_shape("scale", self.scale, self.n_features)

    @property
    def n_features(self) -> int:
        return self.centers.shape[-1]

    @property
    def n_cells(self) -> int:
        return self.centers.shape[0]

    @property
    def landmarks(self) -> list[np.ndarray]:
        return list(self.centers.values.T)

    def sample_points(self, count: int, rng: np.random.Generator) -> np.ndarray:
        first, second = rng.choice(self.centers.values, (2, count))
        return first + rng.normal(0, 0.25, first.shape) * (second - first)

    def _ties(self, features: np.ndarray, rank: int, gap: float) -> np.ndarray:
        """Whether the nearest centre is within a relative `gap` of the centre at `rank`."""
        squared = np.sort(self.measure(features)[1])
        return squared[:, 0] > (1 - gap) * squared[:, rank]

    @cached_property
    def _metric(self) -> np.ndarray:
        return self.scale.values**2

    def measure(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Offsets (..., cells, d) from every centre, and squared distances (..., cells)."""
        offsets = features[..., None, :] - self.centers.values
        return offsets, (offsets * offsets) @ self._metric


@dataclass(frozen=True, eq=False)
class Voronoi(Representatives):
    """The cell of the nearest centre; the first, where several tie."""

    adjective = "Voronoi"

    @cached_property
    def clamp_box(self) -> tuple[Numbers, Numbers]:
        """A large box to which features are clamped, as float32 cannot rank centres beyond it."""
        low, high = self.centers.values.min(axis=0), self.centers.values.max(axis=0)
        scale = np.abs(self.scale.values)
        extent = ((high - low) * scale).max()
        margin = 100 * np.divide(extent, scale, out=np.zeros_like(scale), where=scale > 0)
        return Numbers.of(low - margin), Numbers.of(high + margin)

    def constants(self) -> dict[str, Numbers]:
        return super().constants() | dict(zip(("low", "high"), self.clamp_box, strict=True))

    def is_near_tie(self, features: np.ndarray) -> np.ndarray:
        if self.n_cells == 1:
            return super().is_near_tie(features)
        low, high = self.clamp_box
        return self._ties(features.clip(low.values, high.values), 1, _RANKING_GAP)

    def cell(self, features: np.ndarray) -> np.ndarray:
        low, high = self.clamp_box
        return self.measure(np.minimum(np.maximum(features, low.values), high.values))[1].argmin(-1)


@dataclass(frozen=True, eq=False)
class Memberships(Representatives):
    """Every cell, weighted by its fuzzy c-means membership."""

    fuzzifier: Numbers  # (1,)

    tuned = ("centers", "scale")
    adjective, blends = "fuzzy", True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_shape("fuzzifier", self.fuzzifier, 1)
        require(self.m > 1, f"the fuzzifier must be greater than 1, not {self.m:g}")

    @cached_property
    def m(self) -> float:
        """The fuzzifier, as a float."""
        return float(self.fuzzifier.values[0])

    @property
    def origins(self) -> np.ndarray:
        return self.centers.values

    def locate(self, features: np.ndarray) -> Location:
        offsets, squared = self.measure(features)
        return Location(ALL_CELLS, memberships(squared, self.m), offsets, squared)


@dataclass(frozen=True, eq=False)
class NearestFew(Representatives):
    """The k nearest cells, weighted (1 - d^2 / r^2)^2, r being the distance to the next nearest.

    Features are first clamped to [low, high], which also stops slopes from extrapolating far.
    """

    low: Numbers
    high: Numbers
    n_neighbors: int

    adjective, blends = "overlapping", True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_shape("low", self.low, self.n_features)
        require_shape("high", self.high, self.n_features)
        require_sizes("n_neighbors", self.n_neighbors)
        require(self.n_neighbors < self.n_cells, "there must be more centres than neighbours")

    @property
    def origins(self) -> np.ndarray:
        return self.centers.values

    def is_near_tie(self, features: np.ndarray) -> np.ndarray:
        clamped = features.clip(self.low.values, self.high.values)
        return self._ties(clamped, self.n_neighbors, _WEIGHTING_GAP)

    def locate(self, features: np.ndarray) -> Location:
        clamped = np.minimum(np.maximum(features, self.low.values), self.high.values)
        _, squared = self.measure(clamped)
        nearest = squared.argsort(axis=-1, kind="stable")[..., : self.n_neighbors + 1]
        squared = np.take_along_axis(squared, nearest, axis=-1)
        cells, inner, radius = nearest[..., :-1], squared[..., :-1], squared[..., -1:]
        weights = (1 - inner / (radius + TINY_DISTANCE)) ** 2 + TINY_WEIGHT
        weights /= weights.sum(axis=-1, keepdims=True)
        return Location(cells, weights, clamped[..., None, :] - self.centers.values[cells], inner)
