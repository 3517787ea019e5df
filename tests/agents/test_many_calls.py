"""A run that is split into many calls of `learn` does what one call does."""

import io

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger

from fuzzy_gym import FuzzyGymError
from fuzzy_gym.agents import CDRL, AdaptiveFCDRL, NaturalActorCritic
from fuzzy_gym.runtime.archive import read_archive, write_archive
from tests.agents.learners import every_value_agent, small
from tests.agents.toys import Line

either_way = pytest.mark.parametrize("reset", [False, True])


class Dial(gym.Env):
    """Episodes of one step, which pays the most for an action of 0.8."""

    observation_space = action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), -((float(action[0]) - 0.8) ** 2), True, False, {}


class Levers(Dial):
    """The greedy choice sticks to the first lever that pays, so it takes exploring to find 1."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(40)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 1.0 if action == 17 else 0.1, True, False, {}


def reloaded(model, env, **keywords):
    stream = io.BytesIO()
    model.save(stream, **keywords)
    loaded = type(model).load(stream, env)
    loaded.get_env().seed(model.num_timesteps)
    return loaded


def in_calls(model, sizes, reset=False, make_env=None, callback=None):
    """With `make_env`, the agent goes through a file before each call but the first."""
    for index, size in enumerate(sizes):
        if index and make_env:
            model = reloaded(model, make_env())
        model.set_logger(Logger(None, []))
        model.learn(size, callback, reset_num_timesteps=reset)
    return model


def step_sizes(model, sizes, reset=False):
    seen = []
    in_calls(model, sizes, reset, callback=lambda *_: seen.append(model.step_size) or True)
    return np.array(seen)


@either_way
@pytest.mark.parametrize(
    ("size", "make_env"), [(20, None), (100, None), (400, None), (70, Dial)], ids=str
)
def test_a_policy_that_needs_every_update_gets_as_far(size, make_env, reset):
    settings = {"n_units": 0, "batch_size": 100, "learning_rate": "lin_0.004"}
    model = small(NaturalActorCritic, Dial(), **settings)
    model = in_calls(model, [size] * (2800 // size), reset, make_env)
    # In one call, these small steps take the action from 0 to about 0.6.
    assert 0.5 < model.predict([0.0], deterministic=True)[0] < 0.8
    n_updates = 27 if make_env else 28  # the first file leaves out its unfinished batch
    assert model.get_parameters()["agent"]["state"]["n_updates"] == n_updates


@every_value_agent
def test_short_calls_explore_enough_to_find_a_rare_prize(agent):
    model = small(agent, Levers(), exploration_final_eps=0, learning_starts=0, gamma=0)
    assert in_calls(model, [10] * 150).predict(0, deterministic=True)[0] == 17


@either_way
@pytest.mark.parametrize("size", [1, 3, 60])
def test_the_step_sizes_add_up_to_those_of_one_call(size, reset):
    sizes = step_sizes(CDRL("TablePolicy", Levers()), [size] * (600 // size), reset)
    assert sizes.mean() == pytest.approx(0.3 / 2, rel=0.05)


def test_a_short_addition_to_a_long_call_fine_tunes_unless_the_count_is_reset():
    for reset, most in ((False, 0.3 * 50 / 1000), (True, 0.3)):
        model = CDRL("TablePolicy", Levers()).learn(1000)
        assert step_sizes(model, [50], reset).max() == pytest.approx(most, rel=0.05)


def test_a_later_call_that_was_interrupted_is_resumed_where_it_was():
    expected = step_sizes(CDRL("TablePolicy", Levers()), [100, 200])
    model = CDRL("TablePolicy", Levers()).learn(100)
    model.learn(200, lambda *_: model.num_timesteps < 220, reset_num_timesteps=False)
    assert_array_equal(step_sizes(reloaded(model, Levers()), [80]), expected[220:])


def test_noise_that_a_short_first_call_lowered_comes_back():
    model = small(NaturalActorCritic, Dial(), learning_rate=0)
    for deviation in (0.25, 1, 1):
        model.learn(1000, reset_num_timesteps=False)
        actions = model.predict(np.zeros((4000, 1)))[0]
        assert np.median(np.abs(actions)) == pytest.approx(0.6745 * deviation, rel=0.05)


def test_a_batch_is_finished_by_another_number_of_environments():
    model = small(NaturalActorCritic, make_vec_env(Dial, 3)).learn(150)
    model = reloaded(model, make_vec_env(Dial, 2), include=["rollout_buffer"])
    for steps, n_updates in ((48, 0), (2, 1)):
        assert model.learn(steps).get_parameters()["agent"]["state"]["n_updates"] == n_updates


def test_saving_in_the_middle_of_a_batch_changes_nothing():
    def save(local, _):
        if local["self"].num_timesteps % 150 == 0:
            local["self"].save(io.BytesIO(), include=["rollout_buffer"])
        return True

    plain, saved = (small(NaturalActorCritic, "Pendulum-v1", batch_size=400) for _ in range(2))
    states = np.eye(3)
    assert_array_equal(
        saved.learn(800, save).policy.outputs(states), plain.learn(800).policy.outputs(states)
    )


def test_an_agent_that_was_loaded_keeps_its_replay_buffer_in_its_files():
    model = in_calls(small(AdaptiveFCDRL, Line(), gamma=1), [400] * 10, make_env=Line)
    assert reloaded(model, Line()).replay_buffer.size() > 3600
    assert reloaded(model, Line(), exclude=["replay_buffer"]).replay_buffer.size() == 0
    assert_allclose(model.q_values([[0.1, 7], [0.5, 7], [0.9, 7]])[:, 1], [-5, -3, -1], atol=0.3)


@pytest.mark.parametrize(
    ("part", "key", "damage"),
    [
        ("schedules", "peak", np.float64(2)),
        ("schedules", "steps", "many"),
        ("state", "unfinished", [np.zeros(3)] * 7),
        ("state", "batches", []),
        ("state", "usual_reward", -1),
    ],
)
def test_malformed_progress_or_experience_is_refused(part, key, damage, tmp_path):
    path = tmp_path / "agent.zip"
    small(NaturalActorCritic, Dial()).learn(250).save(path, include=["rollout_buffer"])
    tree = read_archive(path)
    tree["agent"][part][key] = damage
    write_archive(path, tree)
    with pytest.raises(FuzzyGymError, match="malformed"):
        NaturalActorCritic.load(path)
