"""Linear policies, rules and networks as ONNX models.

A float policy is computed in float32. An integer one is computed in whole float64 numbers, as in
Python, and so gives the same bits.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from fuzzy_gym.export.header import as_features
from fuzzy_gym.export.rounding import judge_actions
from fuzzy_gym.export.vectors import invent_features
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.heads import Choice, Continuous, SeparateScores
from fuzzy_gym.runtime.integer.actions import Stepped
from fuzzy_gym.runtime.integer.arithmetic import ONE, Affine, Shifts
from fuzzy_gym.runtime.integer.readers import Linear, Rules
from fuzzy_gym.runtime.integer.scales import INT16_MAX
from fuzzy_gym.runtime.memory import Memory
from fuzzy_gym.runtime.partitions import TINY_DISTANCE, Memberships
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.spaces import FEATURE_LIMIT
from fuzzy_gym.runtime.tables import Sloped

try:
    import onnx
    import onnxruntime
    from onnx import helper, numpy_helper
except ImportError as error:
    raise FuzzyGymError("writing ONNX needs the extra: pip install 'fuzzy-gym[onnx]'") from error

_OPSET, _IR_VERSION = 13, 7  # old enough for vendors' tools
_CHECKED = 512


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
    graph = (_IntegerGraph if policy.is_integer else _Graph)(policy).build()
    model = helper.make_model(
        graph,
        producer_name="fuzzy-gym",
        doc_string="\n".join(notes),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET)],
    )
    names = {"observation": policy.observation_space.labels, "action": policy.action_space.labels}
    helper.set_model_props(
        model, {f"{side}_names": json.dumps(own) for side, own in names.items() if own}
    )
    onnx.checker.check_model(model, full_check=True)
    contents: bytes = model.SerializeToString()
    if observations is None:
        observations = invent_features(policy, _CHECKED)
    _require_agreement(contents, policy, as_features(policy, observations))
    return contents


def _require_agreement(contents: bytes, policy: Policy, features: np.ndarray) -> None:
    """With memory, over three steps, each from the state that the model itself had reached."""
    session, memory = onnxruntime.InferenceSession(contents), policy.memory
    state = policy.initial_state(len(features)).astype(float if policy.is_integer else np.float32)
    for _ in range(3 if memory else 1):
        feed = {"obs": features} | ({"state": state} if memory else {})
        actions, *after = session.run(None, feed)
        expected, next_state = policy.step(features, state)
        if policy.is_integer:
            right = actions == expected.astype(actions.dtype)
        else:
            inputs = memory.advance(features, state)[0] if memory else features
            right = judge_actions(policy.core, inputs, actions.reshape(len(features), -1))[0]
        error = 0 if policy.is_integer else 1e-3 * np.abs(next_state).max(axis=0)
        require(
            right.all() and all(np.all(np.abs(own - next_state) <= error) for own in after),
            "onnxruntime disagrees with Python on this policy, so nothing was written",
        )
        features, state = 0.9 * features + 0.1 * np.roll(features, 1, 0), [state, *after][-1]


class _Graph:
    """Tensors are their names. Any other operand becomes a constant of the type `real`."""

    real: Any = np.float32

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def build(self) -> onnx.GraphProto:
        policy, memory, space = self.policy, self.policy.memory, self.policy.action_space
        values = self.encode(self.clip("obs", -FEATURE_LIMIT, FEATURE_LIMIT, np.float32))
        inputs = [_port("obs", np.float32, policy.observation_space.size)]
        outputs = [_port("actions", np.float32 if space.kind == "box" else np.int64, *space.shape)]
        if memory:
            values, state = self.advance(memory, values)
        if layers := policy.layers:
            values = read = values if layers.inputs is None else self.at(values, layers.positions)
            for number in range(len(layers.weights)):
                values = self.layer(number, values)
            if layers.bypass and layers.weights:
                values = self.op("Concat", values, read, axis=1)
        actions, positions = self.decide(self.read(values))
        self.op("Reshape", actions, self.whole([-1, *space.shape]), out="actions")
        if memory:
            kept, _, newer = memory.moves["action"]
            columns = np.arange(memory.state_size)
            columns[kept] = newer
            known = self.op("Concat", state, self.kept(positions), axis=1) if kept else state
            self.op("Identity", self.at(known, columns), out="next_state")
            inputs.append(_port("state", self.real, memory.state_size))
            outputs.append(_port("next_state", self.real, memory.state_size))
        return helper.make_graph(self.nodes, "policy", inputs, outputs, self.constants)

    def encode(self, features: str) -> str:
        return features

    def advance(self, memory: Memory, features: str) -> tuple[str, str]:
        """As `Memory.advance`. The columns after the state and the features are a 1 and a 0."""
        state, count, size = "state", len(memory.integrals), memory.state_size
        if count:
            by_feature = memory.errors(np.eye(memory.n_features))
            sums = self.integrate(
                self.at(state, range(count)), self.op("MatMul", features, by_feature)
            )
            state = self.op("Concat", sums, self.at(state, range(count, size)), axis=1)
        ends = self.op("Add", self.op("Mul", self.at(features, [0]), 0), [1, 0])
        known = self.op("Concat", state, features, ends, axis=1)
        kept, present, newer = memory.moves["feature"]
        filled, shifted = np.arange(size + memory.n_features + 2), np.arange(size)
        if kept:
            filled[kept], shifted[kept], shifted[-1] = present, newer, -2
            started = self.op("Greater", self.at(state, [size - 1]), 0)
            known = self.op("Where", started, known, self.at(known, filled))
        terms = self.op("Sub", *(self.at(known, columns) for columns in memory.differences))
        return self.handed(self.op("Concat", features, terms, axis=1)), self.at(known, shifted)

    def integrate(self, sums: str, errors: str) -> str:
        assert self.policy.memory is not None
        limits, leaks, setpoints = self.policy.memory.rates
        leaked = self.op("Sub", sums, self.op("Mul", sums, leaks))
        return self.clip(self.op("Add", leaked, self.op("Sub", errors, setpoints)), -limits, limits)

    def handed(self, extended: str) -> str:
        return extended

    def kept(self, positions: str) -> str:
        return self.clip(positions, -FEATURE_LIMIT, FEATURE_LIMIT)

    def layer(self, number: int, inputs: str) -> str:
        layers = self.policy.layers
        assert layers is not None
        weights, biases = layers.weights[number].values, layers.biases[number].values
        return self.op("Relu", self.op("Gemm", inputs, weights, biases, transB=1))

    def read(self, features: str) -> str:
        partition, table = self.policy.partition, self.policy.table
        assert isinstance(table, Sloped)
        values, slopes = table.values.values, table.slopes.values
        if not isinstance(partition, Memberships):
            return self.op("Gemm", features, slopes[0], values[0], transB=1)
        offsets = self.op("Sub", self.widened(features, 1), partition.centers.values)
        scaled = self.clip(self.op("Mul", offsets, partition.scale.values), -1e17, 1e17)
        squared = self.op("Add", self.total(self.op("Mul", scaled, scaled), 2), TINY_DISTANCE)
        ratios = self.op("Div", self.op("ReduceMin", squared, axes=[1]), squared)
        weights = self.op("Pow", ratios, 1 / (partition.m - 1))
        weights = self.op("Div", weights, self.total(weights, 1, keepdims=1))
        rises = self.total(self.op("Mul", self.widened(offsets, 2), slopes), 3)
        return self.total(
            self.op("Mul", self.op("Add", rises, values), self.widened(weights, 2)), 1
        )

    def decide(self, outputs: str) -> tuple[str, str]:
        """Flat actions, and their positions."""
        head = self.policy.head
        if isinstance(head, Continuous):
            if np.isfinite(head.limits).any():
                outputs = self.clip(outputs, *head.limits.clip(-3e38, 3e38))
            if not head.rescales:
                return outputs, outputs
            actions = self.op("Add", self.op("Mul", outputs, head.radius), head.middle)
            return self.clip(actions, head.space.low, head.space.high), outputs
        assert isinstance(head, Choice | SeparateScores)
        scores = self.op("MatMul", outputs, head.scores(np.eye(head.n_outputs)))
        if isinstance(head, Choice):
            best = self.op("ArgMax", scores, axis=1, keepdims=0)
            listed = head.actions.reshape(head.n_actions, -1)
            actions = self.constant(listed, np.float32 if head.space.kind == "box" else np.int64)
            return self.op("Gather", actions, best), self.op("Gather", head.digits, best)
        groups = np.split(np.arange(sum(head.groups)), np.cumsum(head.groups)[:-1])
        bests = [self.op("ArgMax", self.at(scores, own), axis=1) for own in groups]
        best = self.op("Concat", *bests, axis=1)
        return self.op("Add", best, self.whole(head.space.low)), self.cast(best, self.real)

    def op(self, kind: str, *operands: Any, out: str = "", **attributes: Any) -> str:
        names = [own if isinstance(own, str) else self.constant(own, self.real) for own in operands]
        out = out or f"{kind.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [out], **attributes))
        return out

    def constant(self, values: Any, dtype: Any) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values).astype(dtype), name))
        return name

    def whole(self, values: Any) -> str:
        return self.constant(values, np.int64)

    def cast(self, tensor: str, dtype: Any) -> str:
        return self.op("Cast", tensor, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def clip(self, tensor: str, low: Any, high: Any, dtype: Any = None) -> str:
        low, high = (self.constant(bound, dtype or self.real) for bound in (low, high))
        return self.op("Min", self.op("Max", tensor, low), high)

    def at(self, tensor: str, columns: Any) -> str:
        return self.op("Gather", tensor, self.whole(columns), axis=1)

    def widened(self, tensor: str, axis: int) -> str:
        return self.op("Unsqueeze", tensor, self.whole([axis]))

    def total(self, tensor: str, axis: int, keepdims: int = 0) -> str:
        return self.op("ReduceSum", tensor, self.whole([axis]), keepdims=keepdims)


class _IntegerGraph(_Graph):
    real = np.float64

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        assert policy.program is not None
        self.program = policy.program

    def encode(self, features: str) -> str:
        scales = self.program.scales
        features = self.op("Sub", features, self.constant(scales.origins, np.float32))
        counts = self.op("Mul", self.cast(features, self.real), np.ldexp(1.0, -scales.inputs))
        counts = self.clip(counts, -INT16_MAX, INT16_MAX)
        size = self.floor(self.op("Add", self.op("Abs", counts), 0.5))
        return self.op("Mul", self.op("Sign", counts), size)

    def integrate(self, sums: str, errors: str) -> str:
        memory = self.program.memory
        assert memory is not None
        leaked = self.op("Sub", sums, self.share(sums, memory.leaks))
        grown = self.op("Add", leaked, self.op("Sub", errors, memory.setpoints))
        return self.clip(grown, -memory.limits, memory.limits)

    def handed(self, extended: str) -> str:
        memory = self.program.memory
        assert memory is not None
        amounts = np.zeros(memory.memory.n_outputs, np.int32)
        amounts[memory.handed] = memory.shifts.amounts
        return self.clip(self.shifted(extended, Shifts(amounts)), -ONE, INT16_MAX)

    def kept(self, positions: str) -> str:
        exponents = self.program.scales.actions
        assert exponents is not None
        return self.clip(self.shifted(positions, Shifts(exponents)), -ONE, INT16_MAX)

    def layer(self, number: int, inputs: str) -> str:
        return self.clip(self.affine(self.program.layers[number], inputs), 0, INT16_MAX)

    def read(self, features: str) -> str:
        rules = self.program.reader
        assert isinstance(rules, Linear | Rules)
        rows = self.affine(rules.affine, features)
        if isinstance(rules, Linear):
            return rows
        offsets = self.op("Sub", self.widened(features, 1), rules.centers.values)
        offsets = self.shifted(self.op("Mul", offsets, rules.scale.values), rules.scale_shifts)
        offsets = self.clip(offsets, -rules.reach, rules.reach)
        squared = self.op("Add", self.total(self.op("Mul", offsets, offsets), 2), 1)
        nearest = self.op("Mul", self.op("ReduceMin", squared, axes=[1]), ONE)
        weights = ratios = self.floor(self.op("Div", nearest, squared))
        for _ in range(rules.power - 1):
            weights = self.share(weights, ratios)
        inverse = self.floor(self.op("Div", ONE**2, self.total(weights, 1, keepdims=1)))
        rows = self.op("Reshape", rows, self.whole([0, rules.n_rules, -1]))
        return self.total(self.share(rows, self.widened(self.share(weights, inverse), 2)), 1)

    def decide(self, outputs: str) -> tuple[str, str]:
        head = self.program.head
        if not isinstance(head, Stepped):
            return super().decide(outputs)
        integers = self.clip(outputs, *head.ends)
        counted = self.cast(self.op("Add", integers, head.zeros), np.float32)
        actions = self.op("Mul", counted, self.constant(head.steps, np.float32))
        return actions, self.op("Mul", integers, np.ldexp(1.0, head.exponents))

    def affine(self, affine: Affine, inputs: str) -> str:
        sums = self.op("MatMul", self.shifted(inputs, affine.input_shifts), affine.weights.values.T)
        return self.op("Add", self.shifted(sums, affine.shifts), affine.biases.values)

    def shifted(self, tensor: str, shifts: Shifts) -> str:
        return self.floor(self.op("Mul", tensor, np.ldexp(1.0, -shifts.amounts)))

    def share(self, tensor: str, shares: Any) -> str:
        return self.floor(self.op("Div", self.op("Mul", tensor, shares), ONE))

    def floor(self, tensor: str) -> str:
        return self.op("Floor", tensor)


def _port(name: str, dtype: Any, *shape: int) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, ["batch", *shape])
