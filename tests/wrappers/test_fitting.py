import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import check_env
from rl_zoo3.utils import get_wrapper_class
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor

from fuzzy_gym import FuzzyGymError
from fuzzy_gym.runtime.archive import read_archive, write_archive
from fuzzy_gym.simulation.environment.recipe import EnvRecipe
from fuzzy_gym.wrappers import FuzzyMembershipEncoder, KMeansDiscretizer, QuantileBinner, base

PROBES = np.random.default_rng(0).normal(0, [0.1, 0.5, 0.1, 0.8], (200, 4))
VARIANTS = {
    "k-means": (KMeansDiscretizer, {"n_clusters": 8}),
    "memberships": (FuzzyMembershipEncoder, {"n_clusters": 8, "fuzzifier": 1.3}),
    "bins": (QuantileBinner, {"n_bins": 3}),
    "cells": (QuantileBinner, {"n_bins": 3, "flatten": True}),
}


class Custom(gym.Wrapper):
    pass


@pytest.fixture(autouse=True)
def short_rollouts(monkeypatch):
    monkeypatch.setattr(base, "ROLLOUT_STEPS", 400)


@pytest.fixture(params=VARIANTS)
def wrap(request):
    wrapper, options = VARIANTS[request.param]
    return lambda env=None, **more: wrapper(env or gym.make("CartPole-v1"), **options, **more)


def same_fit(first, second):
    return first.observation_space == second.observation_space and np.array_equal(
        first.observation(PROBES), second.observation(PROBES)
    )


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped")
def test_passes_gymnasiums_checker(wrap):
    check_env(wrap(), skip_render_check=True)


def test_the_seed_alone_decides_the_fit(wrap):
    used = gym.make("CartPole-v1")
    used.reset(seed=123)
    used.step(0)
    assert same_fit(wrap(), wrap(used))
    assert not same_fit(wrap(), wrap(seed=1))


def test_fitting_leaves_no_trace(wrap, tmp_path):
    monitor = Monitor(gym.make("CartPole-v1"), str(tmp_path / "log"))
    untouched = gym.make("CartPole-v1")
    for env in (monitor, untouched):
        env.reset(seed=5)
        env.action_space.seed(5)
    wrap(Custom(monitor))
    assert monitor.get_total_steps() == 0
    assert len((tmp_path / "log.monitor.csv").read_text().splitlines()) == 2
    assert np.array_equal(monitor.step(1)[0], untouched.step(1)[0])
    assert np.array_equal(monitor.reset()[0], untouched.reset()[0])
    assert all(monitor.action_space.sample() == untouched.action_space.sample() for _ in range(20))


def test_the_spec_and_the_recipe_hold_the_fit(wrap, tmp_path):
    env = wrap(observations=PROBES[::2])
    assert same_fit(env, gym.make(EnvSpec.from_json(env.spec.to_json())))
    write_archive(tmp_path / "recipe.zip", EnvRecipe.from_env(env).to_tree())
    assert same_fit(env, EnvRecipe.from_tree(read_archive(tmp_path / "recipe.zip")).make())


def test_a_saved_fit_reloads(wrap, tmp_path):
    env = wrap(seed=3)
    env.save(tmp_path / "fit.zip")
    assert same_fit(env, type(env)(gym.make("CartPole-v1"), fit=tmp_path / "fit.zip"))
    with pytest.raises(FuzzyGymError, match="this environment needs"):
        type(env)(gym.make("MountainCar-v0"), fit=tmp_path / "fit.zip")


def test_another_wrappers_fit_is_refused(tmp_path):
    QuantileBinner(gym.make("CartPole-v1")).save(tmp_path / "fit.zip")
    with pytest.raises(FuzzyGymError, match="fit of a KMeansDiscretizer"):
        KMeansDiscretizer(gym.make("CartPole-v1"), fit=tmp_path / "fit.zip")


@pytest.mark.parametrize("algorithm", [PPO, DQN])
@pytest.mark.parametrize("variant", VARIANTS)
def test_sb3_learns_through_the_zoos_env_wrapper(variant, algorithm, tmp_path):
    wrapper, options = VARIANTS[variant]
    entry = {"env_wrapper": [{f"fuzzy_gym.wrappers.{wrapper.__name__}": options}]}
    env = make_vec_env(
        "CartPole-v1", 2, seed=0, monitor_dir=tmp_path, wrapper_class=get_wrapper_class(entry)
    )
    assert same_fit(*env.envs)
    short = {"n_steps": 32, "n_epochs": 1} if algorithm is PPO else {"learning_starts": 32}
    model = algorithm("MlpPolicy", env, **short).learn(64)
    assert model.predict(env.envs[0].reset()[0])[0] in env.action_space


def test_an_environment_that_never_ends_is_fitted():
    endless = gym.make("ChainWalk-v0", n_states=4, max_episode_steps=-1)
    assert QuantileBinner(endless).edges[0].tolist() == [0.5, 1.5, 2.5]


def test_an_environment_that_cannot_be_copied_needs_samples():
    env = Custom(gym.make("CartPole-v1"))
    env.connection = threading.Lock()
    with pytest.raises(FuzzyGymError, match="pass `observations`"):
        KMeansDiscretizer(env)
    assert KMeansDiscretizer(env, observations=PROBES).observation_space.n == 50
