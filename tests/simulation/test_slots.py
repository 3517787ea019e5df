import threading
from contextlib import closing
from functools import partial

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

from fuzzy_gym import FuzzyGymError, compress
from fuzzy_gym.certification.plan import TestPlan
from fuzzy_gym.compression.teachers import load_teacher
from fuzzy_gym.options import CertificateOptions
from fuzzy_gym.simulation.actors import FunctionActor
from fuzzy_gym.simulation.conditions import read_conditions
from fuzzy_gym.simulation.environment.recipe import EnvRecipe
from fuzzy_gym.simulation.environment.source import env_source
from fuzzy_gym.simulation.replay_check import ReplayCheck
from fuzzy_gym.simulation.slots import distinct_slots
from fuzzy_gym.simulation.task import Task

forked = partial(SubprocVecEnv, start_method="fork")
BOTH = pytest.mark.parametrize("vector", [DummyVecEnv, forked], ids=["here", "remote"])


class Boat(gym.Env):
    """Holds its place against a current, which it measures."""

    observation_space = gym.spaces.Box(-20, 20, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, current=0.0, waves=0.0):
        self.current, self.waves, self.drag, self.trips, self.log = current, waves, 1.0, 0, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = self.np_random.uniform(-2, 2), 0
        self.place += 5 * (self.np_random.random() < self.waves)
        return np.float32([self.place, self.current]), {}

    def step(self, action):
        self.place += 0.5 * (float(np.clip(action[0], -1, 1)) / self.drag + self.current)
        self.time += 1
        return np.float32([self.place, self.current]), -abs(self.place), False, self.time == 12, {}


class Logged(Boat):
    def reset(self, *, seed=None, options=None):
        self.trips += 1
        self.log.append(seed)
        return super().reset(seed=seed)


def helm(observation):
    return np.clip(-observation[..., :1] - observation[..., 1:], -1, 1)


def returns_in(env, act, seeds):
    totals = []
    for seed in seeds:
        observation, _ = env.reset(seed=seed)
        totals.append(0.0)
        for _ in range(12):
            observation, reward, *_ = env.step(act(observation))
            totals[-1] += reward
    return np.array(totals)


def plants_in(env, actor=None):
    """The slots of each plant, and the recipe that is left."""
    actor = actor or FunctionActor(helm)
    with closing(env), Task(env, actor) as task:
        check = ReplayCheck(task, actor, 0)
        return [one.slots for one in distinct_slots(task, check.played)], task.source.recipe


@BOTH
@pytest.mark.parametrize("can_be_copied", [True, False])
def test_the_seed_picks_the_slot(vector, can_be_copied):
    def make(current):
        boat = Boat(current)
        boat.lock = threading.Lock() if current and not can_be_copied else None
        return boat

    currents = (0.0, 0.25, 0.5)
    with closing(vector([partial(make, one) for one in currents])) as env, Task(env) as task:
        assert (task.source.build is not None) == can_be_copied
        played = task.play(FunctionActor(helm), range(60))
    met = played.endpoints[:, 0, 1]
    assert all((met == current).sum() >= 10 for current in currents)
    truth = [returns_in(Boat(current), helm, [seed])[0] for seed, current in enumerate(met)]
    np.testing.assert_allclose(played.returns, truth, rtol=1e-6)


def dragging():
    boat = Boat()
    boat.drag = 2.0
    return boat


@BOTH
@pytest.mark.parametrize(
    "other",
    [
        partial(Boat, 0.3),
        dragging,
        partial(Boat, waves=1e-4),
        lambda: gym.wrappers.TransformAction(Boat(), lambda action: action / 2, None),
        lambda: gym.wrappers.TimeLimit(Boat(), 1000),
    ],
    ids=["argument", "attribute", "rare", "wrapper", "idle wrapper"],
)
def test_a_slot_that_differs_is_a_plant_of_its_own(vector, other):
    assert plants_in(vector([Boat, other, Boat]))[0] == [(0, 2), (1,)]


