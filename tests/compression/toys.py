"""Tasks so short that a whole compression takes about a second."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Aim(gym.Env):
    """One step: the best action is `best(x)`, for x uniform in [-1, 1]^2, shown in `units`.

    It earns `prize`, and any other earns that less its squared error.
    """

    def __init__(self, bend=0.0, units=(1.0, 1.0), pay=1.0, prize=10.0):
        self.prize = prize
        self.bend, self.units, self.pay = bend, np.array(units), pay
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.action_space = spaces.Box(0, 10, (1,))

    def best(self, observation):
        x, y = observation / self.units
        return np.array([5 + (1 - self.bend) * (3 * x - y) + self.bend * (8 * abs(x) - 4)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = self.np_random.uniform(-1, 1, 2) * self.units
        return self.shown, {}

    def step(self, action):
        return (
            self.shown,
            self.pay * (self.prize - float((action - self.best(self.shown))[0] ** 2)),
            True,
            False,
            {},
        )


class Doors(gym.Env):
    """One step, states 10 to 15 and actions 5 to 7: a door pays 1 if it is the state's own."""

    observation_space = spaces.Discrete(6, start=10)
    action_space = spaces.Discrete(3, start=5)

    @staticmethod
    def best(observation):
        return [5, 7, 6, 6, 5, 7][observation - 10]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(10, 16))
        return self.state, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.state, float(action == self.best(self.state)), True, False, {}


def balance(observation):
    """Keeps CartPole up."""
    return int(observation @ [0.1, 0.5, 10, 2] > 0)
