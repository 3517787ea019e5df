"""Subclasses of Stable-Baselines3's `DummyVecEnv` and `Monitor`, which the agents step.

The originals have three shortcomings. `DummyVecEnv` deep-copies every result, which takes longer
than a small environment's step. It also resets an environment before it copies the final
observation, which is lost if the environment reuses one array. And `Monitor` fails on a reward of
shape (1,).
"""

import copy
import time
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common import monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper

from fuzzy_gym.simulation.spaces import as_reward

EnvResult = tuple[Any, Any, bool, bool, dict[str, Any]]  # what `gym.Env.step` returns
VecResult = tuple[Any, np.ndarray, np.ndarray, Any]  # what `VecEnv.step` returns

_IMMUTABLE = frozenset({bool, int, float, str, type(None), np.bool_, np.float32, np.float64})
_NUMBERS = (float, int, np.generic)


class Monitor(monitor.Monitor[Any, Any]):
    """Takes over from a `Monitor` that `make_vec_env` has built, with its records and its file."""

    def __init__(self, original: gym.Env[Any, Any]) -> None:
        self.__dict__ = original.__dict__

    def step(self, action: Any) -> EnvResult:
        return _step_and_record(self, action)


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
        """Step one environment. The reward is returned as a single number."""
        env = self.envs[index]
        if type(env) is monitor.Monitor:
            return _step_and_record(env, action)
        observation, reward, terminated, truncated, info = env.step(action)
        if not isinstance(reward, _NUMBERS):
            reward = as_reward(reward)
        return observation, reward, terminated, truncated, info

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


def _step_and_record(env: monitor.Monitor[Any, Any], action: Any) -> EnvResult:
    """`Monitor.step`, which has no hook between the environment's step and `float(reward)`."""
    if env.needs_reset:
        raise RuntimeError("Tried to step environment that needs reset")
    observation, reward, terminated, truncated, info = env.env.step(action)
    if not isinstance(reward, _NUMBERS):
        reward = as_reward(reward)
    env.rewards.append(float(reward))
    env.total_steps += 1
    if terminated or truncated:
        env.needs_reset = True
        total, length, seconds = sum(env.rewards), len(env.rewards), time.time() - env.t_start
        env.episode_returns.append(total)
        env.episode_lengths.append(length)
        env.episode_times.append(seconds)
        episode = {"r": round(total, 6), "l": length, "t": round(seconds, 6)}
        episode |= {key: info[key] for key in env.info_keywords} | env.current_reset_info
        if env.results_writer:
            env.results_writer.write_row(episode)
        info["episode"] = episode
        observation = copy.deepcopy(observation)  # a worker process resets before it sends this
    return observation, reward, terminated, truncated, info
