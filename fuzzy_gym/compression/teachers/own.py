"""Our own policies as teachers."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fuzzy_gym.compression.teachers.base import Memory, Teacher
from fuzzy_gym.compression.teachers.found import Found, Setting
from fuzzy_gym.compression.teachers.records import Provenance
from fuzzy_gym.compression.teachers.zoo import read_run
from fuzzy_gym.runtime.archive import read_archive
from fuzzy_gym.runtime.heads import Choice, Probabilities, Scores, SeparateScores
from fuzzy_gym.runtime.locating import SavedModel
from fuzzy_gym.runtime.policy import Policy, policy_in
from fuzzy_gym.simulation.actors import ObservationBatch
from fuzzy_gym.simulation.recipe import EnvRecipe, recipe_in

# Keeps the logit of an action that is never taken finite, and on the scale of the others.
_LEAST_PROBABILITY = 1e-6
_WITHOUT_VALUES = ("CompressedAgent", "Policy")


@dataclass(frozen=True, kw_only=True, eq=False)
class PolicyTeacher(Teacher):
    """`has_values` says that the policy's scores are Q-values."""

    policy: Policy
    has_values: bool

    @property
    def n_parameters(self) -> int:
        return sum(numbers.codes.size for numbers in self.policy.constants().values())

    @property
    def has_memory(self) -> bool:
        return self.policy.memory is not None

    def begin(self, seed: int) -> Memory:
        return Memory(state=self.policy.initial_state(1)[0])

    def step(self, batch: ObservationBatch) -> np.ndarray:
        features = batch.features.astype(np.float32)
        if not self.has_memory:
            return self.policy.act(features, batch.masks)
        before = np.stack([own.state for own in batch.memories])
        actions, states = self.policy.step(features, before, batch.masks)
        for own, state in zip(batch.memories, states, strict=True):
            own.state = state
        return actions

    def act(self, features: np.ndarray) -> np.ndarray:
        return self.step(self._glance(features))

    def _rows(self, batch: ObservationBatch) -> np.ndarray:
        head = self.policy.head
        if self.action_space.kind == "box":
            return self.step(batch).reshape(len(batch.features), -1)
        if isinstance(head, SeparateScores) and not self.has_memory:
            return head.scores(self.policy.outputs(batch.features.astype(np.float32)))
        if self.has_memory or not isinstance(head, Choice):
            return self._one_hot(self.step(batch))
        joint = self.scores(batch.features.astype(np.float32))
        if batch.masks is not None:
            joint = np.where(head.allowed(batch.masks), joint, -np.inf)
        # A level scores as the best joint action that has it.
        joint = joint.reshape(-1, *head.counts)
        axes = set(range(1, joint.ndim))
        return np.hstack([joint.max(axis=tuple(axes - {own})) for own in sorted(axes)])

    def scores(self, features: np.ndarray) -> np.ndarray:
        head = self.policy.head
        if self.action_space.kind == "box" or not isinstance(head, Choice):
            return super().scores(features)
        if isinstance(head, Scores):
            return head.scores(self.policy.outputs(features))
        return np.log(self.actor_probabilities(features) + _LEAST_PROBABILITY)

    def actor_probabilities(
        self, features: np.ndarray, edges: np.ndarray | None = None
    ) -> np.ndarray:
        head = self.policy.head
        if not isinstance(head, Probabilities):
            return super().actor_probabilities(features, edges)
        probabilities = head.probabilities(self.policy.outputs(features))
        if self.action_space.kind != "box":
            return probabilities
        inner = self._inner_edges(edges)
        counts = (inner.shape[1] + 1,) * len(inner)
        digits = (self.action_space.flatten(head.actions)[..., None] >= inner).sum(axis=-1)
        binned = np.zeros((len(features), np.prod(counts)))
        np.add.at(binned.T, np.ravel_multi_index(tuple(digits.T), counts), probabilities.T)
        return binned

    def critic_values(self, features: np.ndarray, actions: np.ndarray | None = None) -> np.ndarray:
        head = self.policy.head
        if not (self.has_values and isinstance(head, Scores)):
            return super().critic_values(features, actions)
        values = head.scores(self.policy.outputs(features))
        if self.action_space.kind != "box":
            return values
        return values[:, head.index(self.action_space.unflatten(self._flat_actions(actions)))]


def find_live(source: Any) -> Found:
    """A `Policy`, or an agent with `to_policy`."""
    policy = source if isinstance(source, Policy) else source.to_policy()
    family = type(source).__name__
    gamma = getattr(getattr(source, "settings", None), "gamma", None)
    return Found(
        family,
        Provenance.of_weights(family, (own.values for own in policy.constants().values())),
        partial(_build, policy, gamma),
        lambda: getattr(source, "env", None) or getattr(source, "recipe", None),
    )


def find_file(model: SavedModel) -> Found:
    tree, family, gamma = read_archive(model.file), "Policy", None
    match tree.get("agent"):
        case {"class": str(family), "settings": {"gamma": float() | int() as discount}}:
            gamma = float(discount)
        case {"class": str(family)}:
            pass

    def trained_in() -> EnvRecipe | None:
        recipe = recipe_in(tree)
        run = None if recipe else read_run(model)
        return run.recipe() if run else recipe

    build = partial(_build, policy_in(tree, model.file), gamma)
    return Found(family, Provenance.of_file(model.file), build, trained_in)


def _build(policy: Policy, gamma: float | None, setting: Setting) -> PolicyTeacher:
    setting.require_spaces(policy.observation_space, policy.action_space)
    return PolicyTeacher(
        policy=policy,
        has_values=policy.head.chooses and setting.found.family not in _WITHOUT_VALUES,
        gamma=gamma,
        uses_masks=True,
        feature_names=policy.observation_space.labels or None,
        action_names=policy.action_space.labels or None,
        **setting.fields(),
    )
