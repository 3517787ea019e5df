"""Signatures, and the keywords that Stable-Baselines3's `save`, `load` and callbacks have."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fuzzy_gym import FuzzyGymError
from fuzzy_gym.agents import CDRL, FCDRL, AdaptiveFCDRL, load_agent
from tests.agents.learners import small
from tests.agents.toys import Line


def test_only_settings_left_open_follow_the_observations():
    settings = AdaptiveFCDRL("TablePolicy", "ChainWalk-v0", sharing=0.8).settings
    assert (settings.sharing, settings.recency) == (0.8, 1)


def test_system_info_is_printed_on_request(tmp_path, capsys):
    CDRL("TablePolicy", Line()).save(tmp_path / "agent")
    CDRL.load(tmp_path / "agent")
    assert capsys.readouterr().out == ""
    CDRL.load(tmp_path / "agent", print_system_info=True)
    load_agent(tmp_path / "agent", print_system_info=True, force_reset=False, device="cpu")
    assert capsys.readouterr().out.count(f"Numpy: {np.__version__}") == 2


def test_what_is_excluded_comes_back_as_its_default(tmp_path):
    model = small(FCDRL, Line(), gamma=0.5, learning_rate=0.9, n_atoms=7).learn(300)
    excluded = ["env", "gamma", "learning_rate", "n_atoms", "num_timesteps", "seed", "absent"]
    model.save(tmp_path / "agent", exclude=excluded, include=["gamma"])
    loaded = FCDRL.load(tmp_path / "agent")
    assert (loaded.gamma, loaded.learning_rate, loaded.settings.n_atoms) == (0.5, "lin_0.3", 7)
    assert (loaded.num_timesteps, loaded.seed, loaded.env) == (0, None, None)
    assert_array_equal(loaded.q_values([0.5, 7]), model.q_values([0.5, 7]))
    assert (model.learning_rate, model.num_timesteps) == (0.9, 300)


def test_the_replay_buffer_and_the_environment_can_be_included(tmp_path):
    model = small(AdaptiveFCDRL, "CartPole-v1").learn(1200)
    model.save(tmp_path / "plain")
    model.save(tmp_path / "whole", include=["replay_buffer", "env"])
    assert load_agent(tmp_path / "plain").replay_buffer.size() == 0
    whole = load_agent(tmp_path / "whole")
    assert whole.replay_buffer.size() == model.replay_buffer.size() > 1200
    assert whole.learn(10, reset_num_timesteps=False).num_timesteps == 1210


@pytest.mark.parametrize("name", ["env", "notebook"])
def test_what_no_file_can_hold_is_refused(name, tmp_path):
    model = CDRL("TablePolicy", Line())
    model.notebook = object()
    with pytest.raises(FuzzyGymError, match=f"cannot include {name}"):
        model.save(tmp_path / "agent", include=[name])
