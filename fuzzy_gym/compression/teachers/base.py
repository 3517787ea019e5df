"""What compression may ask of any teacher."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.heads import Scores
from fuzzy_gym.runtime.spaces import Space
from fuzzy_gym.tasks.source import EnvSource


@dataclass(frozen=True, kw_only=True, eq=False)
class Teacher(ABC):
    """An agent and the environment that it acts in.

    Methods take raw features (n, d), as `observation_space.flatten` gives them. Joint actions are
    numbered in C order over the action's dimensions. `notes` are sentences for the report.
    A teacher that `uses_masks` takes the best of its `scores` that the environment allows.
    """

    env: EnvSource
    observation_space: Space
    action_space: Space
    family: str
    gamma: float | None
    uses_masks: bool
    notes: tuple[str, ...]

    @property
    @abstractmethod
    def n_parameters(self) -> int | None:
        """How many numbers the deterministic action depends on, where that is known."""

    @abstractmethod
    def act(self, features: np.ndarray) -> np.ndarray:
        """Deterministic actions (n, *action shape), ready for the environment."""

    def scores(self, features: np.ndarray) -> np.ndarray:
        """Logits or Q-values (n, joint actions), highest at the teacher's action."""
        chosen = self._choices.index(self.act(features))
        return (chosen[:, None] == np.arange(self._choices.n_actions)).astype(np.float32)

    def actor_probabilities(
        self, features: np.ndarray, edges: np.ndarray | None = None
    ) -> np.ndarray:
        """The chance (n, joint actions) of each action, or of each joint bin of Box actions.

        `edges` is (dimensions, bins + 1). The end bins take all the mass beyond them.
        """
        raise FuzzyGymError(
            f"this {self.family} teacher has no distribution over actions. "
            "Take its deterministic action as the target."
        )

    def critic_values(self, features: np.ndarray, actions: np.ndarray | None = None) -> np.ndarray:
        """Q-values (n, m) of every joint action, or of m Box `actions` in environment units."""
        raise FuzzyGymError(
            f"this {self.family} teacher has no critic that values actions. "
            "Take its deterministic action as the target."
        )

    @cached_property
    def _choices(self) -> Scores:
        require(self.action_space.kind != "box", "Box actions have no scores; use `act`")
        return Scores(self.action_space)

    def _inner_edges(self, edges: np.ndarray | None) -> np.ndarray:
        size = self.action_space.size
        given = np.asarray(edges, dtype=np.float64)
        require(
            given.ndim == 2 and len(given) == size and given.shape[1] > 1,
            f"Box actions need edges of shape ({size}, bins + 1)",
        )
        require(np.all(np.diff(given) >= 0), "action edges must rise")
        Scores(self.action_space, max(given.shape[1] - 1, 2))  # refuses too many joint bins
        return given[:, 1:-1]

    def _flat_actions(self, actions: np.ndarray | None) -> np.ndarray:
        size = self.action_space.size
        given = np.asarray(actions, dtype=np.float64)
        require(
            given.ndim > 0 and given.size == len(given) * size,
            f"give the Box actions to be valued, with shape (m, {size})",
        )
        return given.reshape(-1, size)
