"""One trial of sections 5.2.2 and 5.2.3: bin, prune and project a teacher, and play each step."""

import time
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fuzzy_gym.compression import bounds
from fuzzy_gym.compression.options import GridOptions
from fuzzy_gym.compression.students.tables.tabulation import tabulate, teacher_probabilities
from fuzzy_gym.compression.teachers import Teacher
from fuzzy_gym.experiments.run import Results, gather
from fuzzy_gym.fuzzy.fitting import fit_grid
from fuzzy_gym.runtime.heads import Probabilities
from fuzzy_gym.runtime.numbers import Numbers
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.tables import CellTable
from fuzzy_gym.simulation.actors import Act, Reflex
from fuzzy_gym.simulation.seeds import Seeds
from fuzzy_gym.simulation.task import Task

TEMPERATURE = 1.0
ACTION_BINS = 16
# The original policy is sampled at the exact state, from this many even bins of the action.
FINE_ACTION_BINS = 48
ORACLE_DRAWS = 100
COVERAGE_BINS = 8


class Case(NamedTuple):
    stage: str  # which snapshot of the teacher
    target: str  # "actor" or "critic"
    recipe: str

    def __str__(self) -> str:
        return f"{self.stage} {self.target}" + (", repaired" if self.recipe == "repaired" else "")


@dataclass(frozen=True)
class Plan:
    state_bins: int
    rollouts: int  # to place the bins and count visits
    episodes: int  # to measure each policy, on other seeds
    components: dict[str, tuple[int, ...]]


def fine_head(teacher: Teacher) -> Probabilities:
    space = teacher.action_space
    edges = np.linspace(space.low, space.high, FINE_ACTION_BINS + 1, axis=1)
    return Probabilities(space, Numbers.of(edges))


def reconstruct(teacher: Teacher, case: Case, plan: Plan, seed: int) -> Results:
    """Every policy acts by sampling a bin, with uniform noise inside it (section 3.4)."""
    rng, fine = np.random.default_rng(seed), fine_head(teacher)
    options = GridOptions(case.recipe, case.target, plan.state_bins, ACTION_BINS, TEMPERATURE)
    fresh = Seeds("evaluation", seed).take(plan.episodes)

    def original(features: np.ndarray) -> np.ndarray:
        chances = teacher_probabilities(teacher, features, fine, case.target, TEMPERATURE)
        return fine.sample(chances, rng, noise=True)

    with Task(teacher.env) as task:
        shown = task.play(Reflex(original), Seeds("imitation", seed).take(plan.rollouts), True)
        states = shown.features.astype(np.float32)
        table = tabulate(teacher, states, options)
        head, regions = table.head, fit_grid(states, COVERAGE_BINS, uniform_share=1)
        assert isinstance(head, Probabilities)

        def coverage(features: np.ndarray) -> np.ndarray:
            return np.bincount(regions.cell(features), minlength=regions.n_cells) / len(features)

        usual_coverage = coverage(states)

        def play(act: Act) -> Results:
            episodes = task.play(Reflex(act), fresh, record=True)
            shift = bounds.total_variation(usual_coverage, coverage(episodes.features))
            return {"return": episodes.returns.mean(), "coverage": float(shift)}

        def sample(policy: Policy) -> Results:
            return play(partial(policy.sample, rng=rng, noise=True)) | {"bytes": policy.nbytes}

        def judge(policy: Policy) -> Results:
            assert isinstance(policy.table, CellTable)
            rows = head.probabilities(policy.table.dense)
            distances = bounds.wasserstein(table.pruned_rows, rows, head.actions.ravel())
            visited = np.average(distances, weights=table.visits)
            return sample(policy) | {"W1": distances.mean(), "visited W1": visited}

        counts = rng.multinomial(ORACLE_DRAWS, head.probabilities(table.rows))
        results = {
            "original": play(original) | {"bytes": 4 * (teacher.n_parameters or 0)},
            "binned": sample(table.binned()),
            "pruned": sample(table.pruned()),
            "oracle": judge(replace(table, rows=counts / ORACLE_DRAWS).pruned()),
            "kept": table.kept.mean(),
        }
        for method, sizes in plan.components.items():
            points = []
            for size in sizes:
                start = time.process_time()
                policy = table.projected(method, size)
                points.append({"seconds": time.process_time() - start} | judge(policy))
            results[method] = {key: gather(points, key) for key in points[0]}
    return results
