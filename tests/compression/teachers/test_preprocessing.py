"""A teacher takes over its environment's observation wrappers, so its student needs none."""

import json
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

from fuzzy_gym import FuzzyGymError, compress
from fuzzy_gym.agents import CDRL, CompressedAgent
from fuzzy_gym.cli.main import main
from fuzzy_gym.compression.teachers import load_teacher
from fuzzy_gym.compression.teachers.loading import load_teacher_for
from fuzzy_gym.simulation.environment.metadata import input_wrappers
from fuzzy_gym.simulation.environment.recipe import EnvRecipe
from fuzzy_gym.simulation.task import Task
from fuzzy_gym.wrappers import FuzzyMembershipEncoder, KMeansDiscretizer, QuantileBinner
from tests.compression.teachers.helpers import make_model

ID, SEEDS = "FoldingKettle-v0", range(6)


class Kettle(gym.Env):
    """To be held at 90 degrees."""

    observation_space = gym.spaces.Box(0, 200, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.heat, self.time = self.np_random.uniform(80, 100), 0
        return np.float32([self.heat]), {}

    def step(self, action):
        self.heat += 3 * float(np.clip(action[0], -1, 1))
        self.time += 1
        return np.float32([self.heat]), -abs(self.heat - 90), False, self.time == 10, {}


gym.register(ID, Kettle)
kettle = partial(gym.make, ID)


def normalized(env=None, mean=90.0):
    env = wrappers.NormalizeObservation(env or kettle())
    env.obs_rms.mean, env.obs_rms.var = np.float32([mean]), np.float32([25])
    return env


def thermostat(observation):
    return np.clip(-np.ravel(observation)[-1:], -1, 1)


def clipped(env):
    return wrappers.TransformObservation(env, lambda obs: np.clip(obs, -0.5, 0.5), None)


class Shaped(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward - abs(observation[0]), *rest


def plain_loop(env, act, seeds=SEEDS):
    if env.has_wrapper_attr("update_running_mean"):
        env.set_wrapper_attr("update_running_mean", False)
    returns = np.zeros(len(seeds))
    for index, seed in enumerate(seeds):
        observation, _ = env.reset(seed=seed)
        for _ in range(10):
            observation, reward, *_ = env.step(act(observation))
            returns[index] += reward
    return returns


def remaining_wrappers(teacher):
    with teacher.env.make() as env:
        return input_wrappers(env)


def assert_folded(teacher, expected, named=()):
    with Task(teacher.env, teacher) as task:
        played = task.play(teacher, SEEDS, record=True)
    assert remaining_wrappers(teacher) == named
    starts = [Kettle().reset(seed=seed)[0] for seed in SEEDS]
    np.testing.assert_array_equal(played.endpoints[:, 0], starts)
    np.testing.assert_allclose(played.returns, expected, rtol=1e-5)


CENTERS = np.linspace(80, 100, 9)[:, None]
WRAPPED = {
    "normalized": (normalized, thermostat),
    "clipped": (lambda: clipped(normalized()), thermostat),
    "shaped": (lambda: Shaped(normalized()), thermostat),
    "cells": (lambda: KMeansDiscretizer(kettle(), centers=CENTERS), lambda cell: [1 - cell / 4]),
    "bins": (lambda: QuantileBinner(kettle(), edges=[[88, 92]]), lambda bins: 1.0 - bins),
    "memberships": (
        lambda: FuzzyMembershipEncoder(normalized(), centers=[[-1], [1]]),
        lambda shares: shares[:1] - shares[1:],
    ),
}
WAYS = {
    "instance": lambda make: make(),
    "factory": lambda make: make,
    "vector": lambda make: DummyVecEnv([make] * 2),
    "remote": lambda make: SubprocVecEnv([make] * 2, "fork"),
}


SWEEP = [
    pytest.param(kind, way, marks=[pytest.mark.slow] * (way == "remote" and kind != "shaped"))
    for kind in WRAPPED
    for way in WAYS
]


@pytest.mark.parametrize(("kind", "way"), SWEEP)
def test_the_teacher_takes_over_the_wrappers(kind, way):
    make, act = WRAPPED[kind]
    env = WAYS[way](make)
    assert_folded(load_teacher(act, env), plain_loop(make(), act), ("Shaped",) * (kind == "shaped"))
    if way == "remote":
        env.close()


def test_a_remote_environment_is_folded_where_it_is_and_keeps_its_statistics():
    with closing(SubprocVecEnv([normalized], "fork")) as env:
        given = load_teacher(thermostat, env).env.given
        assert given.reset(seed=0)[0] == Kettle().reset(seed=0)[0]
        assert env.get_attr("obs_rms")[0].mean == 90
        assert env.get_attr("update_running_mean") == [True]


def test_each_slot_keeps_its_own_statistics():
    teacher = load_teacher(thermostat, DummyVecEnv([normalized, partial(normalized, mean=70)]))
    with Task(teacher.env, teacher) as task:
        returns = task.play(teacher, SEEDS).returns
    matches = [
        np.isclose(returns, plain_loop(normalized(mean=mean), thermostat)) for mean in (90, 70)
    ]
    assert np.any(matches, axis=0).all()
    assert np.any(matches, axis=1).all()


def test_stacking_outside_the_wrappers_goes_with_them():
    teacher = load_teacher(thermostat, VecFrameStack(DummyVecEnv([normalized]), 3))
    assert (teacher.kept_frames, teacher.observation_space.size) == (3, 1)
    assert_folded(teacher, plain_loop(normalized(), thermostat))


class Smoothed(gym.ObservationWrapper):
    last = 0

    def observation(self, observation):
        self.last = (self.last + observation) / 2
        return self.last


class Peeking(gym.ObservationWrapper):
    def observation(self, observation):
        return observation + self.unwrapped.time


def noisy(env):
    rng = np.random.default_rng(0)
    return wrappers.TransformObservation(env, lambda obs: obs + rng.normal(size=1), None)


@pytest.mark.parametrize(
    ("outer", "name"),
    [
        (noisy, "TransformObservation"),
        (Smoothed, "Smoothed"),
        (Peeking, "Peeking"),
        (partial(wrappers.FrameStackObservation, stack_size=2), "FrameStackObservation"),
        (partial(wrappers.DelayObservation, delay=1), "DelayObservation"),
    ],
)
def test_wrappers_that_cannot_be_folded_are_named(outer, name):
    teacher = load_teacher(thermostat, outer(normalized()))
    assert remaining_wrappers(teacher) == ("NormalizeObservation", name)


def test_wrappers_further_in_and_action_wrappers_are_named():
    env = wrappers.ClipAction(normalized(wrappers.FlattenObservation(kettle())))
    teacher = load_teacher(thermostat, wrappers.NormalizeReward(env))
    assert remaining_wrappers(teacher) == ("FlattenObservation", "ClipAction")


def test_an_environment_that_random_actions_break_is_still_folded():
    class Fragile(Kettle):
        def step(self, action):
            assert self.time == 0 or action[0] * (self.heat - 90) <= 0
            return super().step(action)

    assert_folded(
        load_teacher(thermostat, normalized(Fragile())), plain_loop(normalized(), thermostat)
    )


def test_a_rare_change_outside_the_wrappers_is_an_error():
    class Dropout(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            observation, info = self.env.reset(seed=seed)
            return observation * (seed != 77), info

    teacher = load_teacher(thermostat, Dropout(normalized()))
    with Task(teacher.env) as task, pytest.raises(FuzzyGymError, match="Put that wrapper inside"):
        task.play(teacher, [77])


def test_statistics_that_have_seen_nothing_allow_no_verdict():
    teacher = load_teacher(thermostat, lambda: wrappers.NormalizeObservation(kettle()))
    assert "has seen no observations" in teacher.doubt(np.zeros(3))


@pytest.mark.parametrize("env", [None, ID, kettle, lambda: wrappers.NormalizeObservation(kettle())])
def test_a_model_brings_the_statistics_of_its_training(env):
    model = make_model(PPO, normalized())
    expected = plain_loop(normalized(), lambda obs: model.predict(obs, deterministic=True)[0])
    assert_folded(load_teacher(model, env), expected)


def test_they_are_not_applied_on_top_of_the_users_own():
    model = make_model(PPO, normalized())
    env = wrappers.TransformObservation(kettle(), lambda heat: (heat - 90) / 5, None)
    assert load_teacher(model, env).env.preprocessing is None


@pytest.mark.parametrize("env", [None, kettle])
def test_a_zoo_run_brings_its_wrappers(tmp_path, env):
    make = partial(FuzzyMembershipEncoder, centers=[[85], [95]])
    model = make_model(PPO, make(kettle()))
    model.save(tmp_path / f"{ID}.zip")
    (tmp_path / ID).mkdir()
    (tmp_path / ID / "args.yml").write_text(f"env: {ID}")
    (tmp_path / ID / "config.yml").write_text(
        "env_wrapper: [{fuzzy_gym.wrappers.FuzzyMembershipEncoder: {centers: [[85], [95]]}}]"
    )
    expected = plain_loop(make(kettle()), lambda obs: model.predict(obs, deterministic=True)[0])
    teacher = load_teacher(tmp_path, env)
    assert_folded(teacher, expected)
    assert teacher.env.recipe.wrappers == ()


@pytest.mark.slow
def test_our_own_agent_brings_its_wrappers_and_is_still_evaluated_under_them(tmp_path, capsys):
    make, path = WRAPPED["cells"][0], tmp_path / "agent.zip"
    agent = CDRL("TablePolicy", make(), seed=0, learning_starts=100).learn(500)
    agent.save(path)

    def act(cell):
        return agent.predict(cell, deterministic=True)[0]

    for source in (agent, path):
        teacher = load_teacher(source)
        assert_folded(teacher, plain_loop(make(), act))
        np.testing.assert_array_equal(teacher.act(CENTERS), act(np.arange(9)))
    main(["evaluate", str(path), "--episodes", "5", "--json", "--n-jobs", "1"])
    result = json.loads(capsys.readouterr().out)
    np.testing.assert_allclose(result["returns"], plain_loop(make(), act, result["seeds"]))


@pytest.fixture(scope="module")
def small():
    return compress(thermostat, normalized(), method="network", n_jobs=1, max_episodes=400)


def test_the_student_takes_degrees(small):
    assert small.report["verdict"] == "pass"
    returns = plain_loop(
        Kettle(), lambda heat: small.predict(heat, deterministic=True)[0], range(100)
    )
    assert returns.mean() > 1.06 * plain_loop(normalized(), thermostat, range(100)).mean()


@pytest.mark.parametrize(
    ("reloaded", "env"),
    [
        (True, None),
        pytest.param(False, None, marks=pytest.mark.slow),
        pytest.param(True, ID, marks=pytest.mark.slow),
        pytest.param(True, normalized(), marks=pytest.mark.slow),
    ],
)
def test_it_is_certified_again_against_the_same_teacher(reloaded, env, small, tmp_path):
    small.save(tmp_path / "small.zip")
    agent = CompressedAgent.load(tmp_path / "small.zip") if reloaded else small
    result = agent.certify(thermostat, env, n_jobs=1, max_episodes=50)["certificate"]
    act = partial(agent.policy.predict, deterministic=True)
    expected = plain_loop(normalized(), thermostat, result["seeds"])
    np.testing.assert_allclose(result["teacher_returns"], expected, rtol=1e-5)
    expected = plain_loop(Kettle(), lambda heat: act(heat)[0], result["seeds"])
    np.testing.assert_allclose(result["student_returns"], expected, rtol=1e-4)


def test_as_a_teacher_it_takes_degrees_too(small):
    teacher = load_teacher(small)
    assert (teacher.env.preprocessing, teacher.env.recipe) == (None, EnvRecipe(ID))


def test_a_student_that_was_made_under_the_wrappers_keeps_them(small):
    older = small.report | {"environment": {"name": ID}}
    teacher = load_teacher_for(small.policy, older, thermostat, normalized())
    assert remaining_wrappers(teacher) == ("NormalizeObservation",)


def test_wrappers_that_a_file_cannot_hold_must_be_given_again(small):
    recipe = load_teacher(thermostat, clipped(normalized())).env.recipe
    saved = EnvRecipe.from_tree(recipe.to_tree())
    with pytest.raises(FuzzyGymError, match="TransformObservation, which a file cannot hold"):
        load_teacher_for(small.policy, small.report, thermostat, saved)
