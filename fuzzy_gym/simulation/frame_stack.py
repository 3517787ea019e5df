"""Stable-Baselines3's frame stacking, for a single environment."""

from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env.stacked_observations import StackedObservations


class FrameStack(gym.ObservationWrapper[Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Gives what `VecFrameStack` gives: oldest frame first, zeros before the episode began."""

    def __init__(self, env: gym.Env[Any, Any], n_stack: int) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, n_stack=n_stack)
        super().__init__(env)
        self.n_stack = n_stack
        space: Any = env.observation_space
        self._stack: StackedObservations[Any] = StackedObservations(1, n_stack, space)
        self.observation_space = self._stack.stacked_observation_space

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        return _index(self._stack.reset(_index(observation, None)), 0), info

    def observation(self, observation: Any) -> Any:
        stacked, _ = self._stack.update(_index(observation, None), np.array([False]), [{}])
        return _index(stacked, 0)


def _index(value: Any, index: int | None) -> Any:
    if isinstance(value, dict):
        return {key: _index(member, index) for key, member in value.items()}
    return np.array(value)[index]
