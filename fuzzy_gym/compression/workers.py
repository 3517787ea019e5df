"""Playing a teacher and its students, here or in worker processes."""

import pickle
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Self, TypeVar

import cloudpickle
import joblib
import numpy as np
from threadpoolctl import threadpool_limits

from fuzzy_gym.compression.teachers import Teacher
from fuzzy_gym.runtime.heads import Scores
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.tasks.episodes import Arena, Episodes

Item = TypeVar("Item")
Result = TypeVar("Result")

# A generation of refinement has 16 policies, so more workers would mostly wait.
_MOST_DEFAULT_WORKERS = 8
_EPISODES_PER_TASK = 25


class Bench:
    """A teacher and copies of its environment, in one process."""

    def __init__(self, teacher: Teacher) -> None:
        self.teacher, self.arena = teacher, Arena(teacher.env.make)
        self.masked = teacher.uses_masks and self.arena.has_masks

    def play(
        self,
        student: Policy | None,
        seeds: np.ndarray,
        record: bool = False,
        replayable: bool = False,
    ) -> Episodes:
        """Play a student, or with None the teacher."""
        act = self.teacher_act if student is None else student.act
        return self.arena.play(act, seeds, record, self.masked, replayable)

    def play_at_random(self, seeds: np.ndarray) -> Episodes:
        return self.arena.play(self.arena.random_policy(seeds[0]), seeds, masked=self.masked)

    def teacher_act(self, features: np.ndarray, masks: np.ndarray | None = None) -> np.ndarray:
        if masks is None:
            return self.teacher.act(features)
        return Scores(self.teacher.action_space).act(self.teacher.scores(features), masks)


class Workers:
    """Runs jobs on benches. Work is divided the same way whatever the number of processes."""

    def __init__(self, teacher: Teacher, n_jobs: int | None) -> None:
        self.bench = Bench(teacher)
        self._count = n_jobs or min(joblib.cpu_count(), _MOST_DEFAULT_WORKERS)
        self._parallel: joblib.Parallel | None = None
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        self._resources.enter_context(self.bench.arena)
        self._resources.enter_context(threadpool_limits(1))  # the arrays are too small to share
        if self._count > 1:
            try:
                payload = cloudpickle.dumps(self.bench.teacher)
            except (TypeError, pickle.PicklingError):  # say, a callable that holds a connection
                self._count = 1
                return self
            self._resources.enter_context(joblib.parallel_config("loky", inner_max_num_threads=1))
            pool = joblib.Parallel(
                self._count, batch_size=1, max_nbytes=None, initializer=_set_up, initargs=(payload,)
            )
            self._parallel = self._resources.enter_context(pool)
        return self

    def __exit__(self, *details: Any) -> None:
        self._resources.__exit__(*details)

    def _map(self, job: Callable[[Bench, Item], Result], items: Sequence[Item]) -> list[Result]:
        if self._parallel is None:
            return [job(self.bench, item) for item in items]
        return self._parallel(joblib.delayed(_run)(job, item) for item in items)

    def play(
        self,
        student: Policy | None,
        seeds: np.ndarray,
        record: bool = False,
        replayable: bool = False,
    ) -> Episodes:
        return self._spread(partial(_play_seeds, student, record, replayable), seeds)

    def play_at_random(self, seeds: np.ndarray) -> Episodes:
        return self._spread(Bench.play_at_random, seeds)

    def play_each(
        self, students: Sequence[Policy], seeds: np.ndarray, record: bool = False
    ) -> list[Episodes]:
        return self._map(partial(_play_student, seeds, record), students)

    def _spread(self, job: Callable[[Bench, np.ndarray], Episodes], seeds: np.ndarray) -> Episodes:
        tasks = min(len(seeds), 2 * -(-len(seeds) // (2 * _EPISODES_PER_TASK)))
        return Episodes.join(self._map(job, np.array_split(seeds, tasks)))


_worker_bench: Bench


def _set_up(payload: bytes) -> None:
    global _worker_bench
    _worker_bench = Bench(cloudpickle.loads(payload))


def _run(job: Callable[[Bench, Item], Result], item: Item) -> Result:
    return job(_worker_bench, item)


def _play_seeds(
    student: Policy | None, record: bool, replayable: bool, bench: Bench, seeds: np.ndarray
) -> Episodes:
    return bench.play(student, seeds, record, replayable)


def _play_student(seeds: np.ndarray, record: bool, bench: Bench, student: Policy) -> Episodes:
    return bench.play(student, seeds, record)
