"""What each output of a network depends on, found by following its operations in order.

Trying inputs cannot show this: a clipped sample looks deterministic wherever it saturates, and a
recurrent layer that has lost its state looks like any other function of the observation.
"""

import re
from collections.abc import Hashable, Iterable, Set
from typing import Literal, NamedTuple

# PyTorch's names for the weights that a recurrent layer applies to its input and to its state.
_RECURRENT_WEIGHT = re.compile(r"(.*)weight_(ih|hh)(.*)")


class Source(NamedTuple):
    kind: Literal["input", "random", "layer", "state weight"]
    name: str = ""


RANDOM = Source("random")
# Stands for every value that the network's code reads in order to choose what to do next.
CONTROL = object()


class Dataflow:
    """The `Source`s of each value. A value is any key, and an output's key is its name."""

    def __init__(self) -> None:
        self._sources: dict[Hashable, frozenset[Source]] = {}
        self._recurrences: list[tuple[set[str], list[set[str]]]] = []

    def sources(self, values: Iterable[Hashable]) -> frozenset[Source]:
        return frozenset().union(*(self._sources.get(value, ()) for value in values))

    def inputs(self, values: Iterable[Hashable]) -> set[str]:
        """The names of the network's inputs that reach any of `values`."""
        return self._names("input", values)

    def connect(
        self, operands: Iterable[Hashable], results: Iterable[Hashable], *added: Source
    ) -> None:
        """Record an operation. A value that is written again keeps its earlier sources."""
        sources = self.sources(operands).union(added)
        for result in results:
            self._sources[result] = sources | self.sources([result])

    def add_weight(self, value: Hashable, name: str) -> None:
        """Exporters break some recurrent layers into products, and only the names remain."""
        if match := _RECURRENT_WEIGHT.fullmatch(name):
            layer = match[1] + match[3]
            self.connect(
                (), [value], Source("layer" if match[2] == "ih" else "state weight", layer)
            )

    def add_product(self, left: Hashable, right: Hashable) -> None:
        """Record the factors of a matrix product, which may be a step of a recurrent layer."""
        for weight, state in ((left, right), (right, left)):
            if not self.inputs([weight]) and (layers := self._names("state weight", [weight])):
                self._recurrences.append((layers, [self.inputs([state])]))

    def add_recurrence(
        self, layer: str, weights: Iterable[Hashable], states: list[Hashable], steps: int
    ) -> None:
        """Record that `layer` takes `steps` steps from its initial `states`."""
        layers = {layer} | self._names("layer", [*weights, *states])
        # Over a window of observations, a layer may rightly start from a constant.
        needed = [self.inputs([state]) for state in states] if steps == 1 else []
        self._recurrences.append((layers, needed))

    def has_lost_state(self, values: Iterable[Hashable], varying: Set[str]) -> bool:
        """Whether they come from a recurrent layer whose state no `varying` input reaches."""
        layers = self._names("layer", values)
        for stepped, states in self._recurrences:
            if all(inputs & varying for inputs in states):
                layers -= stepped
        return bool(layers)

    def _names(self, kind: str, values: Iterable[Hashable]) -> set[str]:
        return {source.name for source in self.sources(values) if source.kind == kind}
