"""What every head can do."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.numbers import Component
from fuzzy_gym.runtime.spaces import Space


@dataclass(frozen=True, eq=False)
class Head(Component):
    space: Space

    chooses: ClassVar[bool] = True  # among a list of actions, which a mask may shorten
    samples: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require(not self.space.parts, f"{self.space.kind} actions are not supported")
        if self.space.kind == "box":
            require(
                np.dtype(self.space.dtype).kind == "f",
                "Box actions must be floating-point; use MultiDiscrete for whole numbers",
            )

    @property
    def n_outputs(self) -> int:
        raise NotImplementedError

    def output_names(self) -> list[str]:
        """What each output means, in words."""
        raise NotImplementedError

    @property
    def legend(self) -> str:
        """A sentence on how the outputs become an action."""
        raise NotImplementedError

    def in_own_units(self, terms: np.ndarray) -> np.ndarray:
        """Rows (..., outputs, a constant and slopes) in the units of `output_names`."""
        return terms

    def to_positions(self, actions: np.ndarray) -> np.ndarray:
        """Actions as a memory keeps them, (n, dimensions): a choice counts from its first value."""
        return actions.reshape(len(actions), -1) - self.space.low

    def position_name(self, dimension: int) -> str:
        return less(self.space.names("action")[dimension], self.space.low[dimension])

    def to_fixed(self, outputs: np.ndarray, masks: ArrayLike | None = None) -> np.ndarray:
        """The action as an integer policy gives it in C, (n, dimensions)."""
        return self.act(outputs, masks).reshape(len(outputs), -1)

    def decide(
        self, outputs: np.ndarray, masks: ArrayLike | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The actions for a batch of outputs, and their positions."""
        actions = self.act(outputs, masks)
        return actions, self.to_positions(actions)

    def act(self, outputs: np.ndarray, masks: ArrayLike | None = None) -> np.ndarray:
        """The deterministic action, of shape (..., *space.shape)."""
        raise NotImplementedError

    def sample(
        self,
        outputs: np.ndarray,
        rng: np.random.Generator,
        masks: ArrayLike | None = None,
        noise: bool = False,
    ) -> np.ndarray:
        """Only probabilities give more than one action to draw from."""
        return self.act(outputs, masks)

    def mass(self, outputs: np.ndarray, actions: ArrayLike) -> np.ndarray:
        """The probability that `sample` gives each action, or one in its bin."""
        own = self.space.flatten(self.act(outputs))
        return np.isclose(own, self.space.flatten(actions), rtol=1e-6).all(axis=-1)


def less(name: str, amount: float) -> str:
    return f"({name} {'-' if amount > 0 else '+'} {abs(amount):g})" if amount else name


def has_finite_bounds(space: Space) -> bool:
    return bool(np.isfinite([space.low, space.high]).all())
