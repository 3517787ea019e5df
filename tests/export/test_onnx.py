"""Exported ONNX models in onnxruntime, against Python."""

import json

import numpy as np
import onnxruntime
import pytest

from fuzzy_gym import FuzzyGymError
from fuzzy_gym.export import onnx_model
from fuzzy_gym.export.onnx_model import render_onnx
from tests.export.policies import MEMORIES, make_integer, make_policy, play, usual_states

KINDS = ["linear", "rules", "network", "pruned network", "gains", "pruned rules", *MEMORIES]


@pytest.mark.parametrize("make", [make_policy, make_integer])
@pytest.mark.parametrize("kind", KINDS)
def test_onnxruntime_plays_episodes_as_python_does(kind, make):
    policy = make(kind)
    features = usual_states(policy, seed=1)[0]
    features[-1] *= 1e6
    session = onnxruntime.InferenceSession(render_onnx(policy))
    state = policy.initial_state(10).astype(float if policy.is_integer else np.float32)
    steps = []
    for rows in features.reshape(10, 40, -1).swapaxes(0, 1):
        feed = {"obs": rows, "state": state} if policy.memory else {"obs": rows}
        actions, *after = session.run(None, feed)
        assert actions.shape == (10, *policy.action_space.shape)
        state = [state, *after][-1]
        steps.append(actions)
    error = 0 if policy.is_integer else 1e-4
    assert np.allclose(np.stack(steps, 1).reshape(400, -1), play(policy, features), error, error)


def test_the_names_travel_with_it():
    policy = make_policy("two gains").named(["tilt, rad", "θ"], ["left", "right"])
    metadata = onnxruntime.InferenceSession(render_onnx(policy)).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["observation_names"]) == ["tilt, rad", "θ"]
    assert json.loads(metadata["action_names"]) == ["left", "right"]


def test_a_table_and_a_wrong_graph_are_refused(monkeypatch):
    with pytest.raises(FuzzyGymError, match="export this one as C"):
        render_onnx(make_policy("nearest few"))
    monkeypatch.setattr(onnx_model._Graph, "encode", lambda graph, x: graph.op("Mul", x, 1.1))
    with pytest.raises(FuzzyGymError, match="disagrees"):
        render_onnx(make_policy("network"))
