import numpy as np
import pytest
from gymnasium import spaces

from fuzzy_gym import FuzzyGymError
from fuzzy_gym.runtime.heads import Continuous, Probabilities, Scores, student_head
from fuzzy_gym.runtime.numbers import Numbers
from fuzzy_gym.runtime.partitions import (
    Grid,
    Lattice,
    Memberships,
    NearestFew,
    Voronoi,
    Whole,
    memberships,
)
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.tables import Dense, Sloped, fused_forward
from fuzzy_gym.simulation.environment.spaces import from_gymnasium

N = Numbers.of
LINE = from_gymnasium(spaces.Box(-5, 5, (1,)))
TORQUE = from_gymnasium(spaces.Box(0, 10, (1,)))


def two_rules():
    partition = Memberships(N([[0], [1]]), N([1]), N(2))
    return Policy(LINE, partition, Sloped(N([[0], [1]]), N([[[2]], [[0]]])), Continuous(TORQUE))


def lottery():
    head = Probabilities(TORQUE, N([[0, 1, 4, 10]]))
    return Policy(LINE, Grid.from_edges([np.zeros(1)]), Dense(N([[1, -2, 3], [0, -1, 0]])), head)


@pytest.mark.parametrize(
    ("x", "fuzzifier", "expected"), [(0.25, 2, [0.9, 0.1]), (0.25, 1.001, [1, 0]), (0, 2, [1, 0])]
)
def test_memberships_by_hand(x, fuzzifier, expected):
    weights = Memberships(N([[0], [1]]), N([1]), N(fuzzifier)).locate(np.array([x])).weights
    np.testing.assert_allclose(weights, expected, atol=1e-12)


def test_memberships_along_another_axis_and_with_a_floor():
    squared = np.array([[1.0, 9], [4, 1], [1e6, 9]])
    weights = np.array([[1, 1 / 9], [1 / 4, 1], [0.01, 1 / 9]])
    np.testing.assert_allclose(memberships(squared, 2, 0, 0.01), weights / weights.sum(axis=0))
    assert squared[2, 0] == 1e6


def test_a_saved_head_still_scales_by_bounds_that_count_as_none():
    vast = from_gymnasium(spaces.Box(-(2.0**120), 2.0**120, (1,)))
    assert not vast.bounded
    assert Continuous(vast, scaled=True).act(np.array([0.5])).tolist() == [2.0**119]
    assert student_head(vast).act(np.array([0.5])).tolist() == [0.5]


def test_a_fuzzifier_of_one_is_refused():
    with pytest.raises(FuzzyGymError, match="greater than 1"):
        Memberships(N([[0], [1]]), N([1]), N(1))


def test_nearest_few_by_hand():
    partition = NearestFew(N([[0], [1], [2], [9]]), N([1]), N([-9]), N([9]), 2)
    cells, weights, *_ = partition.locate(np.array([0.0]))
    assert cells.tolist() == [0, 1]
    np.testing.assert_allclose(weights, np.array([1, 0.75**2]) / (1 + 0.75**2))


def test_hard_cells_by_hand():
    grid = Grid.from_edges([np.array([0.0, 1.0]), np.array([5.0])])
    assert grid.cell(np.array([[-9, 0], [0, 5], [0.5, 4], [9, 9]])).tolist() == [0, 3, 2, 5]
    assert Lattice((3,), (-1,)).cell(np.array([[-7], [0], [1], [8]])).tolist() == [0, 1, 2, 2]
    voronoi = Voronoi(N([[0, 0], [1, 100]]), N([1, 0.001]))
    assert voronoi.cell(np.array([[0.4, 100], [0.6, 0], [1e15, 0]])).tolist() == [0, 1, 1]


