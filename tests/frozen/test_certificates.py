"""A saved certificate keeps its verdict, its terms and its grounds in every later format.

    python -m tests.frozen.test_certificates

adds the files of today's format if they are missing. It never replaces one.
"""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

from fuzzy_gym import FuzzyGymError, compress, load_policy
from fuzzy_gym.agents import CompressedAgent
from fuzzy_gym.export import header_of_file
from fuzzy_gym.runtime.archive import MANIFEST, read_archive
from fuzzy_gym.runtime.migrations import FORMAT_VERSION
from fuzzy_gym.runtime.parts import digest

FOLDER = Path(__file__).parent / "files"
LIMITS = ["max(action_chatter)<=0.5", "last(action_chatter) <= 150%"]
KINDS = {
    "plain": {"max_episodes": 350},
    "limited": {"limit": LIMITS, "conditions": {"late": {"delay": 1}}, "max_episodes": 50},
}
EVERY = sorted(path.stem for path in FOLDER.glob("c*ed-*.zip"))


def balance(observation):
    return int(observation @ [0.1, 0.5, 10, 2] > 0)


def stored_report(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(MANIFEST))["agent"]["report"]


def assert_within(stored, loaded):
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_within(value, loaded[key])
    elif isinstance(stored, list) and stored and isinstance(stored[0], dict):
        for pair in zip(stored, loaded, strict=True):
            assert_within(*pair)
    else:
        assert loaded == stored or (stored, loaded) == ("mean", "last")


@pytest.mark.parametrize("name", EVERY)
def test_a_saved_report_opens_whole_and_its_verdict_stands(name):
    stored, report = (
        stored_report(FOLDER / f"{name}.zip"),
        CompressedAgent.load(FOLDER / name).report,
    )
    assert report["terms"].startswith(stored.pop("terms", ""))
    assert_within(stored, report)
    assert f"Verdict: {stored['verdict'].upper()}" in header_of_file(FOLDER / name)


def test_every_saved_policy_has_the_same_hash_in_its_file_as_when_it_is_loaded():
    for path in FOLDER.glob("*.zip"):
        if "policy" in (tree := read_archive(path)):
            assert digest(tree["policy"]) == digest(load_policy(path).to_tree()), path.name


def test_todays_format_has_its_files():
    assert {f"certified-{FORMAT_VERSION}-{kind}" for kind in KINDS} <= set(EVERY)


@pytest.mark.parametrize("kind", KINDS)
def test_a_certificate_of_format_2_shows_its_terms_in_every_view(kind, tmp_path):
    agent = CompressedAgent.load(FOLDER / f"certified-2-{kind}")
    agent.save_folder(tmp_path)
    for view in ("report.json", "report.html", "policy.h"):
        words = (tmp_path / view).read_text().replace("*", " ").split()
        assert "Earned under earlier terms" in " ".join(words)
    assert CompressedAgent.load(tmp_path).report["verdict"] == agent.report["verdict"]


def test_the_limits_of_format_2_are_kept_and_its_conditions_are_asked_for():
    agent = CompressedAgent.load(FOLDER / "certified-2-limited")
    with pytest.raises(FuzzyGymError, match=r"'late'.*--conditions none"):
        agent.certify(balance, n_jobs=1)
    result = agent.certify(balance, conditions={"late": {"delay": 1}}, max_episodes=2, n_jobs=1)
    assert [limit["text"] for limit in result["limits"]] == LIMITS


def test_the_conditions_of_format_3_are_played_again():
    agent = CompressedAgent.load(FOLDER / "certified-3-limited")
    result = agent.certify(balance, max_episodes=2, n_jobs=1)
    assert list(result["conditions"]) == ["late"]
    assert result["limits"][0]["verdict"] == "fail"


if __name__ == "__main__":
    for kind, options in KINDS.items():
        if not (path := FOLDER / f"certified-{FORMAT_VERSION}-{kind}.zip").exists():
            options |= {"method": "rules", "components": 1, "env_kwargs": {"max_episode_steps": 60}}
            agent = compress(balance, "CartPole-v1", rollouts=8, n_jobs=1, **options)
            agent.states = {key: np.array(rows[:20]) for key, rows in agent.states.items()}
            agent.save(path)
            print(path.name, agent.report["verdict"])
