"""The one policy type: observation -> [layers] -> partition -> table -> head -> action."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fuzzy_gym.runtime.archive import read_archive
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.fused import Reader, fused_reader
from fuzzy_gym.runtime.heads import Head
from fuzzy_gym.runtime.layers import Layers
from fuzzy_gym.runtime.numbers import Component, Numbers
from fuzzy_gym.runtime.partitions import Boxes, Memberships, NearestFew, Partition, Whole
from fuzzy_gym.runtime.parts import Part
from fuzzy_gym.runtime.spaces import Space
from fuzzy_gym.runtime.tables import Dense, Sloped, Table

# Batches are split so that offsets from every centre take bounded memory.
_BATCH_ENTRIES = 2**20


@dataclass(frozen=True, eq=False)
class Policy(Part):
    """Maps raw observations to actions, with NumPy alone."""

    observation_space: Space
    partition: Partition
    table: Table
    head: Head
    layers: Layers | None = None

    def __post_init__(self) -> None:
        partition, table, features = self.partition, self.table, self.observation_space.size
        require(isinstance(self.observation_space, Space), "a policy needs an observation space")
        if self.layers is not None:
            require(self.layers.n_features == features, "the layers do not fit the observations")
            require(
                isinstance(partition, Whole) or not self.layers.weights,
                "a network's layers are followed by one cell",
            )
            features = self.layers.n_outputs
        require(partition.n_features == features, "the partition does not fit the observations")
        require(
            table.size == (partition.n_cells, self.head.n_outputs),
            f"a table of size {table.size} does not fit {partition.n_cells} cells and "
            f"{self.head.n_outputs} outputs",
        )
        if isinstance(table, Sloped):
            fits = table.slopes.shape[-1] == features and (
                isinstance(partition, Memberships | NearestFew)
                or (isinstance(partition, Whole) and table.fade is None)
            )
        else:
            fits = isinstance(table, Dense) or isinstance(partition, Boxes)
        require(fits, f"a {type(table).__name__} table cannot be read by this partition")

    @property
    def action_space(self) -> Space:
        return self.head.space

    @property
    def components(self) -> dict[str, Component]:
        """The stages that it has, in the order in which they run, by field name."""
        names = ("layers", "partition", "table", "head")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def named(
        self, features: Sequence[str] | None = None, actions: Sequence[str] | None = None
    ) -> "Policy":
        """With names for its inputs and actions, which rules, plots and C then use."""
        head = replace(self.head, space=self.action_space.named(actions))
        return replace(self, observation_space=self.observation_space.named(features), head=head)

    def tunable(self) -> dict[str, Numbers]:
        """The arrays that a search may move, by name."""
        parts = self.components.values()
        return {name: numbers for part in parts for name, numbers in part.tunable().items()}

    def retuned(self, values: Mapping[str, ArrayLike]) -> "Policy":
        """With new values for any of `tunable`, each rounded to the format that it has."""
        parts: dict[str, Any] = {name: one.retuned(values) for name, one in self.components.items()}
        return replace(self, **parts)

    def constants(self) -> dict[str, Numbers]:
        """Every array that the deterministic action needs: what an export holds."""
        every = (item for part in self.components.values() for item in part.constants().items())
        return {name: numbers for name, numbers in every if numbers.nbytes}

    @property
    def nbytes(self) -> int:
        return sum(numbers.nbytes for numbers in self.constants().values())

    @cached_property
    def rng(self) -> np.random.Generator:
        """The source of `predict`'s randomness. Pass your own to `sample` for repeatable draws."""
        return np.random.default_rng()

    def outputs(self, features: np.ndarray) -> np.ndarray:
        """The table's outputs (..., outputs) for flat features (..., d)."""
        if features.ndim == 1 or len(features) <= self._batch_size:
            return self._read(features)
        batches = np.array_split(features, -(-len(features) // self._batch_size))
        return np.concatenate([self.outputs(batch) for batch in batches])

    def act(self, features: np.ndarray, masks: ArrayLike | None = None) -> np.ndarray:
        """Deterministic actions for flat features."""
        return self.head.act(self.outputs(features), masks)

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: ArrayLike | None = None,
    ) -> tuple[np.ndarray, None]:
        """Act on one raw observation or a batch, with Stable-Baselines3's signature."""
        if deterministic:
            return self.act(self.observation_space.flatten(observation), action_masks), None
        return self.sample(observation, self.rng, action_masks=action_masks), None

    def sample(
        self,
        observation: Any,
        rng: np.random.Generator,
        *,
        noise: bool = False,
        action_masks: ArrayLike | None = None,
    ) -> np.ndarray:
        """Draw from a table of probabilities. Other policies have one action to give."""
        outputs = self.outputs(self.observation_space.flatten(observation))
        return self.head.sample(outputs, rng, action_masks, noise)

    def log_prob(self, observation: Any, action: ArrayLike) -> np.ndarray:
        """The log-probability of the action, or of its bin where Box actions are binned.

        A deterministic policy gives 0 for its own action and -inf for any other.
        """
        outputs = self.outputs(self.observation_space.flatten(observation))
        with np.errstate(divide="ignore"):
            return np.log(self.head.mass(outputs, action), dtype=np.float64)

    @cached_property
    def _read(self) -> Reader:
        layers, partition, table = self.layers, self.partition, self.table
        read = fused_reader(partition, table) or (lambda x: table.read(partition.locate(x)))
        return read if layers is None else lambda features: read(layers.apply(features))

    @cached_property
    def _batch_size(self) -> int:
        cells = 1 if isinstance(self.partition, Boxes) else self.partition.n_cells
        return max(
            1, _BATCH_ENTRIES // (cells * max(self.partition.n_features, self.table.size[1]))
        )


def policy_in(tree: dict[str, Any], path: str | PathLike[str]) -> Policy:
    """The policy in the tree that `read_archive` gave for `path`."""
    try:
        require("policy" in tree, "it holds no policy")
        return Policy.from_tree(tree["policy"])
    except FuzzyGymError as error:
        raise FuzzyGymError(f"cannot load {path}: {error}") from error


def load_policy(path: str | PathLike[str]) -> Policy:
    """Load the policy in any file that fuzzy-gym saved. Nothing in the file is executed."""
    return policy_in(read_archive(path), path)
