"""The nearest few representatives of a state: `runtime.partitions.NearestFew`, compiled."""

from typing import NamedTuple

import numpy as np

from fuzzy_gym.distributional.compiling import REORDER, kernel
from fuzzy_gym.distributional.lanes import padded_zeros
from fuzzy_gym.runtime.partitions import TINY_DISTANCE, TINY_WEIGHT, Lattice, NearestFew


class States(NamedTuple):
    """States beside the cells that each falls in."""

    inputs: np.ndarray  # (n, padded): 1, then the features
    cells: np.ndarray  # (n, k)
    weights: np.ndarray  # (n, k), summing to 1

    def select(self, rows: np.ndarray) -> "States":
        return States(*(column[rows] for column in self))


class Finder(NamedTuple):
    """A partition as `locate` reads it. A lattice has no centres."""

    centers: np.ndarray  # (d, cells), so that the distance loop runs along the cells
    axes: np.ndarray  # (2, d): the scale twice, or a lattice's first states and counts
    nearest: np.ndarray  # (k + 1,): the last answer, from which the next search starts
    squared: np.ndarray  # (cells + k + 1,), scratch: distances to all, then to the nearest


def finder_for(partition: Lattice | NearestFew) -> Finder:
    if isinstance(partition, Lattice):
        centers, n_neighbors = np.empty((partition.n_features, 0)), 1
        axes = np.array([partition.starts, partition.counts])
    else:
        centers, n_neighbors = partition.centers.values.T, partition.n_neighbors
        axes = np.stack([partition.scale.values] * 2)
    return Finder(
        np.array(centers, np.float32, order="C"),
        axes.astype(np.float32),
        np.arange(n_neighbors + 1),
        np.empty(centers.shape[1] + n_neighbors + 1, np.float32),
    )


def as_inputs(features: np.ndarray) -> np.ndarray:
    inputs = padded_zeros(len(features), 1 + features.shape[1])
    inputs[:, 0], inputs[:, 1 : 1 + features.shape[1]] = 1, features
    return inputs


def located(finder: Finder, inputs: np.ndarray, n_filled: int | None = None) -> States:
    """`inputs` with cells and weights for its first `n_filled` rows, by default all of them."""
    shape = len(inputs), len(finder.nearest) - 1
    states = States(inputs, np.zeros(shape, np.uint32), np.zeros(shape, np.float32))
    locate(finder, states, 0, len(inputs) if n_filled is None else n_filled)
    return states


@kernel(inline="always")
def _insert(cell: int, distance: float, place: int, cells: np.ndarray, sorted_: np.ndarray) -> None:
    """One step of an insertion sort, which overwrites what is at `place`."""
    while place > 0 and sorted_[place - 1] > distance:
        cells[place], sorted_[place] = cells[place - 1], sorted_[place - 1]
        place -= 1
    cells[place], sorted_[place] = cell, distance


@kernel(fastmath=REORDER, _nrt=False)
def measure(points: np.ndarray, scale: np.ndarray, origin: np.ndarray, out: np.ndarray) -> None:
    """Squared distances from `origin` (d,) to `points` (d, n)."""
    out[:] = 0
    for feature in range(len(points)):
        position, stretch = origin[feature], scale[feature]
        for point in range(len(out) if stretch else 0):
            offset = (points[feature, point] - position) * stretch
            out[point] += offset * offset


@kernel(_nrt=False)
def locate(finder: Finder, states: States, start: int, stop: int) -> None:
    """Fill in the cells and weights of these rows."""
    n_features, n_cells = finder.centers.shape
    nearest, k = finder.nearest, len(finder.nearest) - 1
    squared, least = finder.squared[:n_cells], finder.squared[n_cells:]
    for row in range(start, stop):
        features = states.inputs[row, 1:]
        if n_cells == 0:
            cell = 0
            for feature in range(n_features):
                first, count = finder.axes[0, feature], int(finder.axes[1, feature])
                step = min(max(np.rint(features[feature]) - first, 0), count - 1)
                cell = cell * count + int(step)
            states.cells[row, 0], states.weights[row, 0] = cell, 1
            continue
        measure(finder.centers, finder.axes[0], features, squared)
        # Successive states have much the same neighbours, so few cells displace these.
        for place in range(k + 1):
            cell = nearest[place]
            _insert(cell, squared[cell], place, nearest, least)
            squared[cell] = np.inf
        radius = least[k]
        for cell in range(n_cells):
            if squared[cell] < radius:
                _insert(cell, squared[cell], k, nearest, least)
                radius = least[k]
        weight_sum = 0.0
        for place in range(k):
            share = least[place] / (radius + TINY_DISTANCE) if radius < np.inf else 0.0
            least[place] = (1.0 - share) ** 2 + TINY_WEIGHT
            weight_sum += least[place]
        for place in range(k):
            states.cells[row, place] = nearest[place]
            states.weights[row, place] = least[place] / weight_sum


@kernel(fastmath=REORDER)
def spread_out(points: np.ndarray, scale: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """K-means++ seeding: indices of distinct `points` (d, n), at most one for each draw in [0, 1).

    scikit-learn's would take as long as the rest of a short run.
    """
    n_points = points.shape[1]
    gaps, squared = np.full(n_points, np.inf, np.float32), np.empty(n_points, np.float32)
    chosen, point = np.empty(len(draws), np.int64), 0
    for count, draw in enumerate(draws):
        chosen[count] = point
        measure(points, scale, points[:, point].copy(), squared)
        remaining = 0.0
        for other in range(n_points):
            gaps[other] = min(gaps[other], squared[other])
            remaining += gaps[other]
        if remaining == 0:
            return chosen[: count + 1]
        remaining *= draw
        for other in range(n_points):
            if gaps[other] > 0:
                point = other
                remaining -= gaps[other]
                if remaining < 0:
                    break
    return chosen
