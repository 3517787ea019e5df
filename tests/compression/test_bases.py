import numpy as np
import pytest
import scipy.fft

from fuzzy_gym.compression.bases import project


@pytest.mark.parametrize("method", ["dct", "dft", "db4", "svd"])
@pytest.mark.parametrize("shape", [(5, 7), (3, 1), (1, 1), (24, 9, 2)])
def test_keeping_everything_gives_the_same_table(method, shape):
    table = np.random.default_rng(0).random(shape)
    np.testing.assert_allclose(project(table, method, 10**6).dense.reshape(shape), table, atol=1e-5)


def test_dct_keeps_the_largest_coefficients():
    table = np.random.default_rng(0).random((6, 5, 3))
    spectrum = scipy.fft.dctn(table, norm="ortho")
    spectrum[np.abs(spectrum) < np.sort(np.abs(spectrum), axis=None)[-7]] = 0
    expected = scipy.fft.idctn(spectrum, norm="ortho").reshape(30, 3)
    np.testing.assert_allclose(project(table, "dct", 7).dense, expected, atol=1e-6)


def test_two_fourier_coefficients_hold_a_constant_policy_and_one_a_wave():
    constant = np.tile([0.3, 0.7], (10, 1))
    np.testing.assert_allclose(project(constant, "dft", 2).dense, constant, atol=1e-7)
    wave = np.cos(2 * np.pi * 3 * np.arange(16) / 16 + 1)[None]
    np.testing.assert_allclose(project(wave, "dft", 1).dense, wave, atol=1e-7)


def test_svd_leaves_the_error_of_the_dropped_singular_values():
    table = np.random.default_rng(0).random((12, 8))
    error = np.linalg.norm(project(table, "svd", 3).dense - table)
    assert error == pytest.approx(np.linalg.norm(np.linalg.svd(table)[1][3:]), rel=1e-5)


def test_a_mixture_finds_two_far_points_from_float32():
    table = np.zeros((1, 10_000), np.float32)
    table[0, [0, 9999]] = 0.5
    mixture = project(table, "gmm", 2)
    np.testing.assert_allclose(np.sort(mixture.means.values[:, 1]), [0, 9999], atol=0.05)


@pytest.mark.parametrize(("method", "count", "error"), [("gmm", 2, 0.05), ("fixed-gmm", 200, 0.2)])
def test_a_mixture_recovers_a_two_peaked_density(method, count, error):
    bins = np.arange(100)
    density = np.exp(-(((bins - 25) / 5) ** 2) / 2) + 0.5 * np.exp(-(((bins - 70) / 8) ** 2) / 2)
    density /= density.sum()
    fitted = project(density[None], method, count).dense[0]
    assert np.abs(fitted / fitted.sum() - density).sum() < error


def test_a_mixture_of_rows_recovers_a_step():
    step = np.where(np.arange(40) < 20, -1.0, 1.0)[:, None]
    assert np.array_equal(np.sign(project(step, "gmm", 2, is_density=False).dense), step)
