"""All that a student family may use. It holds no certificate, no seed of one, and no clock."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import cloudpickle
import numpy as np

from fuzzy_gym.certification.plan import TestPlan
from fuzzy_gym.compression.options import Request
from fuzzy_gym.compression.teachers import Teacher
from fuzzy_gym.simulation.episodes import Episodes
from fuzzy_gym.simulation.task import Task


@dataclass(frozen=True)
class Workshop:
    """Where students are made.

    Attributes:
        task: Each episode's seed picks one of the conditions to be passed, or none.
        disturbed: The task under a little noise or delay, if the judge will look at those.
        demonstrations: The teacher's recorded episodes in `task`, with its labels.
        merit: For episodes of `task`, each one's return less what it costs towards the endings
            and the limits.
        tolerance: The return that may be lost as trained.
    """

    task: Task
    disturbed: Task | None
    teacher: Teacher
    demonstrations: Episodes
    merit: Callable[[Episodes], np.ndarray]
    tolerance: float
    request: Request

    @classmethod
    def of(cls, test_plan: TestPlan, teacher: Teacher, request: Request) -> "Workshop":
        cases, probes = test_plan.open_cases, test_plan.probes
        task = test_plan.task.cut_at(max(case.baseline.horizon for case in cases))
        shown = []
        for index, case in enumerate(cases):
            own = case.baseline.demonstrations
            if len(picked := np.flatnonzero(own.seeds % len(cases) == index)):
                shown.append(own.select(picked))

        def merit(played: Episodes) -> np.ndarray:
            merits = np.array([case.acceptance.merit(played) for case in cases])
            return merits[played.seeds % len(cases), np.arange(len(played))]

        if not task.plan.teacher_repeats:
            # Advising poor students could wind up the teacher that the certificate will play.
            with suppress(Exception):
                teacher = cloudpickle.loads(cloudpickle.dumps(teacher))
        return cls(
            task=task.under(*(case.condition for case in cases)),
            disturbed=task.under(*probes) if probes else None,
            teacher=teacher,
            demonstrations=Episodes.join(shown),
            merit=merit,
            tolerance=test_plan.as_trained.acceptance.tolerance,
            request=request,
        )
