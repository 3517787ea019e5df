"""Comparing both sides under small disturbances that nobody asked for. It decides no verdict."""

import math
from dataclasses import dataclass

import numpy as np

from fuzzy_gym.certification.certificate import EndingCounts, count_endings
from fuzzy_gym.certification.terms import Terms
from fuzzy_gym.tasks.conditions import read_conditions
from fuzzy_gym.tasks.episodes import Episodes
from fuzzy_gym.tasks.figures import CHATTER

NOISE, DELAY = read_conditions({"5% noise": {"noise": 0.05}, "one step of delay": {"delay": 1}})
_PROBE_STEPS, _PROBE_EPISODES = 24_000, (24, 200)
# A student may lose this share of what the disturbance costs its teacher, beyond the tolerance.
_SHARE_OF_DAMAGE = 0.25
# Much more chatter is this many times the teacher's, and at least this much a step.
_CHATTER_RATIO, _LEAST_CHATTER = 2.0, 0.02


@dataclass(frozen=True)
class Probe:
    """Mean returns of both sides on the same seeds, under one disturbance."""

    description: str
    episodes: int
    teacher: float
    student: float
    teacher_endings: EndingCounts
    student_endings: EndingCounts
    worse: bool

    @classmethod
    def of(cls, description: str, terms: Terms, teacher: Episodes, student: Episodes) -> "Probe":
        damage = max(0, terms.baseline.teacher.returns.mean() - teacher.returns.mean())
        allowed = terms.tolerance + _SHARE_OF_DAMAGE * damage
        reach = max(terms.first_cap, 4 * allowed)
        gains = (student.returns - teacher.returns).clip(-reach, reach)
        endings = 1.0 * terms.habit.broken_by(teacher) - terms.habit.broken_by(student)
        return cls(
            description=description,
            episodes=len(teacher),
            teacher=float(teacher.returns.mean()),
            student=float(student.returns.mean()),
            teacher_endings=count_endings(terms, teacher),
            student_endings=count_endings(terms, student),
            worse=_is_below(gains, -allowed)
            or _is_below(endings, -terms.ending_allowance)
            or bool(student.returns.mean() < teacher.returns.mean() - reach),
        )


def probe_episodes(terms: Terms, is_late: bool) -> int:
    affordable = 0 if is_late else _PROBE_STEPS / terms.baseline.teacher.lengths.mean()
    return int(np.clip(affordable, *_PROBE_EPISODES))


def chatters(teacher: float | None, student: float | None) -> bool:
    """Whether the student's mean chatter is much more than the teacher's."""
    if teacher is None or student is None:
        return False
    return student > max(_CHATTER_RATIO * teacher, teacher + _LEAST_CHATTER)


def mean_chatter(played: Episodes) -> float | None:
    values = played.figures.values(CHATTER, "mean")
    return float(values[np.isfinite(values)].mean()) if np.isfinite(values).any() else None


def _is_below(values: np.ndarray, level: float) -> bool:
    return bool(values.mean() + 1.5 * values.std() / math.sqrt(len(values)) < level)
