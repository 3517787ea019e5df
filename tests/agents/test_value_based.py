"""Schedules, exploration and `VecNormalize` in the agents that learn values."""

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose
from stable_baselines3.common.callbacks import (
    StopTrainingOnMaxEpisodes,
)
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from fuzzy_gym import FuzzyGymError, load_policy
from fuzzy_gym.agents import FCDRL
from tests.agents.learners import every_value_agent, small
from tests.agents.toys import Line, Quiz

PROBES = np.array([Line().observe(x) for x in np.linspace(0.05, 0.95, 10)])


def test_a_callback_can_stop_training_and_the_progress_bar_runs(capsys):
    model = small(FCDRL, Line(), verbose=1)
    model.learn(10_000, StopTrainingOnMaxEpisodes(3), log_interval=None, progress_bar=True)
    assert len(model.ep_info_buffer) == 3
    assert "ep_rew_mean" not in capsys.readouterr().out


def test_schedules_follow_progress():
    seen = []
    model = small(
        FCDRL,
        Line(),
        learning_rate=lambda remaining: remaining**2,
        exploration_initial_eps=1,
        exploration_final_eps=0.2,
        exploration_fraction=0.5,
    )
    model.learn(4, lambda *_: seen.append((model.step_size, model.exploration_rate)) or True)
    assert_allclose(seen, [(9 / 16, 0.6), (1 / 4, 0.2), (1 / 16, 0.2), (0, 0.2)])


def test_predict_explores_unless_deterministic():
    model = small(FCDRL, Line(), exploration_final_eps=0.5).learn(2000)
    many = np.tile(PROBES[7], (4000, 1))
    assert model.predict(many, deterministic=True)[0].all()
    assert model.predict(many)[0].mean() == pytest.approx(0.75, abs=0.03)


@every_value_agent
def test_vec_normalize_changes_nothing_but_the_input_of_predict(agent, tmp_path):
    def lines():
        return make_vec_env(lambda: Line(50, 1000, 100), 2)

    normalized = VecNormalize(lines())
    model = small(agent, normalized, gamma=0.9).learn(2000)
    model.save(tmp_path / "agent")
    raw = np.array([Line(50, 1000).observe(x) for x in np.linspace(0.05, 0.95, 10)])
    expected = small(agent, lines(), gamma=0.9).learn(2000).q_values(raw)
    seen = normalized.normalize_obs(raw)
    loaded = agent.load(tmp_path / "agent")
    atoms, probabilities = loaded.raw_return_distribution(raw)
    for found in (
        model.q_values(seen),
        loaded.q_values(seen),
        agent.load(tmp_path / "agent", lines()).q_values(raw),
        load_policy(tmp_path / "agent").outputs(raw),
        probabilities @ atoms,
    ):
        assert_allclose(found, model.to_policy().outputs(raw), rtol=1e-3)
    # Only final observations pass through the normaliser, which rounds them.
    assert_allclose(model.q_values(seen).max(axis=1), expected.max(axis=1), rtol=0.1)


def test_vec_normalize_on_some_keys_of_a_dict():
    observations = gym.spaces.Dict(a=gym.spaces.Discrete(2), b=gym.spaces.Box(90, 99, (2,)))
    quizzes = make_vec_env(lambda: Quiz(observations, gym.spaces.Discrete(2), [1, 0]))
    model = small(FCDRL, VecNormalize(quizzes, norm_obs_keys=["b"])).learn(600)
    assert evaluate_policy(model, model.get_env(), 20) == (1, 0)


def test_frames_stacked_after_vec_normalize_are_refused():
    with pytest.raises(FuzzyGymError, match="Remove VecNormalize"):
        small(FCDRL, VecFrameStack(VecNormalize(make_vec_env(Line)), 2)).learn(5)
