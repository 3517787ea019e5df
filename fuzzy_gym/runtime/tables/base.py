"""What every table offers."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.numbers import Component
from fuzzy_gym.runtime.partitions import Boxes, Location, Partition

MAX_ENTRIES = 2**24


def require_few_entries(entries: int) -> None:
    require(
        entries <= MAX_ENTRIES,
        f"the table would have {entries:,} entries, past the limit of {MAX_ENTRIES:,}",
    )


def blend(weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The weighted sum of rows (..., k, outputs)."""
    return weights.dot(rows) if rows.ndim == 2 else np.vecmat(weights, rows)


@dataclass(frozen=True, eq=False)
class Table(Component):
    @property
    def size(self) -> tuple[int, int]:
        """The number of cells and of outputs."""
        raise NotImplementedError

    def read(self, location: Location) -> np.ndarray:
        """Outputs of shape (..., outputs)."""
        raise NotImplementedError

    def fits(self, partition: Partition) -> bool:
        """Whether it can be read at the locations that this partition gives."""
        return isinstance(partition, Boxes)

    def term_size(self, partition: Partition, features: np.ndarray) -> np.ndarray | float:
        """The size of the terms that an output sums: what its rounding error is a share of."""
        raise NotImplementedError

    @property
    def terms(self) -> np.ndarray | None:
        """If its rows are linear, (cells, outputs, a constant and then the slopes)."""
        return None


@dataclass(frozen=True, eq=False)
class CellTable(Table):
    """A table whose row is constant over each cell.

    Python decodes the whole table once; exported C decodes only the entries that it needs.
    """

    stores_rows: ClassVar[bool] = False  # in `values`, so that reading one takes no arithmetic

    def decode(self) -> np.ndarray:
        raise NotImplementedError

    @cached_property
    def dense(self) -> np.ndarray:
        """Every entry, (cells, outputs)."""
        return self.decode().reshape(self.size)

    def read(self, location: Location) -> np.ndarray:
        return blend(location.weights, self.dense[location.cells])

    def term_size(self, partition: Partition, features: np.ndarray) -> float:
        if self.stores_rows and not partition.blends:
            return 0.0
        return float(np.abs(self.dense).max(initial=0))
