"""Networks, unbounded actions, separate scores and names, against hand calculations."""

import pickle

import numpy as np
import pytest
from gymnasium import spaces

from fuzzy_gym import FuzzyGymError, load_policy
from fuzzy_gym.runtime.archive import write_archive
from fuzzy_gym.runtime.heads import Continuous, Scores, SeparateScores, student_head
from fuzzy_gym.runtime.layers import Layers
from fuzzy_gym.runtime.numbers import Numbers
from fuzzy_gym.runtime.partitions import Whole
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.tables import Sloped
from fuzzy_gym.simulation.environment.spaces import from_gymnasium


def box(low, high):
    return from_gymnasium(spaces.Box(np.float32(low), np.float32(high)))


def network():
    """1 + 2 relu(a - c) + 3 relu(2 c + 1) + 10 a - c, with b unread."""
    weights, biases = Numbers.of([[1, -1], [0, 2]], "int8"), Numbers.of([0, 1], "float16")
    layers = Layers(3, (weights,), (biases,), bypass=True, inputs=Numbers.indices([0, 2]))
    table = Sloped(Numbers.of([[1]], "float16"), Numbers.of([[[2, 3, 10, -1]]], "int8"))
    head = student_head(box([-np.inf], [np.inf]))
    return Policy(box([-9] * 3, [9] * 3), Whole(4), table, head, layers)


def test_a_network_computes_what_its_numbers_say(tmp_path):
    policy = network().named(["a", "b */", "c"], ["force"])
    write_archive(tmp_path / "p.zip", {"policy": policy.to_tree()})
    for copy in (policy, load_policy(tmp_path / "p.zip"), pickle.loads(pickle.dumps(policy))):
        assert copy.predict([[1, 7, -2], [0, 7, 1]])[0].tolist() == [[19], [9]]
        assert copy.predict([1, 7, -2])[0].tolist() == [19]
        assert copy.observation_space.names() == ["a", "b */", "c"]
        assert copy.action_space.names("action") == ["force"]
    assert policy.nbytes == (4 + 2) + 4 + 2 + 2 + (4 + 4)


def test_retuning_keeps_each_format():
    policy = network()
    assert list(policy.tunable()) == ["weights_1", "biases_1", "values", "slopes"]
    moved = policy.retuned({"biases_1": [1.0001, 1], "values": [[0]]})
    assert moved.predict([1, 7, -2])[0].tolist() == [20]
    assert moved.nbytes == policy.nbytes


@pytest.mark.parametrize("names", [["a"], "abc", [1, 2, 3]])
def test_wrong_names_are_refused(names):
    with pytest.raises(FuzzyGymError, match="names"):
        network().named(names)


def test_only_finite_bounds_clip_and_cost_bytes():
    head = student_head(box([0, -np.inf, -3e38], [np.inf, 2, 3e38]))
    assert head.act(np.array([[-5.0, 5, 7], [5, -5, -7]])).tolist() == [[0, 2, 7], [5, -5, -7]]
    assert sum(numbers.nbytes for numbers in head.constants().values()) == 2
    assert np.isfinite(head.act(np.array([1e300, -1e300, 1e300]))).all()


def test_bounds_scale_the_outputs_only_where_they_tell_the_actions_size():
    assert student_head(box([0], [10])).act(np.array([0.5])) == 7.5
    assert student_head(box([0], [1e6])).act(np.array([0.5])) == 0.5
    assert student_head(box([0], [100]), np.array([[0.0], [1]])).act(np.array([0.5])) == 0.5
    assert isinstance(student_head(box([0], [1])), Continuous)


def test_each_dimension_chooses_alone():
    head = student_head(from_gymnasium(spaces.MultiDiscrete([3, 1, 2], start=[1, 5, 0])))
    assert isinstance(head, SeparateScores)
    outputs = np.array([[1.0, 2, -1], [-1, 0, 3]])
    assert head.act(outputs).tolist() == [[3, 5, 0], [1, 5, 1]]
    assert head.act(outputs, [0, 1, 0, 1, 0, 1]).tolist() == [[2, 5, 1], [2, 5, 1]]
    with pytest.raises(FuzzyGymError, match="allows no action"):
        head.act(outputs, [1, 1, 1, 1, 0, 0])
    assert student_head(from_gymnasium(spaces.MultiBinary(13))).n_outputs == 13
    assert isinstance(student_head(from_gymnasium(spaces.Discrete(3))), Scores)
