"""Environments as a control engineer would write them, hand-made students and a plain loop."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from fuzzy_gym.runtime.heads import Continuous
from fuzzy_gym.runtime.numbers import Numbers
from fuzzy_gym.runtime.partitions import Whole
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.tables import Sloped
from fuzzy_gym.simulation.environment.spaces import from_gymnasium

GAINS = (-8.0, -3.0)


class Servo(gym.Env):
    """A motor holds an angle for two seconds, at a quadratic cost. It trips past `stop`."""

    metadata = {"feature_names": ["angle", "speed"], "action_names": ["volts"]}  # noqa: RUF012
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Box(-12, 12, (1,), np.float32)
    dt = 0.1

    def __init__(self, inertia=1.0, steps=20, stop=np.inf):
        self.inertia, self.steps, self.stop, self.load = inertia, steps, stop, 0.0
        self.gain = 1 / inertia  # so setting `inertia` later does nothing

    def start(self):
        return self.np_random.uniform(-1, 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.angle, self.speed, self.time = self.start(), 0.0, 0
        return self.observe(), {}

    def observe(self):
        return np.float32([self.angle, self.speed])

    def step(self, action):
        volts = min(max(float(action[0]), -12), 12)
        self.speed += self.dt * (self.gain * volts + self.angle + self.load)
        self.angle += self.dt * self.speed
        self.time += 1
        tripped = abs(self.angle) > self.stop
        cost = self.angle**2 + 0.01 * volts**2
        info = {"tripped": tripped, "amps": abs(volts) / 2}
        return self.observe(), -cost, tripped, self.time == self.steps, info


def pd(observation):
    return np.float32([np.dot(GAINS, observation)])


def linear(gains=GAINS, offset=0.0, env=Servo):
    head = Continuous(from_gymnasium(env.action_space), scaled=False)
    table = Sloped(Numbers.of([[offset]]), Numbers.of([[gains]]))
    return Policy(from_gymnasium(env.observation_space), Whole(len(gains)), table, head)


def certify(policy, teacher=pd, env=Servo, **options):
    from fuzzy_gym.agents import CompressedAgent  # so that workers need not import torch

    return CompressedAgent(policy).certify(
        teacher, env, **{"n_jobs": 1, "max_episodes": 500} | options
    )


def plain_loop(env, act, seeds):
    """Returns of one episode after another, with no code of ours."""
    if isinstance(act, Policy):
        return plain_loop(env, lambda observation: act.predict(observation)[0], seeds)
    returns = []
    for seed in seeds:
        (observation, _), total, ends = env.reset(seed=int(seed)), 0.0, ()
        while not any(ends):
            observation, reward, *ends, _ = env.step(act(observation))
            total += float(reward)
        returns.append(total)
    return np.array(returns)
