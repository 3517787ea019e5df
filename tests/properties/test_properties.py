"""What must hold for every input: memberships, projection, binning, transforms and files."""

import io

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from fuzzy_gym.compression import bases
from fuzzy_gym.distributional import support
from fuzzy_gym.fuzzy.fitting import fit_grid
from fuzzy_gym.runtime.archive import read_archive, write_archive
from fuzzy_gym.runtime.numbers import REAL_FORMATS, Numbers
from fuzzy_gym.runtime.partitions import Memberships, NearestFew, memberships
from fuzzy_gym.runtime.policy import Policy
from tests.export.policies import KINDS, make_policy

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)


def reals(limit, width=64):
    return st.floats(-limit, limit, width=width)


def matrices(rows, columns, limit):
    return arrays.arrays(np.float32, st.tuples(rows, columns), elements=reals(limit, 32))


def some(most, least=1):
    return st.integers(least, most)


fuzzifiers = st.floats(1.001, 10)
distributions = arrays.arrays(float, some(40, least=2), elements=st.floats(1e-9, 1)).map(
    lambda mass: mass / mass.sum()
)
tables = arrays.arrays(
    float, arrays.array_shapes(min_dims=2, max_dims=4, max_side=7), elements=reals(9)
)
columns = matrices(some(60), some(3), 2.0**40)


@seeded
@given(arrays.arrays(float, some(20), elements=st.floats(1e-6, 1e6)), st.floats(1.1, 10))
def test_memberships_are_equation_2_5(distances, fuzzifier):
    ratios = distances[:, None] / distances[None, :]
    expected = 1 / (ratios ** (2 / (fuzzifier - 1))).sum(axis=1)
    np.testing.assert_allclose(memberships(distances**2, fuzzifier), expected, atol=1e-12)


@seeded
@given(matrices(some(12, least=4), some(4), 2.0**50), fuzzifiers, st.booleans())
def test_weights_are_a_distribution_that_favours_the_nearest(points, fuzzifier, only_nearest):
    point, centers, ones = points[0], points[1:], np.ones(points.shape[1])
    shared = Numbers.of(centers), Numbers.of(ones)
    if only_nearest:
        partition = NearestFew(*shared, Numbers.of(-1e30 * ones), Numbers.of(1e30 * ones), 2)
    else:
        partition = Memberships(*shared, Numbers.of(fuzzifier))
    cells, weights, *_ = partition.locate(point)
    distances = np.linalg.norm(centers.astype(float) - point, axis=1)
    assert weights.min() >= 0 and weights.sum() == pytest.approx(1)
    assert distances[cells].min() == pytest.approx(distances.min())
    assert np.all(np.diff(weights[np.argsort(distances[cells])]) <= 1e-9)


@seeded
@given(st.integers(0, 2**32), fuzzifiers, st.lists(some(20, least=-20), min_size=3, max_size=3))
def test_memberships_do_not_depend_on_units(seed, fuzzifier, exponents):
    points = np.random.default_rng(seed).normal(size=(9, 3)).astype(np.float32)

    def weights(units):
        parts = (Numbers.of(values) for values in (points[1:] * units, 1 / units, fuzzifier))
        return Memberships(*parts).locate(points[0] * units).weights

    np.testing.assert_allclose(weights(2.0 ** np.array(exponents)), weights(np.ones(3)), atol=1e-9)


@seeded
@given(distributions, reals(1e3), st.floats(1e-2, 1e3), reals(2e3), st.floats(0, 1))
def test_projection_is_the_triangular_kernel_and_accounts_for_the_mean(
    mass, low, width, reward, discount
):
    atoms = np.linspace(low, low + width, len(mass))
    projected = np.empty_like(mass)
    cut_below, cut_above = support.project(mass, atoms, reward, discount, projected)
    targets = reward + discount * atoms
    offsets = targets.clip(atoms[0], atoms[-1]) - atoms[:, None]
    expected = (1 - np.abs(offsets) / (atoms[1] - atoms[0])).clip(0) @ mass
    np.testing.assert_allclose(projected, expected, atol=1e-7)
    assert projected.min() >= 0 and projected.sum() == pytest.approx(1)
    assert projected @ atoms - cut_below + cut_above == pytest.approx(mass @ targets, abs=1e-6)


