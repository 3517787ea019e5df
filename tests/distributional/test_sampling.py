import numpy as np
from numpy.testing import assert_allclose

from fuzzy_gym.distributional.sampling import greedy_action, hold_length, random_action, uniform

MASK = np.array([True, False, True, True])


def shares(draw):
    state = np.array([1], np.uint64)
    return np.bincount([draw(state) for _ in range(20_000)], minlength=4) / 20_000


def test_uniform_follows_the_reference_splitmix64():
    assert uniform(np.zeros(1, np.uint64)) == (0xE220A8397B1DCDAF >> 11) / 2**53


def test_random_actions_are_uniform_over_the_mask():
    assert_allclose(shares(lambda state: random_action(MASK, state)), MASK / 3, atol=0.015)


def test_greedy_ties_are_shared_and_masked_actions_skipped():
    q = np.array([1.0, 9.0, 0.0, 1.0 - 1e-9])
    found = shares(lambda state: greedy_action(q, MASK, 1e-6, state))
    assert_allclose(found, [0.5, 0, 0, 0.5], atol=0.015)


def test_holds_have_a_heavy_tail():
    assert_allclose(shares(hold_length)[:4], [0, 1 / 2, 1 / 6, 1 / 12], atol=0.015)
