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
        self.observation = self.np_random.uniform(-1, 1, 2) * self.units
        return self.observation, {}

    def step(self, action):
        return (
            self.observation,
            self.pay * (self.prize - float((action - self.best(self.observation))[0] ** 2)),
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


class Mimic(gym.Env):
    """Ten steps, each with new features in [-1, 1] and a reward of 1 less the squared error.

    The best action, which has no bounds, is `law(x)`. The features are shown as `x * unit + shift`.
    """

    def __init__(self, law, n_features, unit=1.0, shift=0.0):
        self.law, self.unit, self.shift = law, unit, shift
        self.observation_space = spaces.Box(-np.inf, np.inf, (n_features,), np.float64)
        self.action_space = spaces.Box(-np.inf, np.inf, np.shape(law(np.zeros(n_features))))

    def best(self, observation):
        return np.asarray(self.law((observation - self.shift) / self.unit))

    def observe(self):
        x = self.np_random.uniform(-1, 1, self.observation_space.shape)
        self.observation = x * self.unit + self.shift
        return self.observation

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        reward = 1 - float(np.sum((action - self.best(self.observation)) ** 2))
        self.time += 1
        return self.observe(), reward, False, self.time == 10, {}


def folds(x):
    """Four ReLU units give this exactly, from the first three features."""
    return [abs(x[0] + x[1]) - 0.5, abs(x[0] - x[2]) + x[1]]


class Switches(gym.Env):
    """Five steps. Each dimension of the action should be as far up its range as its feature."""

    def __init__(self, action_space):
        self.action_space = action_space
        self.counts = getattr(action_space, "nvec", np.full(action_space.shape, 2))
        self.observation_space = spaces.Box(-1, 1, (2,))

    def best(self, observation):
        shares = (observation[np.arange(len(self.counts)) % 2] + 1) / 2
        return np.minimum(shares * self.counts, self.counts - 1).astype(int)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.observation = 0, np.float32(self.np_random.uniform(-1, 1, 2))
        return self.observation, {}

    def step(self, action):
        reward = -float(np.abs(action - self.best(self.observation)).mean())
        self.time, self.observation = self.time + 1, np.float32(self.np_random.uniform(-1, 1, 2))
        return self.observation, 1 + reward, False, self.time == 5, {}


class Hazard(gym.Env):
    """Follow the sign of x. One episode in 150 raises a flag, and is ruined without the brake."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(3)

    @staticmethod
    def best(observation):
        return 2 if observation[1] else int(observation[0] > 0)

    def observe(self):
        self.observation = np.float32(
            [self.np_random.uniform(-1, 1), self.is_risky and self.time == 2]
        )
        return self.observation

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.is_risky = 0, self.np_random.random() < 1 / 150
        return self.observe(), {}

    def step(self, action):
        reward = 1.0 if action == self.best(self.observation) else -5000.0 * self.observation[1]
        self.time += 1
        return self.observe(), float(reward), False, self.time == 4, {}


class Drift(gym.Env):
    """An unstable point, x -> 1.3 x + action + noise, that should stay at 0."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Box(-np.inf, np.inf, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = self.np_random.uniform(-1, 1, 1), 0
        return self.x, {}

    def step(self, action):
        self.x, self.time = 1.3 * self.x + action + self.np_random.normal(0, 0.1), self.time + 1
        return self.x, -float(self.x[0] ** 2), False, self.time == 40, {}


class Lagging:
    """A teacher with a state: it also answers the last observation."""

    def reset(self):
        self.last = None

    def __call__(self, observation):
        last, self.last = observation if self.last is None else self.last, observation.copy()
        return -1.0 * observation - 0.25 * last
