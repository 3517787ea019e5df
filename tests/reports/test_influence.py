"""Which inputs matter, against effects that are known in closed form."""

import gymnasium as gym
import numpy as np
import pytest

from fuzzy_gym.compression.reporter import student_states
from fuzzy_gym.reports.influence import Influence
from fuzzy_gym.runtime.integer.converting import to_integer
from fuzzy_gym.runtime.layers import Layers
from fuzzy_gym.runtime.memory import Change, Memory
from fuzzy_gym.runtime.numbers import Numbers
from fuzzy_gym.runtime.partitions import Whole
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.tables import Sloped
from fuzzy_gym.simulation.task import Task
from tests.export.policies import box, continuous, scores
from tests.reports.tanks import ID

STATES = np.random.default_rng(0).normal(size=(5000, 4)) * [1, 100, 1, 0]


def linear(gains, head=None, reads=None):
    outputs, size = np.shape(gains)
    table = Sloped(Numbers.of(np.zeros((1, outputs))), Numbers.of([gains]))
    head = head or continuous([-np.inf] * outputs, [np.inf] * outputs)
    layers = reads and Layers(4, (), (), True, Numbers.indices(reads))
    return Policy(box(4), Whole(size), table, head, layers)


@pytest.mark.parametrize("integer", [False, True])
def test_an_effect_is_gain_times_spread_whatever_the_units(integer):
    policy = linear([[3, 0.04, 0, 9]])
    found = Influence.of(to_integer(policy, STATES) if integer else policy, STATES)
    assert found.effects == pytest.approx([3 / 5, 4 / 5, 0, 0], abs=0.05)
    assert found.varied.tolist() == [True, True, True, False]
    assert found.top_features(1) == [1]


def test_a_small_action_counts_as_much_as_a_large_one():
    found = Influence.of(linear([[1000, 0, 0, 0], [0, 0, 0.001, 0], [0, 0, 0, 0]]), STATES)
    assert found.effects == pytest.approx([0.5, 0, 0.5, 0])


def test_a_choice_between_two_equal_inputs_changes_a_third_of_the_time():
    # Two normals with correlation 1/2 differ in sign with probability arccos(1/2) / pi.
    found = Influence.of(linear([[1, 0, 1, 0]], scores(2, first_is_zero=True)), STATES)
    assert found.effects == pytest.approx([1 / 3, 0, 1 / 3, 0], abs=0.04)


def test_a_feature_that_is_only_remembered_is_read_and_leads():
    memory = Memory(3, (Change(2),))
    policy = linear([[0.1, 1]], reads=[0, 3]).with_memory(memory, box(3))
    found = Influence.of(policy, STATES[:, [0, 1, 2, 1]])
    assert found.read.tolist() == [True, False, True, True]
    assert found.effects == pytest.approx([0, 0, 0, 1], abs=0.01)
    assert found.top_features(1) == [2]


def test_the_sampled_states_of_a_student_hold_what_it_remembered():
    policy = linear([[-1, 0, 0, 0.5]], continuous([-1], [1]))
    policy = policy.with_memory(Memory(3, (Change(0),)), box(3))
    with Task(lambda: gym.make(ID, size=3)) as task:
        states = student_states(policy, task.play(policy, [0, 1], record=True))
    levels = states["student"][:, 0].reshape(2, 12)
    changes = np.diff(levels, prepend=levels[:, :1]).ravel()
    assert states["remembered"] == pytest.approx(np.c_[states["student"], changes], abs=1e-6)
