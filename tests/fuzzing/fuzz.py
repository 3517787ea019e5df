"""Feeds damaged files to the readers: `python -m tests.fuzzing.fuzz FIRST_SEED COUNT`.

A file must either be refused with a `FuzzyGymError`, or load and give actions inside its action
space. Each case is capped in memory and CPU time, and depends only on its seed.
"""

import faulthandler
import json
import random
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from sb3_contrib import QRDQN
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import fuzzy_gym
from fuzzy_gym.agents import ALGORITHMS, CompressedAgent, load_agent
from fuzzy_gym.compression.teachers import load_teacher
from fuzzy_gym.export import render_header
from fuzzy_gym.runtime.archive import write_archive
from fuzzy_gym.runtime.errors import FuzzyGymError
from fuzzy_gym.runtime.partitions import Whole
from fuzzy_gym.runtime.policy import Policy
from tests.compression.teachers.helpers import make_model, write_run
from tests.export.policies import KINDS, TORQUE, Maker, box, make_policy
from tests.fuzzing.mutations import damage

EXTRA_MEMORY = 2**30
CPU_SECONDS = 10


class OutOfTime(BaseException):
    """Not an Exception, so that no reader can mistake it for damage."""


def check_actions(actor):
    space = actor.action_space
    features = np.random.default_rng(0).normal(size=(3, actor.observation_space.size))
    actions = space.flatten(actor.act(features.astype(np.float32))).reshape(3, space.size)
    low, high = np.float32([space.low.astype(space.dtype), space.high.astype(space.dtype)])
    assert np.all((low <= actions) & (actions <= high))


def use_policy(path):
    policy = fuzzy_gym.load_policy(path)
    check_actions(policy)
    render_header(policy)


def use_agent(path):
    agent = load_agent(path)
    check_actions(agent.to_policy())
    if not isinstance(agent, CompressedAgent):
        if hasattr(agent, "raw_return_distribution"):
            agent.raw_return_distribution(np.zeros(agent.observation_space.shape))
        agent.set_env(gym.make("Pendulum-v1"))
        agent.learn(3, reset_num_timesteps=False)
    use_teacher(path)


def use_teacher(path):
    check_actions(load_teacher(path))


def make_targets(folder):
    """For each reader, pairs of the path that it is given and a file to damage."""
    policies = [folder / f"{kind}.zip" for kind in KINDS]
    for kind, path in zip(KINDS, policies, strict=True):
        write_archive(path, {"policy": make_policy(kind, "int8").to_tree()})

    linear = Policy(box(3), Whole(3), Maker("float8").sloped(1, 1, 3), TORQUE)
    agents = [folder / f"{name}.zip" for name in ALGORITHMS]
    for algorithm, path in zip(ALGORITHMS.values(), agents, strict=True):
        if algorithm is CompressedAgent:
            CompressedAgent(linear, "Pendulum-v1").save(path)
        else:
            algorithm(algorithm.policy_name, "Pendulum-v1", seed=0).learn(2000).save(path)

    wrapped = make_vec_env("Pendulum-v1", seed=0, wrapper_class=TimeFeatureWrapper)
    wrapper = {"sb3_contrib.common.wrappers.TimeFeatureWrapper": {"max_steps": 200}}
    config = {"normalize": "dict(norm_obs=True)", "frame_stack": 2, "env_wrapper": [wrapper]}
    stacked = make_model(PPO, VecFrameStack(VecNormalize(wrapped), 2), use_sde=True)
    elu = make_model(SAC, "Pendulum-v1", policy_kwargs={"activation_fn": torch.nn.ELU})
    quantiles = make_model(QRDQN, "CartPole-v1", policy_kwargs={"n_quantiles": 3})
    runs = [
        write_run(folder / "ppo", stacked, "Pendulum-v1", config, env_kwargs={"g": 9.0}),
        write_run(folder / "sac", elu, "Pendulum-v1"),
        write_run(folder / "qrdqn", quantiles, "CartPole-v1"),
    ]
    files = [(run, file) for run in runs for file in [*run.glob("*.zip")] * 3]
    files += [(runs[0], file) for file in sorted(runs[0].glob("*/*"))]
    return {
        use_policy: [(path, path) for path in policies],
        use_agent: [(path, path) for path in agents],
        use_teacher: files,
    }


def run_case(targets, seed):
    rng = random.Random(seed)
    reader = rng.choice(list(targets))
    path, file = rng.choice(targets[reader])
    original = file.read_bytes()
    file.write_bytes(damage(file.name, original, rng))
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        reader(path)
    except (Exception, OutOfTime) as error:
        # Running into the cap is a fault even where a reader reports it politely.
        if isinstance(error, FuzzyGymError) and "MemoryError" not in traceback.format_exc():
            return f"{reader.__name__} refused"
        print(f"seed {seed}, {file.name}:\n{traceback.format_exc(-3)}", file=sys.stderr)
        return "fault"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        file.write_bytes(original)
    return f"{reader.__name__} loaded"


def out_of_time(*_):
    raise OutOfTime


def main(first_seed, count):
    faulthandler.enable()
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPROF, out_of_time)
    with tempfile.TemporaryDirectory() as folder:
        targets = make_targets(Path(folder))
        for reader, pairs in targets.items():  # undamaged files load, and everything is compiled
            for path in dict(pairs):
                reader(path)
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        limit = pages * resource.getpagesize() + EXTRA_MEMORY
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        seeds = range(first_seed, first_seed + count)
        outcomes = Counter(run_case(targets, seed) for seed in seeds)
    print(json.dumps(outcomes, sort_keys=True))
    return int("fault" in outcomes)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
