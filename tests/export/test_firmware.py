"""The example firmware, on emulated Cortex-M0 and M4 boards and an emulated Arduino Uno."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from fuzzy_gym import load_policy
from fuzzy_gym.export import header, render_header
from fuzzy_gym.export.reference import Vector
from fuzzy_gym.runtime.archive import read_archive
from fuzzy_gym.runtime.integer.converting import to_integer
from tests.export.policies import (
    EVERY_KIND,
    INTEGER_KINDS,
    KINDS,
    MEMORIES,
    make_integer,
    make_policy,
    usual_states,
    worst_inputs,
)

ROOT = Path(__file__).parents[2]
TOOLS = ("make", "arm-none-eabi-gcc", "qemu-system-arm", "avr-gcc", "simavr")
BOARDS = ["m0", "m4", "avr"]
UNO_RAM_FEATURES = 100  # more do not fit its 2 kB beside the self-test's copy

pytestmark = pytest.mark.skipif(
    not (all(map(shutil.which, TOOLS)) and Path("/usr/share/arduino/hardware/arduino").exists()),
    reason="the Arm or AVR tools in .ci/run are not installed",
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Shared, so that Arduino's core is compiled once."""
    return tmp_path_factory.mktemp("firmware")


def run_firmware(text, folder, board):
    (folder / "my policy.h").write_text(text)
    command = ["make", "-f", ROOT / "examples/firmware/Makefile", "POLICY=my policy.h", board]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


def measure(text, folder, board):
    run = run_firmware(text, folder, board)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "self-test: passed" in run.stdout
    return {name: int(n) for name, n in re.findall(r"^(.*): (\d+)$", run.stdout, re.MULTILINE)}


def some_slow(cases, quick):
    return [pytest.param(*case, marks=() if case in quick else pytest.mark.slow) for case in cases]


@pytest.mark.parametrize(
    ("kind", "board"),
    some_slow(
        [(kind, board) for kind in EVERY_KIND for board in BOARDS[:2]]
        + [(kind, "avr") for kind in KINDS | MEMORIES if kind != "wide linear"],
        [("rules", "m0"), ("dct", "m4"), ("376 features", "m0"), ("network", "avr"), ("PI", "avr")],
    ),
)
def test_the_self_test_passes_within_the_limits(kind, board, folder):
    policy = make_policy(kind, "float16")
    figures = measure(render_header(policy), folder, board)
    if board == "avr":
        assert figures["static RAM bytes"] == policy.state_nbytes
    else:
        assert 0 < figures["code bytes"] < 3000
        assert figures["stack bytes"] <= 512


@pytest.mark.parametrize(
    ("kind", "board"),
    some_slow(
        [(kind, board) for kind in INTEGER_KINDS for board in ("m0", "avr")],
        [("rules", "avr"), ("network with memory", "avr"), ("odd network", "m0")],
    ),
)
def test_integers_give_pythons_bits_with_no_floating_point(kind, board, folder, monkeypatch):
    format = ["int8", "int4", "int5", "int12"][INTEGER_KINDS.index(kind) % 4]
    policy, rng = make_integer(kind, format), np.random.default_rng(0)
    size = policy.observation_space.size
    if board == "avr" and size > UNO_RAM_FEATURES:
        pytest.skip("too many features for an Uno")
    usual = policy.scales.encode(usual_states(policy)[0][:40])
    anywhere = rng.integers(-32768, 32768, (40, size))
    inputs = np.concatenate([usual, anywhere, rng.permutation(worst_inputs(policy, rng))[:40]])
    state, vectors = policy.initial_state(1), []
    for row in inputs.astype(np.int16):
        (action,), state = policy.step_fixed(row[None], state)
        vectors.append(Vector(row, action, action))
    monkeypatch.setattr(header, "choose_vectors", lambda *_: vectors)
    figures = measure(render_header(policy), folder, board)
    assert figures["static RAM bytes"] <= policy.state_nbytes
    names = "avr-nm" if board == "avr" else "arm-none-eabi-nm"
    symbols = subprocess.check_output([names, folder / "build/firmware" / board / "act.elf"])
    assert not re.search(rb"__aeabi_[fd]|[sd]f[23]\b|sisf|sfsi|__fp_", symbols)


@pytest.mark.parametrize(
    ("name", "flash", "instructions"), [("linear", 200, 80), ("rules", 700, 1100)]
)
def test_a_small_integer_student_is_small_on_a_cortex_m0(name, flash, instructions, folder):
    file = ROOT / f"tests/frozen/files/compressed-{name}.zip"
    policy, states = load_policy(file), read_archive(file)["agent"]["states"]["teacher"]
    fixed = to_integer(policy, states)
    figures = measure(render_header(fixed, observations=states), folder, "m0")
    assert figures["flash bytes"] <= flash
    assert figures["instructions"] <= instructions
    assert fixed.nbytes <= 1.5 * policy.nbytes + policy.observation_space.size


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_an_integer_network_is_fast_on_small_chips(format, folder):
    policy = make_integer("network", format)
    m0, uno = (measure(render_header(policy), folder, board) for board in ("m0", "avr"))
    assert m0["flash bytes"] <= policy.nbytes + 1000
    assert m0["instructions"] <= 10 * (24 * 22 + 6 * 46)
    assert 1000 < uno["microseconds"] < 10_000
    assert uno["static RAM bytes"] == 0


@pytest.mark.parametrize("board", ["m0", "avr"])
def test_a_wrong_policy_fails_the_build(board, folder):
    text = render_header(make_policy("linear")).replace("outputs[i] > best", "outputs[i] < best")
    run = run_firmware(text, folder, board)
    assert run.returncode != 0
    assert "self-test: FAILED" in run.stdout


def test_the_measurements_see_a_known_load(folder):
    opening = "static inline int policy_act(const float *observation, policy_action_t *action)\n{\n"
    load = "volatile char ballast[1000]; ballast[0] = 0; (void)ballast;\n"
    load += '__asm__ volatile(".rept 500; nop; .endr");\n'
    text = render_header(make_policy("no terms")).replace(opening, opening + load)
    figures = measure(text, folder, "m4")
    assert 1000 <= figures["stack bytes"] < 1040
    assert 500 <= figures["instructions"] < 540
