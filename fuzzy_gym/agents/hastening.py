"""A `DummyVecEnv`'s results, sooner: its own step takes longer than a small environment does."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeGuard
from unittest.mock import patch

import numpy as np
from sb3_contrib.common.maskable.utils import is_masking_supported
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from fuzzy_gym.agents.stepping import Result, Stepper, Transitions
from fuzzy_gym.runtime.heads import Head
from fuzzy_gym.runtime.spaces import FEATURE_LIMIT, Space

_IMMUTABLE = frozenset({bool, int, float, str, type(None), np.bool_, np.float32, np.float64})


def stepper_for(env: VecEnv, space: Space, head: Head, observations: Any) -> Stepper:
    is_sole = _is_plain(env) and env.num_envs == 1 and not is_masking_supported(env)
    is_flat = is_sole and observations.ndim == 2 and observations.dtype.kind == "f"
    return (_SoleStepper if is_flat else Stepper)(env, space, head, observations)


@contextmanager
def hasty_steps(env: VecEnv) -> Iterator[None]:
    """For a while, a plain `DummyVecEnv` steps without `deepcopy`, under any wrappers."""
    inner = env.unwrapped
    if _is_plain(inner):
        with patch.object(inner, "step_wait", partial(_step_wait, inner)):
            yield
    else:
        yield


class _SoleStepper(Stepper):
    """Takes an uneventful step of one bare environment without going through its VecEnv."""

    _env: DummyVecEnv

    def step(self, actions: np.ndarray) -> tuple[Transitions, Result]:
        env, self.actions = self._env, self._decode(actions)
        outcome = env.envs[0].step(self.actions[0])
        observation, reward, terminated, truncated, info = outcome
        observations, rewards = env.buf_obs[None], env.buf_rews  # type: ignore[index]
        observations[0], rewards[0] = observation, reward
        size = math.hypot(rewards.item(), *observations.tolist()[0])
        if terminated or truncated or not size <= FEATURE_LIMIT:
            return self._digest(actions, _gathered(env, [_store(env, 0, *outcome)]))
        before, nowhere = self.features, self._nowhere
        after = self.features = observations.astype(np.float32, copy=False).astype(np.float64)
        return (
            (before, actions, rewards.astype(np.float64), after, nowhere, nowhere, self.masks),
            (observations.copy(), rewards.copy(), nowhere.copy(), [_own_info(info, False)]),
        )


def _is_plain(env: VecEnv) -> TypeGuard[DummyVecEnv]:
    """Whether it has array observations, and steps as Stable-Baselines3 wrote."""
    is_altered = any(name in vars(env) for name in ("step", "step_async", "step_wait"))
    return type(env) is DummyVecEnv and env.keys == [None] and not is_altered


def _step_wait(env: DummyVecEnv) -> Result:
    members = enumerate(env.envs)
    return _gathered(env, [_store(env, i, *member.step(env.actions[i])) for i, member in members])


def _store(
    env: DummyVecEnv,
    index: int,
    observation: Any,
    reward: Any,
    terminated: bool,
    truncated: bool,
    info: dict[str, Any],
) -> dict[str, Any]:
    """Put one member's step in the buffers, and reset it if it has ended. Returns its `info`."""
    own = env.buf_infos[index] = _own_info(info, truncated and not terminated)
    env.buf_rews[index], env.buf_dones[index] = reward, terminated or truncated
    if terminated or truncated:
        own["terminal_observation"] = copy.deepcopy(observation)
        observation, env.reset_infos[index] = env.envs[index].reset()
    env.buf_obs[None][index] = observation  # type: ignore[index]
    return own


def _gathered(env: DummyVecEnv, infos: list[dict[str, Any]]) -> Result:
    (observations,) = env.buf_obs.values()
    return observations.copy(), env.buf_rews.copy(), env.buf_dones.copy(), infos


def _own_info(info: dict[str, Any], timed_out: bool) -> dict[str, Any]:
    own = {**info, "TimeLimit.truncated": timed_out}
    for key, value in info.items():
        if type(value) not in _IMMUTABLE:
            own[key] = copy.deepcopy(value)
    return own
