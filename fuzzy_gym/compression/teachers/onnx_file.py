"""An ONNX file as a teacher, run by onnxruntime."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np

from fuzzy_gym.compression.teachers import exported
from fuzzy_gym.compression.teachers.base import Teacher
from fuzzy_gym.compression.teachers.damage import reading
from fuzzy_gym.compression.teachers.dataflow import Dataflow
from fuzzy_gym.compression.teachers.found import Found, Setting
from fuzzy_gym.compression.teachers.graphs import Graph, Port
from fuzzy_gym.compression.teachers.records import Provenance
from fuzzy_gym.runtime.errors import FuzzyGymError, require

try:
    import onnx
    import onnxruntime

    from fuzzy_gym.compression.teachers import onnx_dataflow
except ImportError as error:
    raise FuzzyGymError("an ONNX teacher needs fuzzy-gym's `onnx` extra: install it") from error

MAX_ONNX_BYTES = 256 << 20
_RESHAPING = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Cast")
_FEATURE_NAMES = ("feature_names", "observation_names", "obs_names")
# Not `joint_names`: mjlab lists those in the model's order, which need not be the actions'.
_ACTION_NAMES = ("action_names",)


def find(path: Path) -> Found:
    with reading(path, "an ONNX model", max_bytes=MAX_ONNX_BYTES):
        model = onnx.load(path, format="protobuf", load_external_data=False)
        require(model.graph.node, f"{path} is not an ONNX model: it holds no network")
        apart = _external_files(model, path)
        onnx.load_external_data_for_model(model, str(path.parent))
        graph, notes = _runnable(model, path)
    build = partial(_build, graph, model, path, notes)
    return Found("ONNX", Provenance.of_file(path, *apart), build, options=exported.OPTIONS)


@dataclass(eq=False)
class OnnxGraph(Graph):
    content: bytes
    inputs: Sequence[Port]
    output_names: list[str]
    n_parameters: int
    weight_names: Sequence[str]

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "OnnxGraph":
        weights = {tensor.name: tensor for tensor in model.graph.initializer}
        inputs = [_port(value) for value in model.graph.input if value.name not in weights]
        tensors = _tensors(model.graph)
        numbers = sum(math.prod(t.dims) for t in tensors if t.data_type != t.INT64)
        outputs = [value.name for value in model.graph.output]
        return cls(model.SerializeToString(), inputs, outputs, numbers, list(weights))

    @cached_property
    def session(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4  # errors are raised as well
        return onnxruntime.InferenceSession(self.content, options, ["CPUExecutionProvider"])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "session"}

    def run(self, feeds: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        named = {port.name: feed for port, feed in zip(self.inputs, feeds, strict=True)}
        outputs = zip(self.output_names, self.session.run(None, named), strict=True)
        return {name: value for name, value in outputs if isinstance(value, np.ndarray)}

    def trace(self, feeds: Sequence[np.ndarray]) -> Dataflow:
        return onnx_dataflow.trace(
            onnx.load_from_string(self.content),
            [port.name for port in self.inputs],
            lambda model: list(OnnxGraph.of(model).run(feeds).values()),
        )

    def ends_in_tanh(self, output: str, feeds: Sequence[np.ndarray]) -> bool:
        for node in reversed(onnx.load_from_string(self.content).graph.node):
            if output in node.output:
                if node.op_type not in _RESHAPING:
                    return node.op_type == "Tanh"
                output = node.input[0]
        return False

    def batched(self, axes: Sequence[int | None]) -> Iterator[Graph]:
        model = onnx.load_from_string(self.content)
        declared = {value.name: value.type.tensor_type.shape for value in model.graph.input}
        for port, axis in zip(self.inputs, axes, strict=True):
            if axis is not None:
                declared[port.name].dim[axis].dim_param = "batch"
        del model.graph.value_info[:]
        for output in model.graph.output:
            output.type.tensor_type.ClearField("shape")
        yield OnnxGraph.of(model)
        _free_reshapes(model)
        yield OnnxGraph.of(model)


def _runnable(model: onnx.ModelProto, path: Path) -> tuple[OnnxGraph, list[str]]:
    """The model as onnxruntime can run it, and notes on what that took."""
    graph, notes = OnnxGraph.of(model), []
    problem = _problem(graph)
    if problem and "NOT_IMPLEMENTED" in problem and _to_float32(model.graph):
        graph = OnnxGraph.of(model)
        notes.append("onnxruntime cannot run this teacher in float64, so it is run in float32.")
        problem = _problem(graph)
    require(
        not problem,
        f"onnxruntime {onnxruntime.__version__} cannot run {path} ({problem}). Upgrade "
        "onnxruntime, or export the policy again with standard operators and an older opset",
    )
    return graph, notes


def _problem(graph: OnnxGraph) -> str | None:
    try:
        graph.session  # noqa: B018
    except Exception as error:  # onnxruntime's errors have no other base
        return shorten(str(error)[:2000], 600)
    return None


def _to_float32(graph: onnx.GraphProto) -> bool:
    """Many operators have no float64 kernel. Returns whether anything was float64."""
    double, single, changed = onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT, False
    for tensor in _tensors(graph):
        if tensor.data_type == double:
            values, changed = onnx.numpy_helper.to_array(tensor).astype(np.float32), True
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == double:
            value.type.tensor_type.elem_type, changed = single, True
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.name in ("to", "dtype") and attribute.i == double:
                attribute.i, changed = single, True
        for body in onnx_dataflow.subgraphs(node):
            changed |= _to_float32(body)
    return changed


def _build(
    graph: OnnxGraph, model: onnx.ModelProto, path: Path, notes: list[str], setting: Setting
) -> Teacher:
    setting.notes += notes
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    return exported.build(
        graph,
        setting,
        path,
        feature_names=_names(metadata, _FEATURE_NAMES, setting.observations.size),
        action_names=_names(metadata, _ACTION_NAMES, setting.actions.size),
    )


def _names(metadata: dict[str, str], keys: Sequence[str], count: int) -> tuple[str, ...] | None:
    """A JSON or comma-separated list with a name for each value, and not for groups of them."""
    for key in (key for key in keys if key in metadata):
        try:
            names = [str(name) for name in json.loads(metadata[key])]
        except (TypeError, ValueError):
            names = [name.strip(" []'\"") for name in metadata[key].split(",")]
        except RecursionError:
            raise FuzzyGymError(
                f"the teacher's metadata {key} is nested too deeply. Make it a flat list of names"
            ) from None
        if len(names) == count and all(names):
            return tuple(names)
    return None


def _port(value: onnx.ValueInfoProto) -> Port:
    tensor = value.type.tensor_type
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None
        for dim in tensor.shape.dim
    )
    return Port(value.name, shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name)


def _tensors(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    return [*graph.initializer, *(item.t for item in attributes if item.HasField("t"))]


def _external_files(model: onnx.ModelProto, path: Path) -> list[Path]:
    entries = [entry for tensor in _tensors(model.graph) for entry in tensor.external_data]
    files = sorted({path.parent / entry.value for entry in entries if entry.key == "location"})
    for file in files:
        require(
            file.is_file(),
            f"{path.name} keeps its weights in {file.name}, which is missing. Copy both files",
        )
    require(
        sum(file.stat().st_size for file in files) <= MAX_ONNX_BYTES,
        f"the weights of {path.name} are larger than the {MAX_ONNX_BYTES:,} bytes allowed",
    )
    return files


def _free_reshapes(model: onnx.ModelProto) -> None:
    """Exporters write a batch of 1 into the shapes of Reshape nodes too."""
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    for node in graph.node:
        tensor = constants.get(node.input[1]) if node.op_type == "Reshape" else None
        if tensor is None or tensor.data_type != tensor.INT64:
            continue
        shape = onnx.numpy_helper.to_array(tensor).tolist()
        if shape[:1] == [1]:
            # To Reshape, 0 means the input's length and -1 whatever is left.
            shape[1 if shape[:2] == [1, 1] and len(shape) == 3 else 0] = 0 if -1 in shape else -1
            del node.attribute[:]
            node.input[1] = name = f"{node.output[0]}/batched_shape"
            graph.initializer.append(onnx.numpy_helper.from_array(np.array(shape, np.int64), name))
