"""`DummyVecEnv`'s step without `deepcopy`, which takes longer than a small environment does."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

_IMMUTABLE = frozenset({bool, int, float, str, type(None), np.bool_, np.float32, np.float64})


@contextmanager
def hasty_steps(env: VecEnv) -> Iterator[None]:
    """For a while, a plain `DummyVecEnv` of array observations gives the same results sooner."""
    inner = env.unwrapped
    if type(inner) is DummyVecEnv and inner.keys == [None] and "step_wait" not in vars(inner):
        with patch.object(inner, "step_wait", partial(_step_wait, inner)):
            yield
    else:
        yield


def _step_wait(env: DummyVecEnv) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
    (observations,), infos = env.buf_obs.values(), []
    for index, member in enumerate(env.envs):
        observation, reward, terminated, truncated, info = member.step(env.actions[index])
        own = {
            key: value if type(value) in _IMMUTABLE else copy.deepcopy(value)
            for key, value in info.items()
        }
        own["TimeLimit.truncated"] = truncated and not terminated
        env.buf_rews[index], env.buf_dones[index] = reward, terminated or truncated
        if terminated or truncated:
            own["terminal_observation"] = copy.deepcopy(observation)
            observation, env.reset_infos[index] = member.reset()
        observations[index], env.buf_infos[index] = observation, own
        infos.append(own)
    return observations.copy(), env.buf_rews.copy(), env.buf_dones.copy(), infos
