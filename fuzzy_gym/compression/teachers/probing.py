"""Trying a teacher out, to see whether it was read rightly."""

from collections.abc import Iterable

import numpy as np

from fuzzy_gym.compression.teachers.base import Teacher
from fuzzy_gym.compression.teachers.normalization import Normalizer
from fuzzy_gym.simulation.task import Task

_WIDEST = 1e3  # wider bounds say nothing of where a feature lies


def made_up_features(normalizer: Normalizer, count: int) -> np.ndarray:
    """Flat raw features (count, d) in the observation space, the same at every call."""
    space, rng = normalizer.space, np.random.default_rng(0)
    draws = rng.standard_normal((count, space.size))
    features = normalizer.typical(draws)
    low, high = space.low.clip(-1e30, 1e30), space.high.clip(-1e30, 1e30)
    anywhere = space.discrete | ((high - low <= _WIDEST) & (features == draws).all(axis=0))
    uniform = low + rng.random(features.shape) * (high - low + space.discrete)
    features = np.where(anywhere, uniform, features).clip(low, high)
    return np.where(space.discrete, np.floor(features), features)


def features_at_all_scales(normalizer: Normalizer, count: int) -> np.ndarray:
    """`count` made-up features, and as many again that close in on zero or the bounds' middle.

    A controller saturates on most of a wide space, where its outputs show little about it.
    """
    space, features = normalizer.space, made_up_features(normalizer, count)
    low, high = space.low.clip(-1e30, 1e30), space.high.clip(-1e30, 1e30)
    middle = np.where(high - low < 1e30, (low + high) / 2, 0)
    centers = np.resize([np.zeros(space.size), middle], features.shape).clip(low, high)
    nearer = centers + np.geomspace(0.1, 1e-6, count)[:, None] * (features - centers)
    return np.vstack([features, np.where(space.discrete, features, nearer)])


def play(teacher: Teacher, seeds: Iterable[int]) -> np.ndarray:
    with Task(teacher.env, masked=teacher.uses_masks) as task:
        return task.play(teacher, list(seeds)).returns
