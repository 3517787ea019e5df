"""Compiled C against Python, for every partition, table, head and number format."""

import itertools
import subprocess

import numpy as np
import pytest
from gymnasium import spaces

from fuzzy_gym.export.host import EPISODE_STEPS, compare, run_driver
from fuzzy_gym.export.reference import synthetic_features
from fuzzy_gym.runtime import heads, partitions, tables
from fuzzy_gym.runtime.numbers import REAL_FORMATS, Numbers
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.simulation.environment.spaces import from_gymnasium
from tests.export.policies import (
    EVERY_KIND,
    SANITIZERS,
    box,
    build,
    continuous,
    hard_inputs,
    make_integer,
    make_policy,
    needs_gcc,
    play,
    random_masks,
    scores,
    with_neighbors,
)

pytestmark = needs_gcc

UNWRITTEN = 0x55555555
ALL_KINDS = list(EVERY_KIND)
QUICK = list(zip(ALL_KINDS, itertools.cycle(REAL_FORMATS)))
PACKED = [
    ("network", "int4"),
    ("pruned network", "int3"),
    ("rules", "int7"),
    ("wide linear", "int12"),
]
CASES = [
    pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)
    for case in itertools.product(ALL_KINDS, REAL_FORMATS)
] + PACKED


@pytest.mark.parametrize(("kind", "format"), CASES)
def test_c_acts_as_python_does(kind, format, tmp_path):
    policy, rng = make_policy(kind, format), np.random.default_rng(1)
    program = build(policy, tmp_path, *SANITIZERS)
    assert subprocess.check_output([program, "self-test"]).strip() == b"0"

    usual = synthetic_features(policy, 2 * EPISODE_STEPS)
    expected = play(policy, usual, EPISODE_STEPS)
    close = np.isclose(run_driver(program, policy, usual)["action"], expected, 1e-5, 1e-4)
    assert close.all(axis=1).mean() >= 0.99

    features = np.concatenate([usual, hard_inputs(policy, usual, rng)])
    assert compare(policy, features, run_driver(program, policy, features))["mismatches"] == 0

    broken = usual[:3].copy()
    broken[[0, 1, 2], [0, -1, 0]] = np.nan, np.inf, -np.inf
    replies = run_driver(program, policy, broken)
    assert np.all(replies["status"] == 1)
    assert np.all(replies["action"].view(np.int32) == UNWRITTEN)

    if policy.head.chooses:
        masks = random_masks(policy, len(usual), rng)
        replies = run_driver(program, policy, usual, masks)
        assert compare(policy, usual, replies, masks)["mismatches"] == 0
        masks[:, -policy.head.counts[-1] :] = False
        replies = run_driver(program, policy, usual, masks)
        assert np.all(replies["status"] == 2)
        assert np.all(replies["action"].view(np.int32) == UNWRITTEN)


def test_every_part_of_the_runtime_is_covered():
    policies = [make_policy(kind) for kind in EVERY_KIND]
    policies.append(make_integer("two gains"))
    covered = {type(part) for policy in policies for part in policy.components.values()}
    covered.add(type(policies[-1].program.head))
    unvisited = [partitions.Partition, tables.Table, heads.Head]
    while unvisited:
        kind = unvisited.pop()
        unvisited += kind.__subclasses__()
        assert kind in covered or kind.__subclasses__()


def act(policy, features, folder, *flags):
    return run_driver(build(policy, folder, *flags), policy, np.reshape(features, (-1, 1)))


def test_an_edge_and_its_neighbouring_floats(tmp_path):
    edges = [1e-7, 3e-7, 0.123456789]
    grid = partitions.Grid.from_edges([np.array(edges)])
    policy = Policy(box(1), grid, tables.Dense(Numbers.of(np.eye(4))), scores(4))
    cells = act(policy, with_neighbors(edges), tmp_path)["action"][:, 0]
    assert cells.tolist() == [1, 2, 3, 0, 1, 2, 1, 2, 3]


def test_action_299_survives_and_ties_go_to_the_first(tmp_path):
    rows = np.zeros((2, 300))
    rows[0, 299] = rows[1, [70, 71, 250]] = 1
    lattice = partitions.Lattice((2,), (5,))
    states = from_gymnasium(spaces.Discrete(2, start=5))
    policy = Policy(states, lattice, tables.Dense(Numbers.of(rows, "int8")), scores(300))
    assert act(policy, [5, 6], tmp_path)["action"][:, 0].tolist() == [299, 70]


@pytest.mark.parametrize("format", REAL_FORMATS)
def test_constants_round_trip_exactly(format, tmp_path):
    rng = np.random.default_rng(0)
    values = rng.choice([-1, 1], (500, 4)) * 2 ** rng.uniform([-1, -12, -26, -149], 0, (500, 4))
    table = tables.Dense(Numbers.of(values * [1, 1, 0.01, 1], format))
    policy = Policy(box(1), partitions.Lattice((500,), (0,)), table, continuous([-1] * 4, [1] * 4))
    assert np.array_equal(act(policy, np.arange(500), tmp_path)["action"], table.values.values)


def test_binned_actions_stay_inside_the_space(tmp_path):
    head = heads.Probabilities(continuous([-1], [1]).space, Numbers.of([[-5, -1, 3.5]]))
    policy = Policy(
        box(1), partitions.Lattice((2,), (0,)), tables.Dense(Numbers.of(np.eye(2))), head
    )
    assert act(policy, [0, 1], tmp_path)["action"][:, 0].tolist() == [-1, 1]


@pytest.mark.parametrize("format", ["int8", pytest.param("float8", marks=pytest.mark.slow)])
def test_unrolled_code_gives_the_same_actions(format, tmp_path):
    policy = make_policy("rules", format)
    features = synthetic_features(policy, 100)
    plain = build(policy, tmp_path, "-O2").rename(tmp_path / "plain")
    unrolled = build(policy, tmp_path, "-O2", "-DPOLICY_UNROLL")
    assert unrolled.stat().st_size > plain.stat().st_size
    replies = run_driver(unrolled, policy, features)
    assert compare(policy, features, replies)["mismatches"] == 0
