"""Linear policies, rules and networks as ONNX models. This module needs the `onnx` extra.

Every model computes in float32. An integer policy's model still matches Python bit for bit.
"""

import json
from collections.abc import Sequence

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from fuzzy_gym.export.onnx_tensors import BASE, LARGEST_EXACT, GraphBuilder, Int32, Tensor
from fuzzy_gym.export.reference import as_features, check_steps, synthetic_features
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.fixed_point import INT16_MAX, Q15_ONE, Affine
from fuzzy_gym.runtime.heads import Choice, Continuous, DiscreteHead
from fuzzy_gym.runtime.integer_program import IntegerContinuous, Linear, Rules
from fuzzy_gym.runtime.memory import Memory
from fuzzy_gym.runtime.partitions import TINY_DISTANCE, Memberships
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.spaces import FEATURE_LIMIT
from fuzzy_gym.runtime.tables import Sloped

_OPSET, _IR_VERSION = 13, 7  # old enough for vendors' tools
_N_CHECKED = 512
_BATCH = 128  # an integer layer holds every product of a batch at once


def render_onnx(
    policy: Policy, observations: np.ndarray | None = None, notes: Sequence[str] = ()
) -> bytes:
    """A model from `obs` (batch, d) to `actions`; with memory, also from `state` to `next_state`.

    It is run in onnxruntime and compared with Python, on `observations` (n, d) if there are any.

    Raises:
        FuzzyGymError: The policy is a table, or onnxruntime disagrees with Python.
    """
    table, partition = policy.table, policy.partition
    require(
        isinstance(table, Sloped)
        and table.fade is None
        and (isinstance(partition, Memberships) or not partition.blends),
        "only linear policies, rules and networks can be written as ONNX; export this one as C",
    )
    graph = (IntegerGraph if policy.is_integer else FloatGraph)(policy)
    model = helper.make_model(
        graph.build(),
        producer_name="fuzzy-gym",
        doc_string="\n".join(notes),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET)],
    )
    names = {"observation": policy.observation_space.labels, "action": policy.action_space.labels}
    helper.set_model_props(
        model, {f"{side}_names": json.dumps(labels) for side, labels in names.items() if labels}
    )
    onnx.checker.check_model(model, full_check=True)
    contents: bytes = model.SerializeToString()
    if observations is None:
        observations = synthetic_features(policy, _N_CHECKED)
    session, features = onnxruntime.InferenceSession(contents), as_features(policy, observations)
    for batch in np.array_split(features, -(-len(features) // _BATCH)):
        require(
            _agrees(session, policy, graph.extra_columns, batch),
            "onnxruntime disagrees with Python on this policy, so nothing was written",
        )
    return contents


def _agrees(
    session: onnxruntime.InferenceSession, policy: Policy, extra_columns: int, features: np.ndarray
) -> bool:
    """Whether the model acts as Python does: with memory, for three steps from its own state."""
    before = after = policy.initial_state(len(features))
    stored = np.zeros((len(features), extra_columns + before.shape[1]), np.float32)
    for _ in range(3 if policy.memory else 1):
        if policy.memory:
            actions, stored = session.run(None, {"obs": features, "state": stored})
            before, after = after, stored[:, extra_columns:].astype(np.float64)
            after[:, :extra_columns] += stored[:, :extra_columns]
        else:
            (actions,) = session.run(None, {"obs": features})
        actions = actions.reshape(len(features), -1)
        if not check_steps(policy, features, before, actions, after)[0].all():
            return False
        features = 0.9 * features + 0.1 * np.roll(features, 1, 0)
    return True


class FloatGraph:
    """Builds the graph of a float policy, with one method for each stage."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.graph = policy, GraphBuilder()

    @property
    def extra_columns(self) -> int:
        """The number of columns that the model's state has before the policy's state."""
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
            values = selected = (
                values if layers.inputs is None else values.columns(layers.positions)
            )
            for number in range(len(layers.weights)):
                values = self.layer(number, values)
            if layers.bypass and layers.weights:
                values = values.append(selected)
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
            integrals, sums = self.integrate(state, errors)
            parts, stored = [integrals], [sums]
        if size > count:
            parts.append(state.columns(range(extra + count, extra + size)))
        zero = features.columns([0]) * 0
        columns = concatenate([*parts, features, zero + 1, zero])
        width = size + memory.n_features + 2
        lagged, present, newer = memory.moves["feature"]
        filled, shifted = np.arange(width), np.arange(size)
        if lagged:
            filled[lagged], shifted[lagged], shifted[-1] = present, newer, width - 2
            started = columns.columns([size - 1])
            columns = columns * started + columns.columns(filled) * (zero + 1 - started)
        plus, minus = (columns.columns(np.mod(side, width)) for side in memory.differences)
        if size > count:
            stored.append(columns.columns(shifted[count:]))
        return features.append(self.saturated(plus - minus)), concatenate(stored)

    def integrate(self, state: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
        """The integrals as the memory outputs them, and as the state's first columns store them."""
        assert self.policy.memory is not None
        limits, leaks, setpoints = self.policy.memory.rates
        sums = state.columns(range(len(limits)))
        sums = (sums - sums * leaks + (errors - setpoints)).clip(-limits, limits)
        return sums, sums

    def saturated(self, terms: Tensor) -> Tensor:
        return terms

    def record(self, memory: Memory, state: Tensor, positions: Tensor) -> Tensor:
        """As `Memory.record`."""
        lagged, _, newer = memory.moves["action"]
        if not lagged:
            return state
        extra = self.extra_columns
        columns = np.arange(extra + memory.state_size)
        columns[np.add(lagged, extra)] = np.add(newer, extra)
        return state.append(self.stored_positions(positions)).columns(columns)

    def stored_positions(self, positions: Tensor) -> Tensor:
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
        """The flat actions, and their encoding by `Head.to_positions`."""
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
        assert isinstance(head, DiscreteHead)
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


class IntegerGraph(FloatGraph):
    """Builds the graph of an integer policy. An int16 is a float tensor of whole numbers."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        assert policy.program is not None
        self.program = policy.program

    @property
    def extra_columns(self) -> int:
        """If an integral can outgrow float32, each has a column for its rounding error."""
        memory = self.program.memory
        return len(memory.limits) if memory and np.any(memory.limits > LARGEST_EXACT) else 0

    def encode(self, features: Tensor) -> Tensor:
        scales = self.program.scales
        counts = (features - scales.origins) * np.ldexp(1.0, -scales.inputs)
        counts = counts.clip(-INT16_MAX, INT16_MAX)
        # Adding a half to the count itself would round the float just below a half up to 1.
        halves = (counts.op("Abs") * 2).floor()
        return counts.op("Sign") * ((halves + 1) * 0.5).floor()

    def integrate(self, state: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
        memory, extra = self.program.memory, self.extra_columns
        assert memory is not None
        sums = Int32.of(state.columns(extra + np.arange(len(memory.limits))))
        if extra:
            sums += Int32.of(state.columns(range(extra)))
        if memory.leaks.any():
            sums -= sums.mul_q15(memory.leaks)
        sums = (sums + Int32.of(errors) - memory.setpoints).clip(-memory.limits, memory.limits)
        stored = sums.to_float()
        if extra:
            stored = (sums - Int32.of(stored)).to_float().append(stored)
        return (sums >> memory.shifts.amounts).to_float(), stored

    def saturated(self, terms: Tensor) -> Tensor:
        return terms.clip(-Q15_ONE, INT16_MAX)

    def stored_positions(self, positions: Tensor) -> Tensor:
        exponents = self.program.scales.actions
        assert exponents is not None
        return self.saturated(_shifted(positions, exponents))

    def layer(self, number: int, inputs: Tensor) -> Tensor:
        affine = self.program.layers[number]
        return _apply(affine, inputs, (affine.n_rows,)).to_float().clip(0, INT16_MAX)

    def outputs(self, features: Tensor) -> Int32:
        reader, count = self.program.reader, self.program.head.n_outputs
        if isinstance(reader, Linear):
            return _apply(reader.affine, features, (count,))
        assert isinstance(reader, Rules)
        rows = _apply(reader.affine, features, (reader.n_rules, count))
        return rows.mul_q15(_memberships(reader, features).unsqueeze(2)).sum(1)

    def act(self, features: Tensor) -> tuple[Tensor, Tensor]:
        head, outputs = self.program.head, self.outputs(features)
        if not isinstance(head, IntegerContinuous):
            groups = [Int32(outputs.high @ m, outputs.low @ m) for m in self.score_matrices()]
            return self.choose([scores.ranks() for scores in groups])
        counts = integers = outputs.to_float().clip(*head.ends)
        if head.zeros.any():
            counts = (Int32.of(integers) + head.zeros).to_float()
        return counts * head.steps, integers * np.ldexp(1.0, head.exponents)


def _apply(affine: Affine, inputs: Tensor, shape: tuple[int, ...]) -> Int32:
    """As `Affine.apply`, with the rows laid out in `shape`."""
    inputs = _shifted(inputs, affine.input_shifts.amounts)
    for _ in shape:
        inputs = inputs.unsqueeze(1)
    products = Int32.of(inputs) * affine.weights.values.reshape(*shape, affine.n_inputs)
    sums = products.sum(len(shape) + 1)
    return (sums >> affine.shifts.amounts.reshape(shape)) + affine.biases.values.reshape(shape)


def _memberships(rules: Rules, features: Tensor) -> Tensor:
    """The memberships in Q15, as in `Rules.read`."""
    offsets = Int32.of(features.unsqueeze(1) - rules.centers.values) * rules.scale.values
    near = (
        (offsets >> rules.scale_shifts.amounts).to_float().clip(-rules.max_offset, rules.max_offset)
    )
    squared = (Int32.of(near) * near).sum(2) + 1
    closeness = ratios = squared.row_min().div_q15(squared)
    for _ in range(rules.power - 1):
        closeness = _mul_q15(closeness, ratios)
    # The nearest rule's closeness is Q15_ONE.
    inverse = Int32.of(closeness.row_max()).div_q15(Int32.of(closeness).sum(1, keepdims=True))
    return _mul_q15(closeness, inverse)


def _mul_q15(values: Tensor, fractions: Tensor) -> Tensor:
    """`values * fractions >> 15`, where both are at most 2**15."""
    return ((Int32.of(values) * fractions).high * (BASE / Q15_ONE)).floor()


def _shifted(values: Tensor, amounts: np.ndarray) -> Tensor:
    return (values * np.ldexp(1.0, -amounts)).floor()
