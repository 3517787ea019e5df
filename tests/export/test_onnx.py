"""Exported ONNX models against Python: in onnxruntime, and in OpenCV and OpenVINO if installed."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

from fuzzy_gym import FuzzyGymError
from fuzzy_gym.export.onnx_model import FloatGraph, render_onnx
from fuzzy_gym.export.onnx_tensors import BASE, GraphBuilder, Int32
from fuzzy_gym.runtime.integer.converting import to_integer
from fuzzy_gym.runtime.policy import Policy
from tests.export.policies import (
    EVERY_TERM,
    MEMORIES,
    TWO_MOTORS,
    Maker,
    box,
    continuous,
    make_integer,
    make_policy,
    play,
    usual_states,
    worst_inputs,
)

KINDS = ["linear", "rules", "network", "pruned network", "gains", "pruned rules", *MEMORIES]


def in_onnxruntime(contents):
    session = onnxruntime.InferenceSession(contents)
    return lambda feed, names: session.run(names, feed)


def in_opencv(contents):
    net = pytest.importorskip("cv2").dnn.readNetFromONNX(np.frombuffer(contents, np.uint8))

    def run(feed, names):
        for name, values in feed.items():
            net.setInput(np.ascontiguousarray(values), name)
        return [np.array(output) for output in net.forward(names)]

    return run


def in_openvino(contents):
    core = pytest.importorskip("openvino").Core()
    model = core.compile_model(
        core.read_model(contents), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    return lambda feed, names: list(map(model(feed).__getitem__, names))


@pytest.fixture(params=[in_onnxruntime, in_opencv, in_openvino])
def runtime(request):
    return request.param


def play_model(runtime, policy, features, length=40):
    """As `play`, with the policy's model."""
    contents = render_onnx(policy)
    run, inputs = runtime(contents), onnx.load_from_string(contents).graph.input
    episodes, steps = features.reshape(-1, length, features.shape[-1]), []
    width = inputs[-1].type.tensor_type.shape.dim[1].dim_value
    state = np.zeros((len(episodes), width), np.float32)
    for rows in episodes.swapaxes(0, 1):
        if policy.memory:
            actions, state = run({"obs": rows, "state": state}, ["actions", "next_state"])
        else:
            (actions,) = run({"obs": rows}, ["actions"])
        steps.append(actions.reshape(len(rows), -1))
    return np.stack(steps, 1).reshape(len(features), -1)


@pytest.mark.parametrize("make", [make_policy, make_integer])
@pytest.mark.parametrize("kind", KINDS)
def test_a_model_plays_episodes_as_python_does(kind, make, runtime):
    policy = make(kind)
    features = usual_states(policy, seed=1)[0]
    features[-1] *= 1e6
    error = 0 if policy.is_integer else 1e-4
    for rows in (features, features[:40]):
        assert np.allclose(play_model(runtime, policy, rows), play(policy, rows), error, error)


@pytest.mark.parametrize("format", ["int8", "int16"])
@pytest.mark.parametrize("kind", ["rules", "pruned rules", "network with memory", "wide linear"])
def test_integers_give_pythons_bits_at_the_extremes(kind, format, runtime):
    policy, rng = make_integer(kind, format), np.random.default_rng(0)
    shape = (80, policy.observation_space.size)
    corners = rng.permutation(worst_inputs(policy, rng))[:80]
    counts = [corners, rng.integers(-32768, 32768, shape), rng.integers(-2, 2, shape) + 0.5]
    features = np.ldexp(np.concatenate(counts), policy.scales.inputs).astype(np.float32)
    features = np.concatenate([features, np.nextafter(features[-80:], 0)])
    assert np.array_equal(play_model(runtime, policy, features), play(policy, features))


@pytest.mark.parametrize("head", [TWO_MOTORS, continuous([1000, -7.3], [1001, -7.2])])
def test_offsets_and_an_integral_too_large_for_float32(head, runtime):
    maker, rng = Maker("float32"), np.random.default_rng(0)
    memory = EVERY_TERM.retuned({"limits": [1e9, 1e9], "setpoints": [-1e3, 30]})
    policy = Policy(box(3), maker.memberships(2, 8, 2), maker.sloped(2, 2, 8), head, None, memory)
    features = rng.normal([300, 0, -1], 1, (400, 3)).astype(np.float32)
    states = memory.replay(features, play(policy, features), np.arange(400) % 40, head)
    policy = to_integer(policy, states)
    state = policy.initial_state(1)
    for row in features[:200]:
        state = policy.step(row[None], state)[1]
    assert np.abs(state).max() > 2**24
    actions = play_model(runtime, policy, features, 200)
    assert np.array_equal(actions, play(policy, features, 200))


