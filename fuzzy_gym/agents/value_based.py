"""The base of the agents that learn a return distribution for each action, and act greedily."""

import math
from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from fuzzy_gym.agents.base import Tree, flat_masks, saved_array
from fuzzy_gym.agents.online import OnlineAgent
from fuzzy_gym.agents.settings import ValueSettings
from fuzzy_gym.distributional.sampling import new_random_state
from fuzzy_gym.runtime.heads import Scores
from fuzzy_gym.runtime.partitions import Lattice
from fuzzy_gym.runtime.spaces import Space


class ValueBasedAgent(OnlineAgent):
    """What `AdaptiveFCDRL` and the thesis's agents share.

    Attributes:
        head: Its `actions` are the joint actions, in the order of `q_values`.
        exploration_rate: The present chance of a random action.
    """

    settings_class: ClassVar[type[ValueSettings]] = ValueSettings
    usual_steps = 200_000
    head: Scores

    @abstractmethod
    def _distributions(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The atoms and the probabilities (n, actions, atoms) for features (n, d)."""

    @property
    def gamma(self) -> float:
        return self.settings.gamma

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: ArrayLike | None = None,
    ) -> tuple[np.ndarray, None]:
        """The greedy action, or unless `deterministic` a random one at `exploration_rate`.

        Args:
            observation: One observation as the agent's environment gives it, or a batch.
            state: Ignored: it has no memory.
            episode_start: Ignored.
            deterministic: Leave out the exploration.
            action_masks: Each action dimension's flags end to end, as in sb3-contrib.

        Returns:
            Actions (..., *action shape), and None.

        Raises:
            FuzzyGymError: The observation is not finite, or does not fit.
        """
        scores = self.q_values(observation)
        if not deterministic:
            explores = self._sampling_rng.random((*scores.shape[:-1], 1)) < self.exploration_rate
            scores = np.where(explores, self._sampling_rng.random(scores.shape), scores)
        if action_masks is not None:
            action_masks = flat_masks(action_masks, scores.shape[:-1], self.head.space)
        return self.head.act(scores, action_masks), None

    def q_values(self, observation: Any) -> np.ndarray:
        """Expected returns (..., actions), in the order of `self.head.actions`."""
        return self.policy.outputs(self._raw_features(observation))

    def return_distribution(self, observation: Any) -> tuple[np.ndarray, np.ndarray]:
        """Atoms (k,), and probabilities (..., actions, k) whose means are `q_values`."""
        return self._shaped_distributions(self._raw_features(observation))

    def raw_return_distribution(self, observation: Any) -> tuple[np.ndarray, np.ndarray]:
        """The same, from raw observations even if the agent trained under `VecNormalize`."""
        return self._shaped_distributions(self.space.flatten(observation))

    def dump_logs(self) -> None:
        self.logger.record("rollout/exploration_rate", self.exploration_rate)
        super().dump_logs()

    def _head_for(self, actions: Space) -> Scores:
        head = Scores(actions, self.settings.n_action_levels if actions.kind == "box" else 0)
        self.n_actions = head.n_actions
        return head

    def _update_schedules(self) -> None:
        super()._update_schedules()
        self.exploration_rate = self.settings.exploration_rate(self._exploration_remaining)

    def _set_generator(self, rng: np.random.Generator) -> None:
        self.rng, self.random_state = rng, new_random_state(rng)

    def _restore_generator(self, contents: Tree) -> None:
        super()._restore_generator(contents)
        self.random_state = saved_array(contents["random_state"], np.uint64, 1)

    def _contents(self) -> Tree:
        return super()._contents() | {"random_state": self.random_state}

    def _shaped_distributions(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        flat = features.reshape(-1, self.n_features).astype(np.float64, order="C")
        atoms, probabilities = self._distributions(flat)
        return atoms, probabilities.reshape(*features.shape[:-1], self.n_actions, len(atoms))


def value_counts(space: Space) -> list[float]:
    """The number of values that each feature can take, which is infinite unless it is discrete."""
    features = zip(space.low, space.high, space.discrete, strict=True)
    return [int(high - low + 1) if discrete else math.inf for low, high, discrete in features]


def lattice_of(space: Space) -> Lattice:
    """One cell for each state of a discrete space."""
    return Lattice(tuple(map(int, value_counts(space))), tuple(map(int, space.low)))
