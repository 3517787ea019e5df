"""The hyperparameters of the thesis's agents."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fuzzy_gym.agents.settings import ValueSettings
from fuzzy_gym.runtime.errors import FuzzyGymError, require

PARTITIONS = ("auto", "uniform", "quantile", "kmeans", "discrete")
DEFAULT_CLUSTERS = 100
# Stands in a file for an evaluated policy that was a function or a model.
UNSAVED = "not saved"


@dataclass(frozen=True, kw_only=True, eq=False)
class ThesisSettings(ValueSettings):
    """What the four agents share."""

    n_clusters: int | None = None
    centers: Any = None
    feature_scale: Any = None
    learning_starts: int | None = None
    n_atoms: int = 51
    v_min: float | None = None
    v_max: float | None = None
    evaluated_policy: Any = None

    structural: ClassVar[tuple[str, ...]] = (
        *ValueSettings.structural,
        *("n_clusters", "centers", "feature_scale", "n_atoms", "v_min", "v_max"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_count("n_atoms", 2)
        for name, minimum in (("n_clusters", 1), ("learning_starts", 0)):
            if getattr(self, name) is not None:
                self._check_count(name, minimum)
        self._check_array("centers", 2)
        self._check_array("feature_scale", 1)
        if self.centers is not None:
            require(
                self.n_clusters in (None, len(self.centers)),
                f"n_clusters is {self.n_clusters} but {len(self.centers)} centers are given",
            )
        if (self.v_min, self.v_max) != (None, None):
            require(None not in (self.v_min, self.v_max), "give both v_min and v_max, or neither")
            self._check_number("v_min")
            self._check_number("v_max")
        if self.bounds:
            require(self.bounds[0] < self.bounds[1], "v_min must be less than v_max")

    @property
    def bounds(self) -> tuple[float, float] | None:
        return None if self.v_min is None or self.v_max is None else (self.v_min, self.v_max)

    @property
    def warm_up_steps(self) -> int:
        if self.learning_starts is None:
            return 100 * (self.n_clusters or DEFAULT_CLUSTERS)
        return self.learning_starts

    def to_tree(self) -> dict[str, Any]:
        policy = self.evaluated_policy
        is_code = callable(policy) or hasattr(policy, "predict")
        return super().to_tree() | {"evaluated_policy": UNSAVED if is_code else policy}

    def _check_array(self, name: str, ndim: int) -> None:
        if (value := getattr(self, name)) is None:
            return
        try:
            array = np.array(value, dtype=np.float64)
        except (TypeError, ValueError) as error:
            raise FuzzyGymError(f"{name} must be an array of numbers: {error}") from error
        require(
            array.ndim == ndim and array.size and np.isfinite(array).all(),
            f"{name} must be a {ndim}-dimensional array of finite numbers, not {value!r:.80}",
        )
        object.__setattr__(self, name, array)


@dataclass(frozen=True, kw_only=True, eq=False)
class CellSettings(ThesisSettings):
    """The settings of `CDRL`."""

    partition: str = "auto"
    n_bins: int | None = None

    structural: ClassVar[tuple[str, ...]] = (*ThesisSettings.structural, "partition", "n_bins")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.partition in PARTITIONS,
            f"partition must be one of {', '.join(PARTITIONS)}, not {self.partition!r}",
        )
        if self.n_bins is not None:
            self._check_count("n_bins", 1)
            require(
                self.partition in ("auto", "uniform", "quantile"),
                f"n_bins does not apply to partition={self.partition!r}",
            )
        if self.n_bins is not None or self.partition not in ("auto", "kmeans"):
            for name in ("n_clusters", "centers", "feature_scale"):
                require(getattr(self, name) is None, f"{name} applies only to partition='kmeans'")


@dataclass(frozen=True, kw_only=True, eq=False)
class FuzzySettings(ThesisSettings):
    """The settings of `FCDRL` and `FastFCDRL`."""

    fuzzifier: float | None = None

    structural: ClassVar[tuple[str, ...]] = (*ThesisSettings.structural, "fuzzifier")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fuzzifier is not None:
            self._check_number("fuzzifier")
            require(
                np.float32(self.fuzzifier) > 1,
                f"the fuzzifier must be greater than 1, not {self.fuzzifier}",
            )

    @staticmethod
    def suggest(trial: Any) -> dict[str, Any]:
        fuzzifier = trial.suggest_float("fuzzifier", 1.05, 1.75)
        return ValueSettings.suggest(trial) | {"fuzzifier": fuzzifier}


@dataclass(frozen=True, kw_only=True, eq=False)
class SlopeSettings(FuzzySettings):
    """The settings of `GFCDRL`."""

    corrected_slopes: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(isinstance(self.corrected_slopes, bool), "corrected_slopes must be true or false")
