"""Training in processes of its own, which get killed, interrupted and crowded."""

import argparse
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import optuna
import pytest
from stable_baselines3 import A2C

from fuzzy_gym.agents import FCDRL, load_agent
from fuzzy_gym.cli.main import main
from fuzzy_gym.zoo.training import Manager

TRAIN = ["train", "--algo", "fcdrl", "--env", "FuzzySurface-v0", "-params", "learning_starts:2000"]
RUNS = Path("logs/fcdrl")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start(*flags):
    command = [sys.executable, "-m", "fuzzy_gym", *TRAIN, *flags]
    return subprocess.Popen(command, start_new_session=True)


def wait_for(pattern, process):
    while not list(Path().glob(pattern)):
        assert process.poll() is None
        time.sleep(0.001)


def test_help_imports_nothing_heavy():
    script = """
import contextlib, sys
from fuzzy_gym.cli.main import main
for command in ("train", "enjoy", "benchmark"):
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert not {"torch", "numba", "sklearn"} & set(sys.modules)
"""
    assert "fast_fcdrl" in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_a_disk_that_fills_leaves_the_previous_file():
    model = FCDRL("TablePolicy", "FuzzySurface-v0", learning_starts=1000, seed=0).learn(1500)
    model.save("agent.zip")
    before = Path("agent.zip").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            model.save("agent.zip")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in Path().iterdir()] == ["agent.zip"]
    assert Path("agent.zip").read_bytes() == before


def test_runs_that_were_given_one_number_get_a_folder_each():
    runs = [Manager(argparse.Namespace(), "fcdrl", "CartPole-v1", "logs", entry={}) for _ in "abc"]
    assert len({run.save_path for run in runs}) == 1
    for run in runs:
        run.create_log_folder()
    expected = [RUNS / f"CartPole-v1_{number}" / "CartPole-v1" for number in (1, 2, 3)]
    assert [Path(run.params_path) for run in runs] == expected == sorted(RUNS.glob("*/*"))


@pytest.mark.slow
def test_two_runs_started_together_get_a_folder_each():
    runs = [start("-n", "3000", "--seed", seed) for seed in "12"]
    assert [run.wait() for run in runs] == [0, 0]
    assert {load_agent(path).seed for path in RUNS.glob("*/FuzzySurface-v0.zip")} == {1, 2}


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_real_signal_keeps_the_model(number):
    run = start("-n", "1e8", "--save-freq", "3000")
    wait_for("logs/*/*/rl_model_3000_steps.zip", run)
    wait_for("logs/*/*/.*.partial", run)
    run.send_signal(number)
    assert run.wait() == 0
    assert load_agent(RUNS / "FuzzySurface-v0_1/FuzzySurface-v0.zip").num_timesteps >= 3000
    assert not list(RUNS.glob("*/.*.partial"))


@pytest.mark.slow
@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["as Docker does", "as timeout does"])
def test_sigterm_keeps_a_model_of_the_zoos_that_has_workers(send):
    workers = ["--algo", "a2c", "--vec-env", "subproc", "--eval-freq", "-1", "-params", "n_envs:2"]
    run = start(*workers, "-n", "1e8", "--save-freq", "200")
    wait_for("logs/*/*/rl_model_200_steps.zip", run)
    send(run.pid, signal.SIGTERM)
    assert run.wait(60) == 0
    assert A2C.load("logs/a2c/FuzzySurface-v0_1/FuzzySurface-v0.zip").num_timesteps >= 200


@pytest.mark.slow
def test_a_kill_during_a_save_leaves_only_whole_checkpoints():
    run = start("-n", "1e8", "--save-freq", "3000")
    wait_for("logs/*/*/rl_model_3000_steps.zip", run)
    wait_for("logs/*/*/.*.partial", run)
    run.kill()
    run.wait()
    for checkpoint in RUNS.glob("*/rl_model_*"):
        assert checkpoint.name == f"rl_model_{load_agent(checkpoint).num_timesteps}_steps.zip"
    where = ["--algo", "fcdrl", "--env", "FuzzySurface-v0"]
    assert main(["enjoy", *where, "--load-last-checkpoint", "--no-render", "-n", "5"]) == 0


@pytest.mark.slow
def test_two_searches_share_one_storage():
    storage = "sqlite:///study.db"
    flags = ["--optimize", "--storage", storage, "--study-name", "surface", "--n-trials", "2"]
    searches = [start("-n", "3000", "--no-optim-plots", *flags) for _ in range(2)]
    assert [search.wait() for search in searches] == [0, 0]
    trials = optuna.load_study(study_name="surface", storage=storage).trials
    assert [trial.state.name for trial in trials] == ["COMPLETE"] * 4
    assert len({trial.params["fuzzifier"] for trial in trials}) == 4


@pytest.mark.slow
def test_training_needs_no_writable_cache_folder():
    script = """
import numba.core.caching as caching
def refuse(self):
    raise PermissionError
caching._CacheLocator.ensure_cache_path = refuse
from fuzzy_gym.agents import FCDRL
from fuzzy_gym.distributional.mixture import update
assert FCDRL("TablePolicy", "ChainWalk-v0", seed=0).learn(300).q_values(0).max() > 0
assert update.stats.cache_path is None
"""
    subprocess.run([sys.executable, "-c", script], check=True)
