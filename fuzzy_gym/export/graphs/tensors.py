"""Building an ONNX graph by writing arithmetic on its tensors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper


class GraphBuilder:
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
        """Adds a node. An operand that is no tensor becomes a float32 constant."""
        names = [(x if isinstance(x, Tensor) else self.constant(x)).name for x in operands]
        name = name or f"{kind.lower()}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, names, [name], **attributes))
        return Tensor(self, name)

    def build(self) -> onnx.GraphProto:
        """Without the nodes and constants that no output needs."""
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
        """Joined from slices, since OpenCV 4 mistakes the shapes of some gathers."""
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
