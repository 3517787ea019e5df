"""Heads turn a table's outputs into actions that are ready for the environment."""

import numpy as np

from fuzzy_gym.runtime.heads.base import Head
from fuzzy_gym.runtime.heads.choices import (
    MAX_ACTIONS,
    Choice,
    Chooser,
    Probabilities,
    Scores,
    SeparateScores,
)
from fuzzy_gym.runtime.heads.continuous import Continuous
from fuzzy_gym.runtime.spaces import Space

__all__ = [
    "MAX_ACTIONS",
    "Choice",
    "Chooser",
    "Continuous",
    "Head",
    "Probabilities",
    "Scores",
    "SeparateScores",
    "student_head",
]

# Bounds say nothing of the actions' size if they are wider than this, or than this many times
# the range that is used.
_WIDEST_SCALED, _MOST_UNUSED = 2000.0, 20.0


def student_head(
    space: Space, actions: np.ndarray | None = None
) -> Continuous | Scores | SeparateScores:
    """The head with the fewest outputs that can give every action of a space.

    `actions`, a sample of the teacher's, show whether a Box's bounds are a useful scale.
    """
    if space.kind != "box":
        return Scores(space, first_is_zero=True) if space.size == 1 else SeparateScores(space)
    widest = _WIDEST_SCALED
    if actions is not None:
        widest = _MOST_UNUSED * float(np.ptp(actions.reshape(len(actions), -1), axis=0).max())
    return Continuous(
        space, scaled=space.bounded and bool(np.max(space.high - space.low) <= widest)
    )
