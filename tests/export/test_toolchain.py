"""What compilers make of a header."""

import re
import subprocess
from itertools import cycle
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces

from fuzzy_gym import FuzzyGymError
from fuzzy_gym.compression.readable import rule_table
from fuzzy_gym.export import check_header, header, host, render_header
from fuzzy_gym.export.reference import choose_vectors, synthetic_features
from fuzzy_gym.runtime import partitions, tables
from fuzzy_gym.runtime.integer.converting import to_integer
from fuzzy_gym.runtime.layers import Layers
from fuzzy_gym.runtime.memory import Change, EarlierAction, Integral, Memory
from fuzzy_gym.runtime.numbers import REAL_FORMATS, Numbers
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.simulation.environment.spaces import from_gymnasium
from tests.export.policies import (
    CALLER,
    EVERY_KIND,
    INTEGER_KINDS,
    KINDS,
    TORQUE,
    TWO_MOTORS,
    WARNINGS,
    Maker,
    box,
    installed,
    make_integer,
    make_policy,
    needs_gcc,
    scores,
    usual_states,
)

pytestmark = needs_gcc

HOSTILE = ["*/ #error out", "/* <script> \"'", "a??/", "*\\\n/ #error out", "\u202e\0é {{ 1 }}"]


def compile_in(folder, source, *command):
    (folder / "main.c").write_text(source)
    return subprocess.run([*command, "main.c"], cwd=folder, capture_output=True, text=True)


@pytest.fixture(scope="module")
def every_header():
    """Rendered under one name and then numbered, since each name compiles the templates anew."""
    formats = REAL_FORMATS[::-1]
    policies = [make_policy(kind, formats[i % 4]) for i, kind in enumerate(EVERY_KIND)]
    policies += [make_integer(kind, f"int{8 - i % 7}") for i, kind in enumerate(INTEGER_KINDS)]
    return [
        render_header(policy, "arm").replace("arm_", f"p{i}_").replace("ARM_", f"P{i}_")
        for i, policy in enumerate(policies)
    ]


@pytest.mark.parametrize(
    "compiler",
    [
        "g++ -x c++ -std=c++11 -O2",
        "clang-19 -std=c99 -O1",
        pytest.param("clang++-19 -x c++ -std=c++20 -O2", marks=pytest.mark.slow),
        pytest.param("gcc -std=c99 -O3 -march=native -ffp-contract=fast", marks=pytest.mark.slow),
    ],
)
def test_all_kinds_share_one_program(compiler, every_header, tmp_path):
    headers = "".join(f"#define P{i}_SELF_TEST\n{text}" for i, text in enumerate(every_header))
    (tmp_path / "all.h").write_text(headers)
    failures = " + ".join(f"p{i}_self_test()" for i in range(len(every_header)))
    source = f'#include "all.h"\nint main(void) {{ return {failures} != 0; }}\n'
    built = compile_in(
        tmp_path, source, *installed(compiler), *WARNINGS, "-Wl,--no-as-needed", "-lm"
    )
    assert built.stderr == ""
    assert subprocess.run([tmp_path / "a.out"]).returncode == 0


def test_two_policies_with_one_name_do_not_compile(tmp_path):
    first, second = (render_header(make_policy("bins", format)) for format in ("int8", "float8"))
    assert compile_in(tmp_path, first + first, "gcc", "-fsyntax-only").returncode == 0
    assert "policy_act" in compile_in(tmp_path, first + second, "gcc", "-fsyntax-only").stderr


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        *zip(
            [kind for kind in KINDS if kind not in ("linear", "gains", "two gains")],
            cycle(REAL_FORMATS),
        ),
        ("network", "int3"),
    ],
)
def test_constants_are_read_only_and_as_large_as_reported(kind, format, tmp_path):
    policy = make_policy(kind, format)
    compile_in(tmp_path, render_header(policy) + CALLER, "gcc", "-c", "-fno-stack-protector")
    listing = subprocess.check_output(["nm", "-P", "-td", tmp_path / "main.o"], text=True)
    symbols = [line.split() for line in listing.splitlines()]
    written_out = sum(array.nbytes for array in policy.head.constants().values()) * (
        kind == "wide linear"
    )
    assert sum(int(row[3]) for row in symbols if row[1] == "r") + written_out == policy.nbytes
    assert {row[1] for row in symbols} <= set("rtTU")
    assert {row[0] for row in symbols if row[1] == "U"} <= {"expf", "powf", "memcpy"}


