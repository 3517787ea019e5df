"""A verdict belongs to one policy, and a later certificate keeps what the earlier one rested on."""

import gymnasium as gym
import pytest
from gymnasium.envs.registration import EnvSpec

from fuzzy_gym import FuzzyGymError, load_policy
from fuzzy_gym.agents import CompressedAgent
from fuzzy_gym.cli.main import main
from fuzzy_gym.export import export_file, header_of_file, render_header
from fuzzy_gym.runtime.archive import read_archive, write_archive
from tests.plants import Servo, linear, pd

SHIPPED, TEACHER = "compressed/CartPole-v1", "compressed/CartPole-v1"
QUICK = {"n_jobs": 1, "max_episodes": 2}


def negated(policy):
    return policy.retuned({name: -array.values for name, array in policy.tunable().items()})


def by_set_parameters(agent, path):
    agent.set_parameters(agent.get_parameters() | {"policy": negated(agent.policy).to_tree()})
    assert agent.report["verdict"] is None
    agent.save(path)


def in_place(agent, path):
    next(iter(agent.policy.tunable().values())).codes.flat[0] += 1
    assert agent.report["verdict"] is None
    agent.save(path)


def in_the_file(agent, path):
    write_archive(path, read_archive(SHIPPED) | {"policy": negated(agent.policy).to_tree()})


@pytest.mark.parametrize("edit", [by_set_parameters, in_place, in_the_file])
def test_any_change_to_the_policy_voids_the_verdict_in_every_view(edit, tmp_path):
    edit(CompressedAgent.load(SHIPPED), path := tmp_path / "edited.zip")
    with pytest.raises(FuzzyGymError, match="has no verdict"):
        export_file(path, tmp_path / "policy.h")
    CompressedAgent.load(path).save_folder(tmp_path / "all")
    views = [(tmp_path / "all" / name).read_text() for name in ("report.json", "report.html")]
    for view in (header_of_file(path), *views):
        assert "PASS" not in view
        assert "policy has been changed" in view


def test_a_header_does_not_take_another_policys_verdict():
    agent = CompressedAgent.load(SHIPPED)
    assert "Verdict: PASS" in render_header(load_policy(SHIPPED), report=agent.report)
    assert "Verdict: NONE" in render_header(negated(agent.policy), report=agent.report)


def test_the_same_parameters_bring_their_verdict_and_their_task():
    agent = CompressedAgent(negated(load_policy(SHIPPED)))
    agent.set_parameters(SHIPPED)
    assert (agent.report["verdict"], agent.recipe.id) == ("pass", "CartPole-v1")


def claimed(report):
    return [limit["text"] for limit in report["limits"]], list(report["conditions"])


def test_limits_and_conditions_stay_until_they_are_dropped_by_name(tmp_path):
    agent, path = CompressedAgent.load(SHIPPED), str(tmp_path / "policy.zip")
    first, second = "max(action_chatter)<=0.5", "action_chatter<=2"
    noisy = {"noisy": {"noise": 0.01, "set": {"gravity": {"low": 9.0, "high": 10.0}}}}
    agent.certify(TEACHER, limit=first, conditions=noisy, **QUICK)
    agent.set_parameters(agent.get_parameters() | {"policy": negated(agent.policy).to_tree()})
    agent.save(path)

    def evaluate(*flags):
        quick = ["--n-jobs", "1", "--max-episodes", "2"]
        assert main(["evaluate", path, "--against", TEACHER, "--save", *quick, *flags]) == 1
        return CompressedAgent.load(path).report

    assert claimed(evaluate()) == ([first], ["noisy"])
    report = evaluate("--limit", second, "--limit", "max(action_chatter) <= 0.50")
    assert claimed(report) == ([first, second], ["noisy"])
    assert "gravity" in report["conditions"]["noisy"]["description"]
    report = evaluate("--limit", "none", "--limit", second, "--conditions", "none")
    assert claimed(report) == ([second], [])
    assert f"no longer claimed: noisy, {first}" in str(report["summary"])
    assert claimed(CompressedAgent.load(path).certify(TEACHER, limit="none", **QUICK)) == ([], [])


def test_naming_its_own_environment_replaces_the_verdict_too():
    agent = CompressedAgent.load(SHIPPED)
    agent.certify(TEACHER, "CartPole-v1", env_kwargs={"max_episode_steps": 50}, **QUICK)
    assert agent.report["verdict"] == "pass"
    agent.certify(TEACHER, "CartPole-v1", **QUICK)
    assert agent.report["verdict"] == "inconclusive"


def test_the_command_that_export_advises_asks_for_the_same_tolerance(tmp_path):
    agent = CompressedAgent.load(SHIPPED)
    agent.certify(TEACHER, tolerance=0.001, **QUICK)
    agent.save(tmp_path / "policy.zip")
    with pytest.raises(FuzzyGymError, match=r"--save --tolerance 0\.001`"):
        export_file(tmp_path / "policy.zip", tmp_path / "policy.h")


class Fragile(Servo):
    """While `armed`, one episode in fifty punishes any voltage that is not the teacher's."""

    metadata = Servo.metadata | {"render_modes": []}
    armed, harm = True, "return"

    def __init__(self, grade=1):
        super().__init__()

    def reset(self, **options):
        started = super().reset(**options)
        self.is_trap = self.np_random.random() < 0.02 and self.armed
        return started

    def step(self, action):
        is_caught = self.is_trap and abs(action[0] - pd(self.observe())[0]) > 1e-3
        observation, reward, *ends, _ = super().step(action)
        loss = 1e6 * is_caught * (self.harm == "return")
        info = {"hurt": True} if is_caught and self.harm == "flag" else {}
        return observation, reward - loss, *ends, info | {"heat": 0.5 + is_caught}


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["return", "flag", "limit"])
def test_what_was_seen_of_a_policy_in_a_task_still_counts(harm, tmp_path, monkeypatch):
    monkeypatch.setitem(gym.registry, "Fragile-v0", EnvSpec("Fragile-v0", Fragile))
    monkeypatch.setattr(Fragile, "harm", harm)
    options = {"n_jobs": 1, "max_episodes": 350}
    limit = "max(heat)<=1" if harm == "limit" else None
    agent = CompressedAgent(linear(offset=0.01), "Fragile-v0")
    assert agent.certify(pd, limit=limit, **options)["verdict"] != "pass"
    agent.save(tmp_path / "policy.zip")
    Fragile.armed = False  # as if the next seeds happened to miss it
    try:
        agent = CompressedAgent.load(tmp_path / "policy.zip")
        for seed in (1, 2):
            assert agent.certify(pd, seed=seed, **options)["verdict"] != "pass"
        again = {
            "env_kwargs": {"grade": 1},
            "limit": ["none", "max(heat) < 1.2"][: 1 + bool(limit)],
        }
        assert agent.certify(pd, **again, **options)["verdict"] != "pass"
        assert agent.certify(pd, env_kwargs={"grade": 2}, **options)["verdict"] == "pass"
        agent.set_parameters(agent.get_parameters() | {"policy": linear(offset=0.02).to_tree()})
        assert agent.certify(pd, **options)["verdict"] == "pass"
    finally:
        Fragile.armed = True
