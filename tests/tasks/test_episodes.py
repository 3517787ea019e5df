import sys

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from fuzzy_gym import FuzzyGymError
from fuzzy_gym.tasks.episodes import Arena
from fuzzy_gym.tasks.recipe import EnvRecipe
from fuzzy_gym.tasks.seeds import PURPOSES, Seeds
from fuzzy_gym.tasks.source import env_source


def lean(features):
    return (features[..., 2] > 0).astype(int)


def test_lockstep_episodes_equal_a_plain_loop():
    seeds = [5, 3, 9, 1, 7]
    with Arena(env_source("CartPole-v1").make, width=2) as arena:
        played = arena.play(lean, seeds, record=True)
    env = gym.make("CartPole-v1")
    for episode, seed in enumerate(seeds):
        shown, done = [env.reset(seed=seed)[0]], False
        while not done:
            observation, _, done, _, _ = env.step(lean(shown[-1]))
            shown.append(observation)
        assert played.returns[episode] == played.lengths[episode] == len(shown) - 1
        np.testing.assert_array_equal(played.features[played.owners == episode], shown[:-1])
        assert played.times[played.owners == episode].tolist() == list(range(len(shown) - 1))
        np.testing.assert_array_equal(played.ends[episode], [shown[0], shown[-1]])


def test_an_endless_episode_gets_a_message():
    arena = Arena(env_source("ChainWalk-v0", {"max_episode_steps": -1}).make)
    with pytest.raises(FuzzyGymError, match=r"did not end.*max_episode_steps"):
        arena.play(arena.random_policy(0), [0])


def test_a_non_finite_reward_is_named():
    arena = Arena(lambda: gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda _: np.nan))
    with pytest.raises(FuzzyGymError, match="non-finite reward"):
        arena.play(lean, [0])


def test_a_random_policy_obeys_masks():
    arena = Arena(env_source("CliffWalking-v1").make)
    actions = arena.random_policy(0)(
        np.zeros((200, 1)), np.tile([False, True, False, True], (200, 1))
    )
    assert set(actions) == {1, 3}


def test_purposes_never_share_a_seed():
    ranges = [{s // 10**8 for k in range(20) for s in Seeds(p, k).take(50)} for p in PURPOSES]
    assert len(set.union(*ranges)) == sum(map(len, ranges))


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
