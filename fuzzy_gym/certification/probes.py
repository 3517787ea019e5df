"""Comparing both sides under small disturbances that nobody asked for. It decides no verdict."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fuzzy_gym.certification.acceptance import AcceptanceCriteria
from fuzzy_gym.certification.certificate import EndingCounts, Figure
from fuzzy_gym.simulation.conditions import Condition
from fuzzy_gym.simulation.conditions.settings import Delay, Noise
from fuzzy_gym.simulation.episodes import Episodes
from fuzzy_gym.simulation.figures import CHATTER

NOISE = Condition("5% noise", (Noise(None, 0.05),))
DELAY = Condition("one step of delay", (Delay(None, 1),))
_PROBE_STEPS, _PROBE_EPISODES = 24_000, (24, 200)
# A student may lose this share of what the disturbance costs its teacher, beyond the tolerance.
_SHARE_OF_DAMAGE = 0.25
# Much more chatter is this many times the teacher's, and at least this much a step.
_CHATTER_RATIO, _MIN_CHATTER = 2.0, 0.02


@dataclass(frozen=True)
class EventCounts:
    """In how many episodes each side does what `description` says."""

    description: str
    teacher: int
    student: int


@dataclass(frozen=True)
class Probe:
    """Mean returns of both sides on the same seeds, under one disturbance.

    `event` is the one in which the student falls furthest behind.
    """

    description: str
    episodes: int
    teacher: float
    student: float
    teacher_endings: EndingCounts
    student_endings: EndingCounts
    event: EventCounts
    worse: bool

    @classmethod
    def of(
        cls, description: str, acceptance: AcceptanceCriteria, teacher: Episodes, student: Episodes
    ) -> "Probe":
        damage = max(0, acceptance.baseline.teacher.returns.mean() - teacher.returns.mean())
        allowed = acceptance.tolerance + _SHARE_OF_DAMAGE * damage
        reach = max(acceptance.first_cap, 4 * allowed)
        gains = (student.returns - teacher.returns).clip(-reach, reach)
        event, event_gains = min(
            (
                (event, 1.0 * event.went_badly(teacher) - event.went_badly(student))
                for event in acceptance.claimed_events([teacher, student])
            ),
            key=lambda pair: pair[1].mean(),
        )
        counts = (int(event.occurs(side).sum()) for side in (teacher, student))
        return cls(
            description=description,
            episodes=len(teacher),
            teacher=float(teacher.returns.mean()),
            student=float(student.returns.mean()),
            teacher_endings=EndingCounts.of(teacher),
            student_endings=EndingCounts.of(student),
            event=EventCounts(event.description, *counts),
            worse=_is_below(gains, -allowed)
            or _is_below(event_gains, -event.allowance)
            or bool(student.returns.mean() < teacher.returns.mean() - reach),
        )


def probe_episodes(acceptance: AcceptanceCriteria, is_late: bool) -> int:
    affordable = 0 if is_late else _PROBE_STEPS / acceptance.baseline.teacher.lengths.mean()
    return int(np.clip(affordable, *_PROBE_EPISODES))


def chatters(teacher: float | None, student: float | None) -> bool:
    """Whether the student's mean chatter is much more than the teacher's."""
    if teacher is None or student is None:
        return False
    return student > max(_CHATTER_RATIO * teacher, teacher + _MIN_CHATTER)


def chattering(figures: Mapping[str, Figure]) -> list[str]:
    """The figures of chatter, for all actuators or for one, in which the student has much more."""
    return [
        key
        for key, figure in figures.items()
        if key.partition("[")[0] == CHATTER
        and chatters(figure.teacher["mean"], figure.student["mean"])
    ]


def _is_below(values: np.ndarray, level: float) -> bool:
    return bool(values.mean() + 1.5 * values.std() / math.sqrt(len(values)) < level)
