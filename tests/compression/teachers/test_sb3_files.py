"""Zips and run folders: old ones load, broken ones are refused, and none runs code."""

import io
import json
import pickle
import random
import shutil
import sys
import types
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import ARS
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from fuzzy_gym.compression.teachers import load_teacher
from fuzzy_gym.runtime.errors import FuzzyGymError
from fuzzy_gym.simulation.environment.source import successor
from fuzzy_gym.simulation.task import Task
from tests.compression.teachers.helpers import (
    Touches,
    edit_data,
    make_model,
    observations,
    read_members,
    serialized,
    write_members,
    write_run,
)

ENV = "Pendulum-v1"
TIME_FEATURE = "sb3_contrib.common.wrappers.TimeFeatureWrapper"


@pytest.fixture(scope="module")
def model():
    return make_model(PPO, ENV)


@pytest.fixture
def agent(model, tmp_path):
    model.save(tmp_path / "agent.zip")
    return tmp_path / "agent.zip"


@pytest.fixture
def run(model, tmp_path):
    return write_run(tmp_path / "ppo" / f"{ENV}_1", model, ENV)


def assert_acts_like(teacher, model):
    batch = observations(model.observation_space)
    expected, _ = model.predict(batch, deterministic=True)
    np.testing.assert_allclose(teacher.act(batch), expected, atol=1e-5)


def save_weights(path, weights):
    torch.save(weights, buffer := io.BytesIO())
    write_members(path, read_members(path) | {"policy.pth": buffer.getvalue()})


def test_the_trap_goes_off_under_stable_baselines3(agent, tmp_path):
    edit_data(agent, _last_obs=serialized(Touches(tmp_path / "ran")))
    PPO.load(agent)
    assert (tmp_path / "ran").exists()


def test_pickles_that_do_not_decide_the_action_are_ignored(model, agent, tmp_path):
    gone = b"cmodule_that_is_gone\nschedule\n."
    trap = serialized(Touches(tmp_path / "ran"))
    edit_data(agent, learning_rate=serialized(gone), lr_schedule=trap, _last_obs=trap, env=trap)
    assert_acts_like(load_teacher(agent, ENV), model)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "place", ["policy_class", "policy_kwargs", "observation_space", "action_space", "pth", "pkl"]
)
def test_pickles_that_do_are_never_run(place, run, tmp_path):
    trap, agent = Touches(tmp_path / "ran"), run / f"{ENV}.zip"
    if place == "pth":
        save_weights(agent, {"log_std": trap})
    elif place == "pkl":
        (run / ENV / "vecnormalize.pkl").write_bytes(pickle.dumps(trap))
    else:
        edit_data(agent, **{place: serialized(trap)})
    with pytest.raises(FuzzyGymError):
        load_teacher(run)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("file", "text", "loads"),
    [
        ("config.yml", "callback: !!python/object/apply:os.mkdir [ran]", True),
        ("config.yml", "policy_kwargs: open('ran', 'w')", True),
        ("config.yml", "normalize: dict(norm_obs=open('ran', 'w'))", False),
        ("config.yml", "env_wrapper: planted.Wrapper", False),
        ("config.yml", "env_wrapper: !!python/name:planted.Wrapper ''", False),
        ("config.yml", "vec_env_wrapper: planted.Wrapper", False),
        ("args.yml", f"env: planted:{ENV}\ngym_packages: [planted]", True),
        ("args.yml", f"env: {ENV}\nenv_kwargs: {{g: !!python/object/apply:os.mkdir [ran]}}", False),
    ],
)
def test_settings_are_never_run(file, text, loads, model, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("planted.py").write_text("open('ran', 'w')")
    (run / ENV / file).write_text(text)
    if loads:
        assert_acts_like(load_teacher(run), model)
    else:
        with pytest.raises(FuzzyGymError, match=r"Python|cannot be read"):
            load_teacher(run)
    assert not Path("ran").exists()


def test_loading_leaves_global_random_state_alone(run):
    def states():
        numpy_state = np.random.get_state()  # noqa: NPY002
        return pickle.dumps([random.getstate(), numpy_state, torch.get_rng_state().numpy()])

    before = states()
    load_teacher(run)
    assert states() == before


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_spaces_of_the_retired_gym_load_without_it(protocol, model, agent, monkeypatch):
    box = type("Box", (), {"__module__": "gym"})
    space = box()
    space.__dict__ = vars(model.action_space) | {"_np_random": np.random.RandomState(0)}
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "gym", types.SimpleNamespace(Box=box))
        edit_data(agent, action_space=serialized(pickle.dumps(space, protocol)))
    assert_acts_like(load_teacher(agent, ENV), model)
    assert "gym" not in sys.modules


