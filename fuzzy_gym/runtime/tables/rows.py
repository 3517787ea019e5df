"""Tables that store rows: all of them, some of them, their factors, or with slopes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.numbers import Numbers, require_indices, require_shape
from fuzzy_gym.runtime.partitions import Location, Partition
from fuzzy_gym.runtime.parts import require_sizes
from fuzzy_gym.runtime.tables.base import CellTable, Table, blend, require_few_entries


@dataclass(frozen=True, eq=False)
class Dense(CellTable):
    values: Numbers  # (cells, outputs)

    tuned = ("values",)
    stores_rows = True

    def __post_init__(self) -> None:
        require_shape("values", self.values, *self.size)

    @property
    def size(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[-1]

    def fits(self, partition: Partition) -> bool:
        return True

    def decode(self) -> np.ndarray:
        return self.values.values


@dataclass(frozen=True, eq=False)
class Sparse(CellTable):
    """Rows for the listed cells. Every other cell gets the last row."""

    n_cells: int
    cells: Numbers  # (kept,)
    values: Numbers  # (kept + 1, outputs)

    tuned = ("values",)
    stores_rows = True

    def __post_init__(self) -> None:
        require_sizes("the table's size", *self.size)
        require_few_entries(self.n_cells * self.size[1])
        require_indices("cells", self.cells, self.n_cells)
        require_shape("values", self.values, self.cells.shape[0] + 1, self.size[1])

    @property
    def size(self) -> tuple[int, int]:
        return self.n_cells, self.values.shape[-1]

    def decode(self) -> np.ndarray:
        dense = np.tile(self.values.values[-1], (self.n_cells, 1))
        dense[self.cells.values] = self.values.values[:-1]
        return dense


@dataclass(frozen=True, eq=False)
class LowRank(CellTable):
    """`left @ right.T`, read in C order as (cells, outputs)."""

    n_outputs: int
    left: Numbers  # (rows, rank)
    right: Numbers  # (columns, rank)

    tuned = ("left", "right")

    def __post_init__(self) -> None:
        require_sizes("the table's size", self.n_outputs, *self.left.shape, *self.right.shape)
        rows, columns, rank = self.left.shape[0], self.right.shape[0], self.left.shape[-1]
        require_shape("left", self.left, rows, rank)
        require_shape("right", self.right, columns, rank)
        require_few_entries(rows * columns)
        require(rows * columns % self.n_outputs == 0, "the factors do not make whole rows")

    @property
    def size(self) -> tuple[int, int]:
        return self.left.shape[0] * self.right.shape[0] // self.n_outputs, self.n_outputs

    def decode(self) -> np.ndarray:
        return self.left.values @ self.right.values.T


@dataclass(frozen=True, eq=False)
class Sloped(Table):
    """Each cell's row is `values + slopes @ (x - centre)`, in the observation's own units.

    With `fade`, the slope term is multiplied by exp(-fade * squared distance): Malle's Eq. 3.9.
    """

    values: Numbers  # (cells, outputs)
    slopes: Numbers  # (cells, outputs, d)
    fade: Numbers | None = None  # (1,)

    tuned = ("values", "slopes")

    def __post_init__(self) -> None:
        require_shape("values", self.values, *self.size)
        require_shape("slopes", self.slopes, *self.size, self.slopes.shape[-1])
        if self.fade is not None:
            require_shape("fade", self.fade, 1)
            require(self.fade.values[0] >= 0, "the fade cannot be negative")

    @property
    def size(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[-1]

    def fits(self, partition: Partition) -> bool:
        return (
            partition.origins is not None
            and self.slopes.shape[-1] == partition.n_features
            and (self.fade is None or partition.blends)
        )

    @property
    def terms(self) -> np.ndarray:
        return np.concatenate([self.values.values[..., None], self.slopes.values], axis=-1)

    def term_size(self, partition: Partition, features: np.ndarray) -> np.ndarray:
        location = partition.locate(features)
        assert location.offsets is not None
        return self._absolute.read(location._replace(offsets=np.abs(location.offsets))).max(
            axis=-1, initial=0
        )

    @cached_property
    def _absolute(self) -> "Sloped":
        values, slopes = (Numbers.of(np.abs(own.values)) for own in (self.values, self.slopes))
        return Sloped(values, slopes, self.fade)

    def read(self, location: Location) -> np.ndarray:
        cells, weights, offsets, squared_distances = location
        assert offsets is not None
        rise = np.matvec(self.slopes.values[cells], offsets)
        if self.fade is not None:
            assert squared_distances is not None
            rise *= np.exp(-self.fade.values * squared_distances)[..., None]
        return blend(weights, self.values.values[cells] + rise)
