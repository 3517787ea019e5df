"""`Simulator`: what steps a batch of episodes for `rollout`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fuzzy_gym.runtime.spaces import Space
from fuzzy_gym.simulation.actors import ObservationBatch
from fuzzy_gym.simulation.conditions import Condition
from fuzzy_gym.simulation.figures import Summary
from fuzzy_gym.simulation.scenario import Scenario


class Transition(NamedTuple):
    """What one step gave, with an entry for each running episode.

    Attributes:
        rewards: In float64. One that is not finite ends its episode as diverged.
        error: What a plant raised in the middle of an episode, whose reward is then NaN.
    """

    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    error: Exception | None = None


class Simulator(ABC):
    """Steps the running episodes together. Each array has a row for each, oldest first.

    A simulator knows nothing of actors, horizons, returns or workers. It need not be copyable, and
    it may refuse to start an episode until all the others have ended. Its episodes must be
    independent of one another. An instance can be given wherever `compress` and `certify` take an
    environment, and the replay check then finds out whether its episodes can be paired.

    Attributes:
        observation_space: Of one episode. `from_gymnasium` makes it from a Gymnasium space.
        action_space: Likewise.
    """

    observation_space: Space
    action_space: Space

    def supports(self, condition: Condition) -> bool:
        """Whether it brings this condition about. `rollout` refuses scenarios with any other."""
        return not condition.settings

    @abstractmethod
    def free_slots(self) -> int:
        """How many episodes it can start now. While none is running, that is at least one.

        `env_source` recognises a simulator by this method.
        """

    @abstractmethod
    def start(self, scenarios: Sequence[Scenario]) -> None:
        """Add an episode for each scenario to those that are running."""

    @abstractmethod
    def observe(self) -> ObservationBatch:
        """What the running episodes show now. `rollout` adds the actor's memories."""

    @abstractmethod
    def step(self, actions: np.ndarray) -> Transition:
        """Advance every running episode. It must leave `actions` as they are."""

    @abstractmethod
    def finish(self, rows: Sequence[int]) -> tuple[np.ndarray, Sequence[Summary]]:
        """Remove these episodes from the running ones.

        Returns:
            The features of their last observations, and for each a summary of its `info`, as
            `InfoLog.summary` gives it.
        """

    def close_episodes(self) -> None:  # noqa: B027
        """Abandon any running episodes. `rollout` calls this last, after an error too."""
