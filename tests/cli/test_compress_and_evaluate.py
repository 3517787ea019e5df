import json
import shutil
import subprocess
import sys

import gymnasium as gym
import pytest
import torch
from stable_baselines3 import PPO

import fuzzy_gym
from fuzzy_gym.cli.main import COMMANDS, main

QUICK = ["--env", "CartPole-v1", "--env-kwargs", "max_episode_steps:60", "--n-jobs", "1"]


def run(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """A PPO agent whose weights are set by hand to a controller that balances the pole."""
    model = PPO("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": []})
    with torch.no_grad():
        model.policy.action_net.weight[:] = torch.tensor([[0, 0, 0, 0], [0.1, 0.5, 10, 2]])
    path = tmp_path_factory.mktemp("teacher") / "ppo.zip"
    model.save(path)
    return path


@pytest.fixture(scope="module")
def out(teacher, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    assert run("compress", teacher, "--out", folder, *QUICK) == 0
    return folder


def test_compress_writes_its_four_files(out):
    report = json.loads((out / "report.json").read_text())
    assert (report["method"], report["verdict"]) == ("rules", "pass")
    assert report["bytes"] == fuzzy_gym.load_policy(out / "policy.zip").nbytes == 5
    assert report["c_check"]["status"] == ("match" if shutil.which("cc") else "not checked")
    assert "policy_act" in (out / "policy.h").read_text()
    assert "CartPole-v1" in (out / "report.html").read_text()


def test_an_earlier_result_is_not_overwritten(teacher, out, capsys):
    before = (out / "policy.zip").read_bytes()
    assert run("compress", teacher, "--out", out, *QUICK) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert (out / "policy.zip").read_bytes() == before


def test_a_failure_exits_1_and_still_writes(teacher, tmp_path, capsys):
    options = ["--method", "table", "--n-bins", "1"]
    assert run("compress", teacher, "--out", tmp_path, *options, *QUICK) == 1
    printed = capsys.readouterr().out
    assert "FAIL" in printed
    assert "The teacher returns 60 and a random policy" in printed
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == "fail"


def test_evaluate_equals_a_plain_loop(out, capsys):
    options = ["--episodes", "3", "--env-kwargs", "max_episode_steps:400", "force_mag:10", "--json"]
    assert run("evaluate", out, *options) == 2
    assert "force_mag" in capsys.readouterr().err
    options.remove("force_mag:10")
    assert run("evaluate", out, *options) == 0
    result = json.loads(capsys.readouterr().out)
    policy, env = fuzzy_gym.load_policy(out), gym.make("CartPole-v1", max_episode_steps=400)
    for seed, expected in zip(result["seeds"], result["returns"], strict=True):
        observation, total, ends = env.reset(seed=seed)[0], 0, []
        while not any(ends):
            observation, reward, *ends, _ = env.step(policy.predict(observation)[0])
            total += reward
        assert total == expected
    assert result["interval"][0] <= result["mean_return"] <= result["interval"][1]


def test_evaluate_replays_a_seed_in_the_saved_environment(out, tmp_path, capsys):
    assert run("evaluate", out, "--replay", "7", "--out", tmp_path, "--no-video") == 0
    assert capsys.readouterr().out == "Seed 7: return 60 in 60 steps\n"


@pytest.mark.slow
def test_a_replay_is_the_same_on_workers(out, tmp_path):
    """In a new process, since RL Zoo changes `TimeLimit` in this one and not in its workers."""
    command = ["evaluate", out, "--replay", "7", "--out", tmp_path, "--no-video", "--n-jobs", "2"]
    printed = subprocess.check_output([sys.executable, "-m", "fuzzy_gym", *command], text=True)
    assert printed == "Seed 7: return 60 in 60 steps\n"


def test_evaluate_certifies_again_under_other_arguments(teacher, out, capsys):
    options = ["--env-kwargs", "max_episode_steps:40", "--n-jobs", "1", "--json"]
    assert run("evaluate", out, "--against", teacher, *options) == 0
    certificate = json.loads(capsys.readouterr().out)["certificate"]
    earlier = json.loads((out / "report.json").read_text())["certificate"]
    assert set(certificate["teacher_returns"]) == {40}
    assert not set(certificate["seeds"]) & set(earlier["seeds"])


def test_evaluate_samples_from_a_table_of_probabilities(tmp_path, capsys):
    """A teacher with no preference always pushes one way, unless its actions are sampled."""
    model = PPO("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": []})
    torch.nn.init.zeros_(model.policy.action_net.weight)
    options = {"target": "actor", "n_bins": 1, "rollouts": 2, "max_episodes": 2, "n_jobs": 1}
    fuzzy_gym.compress(model, "CartPole-v1", method="table", **options).save(tmp_path / "a.zip")
    means = []
    for flags in ([], ["--stochastic"]):
        assert run("evaluate", tmp_path / "a.zip", "--json", "--n-jobs", 1, *flags) == 0
        means.append(json.loads(capsys.readouterr().out)["mean_return"])
    assert means == pytest.approx([9.4, 22], rel=0.15)


def test_bad_input_gets_one_line(teacher, out, tmp_path, capsys):
    cases = [
        (["evaluate", tmp_path / "nothing"], "no run folder or zip"),
        (["evaluate", teacher], "fuzzy-gym compress"),
        (["evaluate", out, "--env", "Acrobot-v1"], "observations"),
        (["evaluate", out, "--env", "Nowhere-v0"], "Nowhere"),
        (["evaluate", out, "--episodes", "0"], "at least 1"),
        (["compress", teacher, "--out", tmp_path / "a"], "--env"),
        (["compress", teacher, "--out", tmp_path / "a", "--tolerance", "-1"], "tolerance"),
    ]
    for arguments, cause in cases:
        assert run(*arguments) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line


@pytest.mark.parametrize("command", COMMANDS)
def test_help_needs_no_slow_import(command):
    program = [sys.executable, "-X", "importtime", "-m", "fuzzy_gym", command, "--help"]
    result = subprocess.run(program, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "usage" in result.stdout
    assert not imported & {"torch", "numba", "sklearn", "matplotlib", "pydantic"}