def test_what_earlier_episodes_left_behind_is_no_difference():
    env = DummyVecEnv([Logged] * 3)
    for slot, boat in enumerate(env.envs):
        returns_in(boat, helm, range(slot, 3 * slot))
    assert plants_in(env)[0] == []


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "InvertedPendulum-v5", "LunarLander-v3"])
def test_the_slots_of_an_ordinary_training_run_are_one_plant(env_id):
    env = make_vec_env(env_id, 3, seed=0)
    env.reset()
    env.action_space.seed(0)
    for _ in range(40):
        env.step(np.array([env.action_space.sample() for _ in range(3)]))
    idle = env.action_space.sample()
    actor = FunctionActor(lambda features: np.array([idle] * len(features)))
    assert plants_in(env, actor) == ([], EnvRecipe(env_id))


@BOTH
def test_no_recipe_stands_for_slots_that_differ(vector):
    def make(**arguments):
        return gym.make("Pendulum-v1", max_episode_steps=10, **arguments)

    with closing(vector([make, partial(make, g=3.0)])) as env:
        assert EnvRecipe.from_env(env) is None
    env = vector([make] * 2)
    env.env_method("set_wrapper_attr", "m", 2.0, indices=1)
    assert plants_in(env, FunctionActor(lambda features: features[:, :1])) == ([(0,), (1,)], None)


def test_each_slot_stacks_its_frames():
    env = VecFrameStack(DummyVecEnv([Boat, partial(Boat, 0.5)]), 2)
    teacher = load_teacher(lambda frames: helm(frames[2:]), env, teacher_frames=2)
    with Task(teacher.env, teacher) as task:
        assert set(task.play(teacher, range(10)).endpoints[:, 0, 1]) == {0, 0.5}


def test_copying_from_a_worker_leaves_the_users_class_alone():
    class Local(Boat):
        size = 1

    def make():
        Local.size = 2
        return Local()

    cloudpickle.dumps(Local)  # as spawning a worker does, after which the class is recognised
    with closing(forked([make])) as env:
        assert (env_source(env).make().unwrapped.size, Local.size) == (2, 1)


def test_a_vecenv_without_separate_environments_is_refused():
    class Batched:
        num_envs = 2

        def get_attr(self, name, indices=None):
            return [None]

        def has_attr(self, name):
            raise NotImplementedError

    with pytest.raises(FuzzyGymError, match="cannot be played one by one"):
        env_source(Batched())


@pytest.mark.slow
def test_a_student_works_in_every_plant():
    currents = (0.0, -0.4, 0.4)
    env = DummyVecEnv([partial(Boat, one) for one in currents])
    small = compress(helm, env, method="network", n_jobs=1, max_episodes=400)
    assert small.report["verdict"] == "pass"
    for current in currents:
        student, teacher = (
            returns_in(Boat(current), act, range(100)).mean()
            for act in (lambda one: small.predict(one, deterministic=True)[0], helm)
        )
        assert student > 1.06 * teacher


def examined(env, **options):
    teacher = load_teacher(helm, env)
    with Task(teacher.env, teacher) as task:
        return TestPlan(
            task, teacher, CertificateOptions(), 0, expert=teacher.expert, **options
        ).cases


def test_a_condition_is_met_in_each_plant_and_leaves_it_as_it_was():
    env = DummyVecEnv([Boat, partial(Boat, 0.25)])
    cases = examined(env, conditions=read_conditions({"tide": {"set": {"current": 0.5}}}))
    met = {case.name: set(case.baseline.teacher.endpoints[:, 0, 1]) for case in cases}
    assert met == {
        "as trained": {0, 0.25},
        "tide": {0.5},
        "slot 0": {0},
        "slot 1": {0.25},
        "tide in slot 0": {0.5},
        "tide in slot 1": {0.5},
    }
    assert env.get_attr("current") == [0, 0.25]
