import json

import numpy as np
import pytest

from fuzzy_gym import FuzzyGymError
from fuzzy_gym.cli.main import main
from fuzzy_gym.experiments.catalogue import EXPERIMENTS
from fuzzy_gym.experiments.run import Run, reproduce
from fuzzy_gym.experiments.tables import cell_text


def run_in(folder, seeds=range(3), quick=False, source=None):
    return Run("chain", folder, quick, seeds, 1, source)


def test_an_interrupted_run_continues_from_its_finished_trials(tmp_path):
    started = []

    def trial(run, seed):
        started.append(seed)
        if started == [0, 1]:
            raise KeyboardInterrupt
        return {"values": np.full(2, seed)}

    with pytest.raises(KeyboardInterrupt):
        run_in(tmp_path).trials(trial)
    results = run_in(tmp_path).trials(trial)
    assert started == [0, 1, 1, 2]
    assert [result["values"].tolist() for result in results] == [[0, 0], [1, 1], [2, 2]]


def test_trials_of_a_quick_run_or_of_a_changed_teacher_are_not_reused(tmp_path):
    def kept(value, **options):
        return run_in(tmp_path / "out", **options).cached("0", lambda: {"value": value})["value"]

    teacher = tmp_path / "teacher.zip"
    teacher.write_text("first")
    assert [kept(1), kept(2), kept(3, quick=True), kept(4, source=str(teacher))] == [1, 1, 3, 4]
    teacher.write_text("retrained")
    assert kept(5, source=str(teacher)) == 5


def test_the_command_writes_results_and_will_not_replace_them(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["reproduce", "chain", "--trials", "1", "--seed", "7"]) == 0
    assert "Theorem" in capsys.readouterr().out
    results = tmp_path / "results/chain/results.json"
    assert json.loads(results.read_text())["seeds"] == [7]
    assert (tmp_path / "results/chain/chain-bounds.png").read_bytes().startswith(b"\x89PNG")

    assert main(["reproduce", "chain", "--trials", "1"]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert json.loads(results.read_text())["seeds"] == [7]
    assert main(["reproduce", "chain", "--trials", "1", "--overwrite"]) == 0
    assert json.loads(results.read_text())["seeds"] == [0]


@pytest.mark.slow
def test_jobs_do_not_change_results(tmp_path):
    alone = reproduce("chain", tmp_path / "alone", trials=2)
    assert reproduce("chain", tmp_path / "together", trials=2, n_jobs=2) == alone


def test_the_list_names_every_experiment(capsys):
    assert main(["reproduce", "--list"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(EXPERIMENTS)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mountain_car", {}, "Did you mean 'mountain-car'"),
        ("chain", {"teacher": "agent.zip"}, "takes no teacher"),
        ("pendulum", {"data": "mnist.npz"}, "takes no data"),
        ("chain", {"trials": 0}, "trials"),
        ("chain", {"seed": -1}, "seed"),
        ("chain", {"n_jobs": 0}, "jobs"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, name, options, message):
    with pytest.raises(FuzzyGymError, match=message):
        reproduce(name, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ({"mean": -146.3, "std": 8.04}, "-146 ± 8"),
        ({"mean": 0.07104, "std": 0.00163}, "0.0710 ± 0.0016"),
        ({"mean": 0.0, "std": 0.0}, "0 ± 0"),
        (1234.5678, "1235"),
        (None, ""),
    ],
)
def test_cells_keep_three_significant_figures(value, text):
    assert cell_text(value) == text
