"""Under -ffast-math a compiler may reorder sums, and assume that nothing is NaN or infinite."""

import subprocess

import numpy as np
import pytest

from fuzzy_gym.export import render_header
from fuzzy_gym.export.host import compare, run_driver
from fuzzy_gym.export.reference import synthetic_features
from fuzzy_gym.runtime import partitions, tables
from fuzzy_gym.runtime.memory import Integral, Memory
from fuzzy_gym.runtime.numbers import Numbers
from fuzzy_gym.runtime.policy import Policy
from tests.export.policies import (
    EVERY_KIND,
    INTEGER_KINDS,
    box,
    build,
    continuous,
    hard_inputs,
    installed,
    make_integer,
    make_policy,
)

pytestmark = pytest.mark.parametrize(
    "compiler", ["gcc -O3 -ffast-math -march=native", "clang-19 -O2 -ffast-math -march=native"]
)

QUICK = ["rules", "linear with memory", "network"]
CASES = [
    pytest.param(make, kind, marks=() if kind in QUICK else pytest.mark.slow)
    for make, kinds in [(make_policy, EVERY_KIND), (make_integer, INTEGER_KINDS)]
    for kind in kinds
]
UNBOUNDED = continuous([-np.inf], [np.inf])

# A float that a function returns is one that the compiler may take for finite.
SENSOR_LOOP = """
volatile uint32_t wire;
__attribute__((noinline)) float read_sensor(void)
{
    const uint32_t bits = wire;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}
__attribute__((noinline, flatten)) int control(policy_action_t *action)
{
    const float observation[POLICY_OBS_DIM] = {0.5f, read_sensor()};
    return policy_act(observation, action);
}
int main(void)
{
    const uint32_t readings[] = {0x7fc00000u, 0xffc00001u, 0x7f800000u, 0xff800000u, 0x3f800000u};
    policy_action_t action[POLICY_ACTION_DIM];
    for (int i = 0; i < 5; i++) {
        wire = readings[i];
        putchar('0' + control(action));
    }
}
"""


@pytest.mark.parametrize(("make", "kind"), CASES)
def test_c_still_acts_as_python_does(make, kind, compiler, tmp_path):
    policy = make(kind)
    program = build(policy, tmp_path, compiler=compiler)
    assert subprocess.check_output([program, "self-test"]).strip() == b"0"
    usual = synthetic_features(policy, 200)
    features = np.concatenate([usual, hard_inputs(policy, usual, np.random.default_rng(1))])
    assert compare(policy, features, run_driver(program, policy, features))["mismatches"] == 0
    usual[[0, 1, 2], [0, -1, 0]] = np.nan, np.inf, -np.inf
    assert run_driver(program, policy, usual[:4])["status"].tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize("make", [make_policy, make_integer])
def test_a_nan_is_refused_when_the_policy_is_inlined_beside_its_sensor(make, compiler, tmp_path):
    source = tmp_path / "main.c"
    source.write_text(f"#include <stdio.h>\n{render_header(make('two gains'))}{SENSOR_LOOP}")
    subprocess.run([*installed(compiler), source, "-o", tmp_path / "main"], check=True)
    assert subprocess.check_output([tmp_path / "main"]) == b"11110"


def linear(gains, memory=None):
    table = tables.Sloped(Numbers.of([[0]]), Numbers.of([[gains]]))
    size = memory.n_features if memory else len(gains)
    return Policy(box(size), partitions.Whole(len(gains)), table, UNBOUNDED, None, memory)


def test_an_integral_keeps_small_errors_between_large_inputs(compiler, tmp_path):
    memory = Memory(2, (Integral(0, minus=1),), Numbers.of([9]), setpoints=Numbers.of([-0.125]))
    policy = linear([0, 0, 1], memory)
    program = build(policy, tmp_path, compiler=compiler)
    actions = run_driver(program, policy, np.full((3, 2), 1e8))["action"]
    assert actions[:, 0].tolist() == [0.125, 0.25, 0.375]


def test_an_action_that_overflows_stays_finite(compiler, tmp_path):
    policy = linear([1e30])
    program = build(policy, tmp_path, compiler=compiler)
    actions = run_driver(program, policy, np.array([[1e12], [-1e12]]))["action"]
    assert actions[:, 0].tolist() == pytest.approx([3.4028e38, -3.4028e38], rel=1e-4)
