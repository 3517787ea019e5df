"""The agents that come with the package work with nothing trained first."""

from pathlib import Path

import pytest

from fuzzy_gym.agents import load_agent
from fuzzy_gym.cli.main import main
from fuzzy_gym.tasks.saved import play_policy
from fuzzy_gym.trained import locate, shipped

# Well above a random policy, and below what any few episodes of a good agent give.
SOLVED = {
    "Acrobot-v1": -110,
    "CartPole-v1": 475,
    "FuzzySurface-v0": 60,
    "MountainCar-v0": -120,
    "MountainCarContinuous-v0": 90,
    "Pendulum-v1": -300,
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_they_cover_the_tasks_in_under_five_megabytes():
    assert {f"afcdrl/{env}" for env in SOLVED} <= set(shipped())
    assert sum(path.stat().st_size for path in shipped().values()) < 5_000_000


@pytest.mark.parametrize("name", shipped())
def test_each_solves_its_task(name):
    agent = load_agent(locate(name))
    start, _ = agent.recipe.make().reset(seed=0)
    atoms, probabilities = agent.return_distribution(start)
    assert probabilities @ atoms == pytest.approx(agent.q_values(start), abs=1e-3)
    assert (
        play_policy(agent.policy, agent.recipe, range(10)).returns.mean() >= SOLVED[agent.recipe.id]
    )


def test_enjoy_and_export_need_no_training(capsys):
    assert main(["enjoy", "-n", "3"]) == 0
    assert "shipped agent afcdrl/CartPole-v1" in capsys.readouterr().out
    assert main(["enjoy", "fcdrl/FuzzySurface-v0", "--no-render", "-n", "50"]) == 0
    assert "Episode Reward: 8" in capsys.readouterr().out
    assert main(["export", "afcdrl/CartPole-v1", "--out", "policy.h"]) == 0
    assert "policy_act" in Path("policy.h").read_text()


def test_a_file_of_the_users_comes_first():
    Path("afcdrl").mkdir()
    Path("afcdrl/CartPole-v1.zip").touch()
    assert locate("afcdrl/CartPole-v1") == Path("afcdrl/CartPole-v1")
