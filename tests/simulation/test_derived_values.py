"""Setting an attribute must give the plant that the constructor would, or name what is stale."""

import math
import pickle
from dataclasses import dataclass
from functools import cached_property

import gymnasium as gym
import numpy as np
import pytest

from fuzzy_gym import FuzzyGymError
from fuzzy_gym.simulation.actors import FunctionActor
from fuzzy_gym.simulation.conditions import read_conditions
from fuzzy_gym.simulation.replay_check import ReplayCheck
from fuzzy_gym.simulation.task import Task
from tests.plants import Servo, linear, plain_loop
from tests.simulation.test_conditions import SEEDS, SPREAD, play

RADIUS = 0.9
BALANCE = FunctionActor(lambda features: (features @ [0.1, 0.5, 10, 2] > 0).astype(int))


class Wheel(Servo):
    """Its mass acts both by itself and through `moment`, so a stale value is a half change."""

    def step(self, action):
        self.gain, self.load = 1 / self.inertia_now(), 0.1 * self.mass_now()
        return super().step(action)

    def inertia_now(self):
        return self.moment

    def mass_now(self):
        return self.mass


class FromAttribute(Wheel):
    def __init__(self, m=1.0):
        super().__init__()
        self.mass, self.radius = m, RADIUS
        self.moment = self.mass * self.radius**2


class FromArgument(Wheel):
    def __init__(self, m=1.0):
        super().__init__()
        self.mass = float(m)
        area = math.pi * RADIUS**2
        moment = m * area / np.pi
        self.moment = moment
        self.action_space = gym.spaces.Box(-12, 12 + 0 * m, (1,))


class InHelper(FromAttribute):
    def __init__(self, weight=1.0):
        super().__init__(m=weight)
        self._finish(weight, 2.0)

    def _finish(self, kilograms, scale):
        self.__matrix = np.eye(2)
        self.__matrix[1, 1] = scale * kilograms
        self.inverse = np.linalg.inv(self.__matrix)

    def inertia_now(self):
        return self.moment / self.inverse[1, 1] / 2


class InDictionary(Wheel):
    def __init__(self, m=1.0):
        super().__init__()
        self.values = {"mass": m, "moment": m * RADIUS**2}
        self.moment = self.values.get("moment")

    def mass_now(self):
        return self.values["mass"]


@dataclass
class Rotor:
    mass: float
    name: str = "rotor"

    def __post_init__(self):
        self.moment = self.mass * RADIUS**2


class Hub:
    def __init__(self, rotor):
        self.rotor, self.extra = rotor, rotor.mass / 10


class Nested(Wheel):
    def __init__(self, m=1.0):
        super().__init__()
        self.rotor = Rotor(mass=m)
        self.hub = Hub(self.rotor)
        self.label, self.moment = self.rotor.name, self.rotor.moment + m / 20

    def inertia_now(self):
        return self.moment + self.hub.extra * bool(self.label)

    def mass_now(self):
        return self.rotor.mass


class Cached(Wheel):
    def __init__(self, m=1.0):
        super().__init__()
        self.mass = m

    @cached_property
    def moment(self):
        return self.mass * RADIUS**2


class Lazy(Wheel):
    def __init__(self, m=1.0):
        super().__init__()
        self.mass, self.moment = m, None

    def start(self):
        if self.moment is None:
            self.moment = self.mass * RADIUS**2
        return super().start()


class Renewed(FromAttribute):
    def start(self):
        self.moment = self.mass * self.np_random.uniform(0.8, 1)
        return super().start()


class InClassBody(Wheel):
    mass = 1.0
    moment = mass * RADIUS**2


@pytest.mark.parametrize(
    ("plant", "path"),
    [
        *((plant, "mass") for plant in (FromAttribute, FromArgument, InHelper, Cached, Lazy)),
        (Renewed, "mass"),
        (InDictionary, "values.mass"),
        (Nested, "rotor.mass"),
    ],
)
def test_a_set_attribute_gives_the_plant_that_the_argument_gives(plant, path):
    changed, after = play({"set": {path: 1.5}}, env=plant)
    np.testing.assert_allclose(changed.returns, plain_loop(plant(1.5), linear(), SEEDS), 1e-9)
    np.testing.assert_array_equal(after.returns, plain_loop(plant(), linear(), SEEDS))


def test_values_in_the_class_body_follow_too():
    changed, _ = play({"set": {"mass": 1.5}}, env=InClassBody)
    np.testing.assert_allclose(changed.returns, plain_loop(FromAttribute(1.5), linear(), SEEDS))
    assert InClassBody.moment == RADIUS**2


