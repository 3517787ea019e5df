import hashlib
import sys
from pathlib import Path

import pytest

from fuzzy_gym.cli.main import main
from fuzzy_gym.export import header_of_file
from fuzzy_gym.runtime.archive import write_archive
from fuzzy_gym.simulation.environment.recipe import EnvRecipe
from tests.export.policies import make_policy


@pytest.fixture(autouse=True)
def saved_policy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wrappers = (("gymnasium.wrappers.TimeAwareObservation", {}),)
    recipe = EnvRecipe(
        "Odd*/-v0", {"gravity": 3, "login": {"key": "hunter2"}}, wrappers, frame_stack=2
    )
    tree = {"policy": make_policy("linear").to_tree(), "environment": recipe.to_tree()}
    write_archive("agent.zip", tree)


def test_the_header_says_what_it_was_made_for(tmp_path, capsys):
    assert main(["export", "agent", "--out", "include/arm.h", "--name", "arm"]) == 0
    assert "arm_act(), with 40 bytes" in capsys.readouterr().out
    header = (tmp_path / "include" / "arm.h").read_text()
    assert "Environment: Odd*\\/-v0 with gravity=3" in header
    assert "yours to apply: the wrapper gymnasium.wrappers.TimeAwareObservation" in header
    assert "stacks the last 2 observations" in header
    assert "hunter2" not in header
    assert "Verdict: NONE" in header
    assert hashlib.sha256((tmp_path / "agent.zip").read_bytes()).hexdigest() in header
    assert "policy_" not in header.lower()


def save_judged(verdict):
    report = {
        "verdict": verdict,
        "summary": ["What was shown."],
        "limits": [{"text": "fell<=0.01", "verdict": verdict}],
        "conditions": {"windy": {"verdict": "pass"}},
        "environment": {"control_period": 0.02},
    }
    tree = {"policy": make_policy("linear").to_tree(), "agent": {"report": report}}
    write_archive("small.zip", tree)


def test_the_header_carries_the_evidence(tmp_path):
    save_judged("pass")
    assert main(["export", "small.zip"]) == 0
    assert (
        " * Verdict: PASS\n *     What was shown.\n * Limit fell<=0.01: PASS\n"
        " * Condition windy: PASS\n * Control period: 0.02 s (50 Hz)\n"
    ) in (tmp_path / "policy.h").read_text()


def test_a_released_certificate_shows_the_terms_that_it_was_earned_under():
    released = Path(__file__).parents[1] / "frozen" / "files" / "compressed-linear.zip"
    assert "Earned under the terms of release 0.1" in header_of_file(released)


@pytest.mark.parametrize("out", ["policy.h", "policy.onnx"])
@pytest.mark.parametrize("verdict", ["fail", "inconclusive", None])
def test_anything_but_a_pass_must_be_asked_for(verdict, out, tmp_path, capsys):
    save_judged(verdict)
    assert main(["export", "small.zip", "--out", out]) == 2
    assert "--force" in capsys.readouterr().err
    assert not (tmp_path / out).exists()
    assert main(["export", "small.zip", "--out", out, "--force"]) == 0
    assert f"Verdict: {str(verdict).upper()}".encode() in (tmp_path / out).read_bytes()


def test_onnx_without_its_extra_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "fuzzy_gym.export.onnx_model", raising=False)
    assert main(["export", "agent.zip", "--out", "policy.onnx"]) == 2
    assert "fuzzy-gym[onnx]" in capsys.readouterr().err


def test_an_edited_header_is_kept_unless_told(tmp_path, capsys):
    header = tmp_path / "policy.h"
    assert main(["export", "agent.zip"]) == main(["export", "agent.zip"]) == 0
    header.write_text("mine")
    assert main(["export", "agent.zip"]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert header.read_text() == "mine"
    assert main(["export", "agent.zip", "--overwrite"]) == 0
    assert "policy_act" in header.read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.zip"], "no run folder or zip"),
        (["truncated.zip"], "truncated"),
        (["agent.zip", "--name", "my-policy"], "the name must be"),
        (["agent.zip", "--name", "2nd"], "the name must be"),
        (["agent.zip", "--name", "a\n"], "the name must be"),
        (["agent.zip", "--out", "."], "is a folder"),
        (["agent.zip", "--out", "agent.zip", "--overwrite"], "the saved policy itself"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(arguments, cause, tmp_path, capsys):
    (tmp_path / "truncated.zip").write_bytes((tmp_path / "agent.zip").read_bytes()[:200])
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert main(["export", *arguments]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_the_firmware_is_written_whole_or_not_at_all(tmp_path, capsys):
    command = ["export", "afcdrl/CartPole-v1", "--out", str(tmp_path / "policy.h"), "--firmware"]
    (tmp_path / "main.c").write_text("mine")
    assert main(command) == 2
    assert "main.c already exists" in capsys.readouterr().err
    assert {path.name for path in tmp_path.iterdir()} <= {"agent.zip", "main.c"}
    assert main([*command, "--overwrite", "--name", "other"]) == 2
    assert main([*command, "--overwrite"]) == main(command) == 0
    assert all(
        (tmp_path / name).exists() for name in ("policy.h", "Makefile", "arduino/arduino.ino")
    )
