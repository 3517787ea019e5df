"""An integer policy's C gives Python's bits for every input, and nothing in it overflows."""

import itertools
import subprocess

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fuzzy_gym.export.host import compare, run_driver
from fuzzy_gym.runtime.integer.converting import to_integer
from fuzzy_gym.runtime.policy import Policy
from tests.export.policies import (
    EVERY_TERM,
    INTEGER_KINDS,
    TWO_MOTORS,
    Maker,
    box,
    build,
    make_integer,
    needs_gcc,
    random_masks,
    usual_states,
    worst_inputs,
)

pytestmark = needs_gcc

UBSAN = ["-fsanitize=undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
FORMATS = ["int8", "float8", "int4", "int12", "int5"]
QUICK = [*zip(INTEGER_KINDS, itertools.cycle(FORMATS)), ("odd network", "int4")]
CASES = [
    pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)
    for case in dict.fromkeys([*QUICK, *itertools.product(INTEGER_KINDS, ["int8", "int4"])])
]


def assert_same_bits(program, policy, inputs, masks=None):
    replies = run_driver(program, policy, inputs, masks)
    assert compare(policy, inputs, replies, masks)["mismatches"] == 0


@pytest.mark.parametrize(("kind", "format"), CASES)
def test_the_bits_are_the_same_for_any_input(kind, format, tmp_path):
    policy, rng = make_integer(kind, format), np.random.default_rng(0)
    program, size = build(policy, tmp_path, *UBSAN), policy.observation_space.size
    assert subprocess.check_output([program, "self-test"]).strip() == b"0"
    usual = usual_states(policy)[0]
    halves = np.ldexp(rng.integers(-9, 9, (50, size)) + 0.5, policy.scales.inputs).astype("f4")
    for inputs in (usual, halves, np.nextafter(halves, 0), worst_inputs(policy, rng)):
        assert_same_bits(program, policy, inputs)
    if policy.head.chooses:
        masks = random_masks(policy, len(usual), rng)
        assert_same_bits(program, policy, usual, masks)
        assert_same_bits(program, policy, policy.scales.encode(usual).astype(np.int16), masks)

    floats = st.floats(width=32, allow_nan=False, allow_infinity=False)

    @settings(max_examples=8, deadline=None, suppress_health_check=list(HealthCheck))
    @given(arrays(np.int16, (12, size)), arrays(np.float32, (12, size), elements=floats))
    def any_input(integers, reals):
        assert_same_bits(program, policy, integers)
        assert_same_bits(program, policy, reals)

    any_input()


@pytest.mark.parametrize("kind", ["wide linear", "376 features", "network with memory"])
def test_the_largest_weights_cannot_overflow(kind, tmp_path):
    policy, rng = make_integer(kind), np.random.default_rng(0)
    policy = policy.retuned(
        {k: np.full(array.shape, -1e30) for k, array in policy.tunable().items()}
    )
    assert_same_bits(build(policy, tmp_path, *UBSAN), policy, worst_inputs(policy, rng))


def test_offsets_and_a_vast_integral(tmp_path):
    maker, rng = Maker("float32"), np.random.default_rng(0)
    memory = EVERY_TERM.retuned({"limits": [1e9, 1e9], "setpoints": [-1e9, 300]})
    policy = Policy(
        box(3), maker.memberships(2, 8, 2), maker.sloped(2, 2, 8), TWO_MOTORS, None, memory
    )
    features = rng.normal([300, 0, -1e4], 1, (400, 3)).astype(np.float32)
    states = memory.replay(features, np.zeros((400, 2)), np.arange(400) % 40, TWO_MOTORS)
    policy = to_integer(policy, states)
    assert policy.scales.offsets is not None
    program = build(policy, tmp_path, *UBSAN)
    for inputs in (features, worst_inputs(policy, rng)):
        assert_same_bits(program, policy, inputs)


@pytest.mark.parametrize("integer", [False, True])
def test_a_refused_input_leaves_the_state_as_it_was(integer, tmp_path):
    policy = make_integer("network with memory")
    policy = policy if integer else policy.as_float()
    features, masks = usual_states(policy)[0][:5].copy(), np.ones((5, 6), bool)
    features[2, 1], masks[3, 4:] = np.nan, False
    replies = run_driver(build(policy, tmp_path), policy, features, masks)
    assert replies["status"].tolist() == [0, 0, 1, 2, 0]
    assert replies["state"][1] == replies["state"][2] == replies["state"][3] != replies["state"][4]
