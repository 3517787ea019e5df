"""A VecEnv as a learner sees it: raw, finite, flat features in, the agent's choices out."""

import math
import warnings
from typing import Any

import numpy as np
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from fuzzy_gym.agents.normalization import require_outermost
from fuzzy_gym.agents.tidying import local_members
from fuzzy_gym.runtime.errors import FuzzyGymError
from fuzzy_gym.runtime.heads import Choice, Head
from fuzzy_gym.runtime.spaces import FEATURE_LIMIT, Space

# After this many truncations that all end where the next episode starts, it is no coincidence.
_SUSPICIOUS_ENDINGS = 20

Result = tuple[Any, np.ndarray, np.ndarray, Any]  # of `VecEnv.step`
Transitions = tuple[np.ndarray, ...]  # the arguments of `OnlineAgent._observe`


class Stepper:
    """Attributes `features` and `masks` describe the states that await an action.

    `actions` are the last ones, as the environments got them.
    """

    def __init__(self, env: VecEnv, space: Space, head: Head, observations: Any) -> None:
        self._env, self._space = env, space
        choice = head if isinstance(head, Choice) else None
        self._decode = choice.actions.__getitem__ if choice else head.act
        self._masking = choice if is_masking_supported(env) else None
        self._normalizer = unwrap_vec_normalize(env)
        if self._normalizer is not None:
            require_outermost(self._normalizer, env)
        self._flat = len(space.shape) == 1 and not space.parts
        self._nowhere = np.zeros(env.num_envs, bool)
        self.masks = np.ones((env.num_envs, choice.n_actions if choice else 1), bool)
        # None once final observations are known to survive the reset; `tidying` sees to local ones.
        self._n_doubted: int | None = None if local_members(env) else 0
        self._look(observations)

    @property
    def masked(self) -> bool:
        return self._masking is not None

    def step(self, actions: np.ndarray) -> tuple[Transitions, Result]:
        self.actions = self._decode(actions)
        return self._digest(actions, self._env.step(self.actions))

    def _digest(self, actions: np.ndarray, result: Result) -> tuple[Transitions, Result]:
        features, (observations, rewards, dones, infos) = self.features, result
        if self._normalizer is not None:
            rewards = self._normalizer.get_original_reward()
        rewards = rewards.astype(np.float64)
        if rewards.ndim != 1:
            if rewards.size != len(dones):
                raise FuzzyGymError(f"the reward must be one number, not {rewards[0]}")
            rewards = rewards.ravel()
        # For a handful of numbers, lists are quicker than NumPy.
        if not math.isfinite(sum(rewards.tolist())):
            raise FuzzyGymError(f"non-finite reward: the environment returned {rewards}")
        self._look(observations)
        if any(dones.tolist()):
            outcome = self._with_endings(dones, infos)
        else:
            outcome = self.features, self._nowhere, self._nowhere, self.masks
        return (features, actions, rewards, *outcome), result

    def _look(self, observations: Any) -> None:
        if self._normalizer is not None:
            observations = self._normalizer.get_original_obs()
        if not (self._flat and _is_ordinary(observations)):
            observations = batch_features(self._space, observations, len(self.masks))
        self.features = observations.astype(np.float32, copy=False).astype(np.float64, order="C")
        if self._masking is not None:
            flags = get_action_masks(self._env).reshape(len(self.masks), -1)
            self.masks = np.ascontiguousarray(self._masking.allowed(flags))

    def _with_endings(
        self, dones: np.ndarray, infos: Any
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        features, masks, truncated = self.features.copy(), self.masks.copy(), self._nowhere.copy()
        for index in np.flatnonzero(dones).tolist():
            last = infos[index]["terminal_observation"]
            if self._normalizer is not None:
                last = self._normalizer.unnormalize_obs(last)
            features[index] = batch_features(self._space, last, 1)[0]
            truncated[index] = infos[index].get("TimeLimit.truncated", False)
            is_lost = truncated[index] and self._may_be_overwritten(features[index], index)
            masks[index] = not (self.masked or is_lost)
        return features, np.logical_and(dones, ~truncated), truncated, masks

    def _may_be_overwritten(self, last: np.ndarray, index: int) -> bool:
        """Whether every truncated episode so far has ended on the next one's first observation."""
        if self._n_doubted is None or not np.allclose(last, self.features[index], 1e-6, 0):
            self._n_doubted = None
            return False
        self._n_doubted += 1
        if self._n_doubted == _SUSPICIOUS_ENDINGS:
            warnings.warn(
                "the environment seems to reuse its observation array, so its worker process loses "
                "the last observation of a truncated episode, and that step is not learned from. "
                "Return a copy from `step`, or use DummyVecEnv.",
                stacklevel=1,
            )
        return True


def batch_features(space: Space, observations: Any, count: int) -> np.ndarray:
    """Features (count, d). As in a VecEnv, an observation may gain or lack axes of length 1."""
    return space.flatten(_shaped(space, observations, count))


def _shaped(space: Space, value: Any, count: int) -> Any:
    if space.kind == "dict":
        members = zip(space.keys, space.parts, strict=True)
        return {key: _shaped(part, value[key], count) for key, part in members}
    if space.kind == "tuple":
        return tuple(_shaped(part, value[i], count) for i, part in enumerate(space.parts))
    if np.size(value) != count * space.size:
        raise FuzzyGymError(f"an observation of shape {np.shape(value)} does not fit {space.shape}")
    return np.reshape(value, (count, *space.shape))


def _is_ordinary(batch: np.ndarray) -> bool:
    """Whether `Space.flatten`, which costs a tenth of a step, would only round it."""
    is_plain = batch.ndim == 2 and batch.dtype.kind == "f"
    return is_plain and math.hypot(*batch.ravel().tolist()) <= FEATURE_LIMIT
