"""Building an ONNX graph by writing arithmetic on its tensors, in float32 or in exact int32."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

LARGEST_EXACT = 2**24
BASE = 2**8
_Q15_BITS = 15


class GraphBuilder:
    """Collects the nodes, constants, inputs and outputs of a graph."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[tuple[Any, ...], onnx.TensorProto] = {}
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []

    def input(self, name: str, size: int) -> "Tensor":
        self._inputs.append(_port(name, np.float32, (size,)))
        return Tensor(self, name)

    def output(self, name: str, tensor: "Tensor", dtype: DTypeLike, shape: tuple[int, ...]) -> None:
        self.op("Reshape", tensor, self.constant([-1, *shape], np.int64), name=name)
        self._outputs.append(_port(name, dtype, shape))

    def constant(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> "Tensor":
        array = np.asarray(values).astype(dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            name = f"constant_{len(self._constants)}"
            self._constants[key] = numpy_helper.from_array(array, name)
        return Tensor(self, self._constants[key].name)

    def op(self, kind: str, *operands: "Operand", name: str = "", **attributes: Any) -> "Tensor":
        """Add a node. An operand that is not a tensor becomes a float32 constant."""
        names = [(x if isinstance(x, Tensor) else self.constant(x)).name for x in operands]
        name = name or f"{kind.lower()}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, names, [name], **attributes))
        return Tensor(self, name)

    def build(self) -> onnx.GraphProto:
        """The graph, without the nodes and constants that no output needs."""
        needed, nodes = {port.name for port in self._outputs}, []
        for node in reversed(self._nodes):
            if node.output[0] in needed:
                needed.update(node.input)
                nodes.append(node)
        constants = [tensor for tensor in self._constants.values() if tensor.name in needed]
        return helper.make_graph(nodes[::-1], "policy", self._inputs, self._outputs, constants)


@dataclass(frozen=True)
class Tensor:
    """A value in a graph. Its first axis is the batch, and its second holds the columns."""

    graph: GraphBuilder
    name: str

    def op(self, kind: str, *operands: "Operand", **attributes: Any) -> "Tensor":
        return self.graph.op(kind, self, *operands, **attributes)

    def __add__(self, other: "Operand") -> "Tensor":
        return self.op("Add", other)

    def __sub__(self, other: "Operand") -> "Tensor":
        return self.op("Sub", other)

    def __mul__(self, other: "Operand") -> "Tensor":
        return self.op("Mul", other)

    def __truediv__(self, other: "Operand") -> "Tensor":
        return self.op("Div", other)

    def __matmul__(self, other: "Operand") -> "Tensor":
        return self.op("MatMul", other)

    def floor(self) -> "Tensor":
        return self.op("Floor")

    def clip(self, low: ArrayLike, high: ArrayLike) -> "Tensor":
        return self.op("Max", low).op("Min", high)

    def cast(self, dtype: DTypeLike) -> "Tensor":
        return self.op("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def columns(self, positions: ArrayLike) -> "Tensor":
        """Select columns, by slicing, since OpenCV 4 infers wrong shapes for some gathers."""
        indices = np.asarray(positions)
        slices = [
            self.op(
                "Slice", *(self.graph.constant([x], np.int64) for x in (run[0], run[-1] + 1, 1))
            )
            for run in np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
        ]
        return slices[0].append(*slices[1:])

    def append(self, *others: "Tensor") -> "Tensor":
        return self.op("Concat", *others, axis=1) if others else self

    def unsqueeze(self, axis: int) -> "Tensor":
        return self.op("Unsqueeze", self.graph.constant([axis], np.int64))

    def sum(self, axis: int, keepdims: bool = False) -> "Tensor":
        return self.op("ReduceSum", self.graph.constant([axis], np.int64), keepdims=int(keepdims))

    def row_min(self) -> "Tensor":
        return self.op("ReduceMin", axes=[1])

    def row_max(self) -> "Tensor":
        return self.op("ReduceMax", axes=[1])


Operand = Tensor | ArrayLike


def _port(name: str, dtype: DTypeLike, shape: tuple[int, ...]) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, ["batch", *shape])


@dataclass(frozen=True)
class Int32:
    """An exact int32 as two float32 tensors: `high * BASE + low`, where `0 <= low < BASE`.

    Float32 is the one type that every ONNX runtime computes in: OpenCV and OpenVINO silently use it
    in place of wider types. It holds integers exactly only up to 2**24, hence the two parts.
    Nothing here rounds, so a runtime may reorder sums and fuse products freely. Every result must
    fit an int32.
    """

    high: Tensor
    low: Tensor

    @classmethod
    def of(cls, whole: Tensor) -> "Int32":
        high = (whole * (1 / BASE)).floor()
        return cls(high, whole - high * BASE)

    @classmethod
    def carried(cls, high: Tensor, low: Tensor) -> "Int32":
        """Build from parts whose `low` may be out of range, carrying the excess to `high`."""
        carry = cls.of(low)
        return cls(high + carry.high, carry.low)

    def to_float(self) -> Tensor:
        """The nearest float32. It is exact up to `LARGEST_EXACT`, and has the right sign."""
        return self.high * BASE + self.low

    def __add__(self, other: "Int32 | ArrayLike") -> "Int32":
        high, low = _parts(other)
        return Int32.carried(self.high + high, self.low + low)

    def __sub__(self, other: "Int32 | ArrayLike") -> "Int32":
        high, low = _parts(other)
        return Int32.carried(self.high - high, self.low - low)

    def __mul__(self, factor: Operand) -> "Int32":
        """Multiply by a factor of magnitude at most 2**15."""
        return Int32.carried(self.high * factor, self.low * factor)

    def __rshift__(self, amounts: ArrayLike) -> "Int32":
        if not np.any(amounts):
            return self
        factors = np.ldexp(1.0, np.negative(amounts))
        high = (self.high * factors).floor()
        lowered = (self.high * (factors * BASE)).floor() - high * BASE
        return Int32(high, lowered + (self.low * factors).floor())

    def sum(self, axis: int, keepdims: bool = False) -> "Int32":
        """The sum along an axis, of up to 2**16 terms."""
        return Int32.carried(self.high.sum(axis, keepdims), self.low.sum(axis, keepdims))

    def row_min(self) -> "Int32":
        high = self.high.row_min()
        return Int32(high, Int32(self.high - high, self.low).to_float().row_min())

    def ranks(self) -> Tensor:
        """Floats that have the same argmax in each row as these integers."""
        return Int32(self.high - self.high.row_max(), self.low).to_float()

    def clip(self, low: np.ndarray, high: np.ndarray) -> "Int32":
        """Clip to any bounds. Within `LARGEST_EXACT`, `to_float().clip` is enough."""
        excess, shortfall = self - high, self - low
        above, below = excess.to_float().clip(0, 1), shortfall.to_float().clip(-1, 0)
        return self - excess * above + shortfall * below

    def mul_q15(self, fractions: Operand) -> "Int32":
        """`self * fractions >> 15`, for fractions of at most 2**15 in size."""
        upper = self >> _Q15_BITS
        lower = self - upper * 2**_Q15_BITS
        return upper * fractions + (lower * fractions >> _Q15_BITS)

    def div_q15(self, whole: "Int32") -> Tensor:
        """`(self << 15) // whole`, for `0 < self <= whole`."""
        # The float32 quotient is off by far less than a half, so this is right or one too large.
        guess = (self.to_float() / whole.to_float() * 2**_Q15_BITS + 0.5).floor()
        remainder = self + whole.mul_q15(guess * -1)
        return guess + remainder.to_float().clip(-1, 0)


def _parts(value: Int32 | ArrayLike) -> tuple[Operand, Operand]:
    if isinstance(value, Int32):
        return value.high, value.low
    return np.divmod(np.asarray(value, np.float64), BASE)