@pytest.mark.parametrize("make", [make_policy, make_integer])
@pytest.mark.parametrize("kind", KINDS)
def test_a_model_has_no_float64_and_no_empty_tensor(kind, make):
    """OpenCV and OpenVINO compute the first in float32, and do not load the second."""
    policy = make(kind)
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(render_onnx(policy)))
    graph = model.graph
    tensors = [value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)]
    types = {x.elem_type for x in tensors} | {x.data_type for x in graph.initializer}
    assert types <= {onnx.TensorProto.FLOAT, onnx.TensorProto.INT64}
    assert all(size.dim_param or size.dim_value for x in tensors for size in x.shape.dim)
    assert all(all(constant.dims) for constant in graph.initializer)
    assert [size.dim_value for size in graph.output[0].type.tensor_type.shape.dim[1:]] == list(
        policy.action_space.shape
    )


def computed(operation, *operands):
    """What a graph gives for `operation` on whole numbers (n, columns), as int64."""
    graph, feed, numbers = GraphBuilder(), {}, []
    for i, operand in enumerate(operands):
        feed[f"high{i}"], feed[f"low{i}"] = np.float32(np.divmod(operand, BASE))
        numbers.append(Int32(*(graph.input(name, operand.shape[1]) for name in list(feed)[-2:])))
    result = operation(*numbers)
    for name in ("high", "low"):
        graph.output(name, getattr(result, name), np.float32, (operands[0].shape[1],))
    opsets = [onnx.helper.make_opsetid("", 13)]
    model = onnx.helper.make_model(graph.build(), ir_version=7, opset_imports=opsets)
    high, low = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    return high.astype(np.int64) * BASE + low.astype(np.int64)


def test_int32_arithmetic_is_exact():
    rng, shape, amounts = np.random.default_rng(0), (2000, 32), np.arange(32)
    values = rng.integers(-(2**31) + 1, 2**31, shape) >> rng.integers(0, 20, shape)
    shares = rng.integers(0, 2**15 + 1, shape)
    assert np.array_equal(computed(lambda x: x >> amounts, values), values >> amounts)
    shared = computed(lambda x, y: x.mul_q15(y.to_float()), values, shares)
    assert np.array_equal(shared, values * shares >> 15)
    limits = 2 ** np.minimum(amounts, 30) - 1
    clipped = computed(lambda x: x.clip(-limits, limits), values)
    assert np.array_equal(clipped, values.clip(-limits, limits))

    # Quotients at a whole number, or a hair from one, are those that float32 gets wrong.
    wholes = np.abs(values) + 1
    parts = ((wholes * shares >> 15) + rng.integers(0, 2, shape)).clip(1, wholes)
    quotients = computed(lambda x, y: Int32.of(x.div_q15(y)), parts, wholes)
    assert np.array_equal(quotients, (parts << 15) // wholes)

    close = values[:, :1] // 2 + rng.integers(-300, 300, shape)
    assert np.array_equal(computed(lambda x: x - x.row_min(), close).T, close.T - close.min(1))
    ranks = computed(lambda x: Int32.of(x.ranks()), close)
    assert np.array_equal(ranks.argmax(1), close.argmax(1))


def test_the_names_travel_with_it():
    policy = make_policy("two gains").named(["tilt, rad", "θ"], ["left", "right"])
    metadata = onnxruntime.InferenceSession(render_onnx(policy)).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["observation_names"]) == ["tilt, rad", "θ"]
    assert json.loads(metadata["action_names"]) == ["left", "right"]


def test_a_table_and_a_wrong_graph_are_refused(monkeypatch):
    with pytest.raises(FuzzyGymError, match="export this one as C"):
        render_onnx(make_policy("nearest few"))
    monkeypatch.setattr(FloatGraph, "encode", lambda _, features: features * 1.1)
    with pytest.raises(FuzzyGymError, match="disagrees"):
        render_onnx(make_policy("network"))
