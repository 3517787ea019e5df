"""What holds for every learning agent. One that is added to `ALGORITHMS` is tested here."""

import inspect
import io
import zipfile
from dataclasses import MISSING, fields
from pathlib import Path

import gymnasium as gym
import numpy as np
import optuna
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fuzzy_gym import FuzzyGymError, load_policy
from fuzzy_gym.agents import ALGORITHMS, load_agent
from fuzzy_gym.cli.main import main
from fuzzy_gym.compression.teachers import load_teacher
from fuzzy_gym.export import check_header, render_header
from tests.agents.learners import every_learner, small

pytestmark = every_learner
PROBES = np.linspace(-1, 1, 10, dtype=np.float32)[:, None]


class Slider(gym.Env):
    """Reach 0 within 8 steps. Full speed towards it costs about 1.1 in all, and no motion 4."""

    action_space = spaces.Box(-2, 2, (1,))

    def __init__(self, space=None, show=lambda x: np.float32([x]), pay=float):
        self.observation_space, self.show, self.pay = space or spaces.Box(-9, 9, (1,)), show, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.clock = round(self.np_random.uniform(-1, 1), 2), 0
        return self.show(self.x), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.x, self.clock = self.x + 0.1 * float(action[0]), self.clock + 1
        return self.show(self.x), self.pay(-abs(self.x)), False, self.clock == 8, {}


def outputs(model):
    return model.to_policy().outputs(PROBES)


def test_it_learns_with_several_environments_callbacks_and_tensorboard(agent, tmp_path):
    model = small(agent, make_vec_env(Slider, 4), tensorboard_log=str(tmp_path), gamma=0.5)
    evaluation = EvalCallback(make_vec_env(Slider, seed=1), None, None, 30, 2000, verbose=0)
    model.learn(8000, [evaluation, CheckpointCallback(500, str(tmp_path))])
    assert isinstance(model, BaseAlgorithm)
    assert model.num_timesteps == 8000
    assert evaluation.last_mean_reward > -2
    assert evaluate_policy(model, model.get_env(), 30)[0] > -2
    assert_array_equal(outputs(agent.load(tmp_path / "rl_model_8000_steps.zip")), outputs(model))
    events = EventAccumulator(str(tmp_path / f"{agent.__name__}_1")).Reload()
    expected = ["rollout/ep_rew_mean", "rollout/ep_len_mean", "time/fps", "train/learning_rate"]
    assert set(expected) <= set(events.Tags()["scalars"])


def test_the_seed_decides_the_agent(agent):
    first, again, other = (outputs(small(agent, Slider(), seed=s).learn(1200)) for s in (1, 1, 2))
    assert_array_equal(first, again)
    assert not np.array_equal(first, other)


def test_every_keyword_is_named_typed_and_documented(agent):
    parameters = inspect.signature(agent).parameters
    for field in fields(agent.settings_class):
        assert field.default is not MISSING
        assert parameters[field.name].default in (field.default, None)
    for name, parameter in parameters.items():
        assert parameter.kind is not parameter.VAR_KEYWORD
        assert parameter.annotation is not parameter.empty
        assert name.startswith("_") or f" {name}: " in agent.__doc__
    with pytest.raises(FuzzyGymError, match=r"'gama'\. Did you mean 'gamma'"):
        small(agent, Slider(), gama=0.5)


def test_what_a_search_suggests_is_accepted(agent):
    settings = agent.settings_class.suggest(optuna.create_study().ask())
    model = small(agent, Slider(), **settings)
    assert {name: getattr(model.settings, name) for name in settings} == settings


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("what", ["observation", "reward"])
def test_a_non_finite_value_is_named_and_changes_nothing(agent, what, value):
    env = Slider()
    model = small(agent, env).learn(1204)
    before = outputs(model)
    setattr(env, *(("pay", lambda _: value) if what == "reward" else ("show", lambda _: [value])))
    with pytest.raises(FuzzyGymError, match=f"non-finite {what}"):
        model.learn(10, reset_num_timesteps=False)
    assert_array_equal(outputs(model), before)


def test_an_interrupted_agent_keeps_what_it_learned_and_can_go_on(agent):
    def interrupt(local, _):
        if local["self"].num_timesteps == 2000:
            raise KeyboardInterrupt
        return True

    model = small(agent, Slider(), gamma=0.5)
    with pytest.raises(KeyboardInterrupt):
        model.learn(5000, interrupt)
    assert np.ptp(outputs(model)) > 0.3
    assert model.learn(10, reset_num_timesteps=False).num_timesteps == 2010


