import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from fuzzy_gym import FuzzyGymError
from fuzzy_gym.simulation.environment.metadata import control_period
from fuzzy_gym.simulation.environment.recipe import EnvRecipe
from fuzzy_gym.simulation.environment.source import env_source
from fuzzy_gym.simulation.environment.wrapper_stack import time_limit


def test_a_recipe_rebuilds_arguments_wrappers_and_frames():
    def make():
        env = Monitor(gym.make("Pendulum-v1", g=3.0, max_episode_steps=4))
        return gym.wrappers.TimeAwareObservation(env)

    original = VecFrameStack(DummyVecEnv([make]), 3)
    rebuilt = EnvRecipe.from_tree(EnvRecipe.from_env(original).to_tree()).make()
    original.seed(1)
    np.testing.assert_array_equal(rebuilt.reset(seed=1)[0], original.reset()[0])
    for _ in range(3):
        observation, *_ = rebuilt.step(np.ones(1))
        np.testing.assert_array_equal(observation, original.step(np.ones((1, 1)))[0][0])
    assert rebuilt.step(np.ones(1))[3]


def test_copies_keep_changes_made_after_make(tmp_path):
    env = gym.wrappers.ClipReward(Monitor(gym.make("CartPole-v1"), str(tmp_path)), 0, 1)
    env.unwrapped.gravity = 1.0
    assert env_source(env).make().unwrapped.gravity == 1.0
    assert isinstance(env.env, Monitor)


def test_a_saved_recipe_cannot_choose_what_is_imported():
    tree = EnvRecipe("this:CartPole-v1", wrappers=(("pathlib.Path", {}),)).to_tree()
    recipe = EnvRecipe.from_tree(tree)
    assert recipe.id == "CartPole-v1"
    with pytest.raises(FuzzyGymError, match="not a stateless wrapper"):
        recipe.make()


def test_a_named_module_may_be_in_the_current_folder(tmp_path, monkeypatch):
    line = "gymnasium.register('Mine-v0', 'tests.compression.toys:Doors')"
    (tmp_path / "my_plant.py").write_text(f"import gymnasium\n{line}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    assert env_source("my_plant:Mine-v0").make().action_space.start == 5


def test_a_missing_extra_is_named():
    def unavailable():
        raise gym.error.DependencyNotInstalled("Box2D")

    unavailable.__qualname__ = "box2d_task"
    with pytest.raises(FuzzyGymError, match="`box2d` extra"):
        EnvRecipe("Lander-v0").make(gym.envs.registration.EnvSpec("Lander-v0", unavailable))


@pytest.mark.parametrize("env_id", ["InvertedPendulum-v5", "LunarLander-v3"])
def test_copies_of_a_simulator_that_pickles_by_its_arguments_keep_changes(env_id):
    env = gym.make(env_id)
    env.reset(seed=0)
    if env_id.startswith("Lunar"):
        env.unwrapped.gravity = -3.0
    else:
        env.unwrapped.model.actuator_gear[0, 0] = 5
    copy, action = env_source(env).make(), env.action_space.sample()
    stock = gym.make(env_id)
    assert copy.unwrapped is not env.unwrapped
    for own in (env, copy, stock):
        own.reset(seed=1)
    after = [[own.step(action)[0] for _ in range(3)] for own in (env, copy, stock)]
    np.testing.assert_array_equal(after[0], after[1])
    assert not np.allclose(after[0], after[2])


def test_only_the_first_instance_warns(recwarn):
    def make():
        warnings.warn("the rig is slow", stacklevel=1)
        return gym.make("CartPole-v1")

    warnings.simplefilter("always")
    source = env_source(make)
    source.make(), source.make()
    assert [str(one.message) for one in recwarn] == ["the rig is slow"]


@pytest.mark.parametrize("inner, outer", [(7, None), (7, 4), (4, 7), (-1, 5)])
def test_the_time_limit_is_the_step_at_which_episodes_are_truncated(inner, outer):
    env = gym.make("Pendulum-v1", max_episode_steps=inner)
    env = gym.wrappers.TimeLimit(env, outer) if outer else env
    env.reset(seed=0)
    truncations = [env.step(np.zeros(1, np.float32))[3] for _ in range(10)]
    assert time_limit(env) == truncations.index(True) + 1
    assert time_limit(env.unwrapped) is None


def test_the_control_period_counts_the_repeats_of_a_wrapper_that_reads_its_environment():
    class Repeating(gym.Wrapper):
        def step(self, action):
            return [self.env.step(action) for _ in range(round(0.15 / self.env.dt))][-1]

    base = gym.make("Pendulum-v1").unwrapped
    env = Repeating(base)
    assert control_period(env, np.zeros(1, np.float32))[0] == 0.15
    assert env.env is base
