import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

from fuzzy_gym.cli.main import main
from fuzzy_gym.experiments.benchmark import write_summary
from fuzzy_gym.experiments.tables import t_margin

COMMAND = ["benchmark", "--envs", "CartPole-v1", "-n", "1500", "--episodes", "4", "--algos", "cdrl"]
# Kills its own process in the first run that meets the file `fuse`, which it removes.
FRAGILE = """
import os, pathlib, signal
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

FUSE = pathlib.Path({fuse!r})

class Fragile(CartPoleEnv):
    def reset(self, *, seed=None, options=None):
        if seed == 2 and FUSE.exists():
            FUSE.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().reset(seed=seed, options=options)

gym.register("Fragile-v0", Fragile, max_episode_steps=500)
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def measured(folder):
    """Everything but the clock, by algorithm and seed."""
    results = [json.loads(path.read_text()) for path in Path(folder).glob("runs/*/*/*.json")]
    return {(run["algo"], run["seed"]): (run["returns"], run["curve"]) for run in results}


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).glob("runs/*/*/*.json")}


def test_ours_and_the_zoos_side_by_side_and_a_rerun_continues(capsys):
    command = [*COMMAND, "a2c", "-n", "400", "--jobs", "1", "--out", "out"]
    assert main([*command, "--seeds", "1"]) == 0
    first = stamps("out")
    assert main([*command, "--seeds", "2"]) == 0
    assert first.items() < stamps("out").items()
    table = pd.read_csv("out/results.csv", index_col="algo")
    assert table["seeds"].tolist() == [2, 2]
    assert table.loc["a2c", "bytes"] == 4 * 4610  # two layers of 64, and no critic
    means = [np.mean(measured("out")["cdrl", seed][0]) for seed in (0, 1)]
    assert table.loc["cdrl", "return"] == np.mean(means)
    assert "| CartPole-v1 | cdrl | 2 | 400 |" in Path("out/results.md").read_text()
    assert Path("out/results.png").stat().st_size > 10_000

    capsys.readouterr()
    before = stamps("out")
    assert main([*command, "--seeds", "3", "-n", "500"]) == 2
    assert "n_timesteps=400, not 500" in capsys.readouterr().err
    assert stamps("out") == before


def test_the_interval_is_over_training_seeds():
    rng = np.random.default_rng(0)
    means = rng.normal(100, 10, 200)
    common = {"env": "E-v0", "algo": "a", "steps": 1, "cpu_seconds": 1, "bytes": 1, "curve": []}
    results = [common | {"seed": i, "returns": [mean] * 50} for i, mean in enumerate(means)]
    write_summary(results, Path())
    [row] = pd.read_csv("results.csv").to_dict("records")
    half_width = 1.96 * means.std() / np.sqrt(200)
    assert row["return_high"] - row["return_low"] == pytest.approx(2 * half_width, rel=0.05)
    assert row["worst_seed"] == pytest.approx(means.min())


@pytest.mark.parametrize("n_seeds", [2, 5, 10])
def test_the_interval_covers_the_true_mean_95_times_in_100(n_seeds):
    benchmarks = np.random.default_rng(10).normal(100, 10, (2000, n_seeds))
    margins = [t_margin(means) for means in benchmarks]
    # Three standard errors of this simulation are 0.015.
    assert np.mean(np.abs(benchmarks.mean(axis=1) - 100) <= margins) == pytest.approx(
        0.95, abs=0.015
    )


def test_a_pair_that_fails_is_named_and_the_rest_is_kept(capsys):
    assert main([*COMMAND, "sac", "--seeds", "1", "--jobs", "1", "--out", "out"]) == 2
    assert "sac on CartPole-v1 failed" in capsys.readouterr().err
    assert list(measured("out")) == [("cdrl", 0)]


def test_another_programs_results_are_left_alone(capsys):
    Path("results.csv").write_text("mine")
    assert main([*COMMAND, "--out", "."]) == 2
    assert "not a benchmark's" in capsys.readouterr().err
    assert Path("results.csv").read_text() == "mine"


@contextmanager
def running(*arguments, **options):
    process = subprocess.Popen([sys.executable, "-m", *arguments], **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                member.kill()
        process.wait()


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None
        time.sleep(0.02)


@pytest.fixture
def fragile(tmp_path, monkeypatch):
    """The command for an environment that kills a worker once, and the results it should give."""
    (tmp_path / "code").mkdir()
    (tmp_path / "code/fragile.py").write_text(FRAGILE.format(fuse=str(tmp_path / "fuse")))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "code"), prepend=os.pathsep)
    assert main([*COMMAND, "--seeds", "4", "--jobs", "1", "--out", "serial"]) == 0
    (tmp_path / "fuse").touch()
    return ["fuzzy_gym", *COMMAND, "--envs", "fragile:Fragile-v0", "--seeds", "4", "--out", "out"]


@pytest.mark.slow
def test_a_killed_local_worker_loses_no_finished_run(fragile):
    command = [sys.executable, "-m", *fragile, "--jobs", "2"]
    broken = subprocess.run(command, capture_output=True, text=True)
    assert broken.returncode == 2
    assert "a worker died" in broken.stderr
    finished = stamps("out")
    assert finished
    subprocess.run(command, check=True)
    assert finished.items() < stamps("out").items()
    assert measured("out") == measured("serial")


@pytest.mark.slow
def test_ctrl_c_records_no_run_that_was_cut_short():
    command = [*COMMAND, "-n", "30000", "--seeds", "3", "--jobs", "1", "--out", "out"]
    with running("fuzzy_gym", *command) as process:
        wait_for(lambda: stamps("out"), process)
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert 0 < len(stamps("out")) < 3
    assert main(command) == 0
    assert [json.loads(path.read_text())["steps"] for path in stamps("out")] == [30_000] * 3


@pytest.mark.slow
def test_a_dask_cluster_with_no_shared_folder_survives_a_killed_worker(fragile, tmp_path):
    distributed = pytest.importorskip("distributed")
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with ExitStack() as stack:
        cluster = stack.enter_context(distributed.LocalCluster(n_workers=0, **loopback))
        workers = []
        for name in ("one", "two"):
            (tmp_path / name).mkdir()
            flags = ["--host", "127.0.0.1", "--nthreads", "2", "--no-nanny", "--no-dashboard"]
            flags += ["--dashboard-address", "127.0.0.1:0", "--local-directory", "."]
            worker = running("dask", "worker", cluster.scheduler_address, *flags, cwd=name)
            workers.append(stack.enter_context(worker))
        cluster.wait_for_workers(2, timeout=120)
        command = [sys.executable, "-m", *fragile, "--scheduler", cluster.scheduler_address]
        subprocess.run(command, check=True, timeout=600)
        assert {worker.poll() for worker in workers} == {None, -signal.SIGKILL}
    assert measured("out") == measured("serial")
    assert not [*Path("one").rglob("*.json"), *Path("two").rglob("*.json")]


def test_a_definition_gets_its_table_and_only_what_is_missing_is_measured(monkeypatch, capsys):
    from benchmarks import Benchmark
    from benchmarks import __main__ as command

    asked = []

    def measure(seed, places):
        asked.append(seed)
        return {"Return": 100.0 + 10 * seed, "Bytes": 1000 * seed, "Verdict": "pass"}

    toy = Benchmark({"a/b": measure, "broken": lambda *_: 1 / 0}, [1, 2], timed=True)
    monkeypatch.setitem(command.BENCHMARKS, "toy", toy)
    assert command.main(["toy"]) == 1
    assert "broken 1 failed with ZeroDivisionError" in capsys.readouterr().err
    assert command.main(["toy", "--only", "a/", "--seeds", "1", "2", "3"]) == 0
    assert "| a/b | 120 ± 10 | 110 | 1,000; 2,000; 3,000 | pass |" in capsys.readouterr().out
    assert asked == [1, 2, 3]
