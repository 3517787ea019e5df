"""Every PASS on a generated plant is confirmed by a plain loop, on seeds that it never saw.

The plants differ in their flags, their endings, the constant in their reward and their slots. Each
keeps its own record of what happened, so the loop shares no code with the product.
"""

from dataclasses import dataclass, replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv

from fuzzy_gym import compress
from tests.plants import certify, linear

pytestmark = pytest.mark.slow

PLANTS, SEARCHED, STEPS, CHECKED_EPISODES = 16, 4, 12, 1000


@dataclass(frozen=True)
class Design:
    gain: float
    drift: float
    band: float
    load: float
    stuck_share: float
    constant: float
    cost_unit: float
    docks: bool
    has_wall: bool
    ending_style: str
    flag_style: str
    flag_type: type
    other_loads: tuple[float, ...]


def design_of(seed):
    rng = np.random.default_rng([21, seed])

    def pick(*options):
        return options[rng.integers(len(options))]

    docks = pick(False, False, True)
    return Design(
        gain=rng.uniform(0.3, 0.45),
        drift=pick(0.0, 0.1),
        band=rng.uniform(0.015, 0.03),
        load=0.0,
        stuck_share=pick(0.0, 0.0, 0.15),
        constant=pick(0.0, -0.5, -50.0) if docks else pick(0.0, 1.0, 50.0, -0.5),
        cost_unit=pick(0.01, 1.0, 30.0),
        docks=docks,
        has_wall=pick(False, True),
        ending_style=pick("gymnasium", "all terminated", "gymnasium" if docks else "all truncated"),
        flag_style=pick("last step", "each step", "only when set", "negated"),
        flag_type=pick(bool, int, np.float32),
        other_loads=pick((), (), (0.0, rng.uniform(0.05, 0.2))),
    )


class Plant(gym.Env):
    """A cart is brought to its mark against a load that it can sense."""

    observation_space = gym.spaces.Box(-9, 9, (2,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, design):
        self.design = design

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = self.np_random.choice([-1, 1]) * self.np_random.uniform(0.3, 1.2), 0
        self.is_stuck = self.np_random.random() < self.design.stuck_share
        return np.float32([self.x, self.design.load]), {}

    def step(self, action):
        design, push = self.design, min(max(float(action[0]), -1), 1)
        self.x += design.drift * self.x + design.gain * (push - design.load)
        self.time += 1
        self.arrived = bool(abs(self.x) < design.band and not self.is_stuck)
        self.crashed = bool(design.has_wall and abs(self.x) > 1.6)
        stops = self.crashed or (design.docks and self.arrived)
        is_over = stops or self.time == STEPS
        ends = {
            "gymnasium": (stops, is_over and not stops),
            "all terminated": (is_over, False),
            "all truncated": (False, is_over),
        }[design.ending_style]
        flag = {
            "last step": {"ok": self.arrived} if is_over else {},
            "each step": {"ok": self.arrived},
            "only when set": {"ok": True} if self.arrived and is_over else {},
            "negated": {"missed": is_over and not self.arrived},
        }[design.flag_style]
        info = {key: design.flag_type(value) for key, value in flag.items()}
        info |= {"x": self.x, "left": self.time % 2 == 0}
        cost = design.cost_unit * (self.x**2 + 40 * self.crashed) + 40 * self.crashed
        return np.float32([self.x, design.load]), design.constant - cost, *ends, info


def plants_of(design):
    return [replace(design, load=load) for load in (design.load, *design.other_loads)]


def env_of(design):
    makers = [partial(Plant, plant) for plant in plants_of(design)]
    return DummyVecEnv(makers) if design.other_loads else makers[0]


def law(slope, feedforward=1.0, offset=0.0):
    return lambda seen: [slope * float(seen[0]) + feedforward * float(seen[1]) + offset]


def outcomes(design, act):
    """A row for each episode: its return, whether it missed the mark and whether it crashed."""
    env, rows = Plant(design), []
    for seed in range(CHECKED_EPISODES):
        (observation, _), total, ends = env.reset(seed=seed), 0.0, ()
        while not any(ends):
            observation, reward, *ends, _ = env.step(act(observation))
            total += reward
        rows.append((total, not env.arrived, env.crashed, total - design.constant * env.time))
    return np.array(rows, float)


def confirm(design, act, report):
    for slot, plant in enumerate(plants_of(design)):
        ours, theirs = outcomes(plant, act), outcomes(plant, law(-2))
        gaps, errors = (ours - theirs).mean(axis=0), (ours - theirs).std(axis=0) / len(ours) ** 0.5
        condition = report["conditions"].get(f"slot {slot}", report)
        tolerance = condition["certificate"]["tolerance"]
        assert gaps[0] >= -tolerance - 3 * errors[0]
        for column in (1, 2):
            assert gaps[column] <= 0.02 + 3 * errors[column]
        if not design.docks:  # the constant is then the same in every episode of the teacher's
            assert tolerance <= -theirs[:, 3].mean()


def certificates(seed):
    """For a near copy of the teacher, one that stops beside the mark and one that ignores loads."""
    design, rng = design_of(seed), np.random.default_rng(seed)
    students = [(-2.01, 1, 0), (-2, 1, 2 * design.band * rng.uniform(0.9, 1.3))]
    students += [(-2, rng.uniform(0, 0.8), 0)] * bool(design.other_loads)
    for student in students:
        policy = linear(student[:2], student[2], Plant)
        report = certify(policy, law(-2), env_of(design), max_episodes=400, seed=seed)
        if report["verdict"] == "pass":
            confirm(design, law(*student), report)
        yield report["certificate"]


def test_each_pass_is_true_and_the_events_alone_stop_some_students():
    good, beside = zip(*([*certificates(seed)][:2] for seed in range(PLANTS)), strict=True)
    assert all(certificate["verdict"] == "pass" for certificate in good)
    stopped = [one for one in beside if one["verdict"] != "pass"]
    assert sum(one["mean_difference"] > -one["tolerance"] for one in stopped) >= PLANTS / 4


@pytest.mark.parametrize("seed", range(PLANTS, PLANTS + SEARCHED))
def test_the_student_that_the_search_finds_does_the_job(seed):
    design = design_of(seed)
    small = compress(law(-2), env_of(design), n_jobs=1, max_episodes=400, seed=seed)
    assert small.report["verdict"] == "pass"
    confirm(design, lambda seen: small.policy.predict(seen)[0], small.report)