@seeded
@given(distributions, st.integers(0, 2**32), reals(2), st.floats(0, 1))
def test_a_projected_backup_contracts_the_cramer_distance(first, seed, reward, discount):
    second = np.random.default_rng(seed).dirichlet(np.ones(len(first)))
    atoms, after = np.linspace(-1, 1, len(first)), np.empty((2, len(first)))
    for mass, out in zip((first, second), after, strict=True):
        support.project(mass, atoms, reward, discount, out)
    before = np.sum(np.cumsum(first - second) ** 2)
    assert np.sum(np.cumsum(after[0] - after[1]) ** 2) <= discount * before + 1e-12


@seeded
@given(columns, some(12), st.sampled_from([0, 0.7, 1]))
def test_bins_keep_order_and_number_cells_once(samples, n_bins, uniform_share):
    grid = fit_grid(samples, n_bins, uniform_share)
    bins = grid.bins(samples)
    assert max(grid.counts) <= n_bins
    np.testing.assert_array_equal(grid.cell(samples), np.ravel_multi_index(bins.T, grid.counts))
    np.testing.assert_array_equal(grid.bins(samples.astype(np.float64)), bins)
    for column, column_bins, count in zip(samples.T, bins.T, grid.counts, strict=True):
        assert np.all(np.diff(column_bins[np.argsort(column)]) >= 0)
        if len(np.unique(column)) <= n_bins:
            assert len(np.unique(column_bins)) == len(np.unique(column)) == count
        elif uniform_share == 0:
            assert len(np.unique(column_bins)) == count


@seeded
@given(st.lists(reals(2.0**40, 32), min_size=12, max_size=80, unique=True), some(12))
def test_quantile_bins_of_distinct_values_are_even(values, n_bins):
    samples = np.float32(values)[:, None]
    counts = np.bincount(fit_grid(samples, n_bins).cell(samples), minlength=n_bins)
    assert np.abs(counts - len(values) / n_bins).max() <= 1


@pytest.mark.parametrize("method", ["dct", "dft", "db4", "svd"])
@seeded
@given(entries=tables)
def test_keeping_every_component_keeps_the_table(method, entries):
    table = bases.project(entries, method, 16 * entries.size)
    np.testing.assert_allclose(table.dense, entries.reshape(-1, entries.shape[-1]), atol=1e-4)


@pytest.mark.parametrize("method", ["dct", "dft", "svd"])
@seeded
@given(entries=tables, components=some(30))
def test_a_projection_is_orthogonal_and_improves_with_each_component(method, entries, components):
    fewer, more = (bases.project(entries, method, components + n).dense.ravel() for n in (0, 1))
    residual = entries.ravel() - fewer
    assert abs(residual @ fewer) <= 1e-5 * np.sum(entries**2) + 1e-12
    assert np.linalg.norm(entries.ravel() - more) <= np.linalg.norm(residual) + 1e-3


@seeded
@given(matrices(some(6), some(4), 2.0**60), st.sampled_from(REAL_FORMATS))
def test_storing_numbers_keeps_their_order_and_is_done_once(values, format):
    stored = Numbers.of(values, format).values
    np.testing.assert_array_equal(Numbers.of(stored, format).values, stored)
    np.testing.assert_array_equal(stored.astype(np.float32), stored)
    ranked = np.take_along_axis(stored, values.argsort(axis=0), axis=0)
    assert np.all(np.diff(ranked, axis=0) >= 0)


def saved_and_read(tree):
    write_archive(file := io.BytesIO(), tree)
    return read_archive(io.BytesIO(file.getvalue()))


numeric = st.one_of(arrays.boolean_dtypes(), arrays.integer_dtypes(), arrays.floating_dtypes())
any_array = arrays.arrays(numeric, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
trees = st.recursive(
    st.none() | st.integers() | st.floats() | st.text() | any_array | any_array.map(np.transpose),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@seeded
@given(trees)
def test_any_tree_survives_the_file(tree):
    assume("$array" not in repr(tree))
    read = saved_and_read({"tree": tree})["tree"]
    np.testing.assert_equal(read, tree)
    assert repr(read) == repr(tree)  # the same types too


@seeded
@given(st.sampled_from(list(KINDS)), st.sampled_from(REAL_FORMATS), st.data())
def test_any_policy_acts_the_same_after_the_file(kind, format, data):
    policy = make_policy(kind, format)
    read = Policy.from_tree(saved_and_read({"policy": policy.to_tree()})["policy"])
    inputs = data.draw(matrices(some(4), st.just(policy.observation_space.size), 2.0**100))
    actions, _ = read.predict(inputs)
    np.testing.assert_array_equal(actions, policy.predict(inputs)[0], strict=True)
    flat, space = read.action_space.flatten(actions), read.action_space
    assert np.all((space.low <= flat) & (flat <= space.high))
    assert read.nbytes == policy.nbytes