@pytest.mark.parametrize("shared", [0, 1, 2])
def test_layers_shared_as_before_sb3_1_8(shared, model, agent):
    weights = {}
    for key, tensor in model.policy.state_dict().items():
        if key.startswith("mlp_extractor."):
            _, network, index, kind = key.split(".")
            if int(index) >= 2 * shared:
                key = f"mlp_extractor.{network}.{int(index) - 2 * shared}.{kind}"
            elif network == "policy_net":
                key = f"mlp_extractor.shared_net.{index}.{kind}"
            else:
                continue
        weights[key] = tensor
    separate = [{"pi": [8] * (2 - shared), "vf": [8] * (2 - shared)}] if shared < 2 else []
    edit_data(agent, policy_kwargs={"net_arch": [8] * shared + separate})
    save_weights(agent, weights)
    assert_acts_like(load_teacher(agent, ENV), model)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"policy_kwargs": {"net_arch": [20_000] * 50}}, "larger network than its weights"),
        ({"policy_kwargs": {"net_arch": [8, 7]}}, "size mismatch"),
        ({"policy_class": serialized(b"cmine\nPolicy\n.")}, r"mine\.Policy.*pass the model"),
        ({"action_space": serialized(b"Nr\xff\xff\xff\x7f.")}, "cannot hold"),
        ({"action_space": serialized(b"\x8e" + b"\0\0\0\0\0\1\0\0" + b".")}, "expected"),
    ],
)
def test_settings_that_do_not_fit_are_refused(entries, cause, agent):
    edit_data(agent, **entries)
    with pytest.raises(FuzzyGymError, match=cause):
        load_teacher(agent, ENV)


def test_files_that_are_no_agent_are_refused(agent, tmp_path):
    agent.write_bytes(agent.read_bytes()[:2000])
    write_members(tmp_path / "other.zip", {"data": json.dumps([1])})
    for path in (agent, tmp_path / "other.zip"):
        with pytest.raises(FuzzyGymError, match=f"{path.name} cannot be read"):
            load_teacher(path, ENV)
    with pytest.raises(FuzzyGymError, match="no run folder or zip"):
        load_teacher(tmp_path / "absent", ENV)
    with pytest.raises(FuzzyGymError, match="not a int"):
        load_teacher(3, ENV)


def test_a_bare_zip_needs_an_environment_but_not_its_suffix(model, agent):
    with pytest.raises(FuzzyGymError, match="--env"):
        load_teacher(agent)
    assert_acts_like(load_teacher(str(agent.with_suffix("")), ENV), model)


def test_a_run_is_found_from_anywhere_inside_it(model, run, monkeypatch):
    shutil.copy(run / f"{ENV}.zip", run / "rl_model_100_steps.zip")
    for source in (run, run / ENV, run / f"{ENV}.zip", run / "rl_model_100_steps.zip"):
        assert_acts_like(load_teacher(source), model)
    for folder, source in ((run, "."), (run, f"{ENV}.zip"), (run / ENV, ".")):
        monkeypatch.chdir(folder)
        assert load_teacher(source).env.name == ENV


def test_a_stranger_in_a_run_folder_does_not_take_its_settings(run, agent):
    with pytest.raises(FuzzyGymError, match="--env"):
        load_teacher(shutil.copy(agent, run))


def test_a_run_as_uploaded_to_a_model_hub(model, run):
    (run / f"{ENV}.zip").rename(run / ENV / f"ppo-{ENV}.zip")
    write_members(run / ENV / "train_eval_metrics.zip", {"0.monitor.csv": "r,l,t"})
    statistics = VecNormalize(make_vec_env(ENV))
    statistics.obs_rms.mean[:] = 1
    statistics.save(run / ENV / "vec_normalize.pkl")
    expected, _ = model.predict(np.zeros((1, 3)), deterministic=True)
    np.testing.assert_allclose(load_teacher(run / ENV).act(np.ones((1, 3))), expected, atol=1e-5)


def test_a_linear_ars_policy_with_its_older_key(tmp_path):
    model = make_model(ARS, ENV, "LinearPolicy")
    model.save(tmp_path / "agent.zip")
    save_weights(tmp_path / "agent.zip", {"action_net.weight": model.policy.action_net[0].weight})
    assert_acts_like(load_teacher(tmp_path / "agent.zip", ENV), model)


def test_ant_v3_is_told_the_setting_that_differs(tmp_path):
    pytest.importorskip("mujoco")
    model = make_model(PPO, gym.make("Ant-v4", use_contact_forces=True))
    run = write_run(tmp_path, model, "Ant-v3")
    with pytest.raises(FuzzyGymError, match=r"111 wide.* 27 .*use_contact_forces:True"):
        load_teacher(run)
    assert load_teacher(run, env_kwargs={"use_contact_forces": True}).env.name == "Ant-v4"


def test_a_run_suggests_the_package_of_its_environment(model, tmp_path):
    with pytest.raises(FuzzyGymError, match="--env motor:Servo-v0"):
        load_teacher(write_run(tmp_path, model, "Servo-v0", gym_packages=["motor"]))


def test_an_unfinished_run(run):
    (run / f"{ENV}.zip").rename(run / "best_model.zip")
    assert any("best_model.zip" in note for note in load_teacher(run).notes)
    (run / "best_model.zip").unlink()
    with pytest.raises(FuzzyGymError, match="training finish"):
        load_teacher(run)


