"""A recipe rebuilds the user's environment from a file, and shows no text."""

import enum
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from rl_zoo3.wrappers import FrameSkip, HistoryWrapper
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

from fuzzy_gym.runtime.archive import read_archive, write_archive
from fuzzy_gym.runtime.errors import FuzzyGymError
from fuzzy_gym.simulation.environment.recipe import EnvRecipe, UnknownEnvError
from fuzzy_gym.simulation.environment.source import choose_env

ENV = "Pendulum-v1"
MOTOR = """
import gymnasium as gym

class Doubled(gym.ObservationWrapper):
    def observation(self, observation):
        return 2 * observation

def servo(**options):
    return gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), -1, 1)

gym.register("Servo-v0", servo, max_episode_steps=30)
"""


@pytest.fixture
def through_a_file(tmp_path):
    def reloaded(recipe):
        write_archive(tmp_path / "recipe.zip", recipe.to_tree())
        return EnvRecipe.from_tree(read_archive(tmp_path / "recipe.zip"))

    return reloaded


@pytest.fixture
def motor(tmp_path, monkeypatch):
    (tmp_path / "motor.py").write_text(MOTOR)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("fuzzy_gym.simulation.environment.recipe._named_modules", set())
    yield
    sys.modules.pop("motor", None)
    gym.registry.pop("Servo-v0", None)


def episode(env):
    seen, done = [env.reset(seed=3)[0]], False
    while not done:
        observation, _, _, done, _ = env.step(np.float32([0.4]))
        seen.append(observation)
    return np.array(seen)


@pytest.mark.parametrize(
    "value",
    [
        (4, 4),
        [(1, [2.0, (True, None)])],
        {(0, 1): 5, 2: {3}},
        {"$tuple": [1], "$array": "0.npy"},
        frozenset({1}),
        np.float32(0.1),
        np.arange(4, dtype=np.int8).reshape(2, 2),
        np.float64,
        np.dtype("uint8"),
        Path("model.xml"),
        b"\x00\xff",
        range(1, 9, 2),
        -np.inf,
        "8x8",
    ],
    ids=repr,
)
def test_arguments_come_back_with_their_types(value, through_a_file):
    recipe = through_a_file(EnvRecipe(ENV, {"goal": value}, (("a.B", {"size": value}),)))
    assert repr(recipe.kwargs["goal"]) == repr(recipe.wrappers[0][1]["size"]) == repr(value)


@pytest.mark.parametrize("value", [abs, enum.IntEnum("Gear", "LOW").LOW, [object()]])
def test_what_would_come_back_changed_is_not_saved(value):
    assert EnvRecipe(ENV, {"gear": value}).to_tree() is None


def test_text_is_never_shown():
    kwargs = {"g": 9.5, "site": "hunter2", "rig": {"login": ("hunter2", 3)}, "at": Path("hunter2")}
    recipe = EnvRecipe(ENV, kwargs)
    assert (
        recipe.describe()
        == f"{ENV} with g=9.5, site=<text>, rig={{'login': (<text>, 3)}}, at=<text>"
    )
    _, notes = choose_env(None, {"site": "hunter2"}, recipe)
    with pytest.raises(FuzzyGymError, match="unexpected keyword") as caught:
        recipe.make()
    assert "hunter2" not in str([notes, recipe.describe_kwargs(), caught.value])


@pytest.mark.parametrize(
    "kwargs",
    [
        {"api_key": "hunter2"},
        {"rig": {"accessToken": "hunter2"}},
        {"url": "tcp://me:hunter2@rig.invalid"},
    ],
)
def test_a_secret_is_not_saved_and_is_asked_for(kwargs, through_a_file, motor):
    recipe = EnvRecipe("motor:Servo-v0", kwargs | {"obs_key": "state"})
    assert "hunter2" not in str(recipe.to_tree())
    loaded = through_a_file(through_a_file(recipe))
    with pytest.raises(FuzzyGymError, match=f"--env-kwargs {next(iter(kwargs))}:VALUE$"):
        choose_env("motor:Servo-v0", None, loaded)[0].make()
    made = choose_env("motor:Servo-v0", kwargs, loaded)[0].make()
    assert made.unwrapped.spec.kwargs == recipe.kwargs


def skipping():
    return gym.wrappers.TimeLimit(FrameSkip(gym.make(ENV, max_episode_steps=-1), 4), 10)


@pytest.mark.parametrize(
    "make",
    [
        skipping,
        lambda: gym.wrappers.TimeLimit(FrameSkip(gym.make(ENV, max_episode_steps=50), 4), 20),
        lambda: TimeFeatureWrapper(gym.make(ENV, max_episode_steps=9)),
        lambda: HistoryWrapper(gym.make(ENV, max_episode_steps=9), horizon=3),
        lambda: gym.make("motor:Servo-v0"),
        lambda: gym.wrappers.RescaleAction(gym.make("motor:Servo-v0"), 0, 1),
    ],
)
def test_wrappers_are_rebuilt_once_and_in_their_order(make, through_a_file, motor):
    for live in (make(), DummyVecEnv([make])):
        rebuilt = through_a_file(EnvRecipe.from_env(live)).make()
        np.testing.assert_array_equal(episode(rebuilt), episode(make()))
        assert str(rebuilt).count("Rescale") == str(make()).count("Rescale")


@pytest.mark.slow
def test_the_order_of_wrappers_in_another_process():
    def make():
        inner = gym.wrappers.MaxAndSkipObservation
        return gym.wrappers.TimeLimit(inner(gym.make(ENV, max_episode_steps=-1), 4), 10)

    remote = SubprocVecEnv([make], "fork")
    recipe = EnvRecipe.from_env(remote)
    remote.close()
    np.testing.assert_array_equal(episode(recipe.make()), episode(make()))


def test_what_a_recipe_cannot_rebuild_has_none(motor):
    assert EnvRecipe.from_env(gym.make("motor:Servo-v0").unwrapped) is None
    twice = VecFrameStack(VecFrameStack(DummyVecEnv([skipping]), 2), 2)
    assert EnvRecipe.from_env(twice) is None


def test_a_module_is_suggested_and_never_imported(through_a_file, motor):
    saved = through_a_file(EnvRecipe("motor:Servo-v0", wrappers=(("motor.Doubled", {}),)))
    with pytest.raises(UnknownEnvError, match="--env motor:Servo-v0") as caught:
        choose_env(None, None, saved)
    assert "motor" not in sys.modules
    doubled = choose_env(caught.value.env_id, None, saved)[0].make()
    np.testing.assert_array_equal(episode(doubled), 2 * episode(gym.make("Servo-v0")))
    assert choose_env(None, None, saved)[0].name == "Servo-v0"
    assert EnvRecipe.from_env(gym.make("Servo-v0")).module == "motor"


def test_an_id_keeps_the_arguments_of_its_own_family_only():
    saved = EnvRecipe("CartPole-v0", {"sutton_barto_reward": True}, frame_stack=2)
    same, other = (choose_env(name, None, saved)[0].recipe for name in ("CartPole-v1", ENV))
    assert same == EnvRecipe("CartPole-v1", saved.kwargs, frame_stack=2)
    assert other == EnvRecipe(ENV, frame_stack=2)
