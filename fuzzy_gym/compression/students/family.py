"""The interface between the search and a family of students."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol, Self, runtime_checkable

import numpy as np

from fuzzy_gym.certification.plan import TestPlan
from fuzzy_gym.compression.candidates import Candidate
from fuzzy_gym.compression.leaderboard import Leaderboard
from fuzzy_gym.compression.students.dataset import DaggerDataset
from fuzzy_gym.options import SearchOptions
from fuzzy_gym.simulation.actors import Actor
from fuzzy_gym.simulation.episodes import Episodes
from fuzzy_gym.simulation.task import Task

# Starting an episode, with its share of the work on each batch, counts as this many steps.
_STEPS_PER_START = 100


@dataclass(frozen=True)
class Proposal:
    """A candidate that has not been built yet. The search takes the proposal of least `cost`.

    Attributes:
        nbytes: The candidate's approximate size.
        build: Yields better and better candidates, or none. The search may stop it after any of
            them, and evaluates the last.
        penalty: A factor on the size: above 1 if it is unlikely to win, infinite for a last resort.
    """

    description: str
    nbytes: int
    build: Callable[[], Iterator[Candidate]]
    penalty: float = 1.0

    @property
    def cost(self) -> float:
        return self.nbytes * self.penalty


def cheapest(proposals: Iterable[Proposal | None]) -> Proposal | None:
    """The first proposal of least cost, if there is any."""
    return min(filter(None, proposals), key=lambda proposal: proposal.cost, default=None)


@runtime_checkable
class Proposer(Protocol):
    """A source of candidates."""

    def propose(self) -> Proposal | None:
        """What it would try next, given the leaderboard. Nothing changes until that is built."""


@dataclass(frozen=True)
class SearchContext:
    """What all families share. The teacher, the clock and the certificate's seeds are not in it.

    Attributes:
        task: Each episode's seed picks one of the conditions that the student must pass.
        demonstrations: The teacher's recorded episodes in `task`, with its labels.
        merit: For episodes of `task`, each one's return less penalties for events and limits.
        tolerance: The return that the student may lose when no condition applies.
    """

    options: SearchOptions
    task: Task
    demonstrations: Episodes
    merit: Callable[[Episodes], np.ndarray]
    tolerance: float
    dataset: DaggerDataset
    leaderboard: Leaderboard

    @classmethod
    def of(cls, test_plan: TestPlan, expert: Actor, options: SearchOptions) -> Self:
        """`expert` labels the states that students visit."""
        cases, probes = test_plan.passable_cases, test_plan.probes
        task = test_plan.task.with_horizon(max(case.baseline.horizon for case in cases))
        task = task.with_conditions(*(case.condition for case in cases))
        batches = []
        for index, case in enumerate(cases):
            recorded = case.baseline.demonstrations
            if len(in_case := np.flatnonzero(recorded.seeds % len(cases) == index)):
                batches.append(recorded.select(in_case))
        demonstrations = Episodes.join(batches)

        def merit(episodes: Episodes) -> np.ndarray:
            merits = np.array([case.acceptance.merit(episodes) for case in cases])
            return merits[episodes.seeds % len(cases), np.arange(len(episodes))]

        disturbed_task = task.with_conditions(*probes) if probes else None
        return cls(
            options=options,
            task=task,
            demonstrations=demonstrations,
            merit=merit,
            tolerance=test_plan.as_trained.acceptance.tolerance,
            dataset=DaggerDataset(task, disturbed_task, expert, demonstrations, options.seed),
            leaderboard=Leaderboard(options.max_bytes),
        )

    def step_budget(self, steps: float) -> float:
        """`steps`, reduced where episodes are so short that starting them is much of the work."""
        length = float(self.demonstrations.lengths.mean())
        return steps * length / (length + _STEPS_PER_START)
