"""Two habits of environments that Stable-Baselines3's own wrappers get wrong.

A VecEnv resets before it copies an episode's last observation, which is lost if the environment
reuses one array. And `Monitor` cannot add up a reward of shape (1,).

`step` is replaced on the instance: a wrapper would change what `envs[0]` and `spec` give to users.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from fuzzy_gym.simulation.spaces import as_reward

Env = gym.Env[Any, Any]


@contextmanager
def tidy_steps(env: VecEnv) -> Iterator[None]:
    """Tidy the environments for a while. Those in other processes are out of reach."""
    with ExitStack() as stack:
        for member in local_members(env):
            for layer in _untidy_layers(member):
                stack.enter_context(patch.object(layer, "step", partial(_step, layer.step)))
        yield


def tidied(env: Env) -> Env:
    """Tidy an environment of our own making, for good."""
    for layer in _untidy_layers(env):
        layer.step = partial(_step, layer.step)  # type: ignore[method-assign]
    return env


def local_members(env: VecEnv) -> list[Env]:
    return getattr(env.unwrapped, "envs", [])


def _untidy_layers(env: Env) -> Iterator[Env]:
    """The layers whose steps a VecEnv or a `Monitor` reads, and that are not tidied yet."""
    is_read = True
    while True:
        if is_read and not isinstance(env, Monitor) and getattr(env.step, "func", 0) is not _step:
            yield env
        if not isinstance(env, gym.Wrapper):
            return
        is_read, env = isinstance(env, Monitor), env.env


def _step(step: Callable[[Any], Any], action: Any) -> tuple[Any, ...]:
    observation, reward, terminated, truncated, info = step(action)
    if not isinstance(reward, float | int | np.generic):
        reward = as_reward(reward)
    if terminated or truncated:
        observation = copy.deepcopy(observation)
    return observation, reward, terminated, truncated, info
