"""Running a wired-up `Graph` on the episodes that are being played."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fuzzy_gym.compression.teachers.base import Memory
from fuzzy_gym.compression.teachers.graphs import Graph
from fuzzy_gym.compression.teachers.wiring import Wire
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.simulation.actors import ObservationBatch


@dataclass(frozen=True)
class Runner:
    """Feeds a graph by its `wires`, many rows `at_once` or one by one.

    An output that is `rechecked` might be a sample, so it is computed twice and compared.
    """

    graph: Graph
    wires: Sequence[Wire]
    at_once: bool = False
    rechecked: str | None = None

    def begin(self) -> Memory:
        """The state is the episode's own graph, if it needs one, and its arrays by output."""
        blank = {
            w.output: np.zeros(w.port.single or 1, w.port.dtype) for w in self.wires if w.output
        }
        graph = self.graph.fresh()
        return Memory(state=(None if graph is self.graph else graph, blank))

    def __call__(self, batch: ObservationBatch, steps: np.ndarray | None) -> dict[str, np.ndarray]:
        """Each output as rows (n, k). `batch.features` are as the graph takes them."""
        count = len(batch.features)
        steps = np.zeros(count) if steps is None else steps
        if self.at_once:
            return self._run(batch, steps, slice(count))
        each = [self._run(batch, steps, slice(row, row + 1)) for row in range(count)]
        return {name: np.concatenate([outputs[name] for outputs in each]) for name in each[0]}

    def feeds(self, batch: ObservationBatch, steps: np.ndarray, rows: slice) -> list[np.ndarray]:
        features, feeds = batch.features[rows], []
        for wire in self.wires:
            shape, axis = list(wire.port.single), wire.axis
            if axis is not None:
                shape[axis] = len(features)
            match wire.role:
                case "features":
                    values = features[:, wire.columns]
                case "state":
                    values = np.concatenate(
                        [m.state[1][wire.output] for m in batch.memories[rows]], axis
                    )
                case "masks" if batch.masks is not None:
                    values = batch.masks[rows]
                case "start":
                    values = steps[rows] == 0
                case "time":
                    values = steps[rows]
                case "zeros":
                    values = np.zeros(shape)
                case _:
                    values = np.ones(shape)
            feeds.append(values.astype(wire.port.dtype).reshape(shape))
        return feeds

    def _run(
        self, batch: ObservationBatch, steps: np.ndarray, rows: slice
    ) -> dict[str, np.ndarray]:
        memories = batch.memories[rows]
        count = len(memories)
        graph = (memories[0] and memories[0].state[0]) or self.graph
        outputs = graph.run(self.feeds(batch, steps, rows))
        if name := self.rechecked:
            again = graph.run(self.feeds(batch, steps, rows))
            require(
                np.array_equal(outputs[name], again[name], equal_nan=True),
                f"the teacher samples its action: {name} had two values for one observation. "
                "Export the mean or the logits, or name them with --teacher-output",
            )
        for wire in self.wires:
            if wire.output is not None:
                states = np.split(np.atleast_1d(outputs[wire.output]), count, wire.axis or 0)
                for memory, state in zip(memories, states, strict=True):
                    memory.state[1][wire.output] = state
        return {
            name: values.reshape(count, values.size // count)
            for name, values in outputs.items()
            if values.size % count == 0
        }
