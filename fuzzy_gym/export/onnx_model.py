"""Linear policies, rules and networks as ONNX models.

Every model computes in float32, and that of an integer policy still gives Python's bits.
"""

import json
from collections.abc import Sequence

import numpy as np

from fuzzy_gym.export.header import as_features
from fuzzy_gym.export.rounding import judge_actions
from fuzzy_gym.export.vectors import invent_features
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.partitions import Memberships
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.tables import Sloped

try:
    import onnx
    import onnxruntime
    from onnx import helper

    from fuzzy_gym.export.graphs.floats import FloatGraph
    from fuzzy_gym.export.graphs.integers import IntegerGraph
except ImportError as error:
    raise FuzzyGymError("writing ONNX needs the extra: pip install 'fuzzy-gym[onnx]'") from error

_OPSET, _IR_VERSION = 13, 7  # old enough for vendors' tools
_CHECKED = 512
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
        model, {f"{side}_names": json.dumps(own) for side, own in names.items() if own}
    )
    onnx.checker.check_model(model, full_check=True)
    contents: bytes = model.SerializeToString()
    if observations is None:
        observations = invent_features(policy, _CHECKED)
    _require_agreement(contents, graph, as_features(policy, observations))
    return contents


def _require_agreement(contents: bytes, graph: FloatGraph, features: np.ndarray) -> None:
    session = onnxruntime.InferenceSession(contents)
    for batch in np.array_split(features, -(-len(features) // _BATCH)):
        require(
            _agrees(session, graph.policy, graph.extra_columns, batch),
            "onnxruntime disagrees with Python on this policy, so nothing was written",
        )


def _agrees(
    session: onnxruntime.InferenceSession, policy: Policy, extra_columns: int, features: np.ndarray
) -> bool:
    """With memory, over three steps, each from the state that the model itself had reached."""
    memory, state = policy.memory, policy.initial_state(len(features))
    stored = np.zeros((len(features), extra_columns + state.shape[1]), np.float32)
    for _ in range(3 if memory else 1):
        actions, *after = session.run(
            None, {"obs": features} | ({"state": stored} if memory else {})
        )
        expected, next_state = policy.step(features, state)
        if policy.is_integer:
            right = actions == expected.astype(actions.dtype)
        else:
            inputs = memory.advance(features, state)[0] if memory else features
            right = judge_actions(policy.core, inputs, actions.reshape(len(features), -1))[0]
        if memory:
            (stored,) = after
            state = stored[:, extra_columns:].astype(np.float64)
            state[:, :extra_columns] += stored[:, :extra_columns]
        error = 0 if policy.is_integer else 1e-3 * np.abs(next_state).max(axis=0)
        if not (right.all() and np.all(np.abs(state - next_state) <= error)):
            return False
        features = 0.9 * features + 0.1 * np.roll(features, 1, 0)
    return True
