"""What `rules()` prints."""

import pytest

from fuzzy_gym import FuzzyGymError
from fuzzy_gym.compression.readable import description, rule_table, rules_text
from fuzzy_gym.runtime.memory import Integral, Memory
from fuzzy_gym.runtime.numbers import Numbers
from fuzzy_gym.runtime.partitions import Whole
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.tables import Sloped
from tests.export.policies import TORQUE, box, make_integer, make_policy
from tests.runtime.test_students import network


def test_a_pi_controller_reads_as_one():
    table = Sloped(Numbers.of([[0]]), Numbers.of([[[-1.25, -0.0625]]]))
    memory = Memory(1, (Integral(0),), Numbers.of(16), setpoints=Numbers.of(3))
    policy = Policy(box(1), Whole(2), table, TORQUE, memory=memory).named(["speed"], ["torque"])
    lines = rules_text(policy).splitlines()
    assert lines[:2] == [
        "This is a PI controller, with gains per step:",
        "torque = -2.5 * speed - 0.125 * integral of speed",
    ]
    assert "the integral of speed gains speed - 3, and is held within +-16" in lines[-1]


def test_a_network_prints_every_weight_under_its_name():
    policy = network().named(["a", "b", "c"], ["force"])
    assert [line.split() for line in rules_text(policy).splitlines()[:-1]] == [
        ["constant", "a", "c"],
        ["unit", "1.1", "0", "1", "-1"],
        ["unit", "1.2", "1", "0", "2"],
        [],
        ["constant", "unit", "1.1", "unit", "1.2", "a", "c"],
        ["force", "1", "2", "3", "10", "-1"],
    ]
    assert rule_table(policy)["rows"][-1] == ["outputs", "1", "layer 1 and the 2 features", "int8"]


def test_separate_scores_name_their_values():
    text = rules_text(make_policy("pruned network").named(actions=["gear", "fixed", "fan"]))
    assert [line.split("  ")[0] for line in text.splitlines() if line.startswith("score")] == [
        "score of gear = 2",
        "score of gear = 3",
        "score of fan = 0",
    ]


def test_a_table_has_a_description_and_no_rules():
    assert description(make_integer("bins")) == "a table of 35 grid cells, in integers"
    with pytest.raises(FuzzyGymError, match="not a table"):
        rules_text(make_policy("bins"))
