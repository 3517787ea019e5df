"""The stages of an integer policy, bit for bit. An int16 is a plain tensor of whole numbers."""

import numpy as np

from fuzzy_gym.export.graphs.floats import FloatGraph
from fuzzy_gym.export.graphs.int32 import BASE, LARGEST_EXACT, Int32
from fuzzy_gym.export.graphs.tensors import Tensor
from fuzzy_gym.runtime.integer.actions import Stepped
from fuzzy_gym.runtime.integer.arithmetic import ONE, Affine
from fuzzy_gym.runtime.integer.readers import Linear, Rules
from fuzzy_gym.runtime.integer.scales import INT16_MAX
from fuzzy_gym.runtime.policy import Policy


class IntegerGraph(FloatGraph):
    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        assert policy.program is not None
        self.program = policy.program

    @property
    def extra_columns(self) -> int:
        """Where an integral can outgrow float32, each has a column for what rounding took off."""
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
            sums -= sums.share(memory.leaks)
        sums = (sums + Int32.of(errors) - memory.setpoints).clip(-memory.limits, memory.limits)
        stored = sums.to_float()
        if extra:
            stored = (sums - Int32.of(stored)).to_float().append(stored)
        return (sums >> memory.shifts.amounts).to_float(), stored

    def saturated(self, terms: Tensor) -> Tensor:
        return terms.clip(-ONE, INT16_MAX)

    def remembered(self, positions: Tensor) -> Tensor:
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
        return rows.share(_memberships(reader, features).unsqueeze(2)).sum(1)

    def act(self, features: Tensor) -> tuple[Tensor, Tensor]:
        head, outputs = self.program.head, self.outputs(features)
        if not isinstance(head, Stepped):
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
    """As in `Rules.read`: shares of 2**15."""
    offsets = Int32.of(features.unsqueeze(1) - rules.centers.values) * rules.scale.values
    near = (offsets >> rules.scale_shifts.amounts).to_float().clip(-rules.reach, rules.reach)
    squared = (Int32.of(near) * near).sum(2) + 1
    closeness = ratios = squared.row_min().fraction(squared)
    for _ in range(rules.power - 1):
        closeness = _share(closeness, ratios)
    # The nearest rule's closeness is ONE.
    inverse = Int32.of(closeness.row_max()).fraction(Int32.of(closeness).sum(1, keepdims=True))
    return _share(closeness, inverse)


def _share(values: Tensor, shares: Tensor) -> Tensor:
    """`values * shares >> 15`, where both are at most 2**15."""
    return ((Int32.of(values) * shares).high * (BASE / ONE)).floor()


def _shifted(values: Tensor, amounts: np.ndarray) -> Tensor:
    return (values * np.ldexp(1.0, -amounts)).floor()
