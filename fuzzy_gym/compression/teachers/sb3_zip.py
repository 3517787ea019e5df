"""Rebuilding the policy network in a Stable-Baselines3 zip without running anything in it.

SB3's own `load` unpickles schedules, buffers and classes. Only the spaces, the policy's class and
its arguments decide how it acts, so only those are decoded, as inert records.
"""

import base64
import inspect
import io
import json
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from fuzzy_gym.compression.teachers.base import TrainingReturn
from fuzzy_gym.compression.teachers.safe_reading import (
    MAX_WEIGHT_BYTES,
    PickleRecord,
    class_name,
    read_pickle,
    reading,
    to_array,
    to_flat,
    to_plain,
    to_space,
)
from fuzzy_gym.runtime.errors import FuzzyGymError

MAX_ZIP_BYTES = 1 << 30
POLICY_MODULES = {
    "stable_baselines3.common.policies": "A2C",
    "stable_baselines3.dqn.policies": "DQN",
    "stable_baselines3.sac.policies": "SAC",
    "stable_baselines3.td3.policies": "TD3",
    "sb3_contrib.ars.policies": "ARS",
    "sb3_contrib.common.maskable.policies": "MaskablePPO",
    "sb3_contrib.common.recurrent.policies": "RecurrentPPO",
    "sb3_contrib.crossq.policies": "CrossQ",
    "sb3_contrib.qrdqn.policies": "QR-DQN",
    "sb3_contrib.tqc.policies": "TQC",
}
LAYER_MODULES = ("torch.nn.modules.activation", "stable_baselines3.common.torch_layers")
TRAINING_ARGUMENTS = ("device", "optimizer_class", "optimizer_kwargs", "ortho_init")
LOAD_IT_YOURSELF = (
    "If you trust the file, load it with Stable-Baselines3 and pass the model to "
    "fuzzy_gym.compress in Python."
)


@dataclass(frozen=True)
class Sb3Model:
    """A policy network, and what its model records of its training.

    Attributes:
        normalized: Whether it was trained under `VecNormalize`. None if that cannot be told, as
            for every saved off-policy algorithm.
        last_observation: The last raw observation of training, flat.
    """

    policy: BasePolicy
    family: str
    gamma: float | None
    normalized: bool | None
    training_return: TrainingReturn | None
    last_observation: np.ndarray | None = None


def read_sb3_zip(path: Path) -> Sb3Model:
    with reading(path, "a Stable-Baselines3 agent", max_bytes=MAX_ZIP_BYTES):
        data = json.loads(_member(path, "data"))
        policy_class = _known_class(
            _decode(data["policy_class"]), POLICY_MODULES, BasePolicy, "policy class"
        )
        observation_space = to_space(_decode(data["observation_space"]))
        refuse_images(observation_space)
        arguments = _policy_kwargs(policy_class, data)
        content = _member(path, "policy.pth")
        weights = _read_weights(content)
        _unshare_layers(weights, arguments)
        _number_linear_layer(policy_class, weights)
        policy = _construct_policy(
            policy_class,
            observation_space,
            to_space(_decode(data["action_space"])),
            arguments,
            max_parameters=len(content) // 2,
        )
        policy.load_state_dict(weights)
        off_policy = "buffer_size" in data
        normalized = None if off_policy else data.get("_last_original_obs") is not None
        gamma = float(to_array(_decode(data["gamma"]))) if "gamma" in data else None
        returns = _optional_entry(data, "ep_info_buffer", _training_return)
        observation = _optional_entry(data, "_last_original_obs", to_flat)
        family = _family(policy_class, data)
        return Sb3Model(policy, family, gamma, normalized, returns, observation)


def refuse_images(space: spaces.Space) -> None:
    parts = space.spaces.values() if isinstance(space, spaces.Dict) else [space]
    if any(is_image_space(part) for part in parts):
        raise FuzzyGymError(
            "the teacher takes images, and a small policy needs a few meaningful features. "
            "Train a teacher on the environment's state vector and compress that."
        )


def _optional_entry(data: dict[str, Any], key: str, read: Callable[[Any], Any]) -> Any:
    try:
        return read(_decode(data[key]))
    except Exception:  # it does not decide how the teacher acts, so damage is ignored
        return None


def _training_return(episodes: Any) -> TrainingReturn | None:
    return TrainingReturn.of(float(to_array(episode["r"])) for episode in episodes)


def _member(path: Path, name: str) -> bytes:
    with zipfile.ZipFile(path) as archive:
        size = archive.getinfo(name).file_size
        if size > MAX_WEIGHT_BYTES:
            raise FuzzyGymError(
                f"{name} in {path} unpacks to {size:,} bytes; the limit is {MAX_WEIGHT_BYTES:,}. "
                + LOAD_IT_YOURSELF
            )
        with archive.open(name) as member:
            return member.read(size)


