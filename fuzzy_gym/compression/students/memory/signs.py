"""Whether there is anything to remember. Most tasks end here, so these take next to no time."""

import math
from contextlib import suppress

import numpy as np

from fuzzy_gym.compression.teachers import Teacher
from fuzzy_gym.compression.teachers.function import as_given
from fuzzy_gym.tasks.actors import Sight
from fuzzy_gym.tasks.conditions.settings import Delay
from fuzzy_gym.tasks.episodes import Episodes
from fuzzy_gym.tasks.task import Task

_QUESTIONS = 64
_ROUNDING = 1e-3  # of the advice's range
_WINDOWS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 17)


def window(teacher: Teacher, shown: Episodes) -> float:
    """How many of the latest observations decide its advice: 1 without memory, or up to infinity.

    A function may keep a state without saying so. So it is asked again about some steps of
    `shown`, each time with only so many of the steps that led there.
    """
    if teacher.batched and not teacher.has_memory:
        return 1
    rows = np.random.default_rng(0).permutation(len(shown.features))[:_QUESTIONS]
    advice = np.nan_to_num(shown.advice[rows], neginf=0)
    slack = _ROUNDING * np.ptp(advice, axis=0)
    with suppress(Exception):  # a teacher need not make sense of a piece of an episode
        for steps in _WINDOWS:
            answers = (_answer(teacher, shown, row, steps) for row in rows)
            if all(
                np.allclose(own, shown.advice[row], 0, slack)
                for own, row in zip(answers, rows, strict=True)
            ):
                return steps
    return math.inf


def longest_delay(task: Task) -> int:
    """The most steps by which any of its conditions holds an action back."""
    settings = (one for condition in task.conditions for one in condition.settings)
    delays = (one.value for one in settings if isinstance(one, Delay))
    return int(max((getattr(own, "high", own) for own in delays), default=0))


def _answer(teacher: Teacher, shown: Episodes, last: int, steps: int) -> np.ndarray:
    memory = teacher.begin(int(shown.seeds[shown.owners[last]]))
    for row in range(last - min(steps - 1, shown.times[last]), last + 1):
        features, masks = shown.features[[row]], shown.masks[[row]] if shown.masks.size else None
        observation = as_given(teacher.observation_space.unflatten(features[0]))
        advice = teacher.advise(Sight([observation], features, masks, [memory]))
    return advice[0]
