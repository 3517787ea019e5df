import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from fuzzy_gym import FuzzyGymError
from fuzzy_gym.wrappers import FuzzyMembershipEncoder, KMeansDiscretizer, QuantileBinner

WRAPPERS = [KMeansDiscretizer, FuzzyMembershipEncoder, QuantileBinner]


class Observed(gym.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, space):
        self.observation_space = space


def unbounded(*shape):
    return Observed(spaces.Box(-np.inf, np.inf, shape))


@pytest.mark.parametrize(
    ("x", "fuzzifier", "expected"), [(0.25, 2, [0.9, 0.1]), (0.25, 1.001, [1, 0]), (0, 2, [1, 0])]
)
def test_memberships_by_hand(x, fuzzifier, expected):
    env = FuzzyMembershipEncoder(unbounded(1), centers=[[0], [1]], fuzzifier=fuzzifier)
    assert env.observation([x]) == pytest.approx(expected)


def test_k_means_finds_separate_clumps():
    clumps = np.array([[0, 0], [10, 0], [0, 10]])
    samples = clumps[:, None] + np.random.default_rng(0).normal(0, 0.1, (3, 50, 2))
    env = KMeansDiscretizer(unbounded(2), 3, observations=samples.reshape(-1, 2))
    assert env.centers[env.observation(clumps)] == pytest.approx(samples.mean(axis=1), abs=1e-5)


def test_scale_decides_which_centre_is_nearest():
    centers, point = [[0, 0], [1, 10]], [1, 1]
    assert KMeansDiscretizer(unbounded(2), centers=centers).observation(point) == 0
    assert KMeansDiscretizer(unbounded(2), centers=centers, scale=[1, 0.01]).observation(point) == 1


def test_quantile_bins_hold_equal_shares():
    samples = np.random.default_rng(0).exponential(size=(1000, 1))
    bins = QuantileBinner(unbounded(1), 4, observations=samples).observation(samples)
    assert np.bincount(bins[:, 0]).tolist() == [250] * 4


def test_a_rare_flag_gets_two_bins_and_a_constant_one():
    env = QuantileBinner(unbounded(2), 4, observations=[[0, 7]] * 9 + [[1, 7]])
    assert env.observation_space == spaces.MultiDiscrete([2, 1])
    assert env.observation([[0, 7], [1, 7], [5, -100]]).tolist() == [[0, 0], [1, 0], [1, 0]]


def test_flattened_cells_are_in_c_order():
    env = QuantileBinner(unbounded(2), edges=[[0], [1, 2]], flatten=True)
    assert env.observation_space == spaces.Discrete(6)
    assert env.observation([[-1, 0], [-1, 2], [0, 1]]).tolist() == [0, 2, 4]


def test_only_flattening_limits_the_number_of_cells():
    samples = np.random.default_rng(0).normal(size=(100, 20))
    env = QuantileBinner(unbounded(20), 10, observations=samples)
    assert env.observation_space == spaces.MultiDiscrete([10] * 20)
    with pytest.raises(FuzzyGymError, match=r"100,000,000,000,000,000,000 cells.*k-means"):
        QuantileBinner(unbounded(20), 10, observations=samples, flatten=True)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_units_and_precision_change_nothing(wrapper):
    samples = np.random.default_rng(0).normal(size=(300, 2))
    units = np.array([1e-6, 1e6])
    plain = wrapper(unbounded(2), 6, observations=samples)
    rescaled = wrapper(unbounded(2), 6, observations=samples * units)
    expected = plain.observation(samples)
    assert rescaled.observation(samples * units) == pytest.approx(expected, abs=1e-4)
    assert np.array_equal(plain.observation(samples.astype(np.float32)), expected)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 1, ()),
        spaces.Box(0, 1, (2, 2)),
        spaces.Discrete(9, start=-4),
        spaces.Dict(gear=spaces.Discrete(3, start=1), speed=spaces.Box(0, 1, (2,))),
        spaces.Tuple([spaces.Discrete(4), spaces.MultiBinary(2)]),
    ],
    ids=str,
)
def test_any_supported_space_is_encoded(wrapper, space):
    space.seed(0)
    samples = [space.sample() for _ in range(60)]
    env = wrapper(Observed(space), 3, observations=samples)
    encoded = [env.observation(sample) for sample in samples]
    assert all(value in env.observation_space for value in encoded)
    assert len(np.unique(encoded, axis=0)) >= 3


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_non_finite_observation_is_named(wrapper):
    env = wrapper(unbounded(2), 2, observations=[[0, 0], [1, 1]])
    with pytest.raises(FuzzyGymError, match=r"obs\[1\] is nan"):
        env.observation([0, np.nan])


@pytest.mark.parametrize(
    ("wrapper", "options", "cause"),
    [
        (FuzzyMembershipEncoder, {"fuzzifier": 1}, "greater than 1"),
        (
            KMeansDiscretizer,
            {"n_clusters": 14, "observations": np.tri(4, 2).cumsum(0)},
            "14 clusters to 4",
        ),
        (KMeansDiscretizer, {"n_clusters": 0}, "n_clusters"),
        (KMeansDiscretizer, {"n_clusters": 2.5}, "n_clusters"),
        (KMeansDiscretizer, {"seed": None}, "same fit"),
        (KMeansDiscretizer, {"centers": [[0, 1, 2]]}, r"needs \(n, 2\)"),
        (KMeansDiscretizer, {"centers": [[0, 1]], "n_clusters": 3}, "1 centres"),
        (KMeansDiscretizer, {"centers": [[0, 1]], "observations": [[0, 1]]}, "not both"),
        (KMeansDiscretizer, {"centers": [[0, 1]], "scale": [1]}, "scale"),
        (QuantileBinner, {"n_bins": 10**9}, "n_bins"),
        (QuantileBinner, {"flatten": "no"}, "flatten"),
        (QuantileBinner, {"observations": [[0, np.inf]]}, "non-finite"),
        (QuantileBinner, {"observations": [[0, 1], [2]]}, "array of numbers"),
        (QuantileBinner, {"observations": np.zeros((5, 3))}, r"shape \(n, 2\)"),
        (QuantileBinner, {"observations": np.zeros((0, 2))}, "shape"),
        (QuantileBinner, {"edges": [[1, 0], [0]]}, "must rise"),
        (QuantileBinner, {"edges": [0, 1]}, "each of its 2 features"),
        (QuantileBinner, {"edges": [[0, 1], [0]], "n_bins": 2}, "over 2 bins"),
    ],
)
def test_bad_input_is_named(wrapper, options, cause):
    with pytest.raises(FuzzyGymError, match=cause):
        wrapper(unbounded(2), **options)