def test_text_stays_text(tmp_path):
    space = from_gymnasium(spaces.Dict({key: spaces.Discrete(2, start=3) for key in HOSTILE}))
    table = tables.Dense(Numbers.of([[0, 1]]))
    policy = Policy(space, partitions.Whole(len(HOSTILE)), table, scores(2))
    text = render_header(policy, "arm", notes=[*HOSTILE, "policy_act", "ends with \\"])
    built = compile_in(tmp_path, text, "gcc", "-std=c99", "-fsyntax-only", *WARNINGS)
    assert built.stderr == ""
    assert text.isascii()
    assert " * /\\* <script> \"'\n" in text
    assert " * policy_act\n" in text


def test_the_header_lists_structured_inputs_in_order():
    space = spaces.Dict(gear=spaces.Discrete(3, start=1), pose=spaces.Box(-1, 1, (1, 2)))
    policy = make_policy("k-means")
    text = render_header(Policy(from_gymnasium(space), policy.partition, policy.table, policy.head))
    assert re.findall(r"observation\[\d\] is (.*)", text) == [
        "obs['gear'], a whole number from 1 to 3",
        "obs['pose'][0][0], from -1 to 1",
        "obs['pose'][0][1], from -1 to 1",
    ]


def test_a_stochastic_table_says_that_it_does_not_sample():
    assert "never samples" in render_header(make_policy("dft"))
    assert "never samples" not in render_header(make_policy("dct"))


def test_a_policy_past_the_size_limit_is_refused(monkeypatch):
    monkeypatch.setattr(header, "MAX_BYTES", 100)
    with pytest.raises(FuzzyGymError, match="460 bytes, past the export limit"):
        render_header(make_policy("bins"))


@pytest.mark.parametrize("kind", ["nearest few", "rules"])
def test_the_check_passes_a_true_header_and_fails_a_damaged_one(kind):
    policy = make_policy(kind)
    features = synthetic_features(policy, 200)
    text = render_header(policy, "arm", features)
    assert "ARM_TEST_VECTORS 16" in text
    passed = check_header(text, policy, features, "arm")
    assert (passed["status"], passed["observations"], passed["mismatches"]) == ("match", 200, 0)

    failed = check_header(text.replace("+= run", "-= run"), policy, features, "arm")
    assert failed["status"] == "mismatch"
    assert failed["mismatches"] > 20
    assert failed["self_test_failures"] > 0


def test_ties_within_rounding_are_not_mismatches():
    fuzzy = make_policy("fuzzy")
    rows = 50 + np.random.default_rng(0).integers(2, size=(50, 8)) * 2.0**-18
    policy = Policy(
        fuzzy.observation_space, fuzzy.partition, tables.Dense(Numbers.of(rows)), fuzzy.head
    )
    result = check_header(render_header(policy), policy, synthetic_features(policy, 200))
    assert result["status"] == "match"
    assert result["near_ties"] > 0
    assert f"but for {result['near_ties']} where actions tie" in result["summary"]


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        ("not C;", "did not compile"),
        ("__builtin_trap();", "crashed"),
        ("exit(0);", "did not run to its end"),
    ],
)
def test_a_header_that_does_not_run_is_a_mismatch(damage, reason, monkeypatch):
    monkeypatch.setenv("CC", "gcc")
    policy = make_policy("linear")
    text = render_header(policy).replace("    return 0;\n}", f"{damage} return 0;\n}}")
    result = check_header(text, policy, np.zeros((1, 4)))
    assert result["status"] == "mismatch"
    assert reason in result["summary"]


def check_with(compiler, monkeypatch):
    monkeypatch.setenv("CC", str(compiler))
    policy = make_policy("linear")
    return check_header(render_header(policy), policy, np.zeros((1, 4)))


def write_script(path, line):
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [
        ("no-such-compiler", "no C compiler"),
        (r"C:\Program Files\LLVM\clang.exe", r"CC is C:\Program Files\LLVM\clang.exe"),
        ('"gcc', "no C compiler"),
        ("gcc -nostdinc", "stdio.h"),
        ("gcc -c", "gcc cannot build programs for this machine"),
        ("true", "true cannot build programs for this machine"),
        ("false", "exit status 1"),
        ("arm-none-eabi-gcc", "did not compile"),
        ("arm-none-eabi-gcc --specs=nosys.specs", "cannot build programs for this machine"),
    ],
)
def test_a_compiler_that_cannot_serve_is_not_the_headers_fault(compiler, reason, monkeypatch):
    if compiler.startswith("arm"):
        installed(compiler)
    result = check_with(compiler, monkeypatch)
    assert result["status"] == "not checked"
    assert reason in result["summary"]


