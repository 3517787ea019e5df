import subprocess
import sys

import gymnasium as gym
import numpy as np
import pygame
import pytest
from gymnasium.error import InvalidAction
from gymnasium.utils.env_checker import check_env

import fuzzy_gym  # noqa: F401

IDS = ["FuzzySurface-v0", "BanditTurntable-v0", "ChainWalk-v0"]


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        *((env_id, {}) for env_id in IDS),
        ("FuzzySurface-v0", {"observe_velocity": True, "start_noise": 0.2, "obstacles": []}),
        ("BanditTurntable-v0", {"reward_noise": 0.1}),
        ("ChainWalk-v0", {"n_states": 3, "slip": 0.3}),
    ],
)
def test_passes_gymnasiums_checker(env_id, options):
    check_env(gym.make(env_id, **options).unwrapped)


@pytest.mark.parametrize("env_id", IDS)
def test_the_window_shows_the_frame_after_each_step(env_id):
    watched, recorded = (gym.make(env_id, render_mode=mode) for mode in ("human", "rgb_array"))
    action = np.ones(watched.action_space.shape, watched.action_space.dtype)
    watched.reset(seed=0)
    recorded.reset(seed=0)
    before = recorded.render()
    watched.step(action)
    recorded.step(action)
    displayed = pygame.surfarray.array3d(pygame.display.get_surface()).swapaxes(0, 1)
    watched.close()
    assert np.array_equal(displayed, recorded.render())
    assert not np.array_equal(displayed, before)


def test_the_module_prefix_registers_the_environments():
    program = "import gymnasium; gymnasium.make('fuzzy_gym:ChainWalk-v0').reset()"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize(
    ("env_id", "options", "cause"),
    [
        ("FuzzySurface-v0", {"start_noise": -0.1}, "start_noise"),
        ("FuzzySurface-v0", {"start_noise": "a lot"}, "start_noise"),
        ("FuzzySurface-v0", {"observe_velocity": "false"}, "observe_velocity"),
        ("FuzzySurface-v0", {"obstacles": [0.5, 0.5, 0.2, 0.1]}, "x, y, radius, height"),
        ("FuzzySurface-v0", {"obstacles": [(0.5, 0.5, 0.2)]}, "x, y, radius, height"),
        ("FuzzySurface-v0", {"obstacles": [(0.5, 0.5, 0, 0.1)]}, "radius"),
        ("BanditTurntable-v0", {"peaks": [(0, float("nan"), 1)]}, "height"),
        ("BanditTurntable-v0", {"reward_noise": -1}, "reward_noise"),
        ("ChainWalk-v0", {"n_states": 10**9}, "n_states"),
        ("ChainWalk-v0", {"n_states": 2.5}, "n_states"),
        ("ChainWalk-v0", {"slip": 1.5}, "slip"),
    ],
)
def test_a_bad_option_is_named(env_id, options, cause):
    with pytest.raises(gym.error.Error, match=cause):
        gym.make(env_id, **options)


@pytest.mark.parametrize(
    ("env_id", "action"),
    [
        ("FuzzySurface-v0", -1),
        ("FuzzySurface-v0", 9),
        ("FuzzySurface-v0", 1.5),
        ("ChainWalk-v0", 2),
        ("BanditTurntable-v0", [np.nan]),
        ("BanditTurntable-v0", [0.0, 1.0]),
    ],
)
def test_a_bad_action_is_refused(env_id, action):
    env = gym.make(env_id).unwrapped
    env.reset()
    with pytest.raises(InvalidAction):
        env.step(action)
