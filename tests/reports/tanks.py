"""A small plant that renders, with awkward names, for the report's tests."""

import os

import gymnasium as gym
import numpy as np

ID = "tests.reports.tanks:Tanks-v0"
HOSTILE = "<script>'$\\oops{$\"角\x07"


class Tanks(gym.Env):
    """Each pump moves one level, which should be 0. Features beyond the pumps' are noise.

    An image is as bright as the first level is high. `camera` may be "aborts" or "shakes".
    """

    def __init__(self, size=2, pumps=1, gain=0.3, seeded=True, camera="", render_mode=None):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,))
        self.action_space = gym.spaces.Box(-1, 1, (pumps,))
        self.pumps, self.gain, self.seeded = pumps, gain, seeded
        self.camera, self.render_mode = camera, render_mode
        self.metadata = {
            "render_modes": [] if camera == "none" else ["rgb_array"],
            "control_period": 0.25,
            "feature_names": [HOSTILE, *(f"level {i}" for i in range(1, size))],
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random if self.seeded else np.random.default_rng()
        self.levels = rng.uniform(-1, 1, self.observation_space.shape)
        return self.levels.astype(np.float32), {}

    def step(self, action):
        self.levels[: self.pumps] += self.gain * np.clip(action, -1, 1)
        error = float(np.abs(self.levels[: self.pumps]).mean())
        info = {"spilt": error > 2, HOSTILE: error}
        return self.levels.astype(np.float32), 1 - error, error > 2, False, info

    def render(self):
        if self.camera == "aborts":
            os._exit(134)
        self.levels += 0.1 * (self.camera == "shakes")
        return np.full((45, 61, 3), np.clip(128 + 60 * self.levels[0], 0, 255), np.uint8)


def drain(observation):
    return -observation[:1]


gym.register("Tanks-v0", Tanks, max_episode_steps=12)
