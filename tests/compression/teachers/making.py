"""Small environments, models and files for the teachers' tests."""

import base64
import json
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
import yaml
from gymnasium import spaces
from sb3_contrib import ARS
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

BOX = spaces.Box(-200, 200, (3,))


class Noise(gym.Env):
    """Random observations from any space."""

    def __init__(self, observation_space=BOX, action_space=None):
        self.observation_space = observation_space
        self.action_space = action_space or spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


class Touches:
    """Unpickling this creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def make_model(algorithm, env, policy="MlpPolicy", policy_kwargs=None, **settings):
    """Untrained, with weights large enough that the action depends on the observation."""
    if issubclass(algorithm, OffPolicyAlgorithm):
        settings["buffer_size"] = 50
    if algorithm is ARS:
        settings["zero_policy"] = False
    layers = {} if policy == "LinearPolicy" else {"net_arch": [8, 8]}
    model = algorithm(policy, env, policy_kwargs=layers | (policy_kwargs or {}), seed=0, **settings)
    with torch.no_grad():
        for parameter in model.policy.parameters():
            parameter.normal_(0, 0.5 if parameter.ndim > 1 else 0.05)
    return model


def observations(space, count=64):
    space.seed(0)
    samples = [space.sample() for _ in range(count)]
    if isinstance(space, spaces.Dict):
        return {key: np.array([sample[key] for sample in samples]) for key in space}
    return np.array(samples)


def serialized(value):
    content = value if isinstance(value, bytes) else pickle.dumps(value)
    return {":serialized:": base64.b64encode(content).decode()}


def read_members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_members(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def edit_data(path, **entries):
    members = read_members(path)
    write_members(path, members | {"data": json.dumps(json.loads(members["data"]) | entries)})


def write_run(folder, model, env_id, config=None, **arguments):
    """A run folder as the zoo writes it."""
    settings = folder / env_id
    settings.mkdir(parents=True)
    model.save(folder / f"{env_id}.zip")
    arguments = OrderedDict({"env": env_id, "env_kwargs": None} | arguments)
    (settings / "args.yml").write_text(yaml.dump(arguments))
    config = OrderedDict({"policy": "MlpPolicy"} | (config or {}))
    (settings / "config.yml").write_text(yaml.dump(config))
    if model.get_vec_normalize_env():
        model.get_vec_normalize_env().save(settings / "vecnormalize.pkl")
    return folder
