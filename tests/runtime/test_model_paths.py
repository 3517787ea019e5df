"""Which model a path means."""

import json
from pathlib import Path

import numpy as np
import pytest

from fuzzy_gym import FuzzyGymError, load_policy
from fuzzy_gym.agents import CompressedAgent, load_agent
from fuzzy_gym.cli.main import main
from fuzzy_gym.runtime.model_paths import SavedModel, find_model

RUN = ["E-v0_1/E-v0/args.yml", "E-v0_1/best_model.zip", "E-v0_1/rl_model_50_steps.zip"]
FINISHED = [*RUN, "E-v0_1/E-v0.zip"]
COMPRESSED = ["agent.zip", "agent/policy.zip", "agent/report.json"]
HUB = ["hub/args.yml", "hub/ppo-E-v0.zip", "hub/train_eval_metrics.zip", "hub/vec_normalize.pkl"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lay_out(files):
    for file in map(Path, files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()


@pytest.mark.parametrize(
    ("files", "path", "as_policy", "as_teacher"),
    [
        (["agent.zip"], "agent", "agent.zip", "agent.zip"),
        (["a.b.zip"], "a.b", "a.b.zip", "a.b.zip"),
        (COMPRESSED, "agent/", "agent/policy.zip", "agent/policy.zip"),
        (COMPRESSED, "agent", "agent/policy.zip", "agent.zip"),
        (COMPRESSED, "agent.zip", "agent.zip", "agent.zip"),
        (["agent.zip", "agent/monitor.csv"], "agent", "agent.zip", "agent.zip"),
        (FINISHED, "E-v0_1", "E-v0_1/E-v0.zip", "E-v0_1/E-v0.zip"),
        (RUN, "E-v0_1/", "E-v0_1/best_model.zip", "E-v0_1/best_model.zip"),
        ([*FINISHED, "E-v0_1/policy.zip"], "E-v0_1", "E-v0_1/policy.zip", "E-v0_1/E-v0.zip"),
        (["mine/E-v0/args.yml", "mine/E-v0.zip"], "mine", "mine/E-v0.zip", "mine/E-v0.zip"),
        (["E-v0_1/E-v0.zip"], "E-v0_1", "E-v0_1/E-v0.zip", "E-v0_1/E-v0.zip"),
        (HUB, "hub", "hub/ppo-E-v0.zip", "hub/ppo-E-v0.zip"),
    ],
)
def test_what_a_path_means(files, path, as_policy, as_teacher):
    lay_out(files)
    assert find_model(path).file == Path(as_policy)
    assert find_model(path, prefer_trained=True).file == Path(as_teacher)


@pytest.mark.parametrize(
    ("files", "path", "advice"),
    [
        ([], "absent", "no run folder or zip at absent"),
        (["agent.zip"], "agent/", "no run folder or zip at agent/"),
        (["agent.zip", "agent/.lock"], "agent", "Give one of: agent.zip"),
        ([RUN[0], RUN[2]], "E-v0_1", "Let its training finish.*rl_model_50_steps.zip"),
        ([f"logs/ppo/{file}" for file in FINISHED], "logs", "Give one of: logs/ppo/E-v0_1"),
        ([*HUB, "hub/other.zip"], "hub", "Give one of: hub/other.zip"),
    ],
)
def test_a_path_that_means_none_or_several(files, path, advice):
    lay_out(files)
    with pytest.raises(FuzzyGymError, match=advice):
        find_model(path)


def test_each_model_gets_its_own_statistics(monkeypatch):
    statistics = "E-v0_1/rl_model_vecnormalize_50_steps.pkl"
    lay_out([*HUB, *FINISHED, "E-v0_1/E-v0/vecnormalize.pkl", statistics, "E-v0_1/stranger.zip"])
    assert find_model("hub").statistics == Path("hub/vec_normalize.pkl")
    assert find_model("hub/ppo-E-v0.zip").statistics == Path("hub/vec_normalize.pkl")
    assert find_model(RUN[1]).statistics == Path("E-v0_1/E-v0/vecnormalize.pkl")
    assert find_model(RUN[2]).statistics == Path(statistics)
    assert find_model("E-v0_1/stranger") == SavedModel(Path("E-v0_1/stranger.zip"))
    monkeypatch.chdir("E-v0_1")
    assert find_model(".") == SavedModel(Path("E-v0.zip"), Path("E-v0"))


def test_a_folder_beside_its_teacher_means_the_student(capsys):
    teacher = load_agent("afcdrl/CartPole-v1")
    teacher.save("agent.zip")
    small = load_policy("compressed/CartPole-v1").as_float()
    always_left = small.retuned({"values": [[-1]], "slopes": np.zeros((1, 1, 4))})
    CompressedAgent(always_left, "CartPole-v1").save("agent/policy.zip")
    for name in ("agent", "agent/"):
        assert main(["evaluate", name, "--episodes", "3", "--json"]) == 0
        assert np.max(json.loads(capsys.readouterr().out)["returns"]) < 15
        assert load_policy(name).nbytes == always_left.nbytes
        assert main(["export", name, "--out", "policy.h", "--overwrite"]) == 0
        assert Path("policy.h").stat().st_size < teacher.policy.nbytes
        capsys.readouterr()
    assert type(teacher).load("agent").num_timesteps == teacher.num_timesteps
