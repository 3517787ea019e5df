"""Improving a stored policy's return with CMA-ES, in its own number formats."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fuzzy_gym.fuzzy.fitting import feature_scale
from fuzzy_gym.runtime.heads import Continuous
from fuzzy_gym.runtime.numbers import Numbers
from fuzzy_gym.runtime.partitions import Memberships, Whole
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.tables import Sloped
from fuzzy_gym.tasks.episodes import Episodes
from fuzzy_gym.tasks.seeds import Seeds
from fuzzy_gym.tasks.task import Task

PlayEach = Callable[[Sequence[Policy], np.ndarray], list[Episodes]]

_POPULATION = 16
_STEPS_PER_GENERATION = 20_000
_MOST_EPISODES = 16
_FIRST_EPISODES, _COMPARED_EPISODES = 8, 64
_GENERATIONS_PER_PLAYOFF = 4
_FIRST_STEP = 0.15
_MOST_FULL_COVARIANCE = 100
_TUNED_FIELDS = ("values", "coefficients", "left", "right", "rows", "log_weights")


class Neighbourhood:
    """Policies near a given one, as vectors whose entries all matter about equally."""

    def __init__(self, policy: Policy, features: np.ndarray) -> None:
        self._policy = policy
        self._mean = features.mean(axis=0)
        partition, table = policy.partition, policy.table
        # How far each stored number moves for a unit of the vector.
        self._strides: dict[str, np.ndarray] = {}
        if isinstance(table, Sloped):
            scale, outputs = feature_scale(features), policy.outputs(features)
            if isinstance(policy.head, Continuous):
                spread = max(0.3, float(outputs.clip(-2, 2).std(axis=0).mean()))
            else:
                spread = float(np.median(np.abs(outputs))) or 1.0
            self._strides["values"] = np.full(table.values.shape, spread)
            self._strides["slopes"] = np.broadcast_to(spread * scale, table.slopes.shape)
            if isinstance(partition, Memberships):
                deviation = np.divide(1, scale, out=np.zeros_like(scale), where=scale > 0)
                self._strides["centers"] = np.broadcast_to(deviation, partition.centers.shape)
                self._strides["scale"] = np.abs(partition.scale.values)
        else:
            for name, numbers in table.constants().items():
                if name in _TUNED_FIELDS:
                    sizes = np.abs(numbers.values)
                    self._strides[name] = (sizes + (sizes.mean() or 1)) / 2
        self.size = sum(stride.size for stride in self._strides.values())

    def policy(self, vector: np.ndarray) -> Policy:
        ends = np.cumsum([stride.size for stride in self._strides.values()])
        pieces = zip(self._strides.items(), np.split(vector, ends), strict=False)
        moves = {name: stride * piece.reshape(stride.shape) for (name, stride), piece in pieces}
        if isinstance(self._policy.partition, Whole):  # tilt about the data, not the origin
            moves["values"] -= moves["slopes"] @ self._mean

        def moved(component: Any) -> Any:
            changes = {
                name: Numbers.of(numbers.values + moves[name], numbers.format)
                for name, numbers in component.constants().items()
                if name in moves
            }
            return replace(component, **changes)

        policy = self._policy
        return replace(policy, partition=moved(policy.partition), table=moved(policy.table))


def refine(
    policy: Policy, visited: Episodes, play_each: PlayEach, seeds: Seeds, seed: int
) -> Iterator[tuple[Policy, Episodes]]:
    """Yield, for each generation without end, the best policy lately and all that was played.

    The best is named every few generations, by a playoff between their winners and the search's
    centre: rounded to few bits, the centre alone can be a poor policy.

    `visited` is a recording of this policy or of one like it. A generation's policies share their
    seeds, so that they are ranked on merit, and each generation has new ones.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about plotting, which is not used
        import cma

    nearby = Neighbourhood(policy, visited.sample(5000))
    affordable = _STEPS_PER_GENERATION / (_POPULATION * visited.lengths.mean())
    episodes = 1 if visited.all_alike else int(np.clip(affordable, 2, _MOST_EPISODES))
    rng = np.random.default_rng(seed)
    options = {
        "popsize": _POPULATION,
        "CMA_diagonal": nearby.size > _MOST_FULL_COVARIANCE,
        "randn": lambda *shape: rng.standard_normal(shape),
        "seed": np.nan,  # or it would reseed NumPy's global generator
        "verbose": -9,
    }
    first_step = _FIRST_STEP * min(1, (30 / nearby.size) ** 0.5)
    strategy = cma.CMAEvolutionStrategy(np.zeros(max(2, nearby.size)), first_step, options)
    best = policy
    winners: list[Policy] = []
    while True:
        vectors = strategy.ask()
        population = [nearby.policy(vector) for vector in vectors]
        played = play_each(population, seeds.take(episodes))
        losses = [-one.returns.mean() for one in played]
        strategy.tell(vectors, losses)
        winners.append(population[np.argmin(losses)])
        if len(winners) == _GENERATIONS_PER_PLAYOFF:
            finalists = [best, nearby.policy(strategy.mean), *winners]
            playoff = play_each(finalists, seeds.take(1 if visited.all_alike else 3 * episodes))
            best, winners = finalists[np.argmax([one.returns.mean() for one in playoff])], []
            played += playoff
        yield best, Episodes.join(played)


def improve(
    policy: Policy,
    task: Task,
    seeds: Seeds,
    seed: int,
    advance: Callable[[Policy, Episodes], bool],
) -> Policy:
    """Refine while `advance` says so. Returns the result, or `policy` if that is no worse."""
    play_each = task.play_each
    visited = task.play(policy, seeds.take(_FIRST_EPISODES), record=True)
    generations = refine(policy, visited, play_each, seeds, seed)
    refined = next(best for best, played in generations if not advance(best, played))
    before, after = play_each([policy, refined], seeds.take(_COMPARED_EPISODES))
    return refined if after.returns.mean() > before.returns.mean() else policy
