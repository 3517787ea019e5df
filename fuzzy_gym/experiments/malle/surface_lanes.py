"""Copies of `FuzzySurface-v0` stepped in one compiled loop, keeping a log of every episode."""

from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from fuzzy_gym.distributional.compiling import kernel
from fuzzy_gym.envs import surface, terrain
from fuzzy_gym.envs.terrain import Slopes

ENV_ID = "FuzzySurface-v0"
TIME_LIMIT = gym.spec(ENV_ID).max_episode_steps or 0
LOST = TIME_LIMIT * surface.STEP_REWARD

advance, at_goal = kernel(terrain.advance), kernel(surface.at_goal)


@kernel
def _step(states: np.ndarray, actions: np.ndarray, slopes: Slopes) -> np.ndarray:
    arrived = np.empty(len(states), np.bool_)
    for lane, row in enumerate(states):
        state = advance((row[0], row[1], row[2], row[3]), actions[lane], slopes)
        row[:] = state
        arrived[lane] = at_goal(state)
    return arrived


class SurfaceLanes(DummyVecEnv):
    """The same transitions as a `DummyVecEnv` of surfaces, several times faster.

    Attributes:
        returns: Those of the first `episodes` episodes to start. Counting episodes as they
            start, rather than as they end, keeps the long, lost ones fairly represented.
        positions: Every batch of observations so far, if `record`.
    """

    def __init__(self, lanes: int, episodes: int, record: bool = False) -> None:
        super().__init__([partial(gym.make, ENV_ID, disable_env_checker=True)] * lanes)
        self.returns = np.full(episodes, np.nan)
        self.unfinished = episodes
        self.positions: list[np.ndarray] = []
        self._record = record
        self._slopes = self.get_attr("terrain", 0)[0].slopes
        self._start = np.array([*surface.START, 0, 0])

    def reset(self) -> np.ndarray:
        self._states = np.tile(self._start, (self.num_envs, 1))
        self._lengths = np.zeros(self.num_envs, np.int64)
        self._episodes, self._started = list(range(self.num_envs)), self.num_envs
        return self._states[:, :2].astype(np.float32)

    def step_wait(self) -> VecEnvStepReturn:
        arrived = _step(self._states, self.actions, self._slopes)
        self._lengths += 1
        dones = arrived | (self._lengths == TIME_LIMIT)
        observations = self._states[:, :2].astype(np.float32)
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        for lane in dones.nonzero()[0].tolist():
            infos[lane]["terminal_observation"] = observations[lane].copy()
            infos[lane]["TimeLimit.truncated"] = not arrived[lane]
            self._restart(lane, arrived[lane])
            observations[lane] = surface.START
        if self._record:
            self.positions.append(observations)
        return observations, surface.STEP_REWARD + surface.GOAL_REWARD * arrived, dones, infos

    def _restart(self, lane: int, arrived: bool) -> None:
        if self._episodes[lane] < len(self.returns):
            total = surface.STEP_REWARD * self._lengths[lane] + surface.GOAL_REWARD * arrived
            self.returns[self._episodes[lane]] = total
            self.unfinished -= 1
        self._states[lane], self._lengths[lane] = self._start, 0
        self._episodes[lane] = self._started
        self._started += 1
