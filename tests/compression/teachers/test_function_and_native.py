"""Functions and our own policies as teachers."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from fuzzy_gym.agents import FCDRL
from fuzzy_gym.compression.teachers import load_teacher
from fuzzy_gym.runtime.errors import FuzzyGymError
from fuzzy_gym.runtime.heads import Probabilities
from fuzzy_gym.runtime.numbers import Numbers
from fuzzy_gym.runtime.partitions import Lattice
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.tables import Dense
from fuzzy_gym.simulation.environment.spaces import from_gymnasium
from tests.compression.teachers.helpers import Noise, observations

STATES = spaces.Discrete(2, start=5)
FEATURES = np.float32([[5], [6]])


def test_a_function_gets_one_observation_as_the_environment_gives_it():
    teacher = load_teacher({5: 1, 6: -1}.get, Noise(STATES, spaces.Discrete(3, start=-1)))
    np.testing.assert_array_equal(teacher.act(FEATURES), [1, -1])
    np.testing.assert_array_equal(teacher.scores(FEATURES), [[0, 0, 1], [1, 0, 0]])
    assert teacher.n_parameters is None
    assert load_teacher(teacher) is teacher


def test_a_function_of_a_structured_observation_is_clipped():
    space = spaces.Dict({"a": spaces.Tuple([STATES, spaces.Box(-9, 9, (2,))])})
    teacher = load_teacher(lambda obs: obs["a"][1][1] * (obs["a"][0] - 4), Noise(space))
    actions = teacher.act(np.float32([[5, 0, 0.5], [6, 0, 3]]))
    np.testing.assert_array_equal(actions, np.float32([[0.5], [2]]), strict=True)


@pytest.mark.parametrize("answer", [2, 0.5, np.nan, None, "left", [0, 1]])
def test_an_answer_that_is_no_action_is_named(answer):
    teacher = load_teacher(lambda obs: answer, "CartPole-v1")
    with pytest.raises(FuzzyGymError, match=r"not in the action space|one action"):
        teacher.act(np.zeros((2, 4), np.float32))


def test_a_function_needs_an_environment_and_takes_no_statistics():
    with pytest.raises(FuzzyGymError, match="which environment"):
        load_teacher(abs)
    with pytest.raises(FuzzyGymError, match="raw observations"):
        load_teacher(abs, "CartPole-v1", vec_normalize="vecnormalize.pkl")


def test_the_environment_that_was_given_is_not_disturbed():
    env = gym.make("CartPole-v1")
    env.reset(seed=0)
    state = env.unwrapped.state.copy()
    load_teacher(lambda obs: 0, env).env.make().reset(seed=1)
    np.testing.assert_array_equal(env.unwrapped.state, state)


def test_the_students_input_names_wrappers_that_no_file_can_describe():
    env = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), np.negative, None)
    [note] = load_teacher(lambda obs: 0, env).notes
    assert "under TransformObservation (4 features)" in note


def test_a_table_of_probabilities_is_binned_again():
    env = Noise(STATES)
    head = Probabilities(from_gymnasium(env.action_space), Numbers.of([[-2, -1, 0, 1, 2]]))
    table = Dense(Numbers.of([[0.1, 0.2, 0.3, 0.4], [1, 0, 0, 0]]))
    teacher = load_teacher(Policy(from_gymnasium(STATES), Lattice((2,), (5,)), table, head), env)
    np.testing.assert_array_equal(teacher.act(FEATURES), [[1.5], [-1.5]])
    halves = teacher.actor_probabilities(FEATURES, np.array([[-2, 0, 2]]))
    np.testing.assert_allclose(halves, [[0.3, 0.7], [1, 0]], atol=1e-6)
    with pytest.raises(FuzzyGymError, match="no critic"):
        teacher.critic_values(FEATURES, np.zeros((1, 1)))


def test_our_own_agent_live_and_saved(tmp_path):
    agent = FCDRL(
        "TablePolicy", gym.make("Pendulum-v1", g=5.0), gamma=0.9, seed=0, learning_starts=200
    )
    agent.learn(600).save(tmp_path / "agent.zip")
    batch = observations(agent.observation_space)
    for source in (agent, tmp_path / "agent.zip"):
        teacher = load_teacher(source)
        assert (teacher.family, teacher.gamma, teacher.uses_masks) == ("FCDRL", 0.9, True)
        assert teacher.env.make().unwrapped.g == 5
        np.testing.assert_array_equal(
            teacher.act(batch), agent.predict(batch, deterministic=True)[0]
        )
        ends = teacher.critic_values(batch, np.array([[2.0], [-1.9]]))
        np.testing.assert_allclose(ends, agent.q_values(batch)[:, [-1, 0]], atol=1e-4)
