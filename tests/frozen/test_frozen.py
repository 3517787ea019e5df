"""Files from the first release must open in every later one, and act the same."""

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fuzzy_gym import load_policy
from fuzzy_gym.agents import ALGORITHMS, load_agent
from fuzzy_gym.export import render_header
from fuzzy_gym.options import METHODS
from tests.frozen.freeze import FOLDER, POLICIES, WRAPPERS


def test_every_algorithm_and_method_has_a_file():
    assert {name.partition("-")[0] for name in POLICIES} == set(ALGORITHMS)
    assert {f"compressed-{method}" for method in METHODS if method != "auto"} <= set(POLICIES)


@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_acts_as_it_did(name):
    expected = np.load(FOLDER / f"{name}.npz")
    policy, agent = load_policy(FOLDER / name), load_agent(FOLDER / name)
    observations = policy.observation_space.unflatten(expected["features"])
    assert np.ptp(expected["actions"]) > 0
    assert_allclose(policy.outputs(expected["features"]), expected["outputs"], 1e-6, 1e-9)
    for actor in (policy, agent):
        assert_allclose(
            actor.predict(observations, deterministic=True)[0], expected["actions"], 1e-5
        )
    assert "policy_act" in render_header(policy)


@pytest.mark.parametrize("name", [name for name in POLICIES if not name.startswith("compressed")])
def test_a_learner_keeps_its_distributions_and_can_go_on(name):
    expected, agent = np.load(FOLDER / f"{name}.npz"), load_agent(FOLDER / name)
    if name != "nac":
        atoms, chances = agent.return_distribution(agent.space.unflatten(expected["features"]))
        assert_allclose(chances @ atoms, expected["outputs"], atol=1e-3)
    agent.set_env(agent.recipe.make())
    if name == "afcdrl":
        agent.load_replay_buffer(FOLDER / "replay_buffer.pkl")
    assert agent.learn(10, reset_num_timesteps=False).num_timesteps == 2510


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrappers_fit_encodes_as_it_did(name):
    expected = np.load(FOLDER / f"wrapper-{name}.npz")
    wrapper = WRAPPERS[name].func(gym.make("CartPole-v1"), fit=FOLDER / f"wrapper-{name}.zip")
    outputs = [wrapper.observation(row) for row in expected["features"]]
    assert_allclose(outputs, expected["outputs"], atol=1e-6)