def test_a_callback_sees_the_actions_that_the_environment_got(agent):
    got, seen = [], []

    class Watch(BaseCallback):
        def _on_step(self):
            seen.append(self.locals["actions"][0])
            return True

    env = gym.wrappers.TransformAction(Slider(), lambda action: got.append(action) or action, None)
    small(agent, env).learn(200, Watch())
    assert_array_equal(seen, got)
    assert {-2, 2} <= set(np.ravel(seen))


def test_loose_shapes_of_observations_and_rewards_change_nothing(agent):
    box = spaces.Box(-9, 9, (1,))
    expected = outputs(small(agent, Slider()).learn(400))
    for env in [
        Slider(box, float),
        Slider(box, lambda x: np.float32([[x]])),
        Slider(spaces.Box(-9, 9, (1,), np.float64), lambda x: np.array([x])),
        Slider(spaces.Box(-9, 9, (1, 1)), lambda x: np.float32([x])),
        Slider(spaces.Dict(x=box), lambda x: {"x": x}),
        Slider(spaces.Tuple([box]), lambda x: (x,)),
        Slider(pay=lambda reward: np.array([reward])),
        make_vec_env(lambda: Slider(pay=lambda reward: np.array([reward]))),
    ]:
        assert_array_equal(outputs(small(agent, env).learn(400)), expected)


def test_under_vec_normalize_only_predict_takes_normalised_observations(agent, tmp_path):
    env = VecNormalize(make_vec_env(Slider))
    model = small(agent, env, gamma=0.5).learn(1500)
    model.save(tmp_path / "agent")
    expected = load_policy(tmp_path / "agent").predict(PROBES)[0]
    assert expected[3] > 0 > expected[6]
    for reader in (model, agent.load(tmp_path / "agent")):
        found = reader.predict(env.normalize_obs(PROBES), deterministic=True)[0]
        assert_allclose(found, expected, atol=1e-4)


def test_a_file_has_no_pickle_and_every_reader_acts_alike(agent, tmp_path):
    model, stream = small(agent, Slider()).learn(1200), io.BytesIO()
    model.save(tmp_path / "agent")
    model.save(stream)
    with zipfile.ZipFile(tmp_path / "agent.zip") as archive:
        assert {name.rpartition(".")[2] for name in archive.namelist()} == {"json", "npy"}
    expected = model.predict(PROBES, deterministic=True)[0]
    for reader in (
        agent.load(tmp_path / "agent"),
        load_agent(stream),
        load_policy(tmp_path / "agent"),
    ):
        assert_array_equal(reader.predict(PROBES, deterministic=True)[0], expected)
    for source in (model, tmp_path / "agent.zip"):
        assert_array_equal(load_teacher(source, Slider).act(PROBES), expected)
    policy = model.policy
    assert check_header(render_header(policy), policy, PROBES)["status"] != "mismatch"


def test_parameters_move_between_agents_as_copies(agent):
    trained, fresh = small(agent, Slider()).learn(1200), small(agent, Slider(), seed=1)
    expected = outputs(trained)
    fresh.set_parameters(trained.get_parameters())
    trained.learn(200)
    assert_array_equal(outputs(fresh), expected)


@pytest.mark.parametrize("force_reset", [True, False])
def test_resuming_carries_on_the_count_and_if_asked_the_episode(agent, force_reset, tmp_path):
    env = make_vec_env("Pendulum-v1")
    small(agent, env).learn(150).save(tmp_path / "agent")
    loaded = agent.load(tmp_path / "agent", env, force_reset=force_reset)
    assert loaded.learn(60, reset_num_timesteps=False).num_timesteps == 210
    assert [info["l"] for info in loaded.ep_info_buffer] == ([] if force_reset else [200])


def test_the_commands_take_it(agent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [algo] = [name for name, known in ALGORITHMS.items() if known is agent]
    run = f"logs/{algo}/Pendulum-v1_"
    quiet = ["-n", "1100", "--eval-freq", "-1", "--verbose", "0"]
    assert main(["train", "--algo", algo, "--env", "Pendulum-v1", *quiet]) == 0
    assert main(["train", "-i", f"{run}1", *quiet]) == 0
    assert type(load_agent(f"{run}2")) is agent
    assert main(["enjoy", f"{run}2", "--no-render", "-n", "3"]) == 0
    assert main(["export", f"{run}2", "--out", "policy.h"]) == 0
    assert "policy_act" in Path("policy.h").read_text()
