"""A network from another framework, seen from outside: arrays in, arrays out."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fuzzy_gym.compression.teachers.dataflow import Dataflow


class Port(NamedTuple):
    """An input or an output. An axis of any length has None in `shape`."""

    name: str
    shape: tuple[int | None, ...]
    dtype: str = "float32"

    @property
    def single(self) -> tuple[int, ...]:
        """Its shape for one observation."""
        return tuple(1 if length is None else length for length in self.shape)

    @property
    def size(self) -> int:
        return int(np.prod(self.single))

    def __str__(self) -> str:
        return f"{self.name} {self.single}"


class Graph(ABC):
    """It must survive pickling, and use one thread."""

    inputs: Sequence[Port]
    n_parameters: int
    weight_names: Sequence[str]
    # Whether it is the author's code with all its arguments, so that no state can have been lost.
    is_original = False

    @abstractmethod
    def run(self, feeds: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Its outputs by name, in their order, given an array for each of `inputs`."""

    @abstractmethod
    def ends_in_tanh(self, output: str, feeds: Sequence[np.ndarray]) -> bool:
        """Whether nothing but reshaping stands between a tanh and this output."""

    @abstractmethod
    def trace(self, feeds: Sequence[np.ndarray]) -> Dataflow:
        """What its outputs depend on."""

    def batched(self, axes: Sequence[int | None]) -> Iterator["Graph"]:
        """Forms of it that may take any length along these axes of its inputs. None is trusted."""
        yield self

    def fresh(self) -> "Graph":
        """Itself or, if it keeps a state inside, a copy for one new episode."""
        return self


class Repeating(Graph):
    """Takes one row, and fills with it the fixed batch of a graph with one input."""

    def __init__(self, graph: Graph) -> None:
        [port] = graph.inputs
        self._graph, self._rows = graph, port.single[0]
        self.inputs = [port._replace(shape=(1, *port.shape[1:]))]
        self.n_parameters, self.weight_names = graph.n_parameters, graph.weight_names

    def run(self, feeds: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        outputs = self._graph.run([feeds[0].repeat(self._rows, axis=0)])
        return {name: rows[:1] for name, rows in outputs.items() if rows.ndim}

    def ends_in_tanh(self, output: str, feeds: Sequence[np.ndarray]) -> bool:
        return self._graph.ends_in_tanh(output, [feeds[0].repeat(self._rows, axis=0)])

    def trace(self, feeds: Sequence[np.ndarray]) -> Dataflow:
        return self._graph.trace([feeds[0].repeat(self._rows, axis=0)])

    def batched(self, axes: Sequence[int | None]) -> Iterator[Graph]:
        return self._graph.batched(axes)