def test_rules_by_hand():
    # Memberships (0.9, 0.1) of outputs (0.5, 1) give 0.55, on a range of 5 +- 5.
    action, _ = two_rules().predict([0.25])
    assert action.dtype == np.float32
    np.testing.assert_allclose(action, [7.75])
    assert two_rules().predict([[-3e38], [3e38]])[0].tolist() == [[0], [10]]


def test_a_large_batch_equals_single_observations():
    policy, batch = two_rules(), np.linspace(-1, 1, 600_001)[:, None]
    actions, _ = policy.predict(batch)
    assert actions[::100_000].tolist() == [policy.predict(x)[0].tolist() for x in batch[::100_000]]


def test_bytes_count_every_constant():
    # Centres, scale, fuzzifier, values and slopes in float32; two action bounds in float8.
    assert two_rules().nbytes == 4 * (2 + 1 + 1 + 2 + 2) + 2


def test_an_action_grid_reaches_the_extremes():
    head = Scores(from_gymnasium(spaces.Box(-2, 2, (1,))), levels=3)
    assert head.act(np.eye(3)).tolist() == [[-2], [0], [2]]


def test_masks_follow_sb3_contrib():
    head = Scores(from_gymnasium(spaces.MultiDiscrete([2, 3], start=[10, 20])))
    scores = np.arange(6.0)
    assert head.act(scores).tolist() == [11, 22]
    assert head.act(scores, [1, 0, 1, 1, 0]).tolist() == [10, 21]
    with pytest.raises(FuzzyGymError, match="allows no action"):
        head.act(scores, [0, 0, 1, 1, 1])


def test_the_first_score_may_be_implicit():
    head = Scores(from_gymnasium(spaces.Discrete(3, start=5)), first_is_zero=True)
    policy = Policy(LINE, Whole(1), Sloped(N([[0, -1]]), N([[[1], [2]]])), head)
    assert policy.predict([[-1], [0.5], [2]])[0].tolist() == [5, 6, 7]


def test_rows_are_clipped_and_renormalised():
    policy = lottery()
    mass = np.exp(policy.log_prob([[-1]] * 3 + [[1]], [[0.2], [2], [10], [2]]))
    np.testing.assert_allclose(mass, [0.25, 0, 0.75, 1 / 3])
    assert policy.predict([-1])[0].tolist() == [7]


def test_samples_follow_the_row_and_noise_fills_the_bin():
    policy, rng, batch = lottery(), np.random.default_rng(0), np.full((20_000, 1), -1)
    plain, noisy = policy.sample(batch, rng), policy.sample(batch, rng, noise=True)
    assert set(plain.ravel()) == {0.5, 7}
    shares = np.histogram(noisy, [0, 0.5, 1, 4, 7, 10])[0] / len(batch)
    np.testing.assert_allclose(shares, [0.125, 0.125, 0, 0.375, 0.375], atol=0.012)


def test_a_deterministic_policy_is_a_point_mass():
    assert two_rules().log_prob([[0.25], [0.25]], [[7.75], [7]]).tolist() == [0, -np.inf]


def test_a_huge_grid_is_refused_by_its_count():
    with pytest.raises(FuzzyGymError, match=r"100,000,000,000,000,000,000 cells.*rules"):
        Grid.from_edges([np.arange(9.0)] * 20)


@pytest.mark.parametrize("spread", [0, 1, 1e15])
def test_the_shortcut_for_rules_equals_the_general_read(spread):
    rng = np.random.default_rng(0)
    partition = Memberships(N(rng.normal(size=(4, 3))), N([1, 2, 1e3]), N(1.25))
    table = Sloped(N(rng.normal(size=(4, 2))), N(rng.normal(size=(4, 2, 3))))
    features = partition.centers.values + spread * rng.normal(size=(5, 4, 3))
    expected = table.read(partition.locate(features))
    read = fused_forward(partition, table)
    np.testing.assert_allclose(read(features), expected, rtol=1e-9)
    np.testing.assert_allclose(read(features[0, 0]), expected[0, 0], rtol=1e-9)
