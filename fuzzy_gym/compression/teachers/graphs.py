"""A network from another framework, seen from outside: arrays in, arrays out."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np


class Port(NamedTuple):
    """An input or an output. An axis of any length has None in `shape`."""

    name: str
    shape: tuple[int | None, ...]
    dtype: str = "float32"

    @property
    def single(self) -> tuple[int, ...]:
        """Its shape for one observation."""
        return tuple(length or 1 for length in self.shape)

    @property
    def size(self) -> int:
        return int(np.prod(self.single))

    def __str__(self) -> str:
        return f"{self.name} {self.single}"


class Graph(ABC):
    """It must survive pickling, and use one thread."""

    inputs: Sequence[Port]
    n_parameters: int
    weight_names: Sequence[str] = ()

    @abstractmethod
    def run(self, feeds: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Its outputs by name, in their order, given an array for each of `inputs`."""

    @abstractmethod
    def ends_in_tanh(self, output: str, feeds: Sequence[np.ndarray]) -> bool:
        """Whether nothing but reshaping stands between a tanh and this output."""

    def batched(self, axes: Sequence[int | None]) -> Iterator["Graph"]:
        """Forms of it that may take any length along these axes of its inputs. None is trusted."""
        yield self

    def fresh(self) -> "Graph":
        """Itself or, if it keeps a state inside, a copy for one new episode."""
        return self
