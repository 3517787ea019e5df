"""The hyperparameters that every learning agent has: checked once, and saved without pickle."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np

from fuzzy_gym.keywords import require_known
from fuzzy_gym.runtime.errors import FuzzyGymError, require

Schedule = Callable[[float], float]
# A file cannot hold a function, so it holds a schedule's values at these shares of a run.
SCHEDULE_POINTS = np.linspace(0.0, 1.0, 201)


@dataclass(frozen=True, kw_only=True, eq=False)
class BaseSettings(ABC):
    """Each field is a key of the YAML and a keyword of the constructor, which documents it."""

    learning_rate: float | str | Schedule

    # The settings that shape a policy, which loading it cannot change.
    structural: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        rates = self._sampled_schedule()
        if not np.all((rates >= 0) & (rates <= 1)):
            raise FuzzyGymError(
                f"learning_rate must stay between 0 and 1, but runs from {rates[-1]:g} to "
                f"{rates[0]:g}"
            )

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in fields(cls)]

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        require_known(keywords, cls.names())
        return cls(**keywords)

    def changed(self, keywords: Mapping[str, Any]) -> Self:
        """A copy with other values, for an agent that has already been trained."""
        require_known(keywords, self.names())
        changed = replace(self, **keywords)
        for name in self.structural:
            saved, wanted = getattr(self, name), getattr(changed, name)
            if not np.array_equal(saved, wanted):
                raise FuzzyGymError(
                    f"the saved policy was built with {name}={saved}, so it cannot continue with "
                    f"{name}={wanted}. Keep the saved value, or train a new agent."
                )
        return changed

    @staticmethod
    @abstractmethod
    def suggest(trial: Any) -> dict[str, Any]:
        """Settings for one Optuna trial of `--optimize`, each sampled under its own name."""

    def schedule(self) -> Schedule:
        """The step size as a function of the remaining progress."""
        rate = self.learning_rate
        if callable(rate):
            return rate
        try:
            value = float(rate.removeprefix("lin_") if isinstance(rate, str) else rate)
        except (TypeError, ValueError):
            raise FuzzyGymError(
                f"learning_rate must be a number, 'lin_<number>' or a function, not {rate!r}"
            ) from None
        if isinstance(rate, str) and rate.startswith("lin_"):
            return lambda remaining: value * remaining
        return lambda _: value

    def to_tree(self) -> dict[str, Any]:
        tree = {name: getattr(self, name) for name in self.names()}
        if callable(self.learning_rate):
            tree["learning_rate"] = self._sampled_schedule()
        return tree

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any]) -> Self:
        rate = tree.get("learning_rate")
        if isinstance(rate, np.ndarray):
            return cls.from_keywords({**tree, "learning_rate": _Interpolated(rate)})
        return cls.from_keywords(tree)

    def _sampled_schedule(self) -> np.ndarray:
        schedule = self.schedule()
        return np.array([schedule(float(remaining)) for remaining in SCHEDULE_POINTS], float)

    def _check_number(self, name: str, low: float = -math.inf, high: float = math.inf) -> None:
        """Require a finite number within the bounds, and store it as a float."""
        value = getattr(self, name)
        if not (_is_finite(value) and low <= value <= high):
            bounds = "" if math.isinf(low) else f" from {low} to {high}"
            raise FuzzyGymError(f"{name} must be a finite number{bounds}, not {value!r}")
        object.__setattr__(self, name, float(value))

    def _check_count(self, name: str, minimum: int) -> None:
        """Require a whole number, which may be written 1e4, and store it as an int."""
        value = getattr(self, name)
        if not (_is_finite(value) and value == int(value) >= minimum):
            raise FuzzyGymError(f"{name} must be a whole number from {minimum} up, not {value!r}")
        object.__setattr__(self, name, int(value))

    def _check_limits(self, limits: Mapping[str, int]) -> None:
        for name, limit in limits.items():
            value = getattr(self, name) or 0
            require(value <= limit, f"{name}={value:,} is past the limit of {limit:,}")


@dataclass(frozen=True, kw_only=True, eq=False)
class ValueSettings(BaseSettings):
    """What the agents that learn action values share."""

    gamma: float = 0.99
    learning_rate: float | str | Schedule = "lin_0.3"
    exploration_initial_eps: float = 0.3
    exploration_final_eps: float = 0.0
    exploration_fraction: float = 0.8
    n_action_levels: int = 3

    structural: ClassVar[tuple[str, ...]] = ("n_action_levels",)

    def __post_init__(self) -> None:
        for name in ("initial_eps", "final_eps", "fraction"):
            self._check_number(f"exploration_{name}", 0, 1)
        self._check_number("gamma", 0, 1)
        self._check_count("n_action_levels", 2)
        super().__post_init__()

    @staticmethod
    def suggest(trial: Any) -> dict[str, Any]:
        return {
            "gamma": trial.suggest_categorical("gamma", [0.9, 0.95, 0.98, 0.99, 0.995]),
            "learning_rate": trial.suggest_float("learning_rate", 0.01, 1.0, log=True),
            "exploration_initial_eps": trial.suggest_float("exploration_initial_eps", 0.05, 1.0),
            "exploration_final_eps": trial.suggest_float("exploration_final_eps", 0.0, 0.1),
            "exploration_fraction": trial.suggest_float("exploration_fraction", 0.05, 0.9),
        }

    def exploration_rate(self, remaining: float) -> float:
        done = 1.0 - remaining
        if done >= self.exploration_fraction:
            return self.exploration_final_eps
        fall = self.exploration_initial_eps - self.exploration_final_eps
        return self.exploration_initial_eps - fall * done / self.exploration_fraction


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


class _Interpolated:
    """A schedule rebuilt from its saved values. A constant or a line comes back as it was."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values.tolist()  # plain floats: np.interp would take a tenth of each step

    def __call__(self, remaining: float) -> float:
        position = remaining * (len(self.values) - 1)
        below = min(int(position), len(self.values) - 2)
        start, end = self.values[below : below + 2]
        return start + (end - start) * (position - below)
