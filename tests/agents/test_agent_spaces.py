import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env

from fuzzy_gym import FuzzyGymError, load_policy
from fuzzy_gym.agents import FCDRL, load_agent
from tests.agents.learners import every_value_agent, small
from tests.agents.toys import Gate, Line, Quiz

UNIT = spaces.Box(0, 1, (1,))
TWO = spaces.Discrete(2)
CASES = {
    "shifted": (spaces.Discrete(4, start=-2), spaces.Discrete(3, start=5), [7, 5]),
    "scalar": (spaces.Box(0, 1, ()), spaces.Box(-2, 2, ()), [2, -2]),
    "matrix": (spaces.Box(0, 1, (2, 2)), spaces.Box(-2, 2, (1, 2)), [[[0, 2]], [[-2, 0]]]),
    "multi": (
        spaces.MultiDiscrete([2, 3], start=[4, -1]),
        spaces.MultiDiscrete([2, 3], start=[1, -1]),
        [[2, -1], [1, 1]],
    ),
    "binary": (spaces.MultiBinary(3), spaces.MultiBinary(2), [[1, 0], [0, 1]]),
    "dict": (spaces.Dict(gear=spaces.Discrete(2, start=1), speed=UNIT), TWO, [1, 0]),
    "tuple": (spaces.Tuple([UNIT, spaces.MultiBinary(2)]), TWO, [1, 0]),
}


@every_value_agent
@pytest.mark.parametrize("case", CASES)
def test_spaces_are_right_in_learning_prediction_and_files(agent, case, tmp_path):
    env = Quiz(*CASES[case])
    model = small(agent, env, exploration_initial_eps=1, exploration_final_eps=1).learn(1200)
    model.save(tmp_path / "agent")
    loaded = load_agent(tmp_path / "agent")
    assert loaded.observation_space == env.observation_space
    assert loaded.action_space == env.action_space
    for actor in (model, loaded, load_policy(tmp_path / "agent")):
        for question, upper in zip(env.questions, env.upper, strict=True):
            action, _ = actor.predict(question, deterministic=True)
            assert action.shape == env.action_space.shape
            assert_array_equal(action, env.answers[upper])
    atoms, probabilities = loaded.return_distribution(env.questions[0])
    assert_allclose(probabilities @ atoms, model.q_values(env.questions[0]), atol=1e-4)


def test_an_action_grid_includes_the_extremes():
    assert FCDRL("TablePolicy", "Pendulum-v1").head.actions.ravel().tolist() == [-2, 0, 2]


@every_value_agent
@pytest.mark.parametrize("limit", [3, 10_000])
def test_masks_apply_to_acting_and_to_the_target(agent, limit):
    env = gym.wrappers.TimeLimit(Gate(), limit)
    model = small(agent, env, gamma=0.5, learning_rate=0.5).learn(4000)
    # Bootstrapping from the forbidden action, even only at truncations, would give above -1.8.
    assert_allclose(model.q_values([[0.2], [0.5], [0.8]])[:, 0], -2, atol=0.05)
    model.exploration_rate = 1.0
    assert not model.predict(np.zeros((50, 1)), action_masks=[True, False])[0].any()


@every_value_agent
def test_multi_discrete_masks_follow_sb3_contrib(agent):
    class Guarded(Quiz):
        def step(self, action):
            assert action[0] == 1
            assert action[1] != 0
            return super().step(action)

    env = Guarded(TWO, spaces.MultiDiscrete([2, 3]), [[1, 2], [1, 1]])
    model = small(agent, ActionMasker(env, lambda _: np.array([0, 1, 0, 1, 1]))).learn(1200)
    assert evaluate_policy(model, model.get_env(), 10) == (1, 0)


def test_a_plain_eval_callback_obeys_masks(tmp_path):
    env, eval_env = (make_vec_env(lambda: gym.wrappers.TimeLimit(Gate(), 5)) for _ in range(2))
    evaluation = EvalCallback(eval_env, eval_freq=400, best_model_save_path=str(tmp_path))
    small(FCDRL, env).learn(400, [evaluation])
    assert evaluation.last_mean_reward == -5
    assert FCDRL.load(tmp_path / "best_model").predict([0.5], deterministic=True)[0] == 1


def test_a_mask_that_allows_nothing_is_an_error():
    with pytest.raises(FuzzyGymError, match="allows no action"):
        small(FCDRL, ActionMasker(Line(), lambda _: [False, False])).learn(5)


@every_value_agent
@pytest.mark.parametrize(
    ("observations", "actions", "advice"),
    [
        (spaces.Box(0, 255, (84, 84, 3), np.uint8), TWO, "image.*CnnPolicy"),
        (UNIT, spaces.Box(-1, 1, (17,)), "129,140,163 joint actions.*SAC"),
        (UNIT, spaces.Box(-np.inf, np.inf, (1,)), "finite bounds"),
        (spaces.Text(4), TWO, "Text spaces are not supported"),
        (spaces.Dict(inner=spaces.Dict(x=UNIT)), TWO, "FlattenObservation"),
    ],
)
def test_unsupported_spaces_are_refused_with_advice(agent, observations, actions, advice):
    env = Line()
    env.observation_space, env.action_space = observations, actions
    with pytest.raises(FuzzyGymError, match=advice):
        small(agent, env, n_action_levels=3)