@pytest.mark.parametrize(
    "values",
    [
        {"masspole": 2.0, "length": 0.7},
        {"masspole": 2.0, "length": 0.7, "total_mass": 3.0, "polemass_length": 1.4},
    ],
)
def test_cartpole_with_a_heavy_pole(values):
    env = gym.make("CartPole-v1", max_episode_steps=30)
    changed, _ = play({"set": values}, BALANCE, env, [0])
    vars(env.unwrapped).update(masspole=2.0, length=0.7, total_mass=3.0, polemass_length=1.4)
    env.reset(seed=0)
    states = [env.step(int(action))[0] for action in changed.actions]
    np.testing.assert_array_equal(changed.features[1:], states[:-1])


def test_a_range_reaches_workers_and_the_notes_say_what_followed():
    conditions = read_conditions({"it": {"set": {"mass": {"low": 1.0, "high": 2.0}}}})
    with Task(FromArgument, n_jobs=2) as task:
        (heavy,) = ReplayCheck(task, linear(), 0).admit(conditions, SPREAD)
        played = task.with_conditions(heavy).play(linear((0, 0), offset=1), SEEDS, record=True)
        assert "moment changed too" in task.notes[-1]
    first, second = played.features[played.starts], played.features[played.starts + 1]
    push = second[:, 1] / Servo.dt - first[:, 0]  # 1 / (m r^2) + m / 10
    assert np.all((push > 1 / (2 * RADIUS**2) + 0.2) & (push < 1 / RADIUS**2 + 0.1))
    assert np.ptp(push) > 0.1


def test_a_bound_condition_is_plain_data():
    conditions = read_conditions({"it": {"set": {"mass": 1.5}, "noise": 0.1}})
    with Task(FromArgument) as task:
        (bound,) = ReplayCheck(task, linear(), 0).bind(conditions, SPREAD)
        copied = pickle.loads(pickle.dumps(bound))  # its formula reads the modules math and np
        first, second = (
            task.with_conditions(each).play(linear(), SEEDS) for each in (bound, copied)
        )
    np.testing.assert_array_equal(first.returns, second.returns)


class LostArgument(Wheel):
    def __init__(self, m=1.0, radius=0.9):
        super().__init__()
        self.mass, self.moment = m, m * radius**2


class Summed(Wheel):
    def __init__(self):
        super().__init__()
        self.mass, self.moment = 1.0, 0.0
        for radius in (0.5, 0.7):
            self.moment += self.mass * radius**2


class Branching(Wheel):
    def __init__(self):
        super().__init__()
        self.mass, self.moment = 1.0, 0.8
        if self.mass > 1.2:
            self.moment = 2.0


class Twins(Wheel):
    def __init__(self, m=1.0):
        super().__init__()
        self.mass = self.moment = m


class InObject(FromAttribute):
    def __init__(self):
        super().__init__()
        self.rotor = Rotor(2 * self.mass)

    def inertia_now(self):
        return self.rotor.moment


@pytest.mark.parametrize("plant", [LostArgument, Summed, Branching, Twins])
def test_a_value_that_cannot_be_computed_again_is_named_and_may_be_set(plant):
    with pytest.raises(FuzzyGymError, match="set mass: the environment computes moment from it"):
        play({"set": {"mass": 1.5}}, env=plant)
    changed, _ = play({"set": {"mass": 1.5, "moment": 1.5 * RADIUS**2}}, env=plant)
    np.testing.assert_allclose(changed.returns, plain_loop(FromAttribute(1.5), linear(), SEEDS))


def test_an_object_that_was_built_from_the_value_is_named():
    with pytest.raises(FuzzyGymError, match="computes rotor from it"):
        play({"set": {"mass": 1.5}}, env=InObject)


def test_a_constructor_with_no_source_is_refused_for_what_it_computes_with():
    typed = {"Wheel": Wheel, "__name__": "typed"}
    exec(
        "class Typed(Wheel):\n"
        "    def __init__(self, mass=1.0):\n"
        "        super().__init__()\n"
        "        self.mass, self.moment = mass, mass / 2\n",
        typed,
    )
    with pytest.raises(FuzzyGymError, match=r"set mass: .* cannot show its source"):
        play({"set": {"mass": 1.5}}, env=typed["Typed"])
    assert set(play({"set": {"steps": 7}}, env=typed["Typed"])[0].lengths) == {7}


def test_an_argument_is_not_taken_for_one_of_another_constructor():
    env = gym.make("Swimmer-v5", max_episode_steps=3)
    push = FunctionActor(lambda features: np.ones((len(features), 2), np.float32))
    changed, usual = play({"set": {"_ctrl_cost_weight": 1.0001}}, push, env)
    np.testing.assert_allclose(usual.returns - changed.returns, 3 * 2, rtol=1e-5)
