"""Tiny environments whose right answers can be worked out by hand."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Scripted(gym.Env):
    """Plays back (observation, reward, terminated, truncated) rows, whatever the action."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(1)

    def __init__(self, first, rows):
        self.first, self.rows, self.clock = first, rows, 0

    def reset(self, *, seed=None, options=None):
        return self.first, {}

    def step(self, action):
        self.clock += 1
        return *self.rows[(self.clock - 1) % len(self.rows)], {}


class Quiz(gym.Env):
    """One step: 1 for `right` if the first feature is in the upper half, else for `wrong`."""

    def __init__(self, observation_space, action_space, answers):
        self.observation_space, self.action_space = observation_space, action_space
        self.answers = answers
        observation_space.seed(0)
        self.questions = [observation_space.sample() for _ in range(12)]
        firsts = [spaces.flatten(observation_space, state)[0] for state in self.questions]
        self.upper = [int(first > (min(firsts) + max(firsts)) / 2) for first in firsts]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.asked = self.np_random.integers(len(self.questions))
        return self.questions[self.asked], {}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action, self.action_space.dtype))
        is_right = np.array_equal(action, self.answers[self.upper[self.asked]])
        return self.questions[self.asked], float(is_right), True, False, {}


class Gate(gym.Env):
    """Each step costs 1, for ever. Action 1 is forbidden, so its value stays at a tempting 0."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def action_masks(self):
        return [True, False]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        assert action == 0
        return self.np_random.random(1, np.float32), -1.0, False, False, {}


class Line(gym.Env):
    """Walk right along [0, 1] at a cost of 1 a step. The second feature is constant."""

    action_space = spaces.Discrete(2)

    def __init__(self, unit=1.0, origin=0.0, reward_unit=1.0):
        self.unit, self.origin, self.reward_unit = unit, origin, reward_unit
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def observe(self, position):
        return np.array([self.origin + self.unit * position, 7.0], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.clock = self.np_random.random(), 0
        return self.observe(self.position), {}

    def step(self, action):
        self.position = np.clip(self.position + (0.2 if action else -0.2), 0, 1)
        self.clock += 1
        ends = self.position == 1, self.clock == 30
        return self.observe(self.position), -self.reward_unit, bool(ends[0]), ends[1], {}


class Reusing(gym.Env):
    """State 0 pays 1 and is truncated in state 1, which pays 4 and ends. State 2 pays 40."""

    observation_space, action_space = spaces.Box(0, 2, (1,)), spaces.Discrete(1)

    def __init__(self, copies=False):
        self.array, self.show = np.zeros(1, np.float32), np.copy if copies else np.asarray

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.array[:] = self.np_random.integers(3)
        return self.show(self.array), {}

    def step(self, action):
        state, self.array[:] = int(self.array[0]), 1
        return self.show(self.array), (1.0, 4.0, 40.0)[state], state > 0, state == 0, {}


class Recorder(gym.Wrapper):
    """Keeps each (state, action, reward, next state, terminated)."""

    def __init__(self, env):
        super().__init__(env)
        self.steps = []

    def reset(self, **kwargs):
        self.state, info = super().reset(**kwargs)
        return self.state, info

    def step(self, action):
        result = super().step(action)
        self.steps.append((self.state, int(action), result[1], result[0], result[2]))
        self.state = result[0]
        return result
