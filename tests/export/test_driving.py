"""Saved agents, exported and compiled, drive their environments."""

import subprocess

import gymnasium as gym
import numpy as np
import pytest

import fuzzy_gym
from fuzzy_gym import agents
from fuzzy_gym.export import export_file, host
from fuzzy_gym.runtime.integer.converting import to_integer
from tests.export.policies import SANITIZERS, WARNINGS, needs_gcc
from tests.frozen.freeze import FOLDER, POLICIES
from tests.runtime.test_memory import balancer, without_speeds

pytestmark = needs_gcc


def pump_energy(observation):
    return np.tanh(300 * observation[1:]).astype(np.float32)


def drive(agent, env, folder):
    """Play an episode with the C's actions; compare it with Python at every state on the way."""
    agent.save(folder / "agent.zip")
    policy = export_file(folder / "agent.zip", folder / "policy.h", force=True)
    compiler = ["gcc", "-std=c99", *WARNINGS, *SANITIZERS]
    program = host.build_driver((folder / "policy.h").read_text(), "policy", folder, compiler)
    env, reply_type = gym.make(env) if isinstance(env, str) else env, host.reply_type(policy)
    observation, _ = env.reset(seed=0)
    visited, replies, total, done = [], [], 0.0, False
    with subprocess.Popen([program, "act"], 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as c:
        while not done:
            visited.append(policy.observation_space.flatten(observation))
            c.stdin.write(visited[-1].tobytes())
            replies.append(np.frombuffer(c.stdout.read(reply_type.itemsize), reply_type))
            action = policy.action_space.unflatten(replies[-1]["action"][0])
            assert action in env.action_space
            observation, reward, terminated, truncated, _ = env.step(action)
            total, done = total + reward, terminated or truncated
    assert c.returncode == 0
    steps = slice(host.EPISODE_STEPS if policy.memory else None)
    counts = host.compare(policy, np.array(visited[steps]), np.concatenate(replies[steps]))
    assert counts["mismatches"] == 0
    return total


@pytest.mark.parametrize("name", [name for name in POLICIES if not name.startswith("compressed")])
def test_a_learned_policy_drives_as_in_python(name, tmp_path):
    agent = agents.load_agent(FOLDER / name)
    drive(agent, agent.recipe.make(), tmp_path)


def test_a_shipped_student_reaches_the_flag(tmp_path):
    env_id = "MountainCarContinuous-v0"
    assert drive(agents.load_agent(f"compressed/{env_id}"), env_id, tmp_path) > 80


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "components"),
    [
        ("rules", 2),
        ("dct", 30),
        ("dft", 40),
        ("db4", 60),
        ("svd", 2),
        ("gmm", 8),
        ("fixed-gmm", 60),
        ("table", None),
    ],
)
def test_a_compressed_policy_reaches_the_flag(method, components, tmp_path):
    env_id = "MountainCarContinuous-v0"
    options = {"components": components, "rollouts": 10, "max_episodes": 4, "n_jobs": 1}
    student = fuzzy_gym.compress(pump_energy, env_id, method=method, **options)
    assert drive(student, env_id, tmp_path) > 80
    assert (
        f"POLICY_CONSTANT_BYTES {student.report['bytes']}\n" in (tmp_path / "policy.h").read_text()
    )


@pytest.mark.parametrize("integer", [False, True])
def test_a_policy_with_memory_balances_a_pole_without_speeds(integer, tmp_path):
    states = np.random.default_rng(0).normal(0, [0.3, 0.03, 0.005, 0.005], (100, 4))
    policy = to_integer(balancer(), states) if integer else balancer()
    assert drive(agents.CompressedAgent(policy), without_speeds(), tmp_path) == 500
