"""Whether there is anything to remember. Most tasks end here, so these take next to no time."""

import math
from contextlib import suppress

import numpy as np

from fuzzy_gym.compression.teachers import Teacher
from fuzzy_gym.compression.teachers.function import as_given
from fuzzy_gym.simulation.actors import ObservationBatch
from fuzzy_gym.simulation.conditions.settings import Delay
from fuzzy_gym.simulation.episodes import Episodes
from fuzzy_gym.simulation.task import Task

_QUESTIONS = 64
_ROUNDING = 1e-3  # of the labels' range
_LONGEST_WINDOW = 5  # a filter may have forgotten what lies beyond this, and is better kept as one


def window(teacher: Teacher, shown: Episodes) -> float:
    """How many of the latest observations decide its labels: 1, a few, or else infinity.

    A function may keep a state without saying so. So it is asked again about some steps of
    `shown`, each time with only so many of the steps that led there.
    """
    if (teacher.batched and not teacher.has_memory) or shown.lengths.max() == 1:
        return 1
    # One that covers most of an episode would say nothing.
    longest = np.clip(shown.lengths.max() // 3, 1, _LONGEST_WINDOW)
    with suppress(Exception):  # a teacher need not make sense of a piece of an episode
        return next(
            (own for own in range(1, longest + 1) if _is_enough(teacher, shown, own)), math.inf
        )
    return math.inf


def longest_delay(task: Task) -> int:
    """The most steps by which any of its conditions holds an action back."""
    settings = (one for condition in task.conditions for one in condition.settings)
    delays = (one.value for one in settings if isinstance(one, Delay))
    return int(max((getattr(own, "high", own) for own in delays), default=0))


def _is_enough(teacher: Teacher, shown: Episodes, steps: int) -> bool:
    rows = np.random.default_rng(0).permutation(np.flatnonzero(shown.times >= steps))[:_QUESTIONS]
    slack = _ROUNDING * np.ptp(np.nan_to_num(shown.labels[rows], neginf=0), axis=0)
    answers = ((_answer(teacher, shown, row, steps), shown.labels[row]) for row in rows)
    return all(np.allclose(*pair, 0, slack) for pair in answers)


def _answer(teacher: Teacher, shown: Episodes, last: int, steps: int) -> np.ndarray:
    memory = teacher.begin(int(shown.seeds[shown.owners[last]]))
    for row in range(last + 1 - steps, last + 1):
        features, masks = shown.features[[row]], shown.masks[[row]] if shown.masks.size else None
        observation = as_given(teacher.observation_space.unflatten(features[0]))
        labels = teacher.label(ObservationBatch([observation], features, masks, [memory]))
    return labels[0]
