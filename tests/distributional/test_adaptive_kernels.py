"""The adaptive agent's kernels against the runtime, plain NumPy and hand calculations."""

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fuzzy_gym.distributional import acting, deviations, lanes, nearest, residual
from fuzzy_gym.distributional.deviations import UNIT_ATOMS
from fuzzy_gym.distributional.replay import NOTHING, Replay
from fuzzy_gym.runtime.numbers import Numbers
from fuzzy_gym.runtime.partitions import Lattice, NearestFew
from fuzzy_gym.runtime.tables import Sloped

UNLIMITED = (-np.inf, np.inf)


def random_model(n_features, rng, n_cells=30, n_actions=3):
    box = np.full(n_features, 99.0)
    arrays = rng.normal(size=(n_cells, n_features)), rng.uniform(0.5, 2, n_features), -box, box
    partition, used = NearestFew(*map(Numbers.of, arrays), 5), 1 + n_features
    table = lanes.padded_zeros(n_cells, n_actions, used)
    centers, gains = lanes.padded_zeros(2, n_cells, used)
    table[..., :used] = rng.normal(size=(n_cells, n_actions, used))
    centers[:, 1:used] = partition.centers.values
    gains[:, 0], gains[:, 1:used] = 1, rng.uniform(0.5, 2, (n_cells, n_features))
    return partition, residual.Means(table, centers, gains)


def locate(partition, features):
    return nearest.located(nearest.finder_for(partition), nearest.as_inputs(features))


class Tape:
    """Discrete states with given values, and a replay buffer that is written by hand."""

    def __init__(self, q, capacity=100):
        q = np.array(q)
        self.finder = nearest.finder_for(Lattice((len(q),), (0,)))
        self.means = residual.Means(
            lanes.padded_zeros(*q.shape, 2), *lanes.padded_zeros(2, len(q), 2)
        )
        self.means.table[..., 0] = q
        self.replay, self.actors = (
            Replay.empty(capacity, q.shape[1], self.finder),
            acting.new_actors(1),
        )

    def add(self, state, action=NOTHING, reward=0.0, terminated=False, truncated=False, mask=True):
        masks = np.full((1, self.replay.masks.shape[1]), mask)
        step = (np.array([one]) for one in (action, float(reward), terminated, truncated))
        books = self.actors, np.zeros((2, 2)), np.zeros((1, 2))
        features, random_state = np.array([[float(state)]]), np.zeros(1, np.uint64)
        acting.arrive(
            acting.as_parts(self.finder, self.means, self.replay),
            *books,
            features,
            masks,
            *step,
            0.0,
            1,
            random_state,
        )
        return self

    def targets(self, trace_decay=0.0, off_policy_trace=1.0, limits=UNLIMITED, most_blame=np.inf):
        """Newest first, under a discount of a half."""
        rule = residual.Rule(0.5, trace_decay, off_policy_trace, 0.0, 1.0, most_blame)
        newest = (self.replay.n_added - 1) % len(self.replay.arrivals)
        return residual.lambda_returns(self.means, self.replay, newest, rule, limits)[2].tolist()


@pytest.mark.parametrize("n_features", [1, 7, 8, 16, 40])
def test_reading_matches_the_runtime(n_features):
    rng = np.random.default_rng(n_features)
    partition, means = random_model(n_features, rng)
    features = np.vstack([rng.normal(size=(50, n_features)), partition.centers.values[:3]])
    table = Sloped(
        Numbers.of(means.table[..., 0]), Numbers.of(means.table[..., 1 : 1 + n_features])
    )
    expected = table.read(partition.locate(features))
    assert_allclose(residual.q_values(means, locate(partition, features)), expected, atol=2e-4)


def test_a_lattice_is_numbered_as_in_the_runtime():
    lattice = Lattice((3, 4), (-1, 5))
    features = np.random.default_rng(0).integers(-3, 11, (50, 2)).astype(float)
    assert_array_equal(locate(lattice, features).cells[:, 0], lattice.cell(features))


@pytest.mark.parametrize("n_features", [2, 20])
def test_a_write_is_normalised_least_mean_squares(n_features):
    rng = np.random.default_rng(0)
    partition, means = random_model(n_features, rng)
    features, used = rng.normal(size=(1, n_features)), 1 + n_features
    states, (cells, weights, offsets, _) = (
        locate(partition, features),
        partition.locate(features[0]),
    )
    before, expected = residual.q_values(means, states)[0], means.table.astype(float)
    basis, gains = weights[:, None] * np.c_[np.ones(5), offsets], means.gains[cells, :used]
    change = 0.25 * (7 - before[1]) * basis * gains**2 / np.sum((basis * gains) ** 2)
    shares = np.array([0.6, 1, 0.6])
    expected[cells, :, :used] += shares[:, None] * change[:, None]

    residual.write(means, states, 0, 1, 7.0, 0.25, 0.6)
    assert_allclose(means.table, expected, atol=1e-5)
    moved = residual.q_values(means, states)[0] - before
    assert_allclose(moved, shares * 0.25 * (7 - before[1]), rtol=1e-4)


