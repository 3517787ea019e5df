"""The statistics behind the choice of features, against hand calculations."""

import numpy as np
import pytest

from fuzzy_gym.agents.adaptive.dependence import evidence, occasions


def test_evidence_counts_blocks_and_not_steps():
    # Three blocks of 8 with sums 8, 8 and -4: 12 / sqrt(64 + 64 + 16).
    misses = np.repeat([1.0, 1.0, -0.5], 8)[:, None]
    assert evidence(np.ones((24, 1)), misses) == pytest.approx(1)


def test_a_sure_but_negligible_effect_is_no_evidence():
    probe = np.ones((800, 1))
    assert evidence(probe, 0.1 * probe) == pytest.approx(10)
    assert evidence(probe, 0.01 * probe) == 0


def test_occasions_are_the_blocks_with_a_miss():
    misses = np.zeros((100, 3))
    misses[:8, 0] = misses[[0, 30, 60, 99], 1] = 2
    assert occasions(misses) == pytest.approx([1, 4, 0])
