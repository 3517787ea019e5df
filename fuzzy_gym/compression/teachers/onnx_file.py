"""An ONNX file as a teacher, run by onnxruntime."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from fuzzy_gym.compression.teachers import exported
from fuzzy_gym.compression.teachers.base import Teacher
from fuzzy_gym.compression.teachers.damage import reading
from fuzzy_gym.compression.teachers.found import Found, Setting
from fuzzy_gym.compression.teachers.graphs import Graph, Port
from fuzzy_gym.compression.teachers.records import Provenance
from fuzzy_gym.runtime.errors import FuzzyGymError, require

try:
    import onnx
    import onnxruntime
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
        graph = OnnxGraph.of(model)
        graph.session  # noqa: B018  (a model that cannot run is reported here)
    provenance = Provenance.of_file(path, *apart)
    return Found("ONNX", provenance, partial(_build, graph, model, path), options=exported.OPTIONS)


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
        inputs = [_port(own) for own in model.graph.input if own.name not in weights]
        numbers = sum(math.prod(own.dims) for own in _tensors(model) if own.data_type != own.INT64)
        outputs = [own.name for own in model.graph.output]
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

    def ends_in_tanh(self, output: str, feeds: Sequence[np.ndarray]) -> bool:
        for node in reversed(onnx.load_from_string(self.content).graph.node):
            if output in node.output:
                if node.op_type not in _RESHAPING:
                    return node.op_type == "Tanh"
                output = node.input[0]
        return False

    def batched(self, axes: Sequence[int | None]) -> Iterator[Graph]:
        model = onnx.load_from_string(self.content)
        declared = {own.name: own.type.tensor_type.shape for own in model.graph.input}
        for port, axis in zip(self.inputs, axes, strict=True):
            if axis is not None:
                declared[port.name].dim[axis].dim_param = "batch"
        del model.graph.value_info[:]
        for output in model.graph.output:
            output.type.tensor_type.ClearField("shape")
        yield OnnxGraph.of(model)
        _free_reshapes(model)
        yield OnnxGraph.of(model)


def _build(graph: OnnxGraph, model: onnx.ModelProto, path: Path, setting: Setting) -> Teacher:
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
    for text in (metadata[key] for key in keys if key in metadata):
        names = [name.strip(" []'\"") for name in text.split(",")]
        with suppress(TypeError, ValueError):
            names = [str(name) for name in json.loads(text)]
        if len(names) == count and all(names):
            return tuple(names)
    return None


def _port(value: onnx.ValueInfoProto) -> Port:
    tensor = value.type.tensor_type
    shape = tuple(own.dim_value if own.dim_value > 0 else None for own in tensor.shape.dim)
    return Port(value.name, shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name)


def _tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    held = [own.t for node in model.graph.node for own in node.attribute if own.HasField("t")]
    return [*model.graph.initializer, *held]


def _external_files(model: onnx.ModelProto, path: Path) -> list[Path]:
    entries = [entry for tensor in _tensors(model) for entry in tensor.external_data]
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