@pytest.mark.parametrize(
    ("terminated", "truncated", "target"), [(False, True, 3), (True, False, 1), (True, True, 1)]
)
def test_episode_ends(terminated, truncated, target):
    tape = Tape([[10], [0], [4]]).add(1).add(2, 0, 1, terminated, truncated).add(0).add(0, 0, 100)
    assert tape.targets(trace_decay=1.0) == [105, target]


@pytest.mark.parametrize(
    ("action", "off_policy_trace", "first"),
    [(1, 0.0, 4.5), (0, 1.0, 4.5), (0, 0.5, 4.25), (0, 0.0, 4)],
)
def test_a_trace_shrinks_only_at_an_action_that_is_not_greedy(action, off_policy_trace, first):
    # The second target is 4 + 8 / 2, and the first 1 + (6 + trace * (8 - 6)) / 2.
    tape = Tape([[0, 0], [2, 6], [8, 1]]).add(0).add(1, 0, 1).add(2, action, 4)
    assert tape.targets(0.5, off_policy_trace) == [8, first]


@pytest.mark.parametrize(
    ("action", "reward", "first"),
    [(0, -100, 1 + 4 / 2), (1, -100, 1 - 96 / 2), (0, 100, 1 + 104 / 2)],
)
def test_only_a_loss_after_an_action_that_is_not_greedy_is_limited(action, reward, first):
    # The second state is worth 6, and may be blamed for 2.
    tape = Tape([[0, 0], [2, 6], [8, 1]]).add(0).add(1, 0, 1).add(2, action, reward)
    assert tape.targets(1.0, most_blame=2.0) == [reward + 4, first]


def test_targets_obey_masks_and_limits():
    def tape(**last):
        return Tape([[0, 0], [2, 6]]).add(0).add(1, 0, 1, **last)

    assert tape(mask=[True, False]).targets() == [2]
    assert tape(mask=False, truncated=True).targets() == []
    assert tape().targets(limits=(0.0, 4.0)) == [3]
    assert residual.value_limits(np.array([[-1.0, 0], [0, 50]]), 0.75) == (-4, 50)


def test_a_full_buffer_forgets_the_oldest_and_reloads_in_order():
    tape = Tape([[0]], capacity=5).add(0)
    for reward in range(1, 13):
        tape.add(0, 0, reward)
    assert tape.targets() == [12, 11, 10, 9]
    saved = tape.replay.to_tree(1)
    for capacity, targets in ((9, [12, 11, 10, 9]), (3, [12, 11])):
        tape.replay = Replay.empty(capacity, 1, tape.finder).refilled(saved, tape.finder)
        assert tape.targets() == targets


def test_seeding_finds_each_distinct_point_once():
    points = np.array([[0.0] * 97 + [1, 1, 50]], np.float32)
    chosen = nearest.spread_out(points, np.ones(1, np.float32), np.random.default_rng(0).random(10))
    assert sorted(points[0, chosen]) == [0, 1, 50]


@pytest.mark.parametrize(("shift", "factor"), [(0, 1), (0, 0.5), (0.3, 0), (-0.2, 0.9), (5, 1)])
def test_projection_on_uneven_atoms_is_linear_interpolation(shift, factor):
    probabilities = np.random.default_rng(0).dirichlet(np.ones(len(UNIT_ATOMS))).astype(np.float32)
    hats = [
        np.interp(shift + factor * UNIT_ATOMS, UNIT_ATOMS, one) for one in np.eye(len(UNIT_ATOMS))
    ]
    out = np.empty_like(probabilities)
    deviations.project(probabilities, float(shift), float(factor), out)
    assert_allclose(out, hats @ probabilities, atol=1e-6)


def test_lanes_compile_to_what_their_bodies_say():
    def combine(rows):
        first, second = lanes.load(rows, (0, 16)), lanes.load(rows, (1, 0))
        lanes.store(rows, (1, 16), (first - second) * lanes.repeat(3) + first)
        return lanes.total(second)

    plain = np.arange(64, dtype=np.float32).reshape(2, 32)
    compiled = plain.copy()
    assert numba.njit(combine)(compiled) == combine(plain) == sum(range(32, 40))
    assert_array_equal(compiled, plain)


def test_the_distance_and_update_loops_are_vectorised():
    partition, means = random_model(2, np.random.default_rng(0))
    finder, states = nearest.finder_for(partition), locate(partition, np.zeros((1, 2)))
    for kernel, arguments in (
        (nearest.measure, (finder.centers, finder.axes[0], finder.axes[1], finder.squared[:30])),
        (residual.write, (means, states, 0, 0, 0.0, 0.0, 0.0)),
    ):
        fresh = numba.jit(kernel.py_func, **kernel.targetoptions)  # cached code cannot be read
        fresh(*arguments)
        [code] = fresh.inspect_llvm().values()
        assert any("fmul" in line and "x float>" in line for line in code.splitlines())
