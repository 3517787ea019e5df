"""Where each family of Stable-Baselines3 policies keeps its actor, its noise and its critics."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib.ars.policies import ARSPolicy
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.crossq.policies import CrossQPolicy
from sb3_contrib.qrdqn.policies import QRDQNPolicy
from sb3_contrib.tqc.policies import TQCPolicy
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN, SACPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch import nn

from fuzzy_gym.compression.teachers import layers
from fuzzy_gym.compression.teachers.layers import Affine, Chain, Clamp, Layer
from fuzzy_gym.compression.teachers.networks import Critics, Networks
from fuzzy_gym.runtime.errors import FuzzyGymError

LIBRARIES = ("stable_baselines3.", "sb3_contrib.", "torch.")
ACTING_METHODS = (
    "predict",
    "_predict",
    "get_distribution",
    "_get_action_dist_from_latent",
    "get_action_dist_params",
    "extract_features",
    "_process_sequence",
    "obs_to_tensor",
    "unscale_action",
)


def is_maskable(policy: Any) -> bool:
    return isinstance(policy, MaskableActorCriticPolicy)


def is_recurrent(policy: Any) -> bool:
    return isinstance(policy, RecurrentActorCriticPolicy)


def refuse_images(space: spaces.Space) -> None:
    parts = space.spaces.values() if isinstance(space, spaces.Dict) else [space]
    if any(is_image_space(part) for part in parts):
        raise FuzzyGymError(
            "the teacher takes images, and a small policy needs a few meaningful features. "
            "Train a teacher on the environment's state vector and compress that."
        )


def require_usable(policy: Any) -> None:
    refuse_images(policy.observation_space)
    if not all(torch.isfinite(parameter).all() for parameter in policy.parameters()):
        raise FuzzyGymError(
            "the teacher has NaN or infinite weights: its training diverged. "
            "Use an earlier checkpoint."
        )


def extract_networks(policy: Any, predictor: Any) -> Networks | None:
    """A snapshot, which later training does not change. None if the layers may not tell all."""
    actors = [getattr(policy, name, None) for name in ("actor", "q_net", "quantile_net")]
    actors += [policy] * isinstance(policy, ARSPolicy)
    if any(_overrides(owner, ACTING_METHODS) for owner in (policy, predictor, *actors)) or any(
        _overrides(actor, ["forward"]) for actor in actors
    ):
        return None
    if isinstance(policy, ActorCriticPolicy | MaskableActorCriticPolicy):
        return _actor_critic(policy)
    if isinstance(policy, DQNPolicy):
        return _q_network(policy.q_net, policy.q_net.q_net)
    if isinstance(policy, QRDQNPolicy):
        network = policy.quantile_net
        return _q_network(network, network.quantile_net, layers.MeanOfQuantiles(policy.n_quantiles))
    if isinstance(policy, SACPolicy | TQCPolicy | CrossQPolicy):
        return _soft_actor(policy)
    if isinstance(policy, TD3Policy):
        return _deterministic(policy.actor, policy.actor.mu, _critics(policy))
    if isinstance(policy, ARSPolicy):
        return _deterministic(policy, policy.action_net, None)
    return None


def _overrides(owner: Any, names: Iterable[str]) -> bool:
    methods = [getattr(owner, name) for name in names if hasattr(owner, name)]
    return not all(getattr(own, "__module__", "").startswith(LIBRARIES) for own in methods)


def _actor_critic(policy: Any) -> Networks:
    extractor, hidden = policy.pi_features_extractor, policy.mlp_extractor
    if type(hidden) is MlpExtractor:
        hidden_layer = _to_layer(hidden.policy_net)
    else:
        hidden_layer = layers.TorchLayer(_frozen(hidden), "forward_actor")
    deviation = None
    if getattr(policy, "use_sde", False):
        deviation = _state_dependent_deviation(policy)
    elif isinstance(policy.action_space, spaces.Box):
        constant = _to_array(policy.log_std.exp())
        deviation = Affine(np.zeros((hidden.latent_dim_pi, len(constant)), np.float32), constant)
    acting = [extractor, getattr(hidden, "policy_net", hidden), policy.action_net]
    body, memory = Chain([_to_layer(extractor), hidden_layer]), None
    if is_recurrent(policy):
        acting.append(policy.lstm_actor)
        body, memory = Chain([hidden_layer]), _lstm(_to_layer(extractor), policy.lstm_actor)
    return Networks(
        memory=memory,
        body=body,
        output=_to_layer(policy.action_net),
        n_parameters=_count(*acting),
        meaning="logits" if deviation is None else "actions",
        deviation=deviation,
        squashed=policy.squash_output,
    )


def _lstm(extractor: Layer, lstm: nn.LSTM) -> layers.Lstm:
    gates = []
    for from_input, from_hidden, *biases in lstm.all_weights:
        weights = _to_array(torch.hstack([from_input, from_hidden]).T)
        gates.append(Affine(weights, sum(map(_to_array, biases), np.zeros(1, np.float32))))
    return layers.Lstm(extractor, gates, lstm.hidden_size)


def _q_network(network: Any, hidden: nn.Module, *last: Layer) -> Networks:
    return Networks(
        body=_to_layer(network.features_extractor),
        output=Chain([_to_layer(hidden), *last]),
        n_parameters=_count(network),
        meaning="values",
    )


def _soft_actor(policy: Any) -> Networks:
    actor = policy.actor
    if actor.use_sde:
        deviation = _state_dependent_deviation(actor)
    else:
        deviation = Chain([_to_layer(actor.log_std), Clamp(LOG_STD_MIN, LOG_STD_MAX), np.exp])
    return Networks(
        body=Chain([_to_layer(actor.features_extractor), _to_layer(actor.latent_pi)]),
        output=_to_layer(actor.mu),
        n_parameters=_count(actor.features_extractor, actor.latent_pi, actor.mu),
        meaning="actions",
        deviation=deviation,
        squashed=True,
        critics=_critics(policy),
    )


def _deterministic(actor: Any, hidden: nn.Sequential, critics: Critics | None) -> Networks:
    return Networks(
        body=_to_layer(actor.features_extractor),
        output=_to_layer(hidden[:-1] if actor.squash_output else hidden),
        n_parameters=_count(actor),
        meaning="actions" if isinstance(actor.action_space, spaces.Box) else "scores",
        squashed=actor.squash_output,
        critics=critics,
    )


def _state_dependent_deviation(actor: Any) -> Layer:
    """gSDE: the variance is linear in the squares of the last hidden layer."""
    variances = _to_array(actor.action_dist.get_std(actor.log_std) ** 2)
    floor = np.full(1, actor.action_dist.epsilon, np.float32)
    return Chain([np.square, Affine(variances, floor), np.sqrt])


def _critics(policy: Any) -> Critics:
    critic = policy.critic
    heads = [_to_layer(network) for network in critic.q_networks]
    return Critics(_to_layer(critic.features_extractor), heads, isinstance(policy, TQCPolicy))


def _to_layer(module: Any) -> Layer:
    """Exact types only: a subclass may compute anything."""
    kind = type(module)
    if kind is nn.Sequential:
        return Chain([_to_layer(part) for part in module])
    if kind is nn.Linear:
        bias = np.zeros(1, np.float32) if module.bias is None else _to_array(module.bias)
        return Affine(_to_array(module.weight.T), bias)
    if kind is nn.Tanh:
        return np.tanh
    if kind is nn.ReLU:
        return layers.relu
    if kind is nn.Hardtanh:
        return Clamp(module.min_val, module.max_val)
    if kind in (FlattenExtractor, nn.Flatten):
        return layers.flatten
    if kind is CombinedExtractor:
        return layers.Concatenate({key: _to_layer(part) for key, part in module.extractors.items()})
    return layers.TorchLayer(_frozen(module))


def _frozen(module: nn.Module) -> nn.Module:
    return copy.deepcopy(module).cpu().eval()


def _to_array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy().astype(np.float32, order="C")


def _count(*modules: nn.Module) -> int:
    return sum(parameter.numel() for parameter in nn.ModuleList(modules).parameters())
