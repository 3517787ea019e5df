"""A fresh environment that holds this package and NumPy, and nothing else, runs saved policies."""

import json
import subprocess
import sysconfig
import venv
from pathlib import Path

import numpy as np

import fuzzy_gym
from fuzzy_gym.runtime.archive import write_archive
from tests.export.policies import make_integer

PROGRAM = """
import importlib.util, json
import fuzzy_gym
assert not any(map(importlib.util.find_spec, ["gymnasium", "torch", "scipy", "yaml", "jinja2"]))
policies = [fuzzy_gym.load_policy(name) for name in ("afcdrl/CartPole-v1", "small")]
actions = [p.predict([0.1] * p.observation_space.size, episode_start=True)[0] for p in policies]
print(json.dumps([action.tolist() for action in actions]))
"""


def test_policies_load_and_act(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    paths = sysconfig.get_paths("venv", {"base": tmp_path / "bare"})
    for package in (Path(fuzzy_gym.__file__).parent, *Path(np.__file__).parents[1].glob("numpy*")):
        (Path(paths["purelib"]) / package.name).symlink_to(package)
    small = make_integer("network with memory")
    write_archive(tmp_path / "small" / "policy.zip", {"policy": small.to_tree()})
    command = [Path(paths["scripts"]) / "python", "-I", "-c", PROGRAM]
    assert json.loads(subprocess.check_output(command, cwd=tmp_path)) == [
        fuzzy_gym.load_policy("afcdrl/CartPole-v1").predict([0.1] * 4)[0].tolist(),
        small.predict([0.1] * 3, episode_start=True)[0].tolist(),
    ]