def test_a_folder_of_runs_lists_them(run):
    for folder in run.parents[0], run.parents[1]:
        with pytest.raises(FuzzyGymError, match=f"Give one of: .*{ENV}_1"):
            load_teacher(folder)


@pytest.mark.parametrize("place", ["args", "config"])
def test_env_kwargs_are_applied_and_stated(place, model, tmp_path):
    setting = {"env_kwargs": {"g": 3.5, "render_mode": "human"}}
    config, arguments = (setting, {}) if place == "config" else ({}, setting)
    run = write_run(tmp_path, model, ENV, config, **arguments)
    for teacher in (load_teacher(run), load_teacher(run, ENV)):
        env = teacher.env.make()
        assert (env.unwrapped.g, env.render_mode) == (3.5, None)
        assert any("g=3.5" in note for note in teacher.notes)
    assert load_teacher(run, env_kwargs={"g": 1.0}).env.make().unwrapped.g == 1


def test_a_live_model_keeps_its_settings_under_an_id():
    model = make_model(PPO, TimeFeatureWrapper(gym.make(ENV)))
    assert load_teacher(model).observation_space.size == 4
    model = make_model(PPO, gym.wrappers.TimeAwareObservation(gym.make(ENV, g=2.0)))
    teacher = load_teacher(model, ENV)
    assert (teacher.env.make().unwrapped.g, teacher.observation_space.size) == (2, 4)


@pytest.mark.parametrize(
    "wrappers",
    [
        TIME_FEATURE,
        [TimeFeatureWrapper],
        [{TIME_FEATURE: {"test_mode": True}}, "gym.wrappers.RecordEpisodeStatistics"],
    ],
)
def test_wrappers_are_applied_and_stated(wrappers, tmp_path):
    model = make_model(PPO, TimeFeatureWrapper(gym.make(ENV)))
    run = write_run(tmp_path, model, ENV, {"env_wrapper": wrappers})
    for teacher in (load_teacher(run), load_teacher(run, ENV)):
        assert teacher.env.make().reset()[0][-1] == 1
        assert any("input is" in note and "TimeFeatureWrapper" in note for note in teacher.notes)


def test_an_unknown_wrapper_works_from_python(model, tmp_path):
    run = write_run(tmp_path, model, ENV, {"env_wrapper": "mine.Wrapper"})
    assert_acts_like(load_teacher(run, lambda: gym.make(ENV)), model)


def test_a_model_whose_worker_processes_have_been_closed():
    model = make_model(PPO, SubprocVecEnv([lambda: gym.make(ENV)], "fork"))
    assert_acts_like(load_teacher(model), model)
    model.env.close()
    assert_acts_like(load_teacher(model, ENV), model)


def test_a_retired_id_maps_to_its_successor_and_says_so(model, tmp_path):
    teacher = load_teacher(write_run(tmp_path, model, "Pendulum-v0"))
    assert teacher.env.name == ENV
    assert any("Pendulum-v0 is retired" in note for note in teacher.notes)
    ids = ["Hopper-v3", "Hopper-v5", "LunarLander-v2", "CartPole-v0", "CartPole-v9", "Mine"]
    expected = ["Hopper-v4", "Hopper-v5", "LunarLander-v3", "CartPole-v0", "CartPole-v9", "Mine"]
    assert [successor(name) for name in ids] == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_as_people_type_them(encoding, run):
    text = f"# mine\r\nenv: '{ENV}'  \r\nenv_kwargs:\r\n  g: 5e-1\r\n\r\n"
    (run / ENV / "args.yml").write_bytes(text.encode(encoding))
    assert load_teacher(run).env.recipe.kwargs == {"g": 0.5}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "keys and values"),
        ("frame_stack: many", "frame_stack"),
        ("env_wrapper:\n- a.B:\n  size: 3", "indentation"),
        ("a: &a [*a, *a]", "expands"),
        ("env_wrapper: gymnasium.wrappers.NormalizeObservation", "stateless"),
    ],
)
def test_broken_settings_are_named(text, cause, run):
    (run / ENV / "config.yml").write_text(text)
    with pytest.raises(FuzzyGymError, match=cause):
        load_teacher(run)


@pytest.mark.parametrize(
    ("folder", "least_return"),
    [
        ("ars/CartPole-v1_1", 500),
        ("dqn/MountainCar-v0_1", -120),
        ("ppo/Acrobot-v1_1", -100),
        ("ppo/BipedalWalker-v3_1", 100),
        ("ppo/CartPole-v1_1", 500),
        ("ppo/LunarLander-v2_1", 200),
        ("ppo/LunarLanderContinuous-v2_1", 200),
        ("ppo/Swimmer-v3_1", 250),
        ("sac/Hopper-v3_1", 800),
        ("sac/MountainCarContinuous-v0_1", 90),
        ("sac/Pendulum-v1_1", -250),
    ],
)
def test_the_public_agents_play_well(folder, least_return, public_agents):
    teacher = load_teacher(public_agents / folder)
    with Task(teacher.env) as task:
        assert task.play(teacher, range(3)).returns.mean() >= least_return