def _read_weights(content: bytes) -> dict[str, torch.Tensor]:
    with warnings.catch_warnings(action="ignore"):
        try:
            return dict(torch.load(io.BytesIO(content), map_location="cpu", weights_only=True))
        except Exception as error:
            # PyTorch's own message advises turning the protection off.
            raise ValueError("policy.pth is damaged or holds more than tensors") from error


def _decode(entry: Any) -> Any:
    if isinstance(entry, dict) and ":serialized:" in entry:
        return read_pickle(base64.b64decode(entry[":serialized:"]))
    return entry


def _known_class(pickled: Any, modules: Any, base: type, role: str) -> type:
    name = class_name(pickled)
    if name is not None and pickled.module in modules:
        found = getattr(import_module(pickled.module), pickled.name, None)
        if isinstance(found, type) and issubclass(found, base):
            return found
    raise FuzzyGymError(
        f"the teacher's {role} is {name or 'a class defined in its training script'}, which is not "
        f"part of Stable-Baselines3, and loading it would run code. {LOAD_IT_YOURSELF}"
    )


def _family(policy_class: type, data: dict[str, Any]) -> str:
    """Algorithms that share a policy class differ in the settings that they save."""
    family = POLICY_MODULES[policy_class.__module__]
    if family == "A2C":
        return "TRPO" if "cg_max_steps" in data else "PPO" if "clip_range" in data else "A2C"
    if family == "TD3" and data.get("policy_delay") == 1 and not data.get("target_noise_clip"):
        return "DDPG"
    return family


def _policy_kwargs(policy_class: type, data: dict[str, Any]) -> dict[str, Any]:
    arguments = to_plain(_decode(data.get("policy_kwargs") or {}))
    for name in TRAINING_ARGUMENTS:
        arguments.pop(name, None)
    for name, value in arguments.items():
        if isinstance(value, PickleRecord | type):
            arguments[name] = _known_class(value, LAYER_MODULES, nn.Module, name)
    accepted = inspect.signature(policy_class).parameters
    inference_only = {
        "lr_schedule": lambda progress: 0.0,
        "ortho_init": False,
        # Making a real optimiser imports PyTorch's compiler, which takes seconds.
        "optimizer_class": lambda *args, **kwargs: None,
    }
    arguments |= {name: value for name, value in inference_only.items() if name in accepted}
    if "use_sde" in accepted:
        arguments.setdefault("use_sde", bool(data.get("use_sde")))
    return arguments


def _unshare_layers(weights: dict[str, torch.Tensor], arguments: dict[str, Any]) -> None:
    """Give the actor and the critic copies of the layers that they shared before SB3 1.8."""
    architecture = arguments.get("net_arch")
    if not isinstance(architecture, list) or "action_net.weight" not in weights:
        return
    shared = [width for width in architecture if not isinstance(width, dict)]
    separate = next((part for part in architecture if isinstance(part, dict)), {})
    arguments["net_arch"] = {role: shared + separate.get(role, []) for role in ("pi", "vf")}
    if "mlp_extractor.shared_net.0.weight" not in weights:
        return
    layers = {key: weights.pop(key) for key in list(weights) if key.startswith("mlp_extractor.")}
    for key, tensor in layers.items():
        _, network, index, kind = key.split(".")
        if network == "shared_net":
            for copy in ("policy_net", "value_net"):
                weights[f"mlp_extractor.{copy}.{index}.{kind}"] = tensor
        else:
            weights[f"mlp_extractor.{network}.{int(index) + 2 * len(shared)}.{kind}"] = tensor


def _number_linear_layer(policy_class: type, weights: dict[str, torch.Tensor]) -> None:
    """Rename the weights of an older ARS linear policy, which was not yet a `Sequential`."""
    if POLICY_MODULES[policy_class.__module__] == "ARS":
        for key in {"action_net.weight", "action_net.bias"} & set(weights):
            weights[key.replace(".", ".0.")] = weights.pop(key)


def _construct_policy(
    policy_class: type,
    observation_space: spaces.Space,
    action_space: spaces.Space,
    arguments: dict[str, Any],
    max_parameters: int,
) -> BasePolicy:
    """Construct the policy, but stop once it has more parameters than the file could hold."""
    remaining = max_parameters

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal remaining
        remaining -= max(parameter.numel(), 1)
        if remaining < 0:
            raise ValueError("its settings describe a larger network than its weights")

    with (
        torch.random.fork_rng(devices=[]),
        nn.modules.module.register_module_parameter_registration_hook(count),
    ):
        return policy_class(observation_space, action_space, **arguments)
