"""Working around three shortcomings of Stable-Baselines3's `DummyVecEnv` and `Monitor`.

`DummyVecEnv` deep-copies every result, which takes longer than a small environment's step. A VecEnv
also resets an environment before it copies the final observation, which is lost if the environment
reuses one array. And `Monitor` fails on a reward of shape (1,).
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper

from fuzzy_gym.simulation.environment.spaces import as_reward
from fuzzy_gym.simulation.environment.wrapper_stack import Env, layers_of

EnvResult = tuple[Any, Any, bool, bool, dict[str, Any]]  # what `gym.Env.step` returns
VecResult = tuple[Any, np.ndarray, np.ndarray, Any]  # what `VecEnv.step` returns

_IMMUTABLE = frozenset({bool, int, float, str, type(None), np.bool_, np.float32, np.float64})
_NUMBERS = (float, int, np.generic)


class SafeStep(gym.Wrapper[Any, Any, Any, Any]):
    """Gives the reward as one number, and a copy of an episode's final observation."""

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The environment's own, since this wrapper is no part of the user's task."""
        return self.env.spec

    def step(self, action: Any) -> EnvResult:
        result = _with_scalar_reward(self.env.step(action))
        return (copy.deepcopy(result[0]), *result[1:]) if result[2] or result[3] else result

    def __getattr__(self, name: str) -> Any:
        """Code that reaches beneath a `Monitor` expects the environment that was there."""
        return getattr(object.__getattribute__(self, "env"), name)


def with_safe_steps(env: Env) -> Env:
    """For an environment of our own making: with a `SafeStep` wherever its steps are read."""
    for monitor in _unsafe_monitors(env):
        monitor.env = SafeStep(monitor.env)
    return env if isinstance(env, Monitor) else SafeStep(env)


@contextmanager
def safe_monitors(env: VecEnv) -> Iterator[None]:
    """For a while, put a `SafeStep` beneath each `Monitor` that is in this process.

    The VecEnv's `envs` stay as they are, since callbacks may reach into them.
    """
    with ExitStack() as undo:
        for member in getattr(env.unwrapped, "envs", []):
            for monitor in _unsafe_monitors(member):
                undo.callback(setattr, monitor, "env", monitor.env)
                monitor.env = SafeStep(monitor.env)
        yield


def _unsafe_monitors(env: Env) -> list[Monitor[Any, Any]]:
    monitors = (layer for layer in layers_of(env) if isinstance(layer, Monitor))
    return [monitor for monitor in monitors if not isinstance(monitor.env, SafeStep)]


class FastVecEnv(DummyVecEnv):
    """A view of a `DummyVecEnv` that gives the same results, and copies only what can change.

    The two share all their attributes, so either can be seeded, reset or inspected.
    """

    def __init__(self, original: DummyVecEnv) -> None:
        self.__dict__ = original.__dict__

    def step_wait(self) -> VecResult:
        for index in range(self.num_envs):
            self.store(index, self.step_env(index, self.actions[index]))
        return self.results()

    def step_env(self, index: int, action: Any) -> EnvResult:
        return _with_scalar_reward(self.envs[index].step(action))

    def store(self, index: int, result: EnvResult) -> None:
        """Put one environment's step in the buffers, and reset it if its episode has ended."""
        observation, reward, terminated, truncated, info = result
        info = self.buf_infos[index] = copy_info(info, timed_out=truncated and not terminated)
        self.buf_rews[index], self.buf_dones[index] = reward, terminated or truncated
        if terminated or truncated:
            info["terminal_observation"] = copy.deepcopy(observation)
            observation, self.reset_infos[index] = self.envs[index].reset()
        self._save_obs(index, observation)

    def results(self) -> VecResult:
        """A copy of the buffers."""
        array = self.buf_obs.get(None)  # type: ignore[call-overload]
        observations = self._obs_from_buf() if array is None else array.copy()
        return observations, self.buf_rews.copy(), self.buf_dones.copy(), list(self.buf_infos)


def with_fast_steps(env: VecEnv) -> VecEnv:
    """`env` with a `FastVecEnv` in place of its `DummyVecEnv`, if it has an unmodified one.

    Wrappers keep their state, so they are reused: the innermost gets the view as its `venv`.
    """
    if isinstance(env, VecEnvWrapper):
        env.venv = with_fast_steps(env.venv)
    elif type(env) is DummyVecEnv and not vars(env).keys() & {"step", "step_async", "step_wait"}:
        return FastVecEnv(env)
    return env


def copy_info(info: dict[str, Any], timed_out: bool) -> dict[str, Any]:
    """The `info` that a VecEnv reports, which shares nothing mutable with the environment's."""
    copied = {**info, "TimeLimit.truncated": timed_out}
    for key, value in info.items():
        if type(value) not in _IMMUTABLE:
            copied[key] = copy.deepcopy(value)
    return copied


def _with_scalar_reward(result: Any) -> EnvResult:
    if isinstance(result[1], _NUMBERS):
        return result
    observation, reward, terminated, truncated, info = result
    return observation, as_reward(reward), terminated, truncated, info
