"""The stages of a policy, computed in float32."""

import numpy as np
import onnx

from fuzzy_gym.export.graphs.tensors import GraphBuilder, Tensor
from fuzzy_gym.runtime.heads import Choice, Continuous, SeparateScores
from fuzzy_gym.runtime.memory import Memory
from fuzzy_gym.runtime.partitions import TINY_DISTANCE, Memberships
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.spaces import FEATURE_LIMIT
from fuzzy_gym.runtime.tables import Sloped


class FloatGraph:
    def __init__(self, policy: Policy) -> None:
        self.policy, self.graph = policy, GraphBuilder()

    @property
    def extra_columns(self) -> int:
        """How many columns the model's state has before those of the policy's."""
        return 0

    def build(self) -> onnx.GraphProto:
        policy, memory, graph = self.policy, self.policy.memory, self.graph
        observations = graph.input("obs", policy.observation_space.size)
        values = self.encode(observations.clip(-FEATURE_LIMIT, FEATURE_LIMIT))
        if memory:
            size = self.extra_columns + memory.state_size
            # OpenCV 4 joins two inputs' columns only once both have been through a broadcast.
            state = graph.input("state", size).clip(-FEATURE_LIMIT, FEATURE_LIMIT)
            values, state = self.advance(memory, state, values)
        if layers := policy.layers:
            values = read = values if layers.inputs is None else values.columns(layers.positions)
            for number in range(len(layers.weights)):
                values = self.layer(number, values)
            if layers.bypass and layers.weights:
                values = values.append(read)
        actions, positions = self.act(values)
        space = policy.action_space
        graph.output("actions", actions, self.action_type, space.shape)
        if memory:
            graph.output("next_state", self.record(memory, state, positions), np.float32, (size,))
        return graph.build()

    @property
    def action_type(self) -> type:
        return np.float32 if self.policy.action_space.kind == "box" else np.int64

    def encode(self, features: Tensor) -> Tensor:
        return features

    def advance(self, memory: Memory, state: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """As `Memory.advance`."""
        count, size, extra = len(memory.integrals), memory.state_size, self.extra_columns
        # A runtime may refuse a tensor with no columns, so only the parts that exist are joined.
        parts, stored = [], []
        if count:
            errors = features @ memory.errors(np.eye(memory.n_features))
            handed, sums = self.integrate(state, errors)
            parts, stored = [handed], [sums]
        if size > count:
            parts.append(state.columns(range(extra + count, extra + size)))
        zero = features.columns([0]) * 0
        known = concatenate([*parts, features, zero + 1, zero])
        width = size + memory.n_features + 2
        kept, present, newer = memory.moves["feature"]
        filled, shifted = np.arange(width), np.arange(size)
        if kept:
            filled[kept], shifted[kept], shifted[-1] = present, newer, width - 2
            started = known.columns([size - 1])
            known = known * started + known.columns(filled) * (zero + 1 - started)
        plus, minus = (known.columns(np.mod(side, width)) for side in memory.differences)
        if size > count:
            stored.append(known.columns(shifted[count:]))
        return features.append(self.saturated(plus - minus)), concatenate(stored)

    def integrate(self, state: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
        """The integrals as they are handed on, and the state's first columns, which store them."""
        assert self.policy.memory is not None
        limits, leaks, setpoints = self.policy.memory.rates
        sums = state.columns(range(len(limits)))
        sums = (sums - sums * leaks + (errors - setpoints)).clip(-limits, limits)
        return sums, sums

    def saturated(self, terms: Tensor) -> Tensor:
        return terms

    def record(self, memory: Memory, state: Tensor, positions: Tensor) -> Tensor:
        """As `Memory.record`."""
        kept, _, newer = memory.moves["action"]
        if not kept:
            return state
        extra = self.extra_columns
        columns = np.arange(extra + memory.state_size)
        columns[np.add(kept, extra)] = np.add(newer, extra)
        return state.append(self.remembered(positions)).columns(columns)

    def remembered(self, positions: Tensor) -> Tensor:
        return positions.clip(-FEATURE_LIMIT, FEATURE_LIMIT)

    def layer(self, number: int, inputs: Tensor) -> Tensor:
        layers = self.policy.layers
        assert layers is not None
        weights, biases = layers.weights[number].values, layers.biases[number].values
        return inputs.op("Gemm", weights, biases, transB=1).op("Relu")

    def read(self, features: Tensor) -> Tensor:
        partition, table = self.policy.partition, self.policy.table
        assert isinstance(table, Sloped)
        values, slopes = table.values.values, table.slopes.values
        if not isinstance(partition, Memberships):
            return features.op("Gemm", slopes[0], values[0], transB=1)
        offsets = features.unsqueeze(1) - partition.centers.values
        scaled = (offsets * partition.scale.values).clip(-1e17, 1e17)
        squared = (scaled * scaled).sum(2) + TINY_DISTANCE
        weights = (squared.row_min() / squared).op("Pow", 1 / (partition.m - 1))
        weights = weights / weights.sum(1, keepdims=True)
        rows = (offsets.unsqueeze(2) * slopes).sum(3) + values
        return (rows * weights.unsqueeze(2)).sum(1)

    def act(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Flat actions, and their positions."""
        head, outputs = self.policy.head, self.read(features)
        if not isinstance(head, Continuous):
            return self.choose([outputs @ matrix for matrix in self.score_matrices()])
        if np.isfinite(head.limits).any():
            outputs = outputs.clip(*head.limits.clip(-3e38, 3e38))
        if not head.rescales:
            return outputs, outputs
        return (outputs * head.radius + head.middle).clip(head.space.low, head.space.high), outputs

    def score_matrices(self) -> list[np.ndarray]:
        """For each group of scores that compete, the matrix that picks them from the outputs."""
        head = self.policy.head
        assert isinstance(head, Choice | SeparateScores)
        return np.split(head.scores(np.eye(head.n_outputs)), np.cumsum(head.groups)[:-1], axis=1)

    def choose(self, groups: list[Tensor]) -> tuple[Tensor, Tensor]:
        """As `act`, from each group's scores."""
        head = self.policy.head
        best = concatenate([scores.op("ArgMax", axis=1) for scores in groups])
        if not isinstance(head, Choice):
            return best + self.graph.constant(head.space.low, np.int64), best.cast(np.float32)
        listed = self.graph.constant(head.actions.reshape(head.n_actions, -1), self.action_type)
        return listed.op("Gather", best), self.graph.constant(head.digits).op("Gather", best).sum(1)


def concatenate(tensors: list[Tensor]) -> Tensor:
    return tensors[0].append(*tensors[1:])
