"""The learner behind the thesis's four algorithms."""

import math
import warnings
from typing import ClassVar

import numpy as np

from fuzzy_gym.agents.base import Tree, saved_array
from fuzzy_gym.agents.learning import LearningAgent
from fuzzy_gym.agents.stepping import Step
from fuzzy_gym.agents.thesis.evaluated import chooser_for
from fuzzy_gym.agents.thesis.partitioning import Partitioner, reader_for
from fuzzy_gym.agents.thesis.settings import ThesisSettings
from fuzzy_gym.distributional import mixture
from fuzzy_gym.distributional.choice import held_random_actions
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.numbers import Numbers
from fuzzy_gym.runtime.partitions import Partition
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.tables import Dense, Sloped

# States, actions, rewards, next states, terminated, next masks and next actions.
Steps = tuple[np.ndarray, ...]


class ThesisAgent(LearningAgent):
    """Categorical distributional RL by the mixture update, one transition at a time."""

    settings: ThesisSettings
    writes_fast: ClassVar[bool] = False  # Eq. 4.6 in place of 4.4

    def _setup_model(self) -> None:
        settings = self.settings
        self._partitioner = Partitioner(settings, self.space, self.n_actions)
        policy = settings.evaluated_policy
        self._evaluated = None if policy is None else chooser_for(policy, self.space, self.head)
        # The steps that the partition will be fitted on; None once it is final.
        self._warm_up: list[Steps] | None = [] if self._partitioner.needs_samples else None
        self._n_warm_up_steps = 0
        self._planned = np.empty(0, np.int64)
        self._notable_cut = math.inf
        if settings.bounds:  # a cut at every step would move values by 1% of the range
            self._notable_cut = 0.01 * np.ptp(settings.bounds) * max(1 - settings.gamma, 1e-3)
        self._use(self._partitioner.without_samples())

    def _use(self, partition: Partition, table: mixture.Table | None = None) -> None:
        reader = reader_for(partition, self.settings)
        table = table or mixture.new_table(
            self.n_actions, partition.n_cells, self.settings.n_atoms, self.settings.bounds
        )
        # In one statement, so that Ctrl-C cannot leave a table with another partition.
        self._partition, self._reader, self._table = partition, reader, table

    def _start_episodes(self) -> None:
        self._greedy_next = np.full(self.n_envs, mixture.GREEDY)
        self._held, self._hold_left = np.zeros((2, self.n_envs), np.int64)
        self._planned_for: np.ndarray | None = None

    def _act(self, features: np.ndarray, masks: np.ndarray) -> np.ndarray:
        if self._evaluated is not None:
            followed = self._evaluated(features, self.rng)
            require(
                masks[np.arange(len(masks)), followed].all(),
                "evaluated_policy chose an action that the environment's mask forbids",
            )
            explores = self.rng.random(len(masks)) < self.exploration_rate
            random = mixture.act(self._reader, self._table, features, masks, 1.0, self.random_state)
            return np.where(explores, random, followed)
        if self._warm_up is not None:
            return held_random_actions(masks, self._held, self._hold_left, self.random_state)
        if features is self._planned_for:  # the very array, so no episode ended in between
            return self._planned
        return mixture.act(
            self._reader, self._table, features, masks, self.exploration_rate, self.random_state
        )

    def _observe(self, step: Step) -> None:
        features, actions, rewards, next_features, terminated, truncated, next_masks = step
        next_actions = self._greedy_next
        if self._evaluated is not None:
            next_actions = np.zeros_like(actions)
            if not terminated.all():  # a policy need not be defined where episodes end
                next_actions[~terminated] = self._evaluated(next_features[~terminated], self.rng)
            if self.uses_masks:  # the policy names the next action, so no mask is needed
                next_masks = np.ones_like(next_masks)
        steps = (features, actions, rewards, next_features, terminated, next_masks, next_actions)
        if self._warm_up is None:
            self._planned, self._planned_for = self._update(steps, self.step_size), next_features
            return
        self._hold_left[terminated | truncated] = 0
        self._warm_up.append(steps)
        self._n_warm_up_steps += len(actions)
        if self._n_warm_up_steps >= self.settings.warm_up_steps:
            self._fit(final=True)
            self._warm_up = None

    def _finish_learning(self) -> None:
        if self._warm_up:  # a short run still gives an agent, and a later one completes the fit
            self._fit(final=False)

    def _fit(self, final: bool) -> None:
        steps = self._warm_up_steps()
        samples = np.concatenate([steps[0], steps[3]])
        self._use(self._partitioner.fit(samples, int(self.rng.integers(2**31)), final))
        self._update(steps, float(self.lr_schedule(1.0)))  # these are the run's first updates

    def _warm_up_steps(self) -> Steps:
        return tuple(np.concatenate(column) for column in zip(*self._warm_up or [], strict=True))

    def _update(self, steps: Steps, step_size: float) -> np.ndarray:
        """Learn, and return an action for each next state."""
        chosen, cut = mixture.update(
            tuple(self._reader),
            tuple(self._table),
            *steps,
            self.settings.gamma,
            step_size,
            self.writes_fast,
            self.exploration_rate,
            self.random_state,
        )
        if cut > self._notable_cut:
            self._notable_cut = math.inf
            warnings.warn(
                f"returns fall outside v_min={self.settings.v_min} and v_max={self.settings.v_max}"
                ", so values are clipped. Leave both out for a range that follows the returns.",
                stacklevel=1,
            )
        return chosen

    def _diagnostics(self) -> dict[str, float]:
        return {"v_min": self._table.atoms[0], "v_max": self._table.atoms[-1]}

    def to_policy(self) -> Policy:
        reader, values = self._reader, Numbers.of(self._table.means.T)
        if len(reader.slopes) == 0:
            return Policy(self.space, self._partition, Dense(values), self.head)
        slopes = Numbers.of(self._slopes() * reader.scale)
        table = Sloped(values, slopes, Numbers.of(reader.fade_width**-2))
        return Policy(self.space, self._partition, table, self.head)

    def _slopes(self) -> np.ndarray:
        """Eq. 4.8 for the means: (cells, actions, features), over scaled features."""
        return (self._reader.slopes @ self._table.means.T).transpose(0, 2, 1)

    def _distributions(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        q_values = np.ascontiguousarray(self.policy.outputs(features))
        sloped = len(self._reader.slopes) > 0
        atoms = self._atoms_for_slopes(q_values) if sloped else self._table.atoms.copy()
        return atoms, mixture.distributions(self._reader, self._table, features, q_values, atoms)

    def _atoms_for_slopes(self, q_values: np.ndarray) -> np.ndarray:
        """The table's atoms and as many more at each end as a slope can reach, within reason."""
        atoms, means = self._table.atoms, self._table.means
        # A faded slope rises furthest at r = h / sqrt(2), where r exp(-r^2 / h^2) peaks.
        peak = self._reader.fade_width / math.sqrt(2 * math.e)
        rise = peak * np.linalg.norm(self._slopes(), axis=-1).T
        beyond = max((means + rise).max() - atoms[-1], atoms[0] - (means - rise).min(), 0)
        spacing = atoms[1] - atoms[0]
        margin = math.ceil(min(len(atoms), beyond / spacing))
        low, high = atoms[0] - margin * spacing, atoms[-1] + margin * spacing
        ends = q_values.min(initial=low), q_values.max(initial=high)
        return np.linspace(*ends, len(atoms) + 2 * margin)

    def _state(self) -> Tree:
        return {
            "partition": self._partition.to_tree(),
            "atoms": self._table.atoms,
            "probabilities": self._table.probabilities,
            "means": self._table.means,
            "warm_up": None if self._warm_up is None else list(self._warm_up_steps()),
        }

    def _restore(self, state: Tree) -> None:
        partition = Partition.from_tree(state["partition"])
        require(partition.n_features == self.n_features, "the saved partition is malformed")
        shape = (self.n_actions, partition.n_cells, self.settings.n_atoms)
        table = mixture.Table(
            saved_array(state["atoms"], np.float64, shape[2]),
            saved_array(state["probabilities"], np.float64, *shape),
            saved_array(state["means"], np.float64, *shape[:2]),
            self.settings.bounds is None,
        )
        require(
            np.all(np.diff(table.atoms) > 0)
            and table.probabilities.min() >= 0
            and np.allclose(table.probabilities.sum(axis=-1), 1, atol=1e-4)
            and abs(table.means).max() <= 2 * abs(table.atoms).max(),
            "the saved return distributions are malformed",
        )
        warm_up = None
        if (columns := state["warm_up"]) is not None:
            warm_up = [self._saved_steps(columns)] if len(columns) else []
        self._use(partition, table)
        self._warm_up, self._n_warm_up_steps = warm_up, len(warm_up[0][0]) if warm_up else 0

    def _saved_steps(self, columns: list[np.ndarray]) -> Steps:
        dtypes = np.float64, np.int64, np.float64, np.float64, bool, bool, np.int64
        widths = (self.n_features,), (), (), (self.n_features,), (), (self.n_actions,), ()
        steps = tuple(
            saved_array(column, dtype, len(columns[0]), *width)
            for column, dtype, width in zip(columns, dtypes, widths, strict=True)
        )
        actions = np.concatenate([steps[1], steps[6][steps[6] != mixture.GREEDY]])
        require(np.all((actions >= 0) & (actions < self.n_actions)), "a saved action is malformed")
        return steps
