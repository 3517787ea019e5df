"""A bench for a teacher that is a function, as `compress` would set it up."""

from contextlib import contextmanager
from functools import partial

import numpy as np

from fuzzy_gym.certification.criteria import Criteria
from fuzzy_gym.certification.examination import Examination
from fuzzy_gym.compression.judging import Judge
from fuzzy_gym.compression.options import Request
from fuzzy_gym.compression.selection import Standings
from fuzzy_gym.compression.students.family import Bench
from fuzzy_gym.compression.students.store import Store
from fuzzy_gym.compression.students.training import Trainer
from fuzzy_gym.compression.teachers import load_teacher
from fuzzy_gym.compression.workshop import Workshop
from fuzzy_gym.simulation.task import Task


@contextmanager
def bench_for(act, env, rollouts=64, **request):
    """Yields the bench and a judge."""
    teacher, request = load_teacher(act, env), Request(**request)
    with Task(teacher.env, teacher) as task:
        examine = partial(
            Examination, task, teacher, seed=0, expert=teacher.expert, rollouts=rollouts
        )
        baseline = (examination := examine(Criteria())).as_trained.baseline
        if baseline.has_no_cost:  # a flawless teacher's default tolerance would take long to meet
            examination = examine(Criteria(return_tolerance=0.02 * baseline.lead))
        workshop = Workshop.of(examination, teacher, request)
        yield Bench(workshop, Store(workshop), Standings(request.max_bytes)), Judge(examination)


def trainer_for(bench, seed=0):
    return Trainer(bench.store.examples(), np.random.default_rng(seed))
