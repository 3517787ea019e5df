"""A bench for a teacher that is a function, as `compress` would set it up."""

from contextlib import contextmanager
from functools import partial

import numpy as np

from fuzzy_gym.certification.criteria import Criteria
from fuzzy_gym.certification.plan import TestPlan
from fuzzy_gym.compression.candidates import CandidateEvaluator
from fuzzy_gym.compression.dataset import DaggerDataset
from fuzzy_gym.compression.options import Request
from fuzzy_gym.compression.selection import Leaderboard
from fuzzy_gym.compression.students.family import Bench
from fuzzy_gym.compression.students.training import Trainer
from fuzzy_gym.compression.teachers import load_teacher
from fuzzy_gym.compression.workshop import Workshop
from fuzzy_gym.simulation.task import Task


@contextmanager
def bench_for(act, env, rollouts=64, **request):
    """Yields the bench and a judge."""
    teacher, request = load_teacher(act, env), Request(**request)
    with Task(teacher.env, teacher) as task:
        examine = partial(TestPlan, task, teacher, seed=0, expert=teacher.expert, rollouts=rollouts)
        baseline = (test_plan := examine(Criteria())).as_trained.baseline
        if baseline.has_no_cost:  # a flawless teacher's default tolerance would take long to meet
            test_plan = examine(Criteria(return_tolerance=0.02 * baseline.lead))
        workshop = Workshop.of(test_plan, teacher, request)
        yield (
            Bench(workshop, DaggerDataset(workshop), Leaderboard(request.max_bytes)),
            CandidateEvaluator(test_plan),
        )


def trainer_for(bench, seed=0):
    return Trainer(bench.store.examples(), np.random.default_rng(seed))
