"""Integer policies against hand calculations, and against the floats that they came from."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces

from fuzzy_gym import FuzzyGymError, load_policy
from fuzzy_gym.runtime import fixed_point
from fuzzy_gym.runtime.archive import write_archive
from fuzzy_gym.runtime.fixed_point import Scales
from fuzzy_gym.runtime.heads import Continuous
from fuzzy_gym.runtime.integer.converting import to_integer
from fuzzy_gym.runtime.numbers import Numbers
from fuzzy_gym.runtime.partitions import Lattice, Whole
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.tables import Dense, Sloped
from fuzzy_gym.simulation.environment.spaces import from_gymnasium
from tests.export.policies import (
    INTEGER_KINDS,
    TORQUE,
    box,
    continuous,
    make_integer,
    make_policy,
    play,
    scores,
    usual_states,
)

FREE = continuous([-np.inf], [np.inf])


def linear(gains, constant=0.0, head=FREE, format="float32"):
    table = Sloped(Numbers.of([[constant]]), Numbers.of([[gains]], format))
    return Policy(box(len(gains)), Whole(len(gains)), table, head)


def test_the_arithmetic_is_what_a_hand_calculation_gives():
    slopes = Numbers.on_grid([[[0.75, -20]]], "int8", [-2, 1])  # codes 3 and -10
    scales = Scales(np.int32([-4, -6]), np.int32([-3]))
    policy = Policy(box(2), Whole(2), Sloped(Numbers.of([[1.0]]), slopes), FREE, scales=scales)
    # Inputs 17 (16.5, away from 0) and -19. Products count in 2^-5, so the first is halved: 8.
    # (3 * 8 + 190) >> 2 is 53, the bias is 8, and the action counts in eighths.
    assert policy.predict([1.03125, -0.3])[0] == 61 / 8
    assert policy.predict([1e9, 0])[0] == ((3 * (32767 >> 1) >> 2) + 8) / 8
    assert policy.predict([0, -1e9])[0] == 32767 / 8
    assert policy.saturated(np.array([[2047.0, 0], [2048, -512]])).tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize("format", ["int8", "int4", "float8", "float32"])
@pytest.mark.parametrize("kind", INTEGER_KINDS)
def test_it_acts_nearly_as_its_floats_do(kind, format):
    policy, fixed = make_policy(kind, format), make_integer(kind, format)
    features = usual_states(policy, seed=1)[0]
    assert not fixed.saturated(features).any() or kind == "states"
    actions = play(fixed, features)
    # Against the same weights, only the 16-bit signals differ.
    for reference, error, share in ((fixed.as_float(), 0.01, 0.97), (policy, 0.06, 0.9)):
        expected = play(reference, features)
        close = np.abs(actions - expected) <= error * np.maximum(expected.std(axis=0), 0.5) * 2
        assert close.all(axis=1).mean() >= share


@pytest.mark.parametrize("format", ["int8", "int5", "int2"])
def test_whole_weights_are_kept_and_the_scales_cost_little(format):
    policy, fixed = make_policy("network", format), make_integer("network", format)
    for name in ("weights_1", "slopes"):
        assert np.array_equal(fixed.tunable()[name].values, policy.tunable()[name].values)
    assert fixed.nbytes <= policy.nbytes + 2 * 22 + 6 + 2
    packed = (24 * 22 + 6 * 46) * int(format[3:]) / 8
    assert policy.nbytes == np.ceil(packed) + (22 + 24) + (46 + 6) + 2 * (24 + 6)


@pytest.mark.parametrize("kind", INTEGER_KINDS)
def test_it_survives_a_file_a_pickle_and_retuning(kind, tmp_path):
    fixed, rng = make_integer(kind), np.random.default_rng(0)
    features = usual_states(fixed, 80)[0]
    write_archive(tmp_path / "p.zip", {"policy": fixed.to_tree()})
    unmoved = fixed.retuned({name: array.values for name, array in fixed.tunable().items()})
    for copy in (load_policy(tmp_path / "p.zip"), pickle.loads(pickle.dumps(fixed)), unmoved):
        assert np.array_equal(play(copy, features), play(fixed, features))
    moved = fixed.retuned(
        {k: rng.normal(0, 9, array.shape) for k, array in fixed.tunable().items()}
    )
    assert moved.is_integer
    assert moved.nbytes == fixed.nbytes
    assert not np.array_equal(play(moved, features), play(fixed, features)) or kind == "no rows"


def test_features_in_any_units_keep_their_precision():
    rng = np.random.default_rng(0)
    states = rng.normal([101_325, 0, 0, 0, 7], [20, 1e-6, 1e4, 0, 0], (500, 5)).astype(np.float32)
    policy = linear([0.05, 1e6, 1e-4, 3, 1], -0.05 * 101_325 - 7)
    fixed = to_integer(policy, states)
    assert np.abs(fixed.act(states) - policy.act(states)).max() < 0.04
    low, high = fixed.scales.ranges
    assert np.all(low <= states.mean(axis=0) - 8 * states.std(axis=0))
    assert np.all(high >= states.mean(axis=0) + 8 * states.std(axis=0))


def test_twelve_bits_are_closer_than_eight():
    policy = make_policy("rules")
    states = usual_states(policy)[0]
    errors = [to_integer(policy, states, b).act(states) - policy.act(states) for b in (8, 12)]
    assert np.abs(errors[1]).mean() < np.abs(errors[0]).mean() / 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("low", "high"), [(-0.4, 0.4), (0.1, 0.7), (1000, 1001), (-3, 0), (2, 2)])
def test_actions_reach_their_bounds_and_stay_inside(low, high, dtype):
    space = spaces.Box(dtype(low), dtype(high), (1,), dtype)
    states = np.linspace(-2, 2, 99)[:, None]
    actions = to_integer(linear([1.0], head=Continuous(from_gymnasium(space))), states).act(states)
    assert all(action in space for action in actions)
    assert np.allclose(actions[[0, -1], 0], [low, high], rtol=0, atol=2e-4 * (high - low))


def test_states_far_from_zero_find_their_rows():
    space = from_gymnasium(spaces.Discrete(3, start=100_000))
    policy = Policy(space, Lattice((3,), (100_000,)), Dense(Numbers.of(np.eye(3))), scores(3))
    fixed = to_integer(policy, np.array([[100_000.0]]))
    assert fixed.predict([0, 100_001, 100_002, 10**7])[0].tolist() == [0, 1, 2, 2]


def test_the_bounds_are_reached_and_an_overflow_is_refused(monkeypatch):
    fixed = to_integer(linear([127.0] * 1000, format="int8"), np.ones((1, 1000)))
    affine = fixed.program.reader.affine
    assert (
        -affine.input_shifts.apply(np.full(1000, -32768.0)).sum() * 127 == next(affine.bounds())[1]
    )
    monkeypatch.setattr(fixed_point, "MAX_SUM", 2**33)
    with pytest.raises(FuzzyGymError, match="overflow an int32"):
        replace(fixed)


@pytest.mark.parametrize(
    ("policy", "states", "cause"),
    [
        (make_policy("dct"), np.zeros((2, 4)), "only rules, networks and plain tables"),
        (make_policy("deepest stack"), np.zeros((2, 32)), "fuzzifier"),
        (linear([1.0], head=TORQUE), np.zeros((2, 3)), r"shape \(n, 1\)"),
        (linear([1.0], head=TORQUE), [[np.nan]], "finite"),
    ],
)
def test_what_cannot_be_converted_is_refused(policy, states, cause):
    with pytest.raises(FuzzyGymError, match=cause):
        to_integer(policy, states)
