"""CMA-ES on the stored numbers: for any policy, and best where they are few."""

import warnings
from collections import deque

import numpy as np

from fuzzy_gym.compression.students.refinement.ground import Ground, usual_inputs
from fuzzy_gym.compression.students.refinement.neighbourhood import Neighbourhood
from fuzzy_gym.compression.students.refinement.search import Outcome, Search
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.simulation.episodes import Episodes

_POPULATION = 16
_STEPS_PER_GENERATION = 12_000
_LEAST_EPISODES, _MOST_EPISODES = 2, 6
_MOST_FULL_COVARIANCE = 100
# Where this share of a generation ties, its steps grow by the second number.
_FLAT_SHARE, _WIDENING = 0.75, 1.5
# It starts afresh once its steps, as multiples of the first, have left this range.
_LEAST_STEP, _MOST_STEP = 1e-4, 1e3


class Evolution(Search):
    """Every candidate is rounded before it plays, and a generation's share their seeds."""

    rounds = 4

    def __init__(
        self, policy: Policy, ground: Ground, visited: Episodes, rng: np.random.Generator
    ) -> None:
        self._ground, self._rng, self._best = ground, rng, policy
        self._inputs, self._length = usual_inputs(policy, visited), visited.lengths.mean()
        affordable = _STEPS_PER_GENERATION / (_POPULATION * self._length)
        self._episodes = np.clip(affordable, _LEAST_EPISODES, _MOST_EPISODES)
        if visited.all_alike:
            self._episodes = 1
        self._winners: deque[Policy] = deque(maxlen=self.rounds)
        self._restart()

    def advance(self, effort: float) -> None:
        if not _LEAST_STEP < self._strategy.stds.max() < _MOST_STEP:
            self._restart()
        vectors = self._strategy.ask()
        population = [self._nearby.policy(vector) for vector in vectors]
        merits = self._merits(population, effort)
        self._strategy.tell(vectors, (-merits).tolist())
        if np.mean(merits == np.median(merits)) > _FLAT_SHARE:  # too short to change a choice
            self._strategy.sigma *= _WIDENING
        self._winners.append(population[merits.argmax()])

    def propose(self, effort: float) -> Policy:
        """The best of its centre and its latest winners: in few bits, the centre can be poor."""
        finalists = [self._nearby.policy(self._strategy.mean), *self._winners]
        return finalists[self._merits(finalists, 2 * effort).argmax()]

    def hear(self, outcome: Outcome, best: Policy) -> None:
        self._best = best

    def _merits(self, policies: list[Policy], effort: float) -> np.ndarray:
        return self._ground.compare(policies, round(effort * self._episodes)).mean(axis=1)

    def _restart(self) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about plotting, which is not used
            import cma

        self._nearby = Neighbourhood(self._best, self._inputs, self._length)
        options = {
            "popsize": _POPULATION,
            "CMA_diagonal": self._nearby.size > _MOST_FULL_COVARIANCE,
            "randn": lambda *shape: self._rng.standard_normal(shape),
            "seed": np.nan,  # or it would reseed NumPy's global generator
            "verbose": -9,
        }
        self._strategy = cma.CMAEvolutionStrategy(np.zeros(max(2, self._nearby.size)), 1, options)
