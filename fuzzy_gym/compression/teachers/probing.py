"""Trying a teacher out, to see whether it was read rightly."""

from collections.abc import Iterable

import numpy as np

from fuzzy_gym.compression.teachers.base import Teacher
from fuzzy_gym.compression.teachers.normalization import Normalizer
from fuzzy_gym.tasks.task import Task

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


def play(teacher: Teacher, seeds: Iterable[int]) -> np.ndarray:
    with Task(teacher.env, masked=teacher.uses_masks) as task:
        return task.play(teacher, list(seeds)).returns