def test_a_stub_that_writes_a_program_checks_nothing(tmp_path, monkeypatch):
    program = write_script(tmp_path / "program", "echo 0")
    stub = write_script(tmp_path / "cc", f'until [ "$1" = -o ]; do shift; done; cp {program} "$2"')
    assert check_with(stub, monkeypatch)["status"] == "not checked"


@pytest.mark.parametrize(
    ("name", "spelling", "platform"),
    [
        ("my cc", "{}", "linux"),
        ("my cc", '"{}" -O1', "linux"),
        ("tools\\cc.exe", "{} -O1", "win32"),
        ("Program Files\\cc.exe", "{}", "win32"),
    ],
)
def test_cc_may_hold_spaces_and_backslashes(name, spelling, platform, tmp_path, monkeypatch):
    compiler = write_script(tmp_path / name, 'exec gcc "$@"')
    monkeypatch.setattr(host, "sys", SimpleNamespace(platform=platform))
    assert check_with(spelling.format(compiler), monkeypatch)["status"] == "match"


@pytest.mark.parametrize("make", [make_policy, make_integer])
@pytest.mark.parametrize(
    "damage",
    [
        ("[i - 1];", "[i];"),
        ("started = 1", "started = 0"),
        ("memset(state, 0, sizeof *state)", "(void)state"),
    ],
)
def test_the_check_sees_a_damaged_memory(make, damage):
    policy = make("linear with memory")
    features = usual_states(policy)[0]
    text = render_header(policy, observations=features)
    assert "POLICY_TEST_VECTORS 16" in text
    assert "policy_act(" not in text
    assert check_header(text.replace(*damage), policy, features)["mismatches"] > 0


NAMES = ["dim", "int", "θ", "θ̇", "a b", "a-b", "A_B_4", "", "NULL", *HOSTILE]


@pytest.mark.parametrize("integer", [False, True])
@pytest.mark.parametrize("kind", ["linear", "rules"])
def test_names_stay_text(kind, integer):
    size, maker = len(NAMES), Maker("int8")
    memory = Memory(
        size, (*map(Change, range(size)), EarlierAction(0), Integral(9, 10)), Numbers.of(1)
    )
    read = Layers(2 * size + 2, (), (), True, Numbers.indices([9, size + 9, 2 * size + 1]))
    partition = partitions.Whole(3) if kind == "linear" else maker.memberships(2, 3, 1.25)
    table = maker.sloped(partition.n_cells, 2, 3)
    policy = Policy(box(size), partition, table, TWO_MOTORS, read, memory).named(NAMES, HOSTILE[:2])
    features, extended = usual_states(policy)
    policy = to_integer(policy, extended) if integer else policy
    report = {
        "verdict": "pass",
        "summary": HOSTILE,
        "conditions": {HOSTILE[0]: {"verdict": "pass"}},
    }
    text = render_header(policy, report=report | {"limits": [{"text": HOSTILE[3]}]})
    assert text.isascii()
    assert "#define POLICY_IN_DIM 0\n#define POLICY_IN_INT 1\n" in text
    assert check_header(text, policy, features)["status"] == "match"


def test_a_linear_policy_shows_the_gains_that_rules_prints_and_nothing_unused():
    table = tables.Sloped(
        Numbers.of([[0.25]], "float8"), Numbers.of([[[-8.25, 0, 0.0068]]], "float16")
    )
    policy = Policy(box(3), partitions.Whole(3), table, TORQUE).named(
        ["angle", "x", "speed"], ["u"]
    )
    assert rule_table(policy)["rows"] == [["u", "0.5", "-16.5", "0", "0.01360321"]]
    text = " ".join(render_header(policy).split())
    assert (
        "outputs[0] = 0.5f - 16.5f * features[POLICY_IN_ANGLE] "
        "+ 0.01360321f * features[POLICY_IN_SPEED];"
    ) in text
    assert not re.search("float8|float16|mask|math.h|_CELLS|_FLASH|_BLOCK", text)


def test_vectors_cover_a_space_far_from_the_origin():
    space = from_gymnasium(spaces.Box(100, 200, (1,)))
    table = tables.Sloped(Numbers.of([[-150]]), Numbers.of([[[1]]]))
    policy = Policy(space, partitions.Whole(1), table, scores(2, first_is_zero=True))
    vectors = choose_vectors(policy, None)
    assert len(vectors) == 16
    assert {(x > 150, action) for (x,), (action,), _ in vectors} == {(False, 0), (True, 1)}
