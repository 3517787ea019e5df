import numpy as np
import pytest

from fuzzy_gym.fuzzy.fitting import fade_width, slope_operator


@pytest.mark.parametrize("n_features", [1, 2, 5])
def test_corrected_slopes_of_a_linear_function_are_exact(n_features):
    rng = np.random.default_rng(0)
    centers, slope = rng.normal(size=(30, n_features)), rng.normal(size=n_features)
    slopes = slope_operator(centers, 1.5) @ (centers @ slope + 7)
    np.testing.assert_allclose(slopes, np.tile(slope, (30, 1)), atol=1e-8)


def test_uncorrected_slopes_are_equation_3_6():
    rng = np.random.default_rng(0)
    z, f = rng.normal(size=(6, 2)), rng.normal(size=6)
    gaps, rises = z[1:] - z[0], f[1:] - f[0]
    lengths = np.linalg.norm(gaps, axis=1)
    nu = lengths**-4 / (lengths**-4).sum()
    expected = (nu * rises / lengths**2) @ gaps
    np.testing.assert_allclose(slope_operator(z, 1.5, corrected=False)[0] @ f, expected)


def test_no_slope_is_invented_where_the_centres_show_none():
    on_a_line = np.array([[0.0, 1], [1, 1], [3, 1]])
    np.testing.assert_allclose(slope_operator(on_a_line, 2) @ [0, 2, 6], [[2, 0]] * 3, atol=1e-12)
    assert not slope_operator(on_a_line[:1], 2).any()


def test_fade_width_is_twice_the_median_gap():
    assert fade_width(np.array([[0.0], [3], [6], [100]])) == 6
