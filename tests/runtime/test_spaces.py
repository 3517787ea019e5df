import numpy as np
import pytest
from gymnasium import spaces

from fuzzy_gym import FuzzyGymError
from fuzzy_gym.simulation.environment.spaces import from_gymnasium, to_gymnasium

SPACES = [
    spaces.Box(-1, 2, ()),
    spaces.Box(-np.inf, np.inf, (2, 2), np.float64),
    spaces.Box(0, 9, (3,), np.int64),
    spaces.Discrete(3, start=-5),
    spaces.MultiDiscrete([2, 3], start=[1, -1]),
    spaces.MultiBinary(3),
    spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
    spaces.Dict([("z", spaces.Discrete(4)), ("a", spaces.Box(0, 1, (2,)))]),
]


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_spaces_and_values_survive_the_round_trip(space):
    described = from_gymnasium(space)
    assert to_gymnasium(described) == space
    space.seed(0)
    value = space.sample()
    restored = described.unflatten(described.flatten(value))
    np.testing.assert_allclose(spaces.flatten(space, restored), spaces.flatten(space, value), 1e-6)


def test_features_follow_gymnasiums_order_with_one_slot_for_a_discrete_value():
    space = from_gymnasium(SPACES[-1])
    assert space.flatten({"a": [0.25, 0.5], "z": 3}).tolist() == [3, 0.25, 0.5]
    assert space.flatten({"a": np.zeros((5, 2)), "z": np.ones(5)}).shape == (5, 3)
    assert space.names() == ["obs['z']", "obs['a'][0]", "obs['a'][1]"]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_non_finite_feature_is_named(bad):
    with pytest.raises(FuzzyGymError, match=r"non-finite observation: obs\[1\]\[0\]"):
        from_gymnasium(SPACES[1]).flatten([[0, 0], [bad, 0]])


def test_a_wrong_shape_is_named():
    with pytest.raises(FuzzyGymError, match=r"\(2, 2\).*\(3,\)"):
        from_gymnasium(SPACES[1]).flatten([1, 2, 3])


@pytest.mark.parametrize(
    ("space", "cause"),
    [(spaces.Box(0, 255, (8, 8, 3), np.uint8), "image"), (spaces.Text(3), "Text")],
)
def test_unsupported_spaces_are_refused(space, cause):
    with pytest.raises(FuzzyGymError, match=cause):
        from_gymnasium(space)
