"""A table kept as a mixture of Gaussians over bin numbers."""

import math
from dataclasses import dataclass

import numpy as np

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.numbers import Numbers, require_shape
from fuzzy_gym.runtime.parts import require_sizes
from fuzzy_gym.runtime.tables.base import CellTable, require_few_entries

_CHUNK_ENTRIES = 2**20


@dataclass(frozen=True, eq=False)
class Mixture(CellTable):
    """A cell's row is the mean of the components' rows, weighted by their responsibility for it.

    With e_k(i) = -sum over axes of ((i - means) * sharpness)^2 / 2, the responsibilities are the
    softmax of `log_weights + e_k` over the axes of `cell_shape`. A component's row is stored in
    `rows`, or is exp(e_k) over the further axes of `action_shape`.
    """

    cell_shape: tuple[int, ...]
    action_shape: tuple[int, ...]
    log_weights: Numbers  # (components,)
    means: Numbers  # (components, axes)
    sharpness: Numbers  # (components, axes): one over the standard deviation
    rows: Numbers | None = None  # (components, outputs)

    tuned = ("log_weights", "rows")

    def __post_init__(self) -> None:
        components, axes = self.means.shape[0], len(self.cell_shape + self.action_shape)
        require_sizes("the table's shape", *self.cell_shape, *self.action_shape, components)
        require(self.cell_shape and axes <= 32, "a mixture has 1 to 32 axes")
        require((self.rows is None) == bool(self.action_shape), "give rows or action axes")
        require_few_entries(math.prod(self.size))
        require_few_entries(components * self.size[1])
        require_shape("log_weights", self.log_weights, components)
        require_shape("means", self.means, components, axes)
        require_shape("sharpness", self.sharpness, components, axes)
        if self.rows is not None:
            require_shape("rows", self.rows, components, self.size[1])

    @property
    def size(self) -> tuple[int, int]:
        outputs = math.prod(self.action_shape) if self.rows is None else self.rows.shape[-1]
        return math.prod(self.cell_shape), outputs

    def responsibilities(self, cells: np.ndarray) -> np.ndarray:
        logits = self.log_weights.values + self._exponents(cells, self.cell_shape, 0)
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        return weights / weights.sum(axis=1, keepdims=True)

    def decode(self) -> np.ndarray:
        n_cells, n_outputs = self.size
        if self.rows is None:
            actions = np.arange(n_outputs)
            rows = np.exp(self._exponents(actions, self.action_shape, len(self.cell_shape))).T
        else:
            rows = self.rows.values
        chunks = np.array_split(np.arange(n_cells), 1 + n_cells * len(rows) // _CHUNK_ENTRIES)
        return np.concatenate([self.responsibilities(cells) @ rows for cells in chunks])

    def _exponents(self, flat: np.ndarray, shape: tuple[int, ...], first_axis: int) -> np.ndarray:
        total = np.zeros((len(flat), self.means.shape[0]))
        for axis, bins in enumerate(np.unravel_index(flat, shape), first_axis):
            offsets = bins[:, None] - self.means.values[:, axis]
            total -= (offsets * self.sharpness.values[:, axis]) ** 2 / 2
        return total
