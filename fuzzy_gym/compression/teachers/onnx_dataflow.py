"""The `Dataflow` of an ONNX model."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import onnx
import onnx.inliner

from fuzzy_gym.compression.teachers.dataflow import RANDOM, Dataflow, Source

# Runs a model, and gives its outputs in order.
Evaluate = Callable[[onnx.ModelProto], Sequence[np.ndarray]]

_RANDOM = re.compile(r"Random\w+|Multinomial|Bernoulli")
_SHAPE_ONLY = re.compile(r"Shape|Size|\w+Like(?<!CastLike)")
# Where each recurrent operator takes its initial states.
_STATE_POSITIONS = {"RNN": (5,), "GRU": (5,), "LSTM": (5, 6)}
# PyTorch's exporter notes on each node the modules that it came from, outermost first.
_RECURRENT_MODULE = re.compile(r"(.*): torch\.nn\.modules\.rnn\.RNN/")


def trace(model: onnx.ModelProto, inputs: Iterable[str], evaluate: Evaluate) -> Dataflow:
    """`model` is changed. It is run only if it has recurrent layers, to count their steps."""
    model = onnx.inliner.inline_local_functions(model) if model.functions else model
    flow = Dataflow()
    for name in inputs:
        flow.connect((), [name], Source("input", name))
    modules = _unrolled_modules(model.graph)
    sequences = [node.input[0] for node in model.graph.node if node.op_type in _STATE_POSITIONS]
    entering = {layer: _entering(nodes) for layer, nodes in modules.items()}
    measured = {*sequences, *(value for values in entering.values() for value in values)}
    shapes = _shapes(model, sorted(measured), evaluate)
    for layer, nodes in modules.items():
        flow.connect((), [node.output[0] for node in nodes], Source("layer", layer))
    _follow(model.graph, flow, shapes)
    for layer, values in entering.items():
        # The sequence enters first. Whatever else comes from an input is a state.
        if fed := [value for value in values if flow.inputs([value])]:
            steps = int(np.prod(shapes[fed[0]][:-1]))
            flow.add_recurrence(layer, values, [*fed[1:]] or [""], steps)
    return flow


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _follow(graph: onnx.GraphProto, flow: Dataflow, shapes: dict[str, tuple[int, ...]]) -> None:
    for weight in graph.initializer:
        flow.add_weight(weight.name, weight.name)
    for node in graph.node:
        kind, added = node.op_type, []
        operands = [] if _SHAPE_ONLY.fullmatch(kind) else list(node.input)
        for body in subgraphs(node):
            flow.connect(operands, [value.name for value in body.input])
            _follow(body, flow, shapes)
            operands += [value.name for value in body.output]
        if _RANDOM.fullmatch(kind) or (kind == "Dropout" and len(operands) == 3):
            added.append(RANDOM)
        elif kind in ("Gemm", "MatMul"):
            flow.add_product(*operands[:2])
        elif kind in _STATE_POSITIONS:
            layer, given = "/".join(node.output), dict(enumerate(operands))
            time_axis = sum(option.i for option in node.attribute if option.name == "layout")
            steps = shapes.get(operands[0], (1, 1))[time_axis]
            states = [given.get(position, "") for position in _STATE_POSITIONS[kind]]
            flow.add_recurrence(layer, operands[1:3], [*states], steps)
            added.append(Source("layer", layer))
        flow.connect(operands, filter(None, node.output), *added)


def _unrolled_modules(graph: onnx.GraphProto) -> dict[str, list[onnx.NodeProto]]:
    """The nodes of each `torch.nn.RNN`, which is written as products with unnamed weights."""
    modules = defaultdict(list)
    for node in graph.node:
        for entry in node.metadata_props:
            if entry.key == "namespace" and (match := _RECURRENT_MODULE.match(entry.value)):
                modules[match[1]].append(node)
    return modules


def _entering(nodes: Sequence[onnx.NodeProto]) -> list[str]:
    """The values that `nodes` read from elsewhere, in order."""
    made = {"", *(value for node in nodes for value in node.output)}
    return list(dict.fromkeys(value for node in nodes for value in node.input if value not in made))


def _shapes(
    model: onnx.ModelProto, values: Sequence[str], evaluate: Evaluate
) -> dict[str, tuple[int, ...]]:
    if not values:
        return {}
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=value) for value in values)
    return {value: array.shape for value, array in zip(values, evaluate(model), strict=True)}
