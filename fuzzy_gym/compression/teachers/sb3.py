"""A Stable-Baselines3 model, zip or RL Zoo run as a teacher.

Its layers are copied into NumPy and checked against its own `predict`. If the two differ, or a
subclass overrides how it acts, `predict` itself is called at each step.
"""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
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
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack, VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN, SACPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch import nn

from fuzzy_gym.compression.teachers import numpy_network as layers
from fuzzy_gym.compression.teachers.base import (
    LoadOptions,
    Provenance,
    TargetEnv,
    Teacher,
    TeacherSource,
    TrainingReturn,
)
from fuzzy_gym.compression.teachers.function import (
    PREDICT_KEYWORDS,
    FunctionTeacher,
    function_and_keywords,
)
from fuzzy_gym.compression.teachers.normalization import Normalizer, find_normalizer
from fuzzy_gym.compression.teachers.numpy_network import Affine, Chain, Layer, PolicyNetwork
from fuzzy_gym.compression.teachers.sb3_zip import Sb3Model, read_sb3_zip, refuse_images
from fuzzy_gym.compression.teachers.zoo import read_run
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.model_paths import SavedModel
from fuzzy_gym.runtime.spaces import Space
from fuzzy_gym.simulation.actors import ObservationBatch
from fuzzy_gym.simulation.environment.spaces import from_gymnasium, to_gymnasium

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
_CHECK_EPISODES, _CHECK_STEPS = 8, 6
# Relative to the size of an action or a score. NumPy and PyTorch round float32 sums differently.
_CHECK_TOLERANCE = 1e-3


class _Sb3Source(TeacherSource):
    """`predictor` has the `predict` to imitate. `statistics` is a VecEnv, a file or None."""

    accepted_options = ("vec_normalize",)

    def __init__(self, model: Sb3Model, predictor: Any, statistics: Any, file: Path | None) -> None:
        self.model, self.predictor, self.statistics, self.file = model, predictor, statistics, file
        policy = model.policy
        refuse_images(policy.observation_space)
        require(
            all(torch.isfinite(parameter).all() for parameter in policy.parameters()),
            "the teacher has NaN or infinite weights: its training diverged. "
            "Use an earlier checkpoint.",
        )
        self.spaces = from_gymnasium(policy.observation_space), from_gymnasium(policy.action_space)
        require(
            not any(space.low[space.discrete].any() for space in self.spaces),
            "Stable-Baselines3 ignores the `start` of a discrete space, so this teacher misreads "
            "its environment. Shift the space to start at 0 with a wrapper, and train again",
        )
        self.family, self.observation_size = model.family, self.spaces[0].size

    def build(self, env: TargetEnv, options: LoadOptions) -> Teacher:
        model, masked = self.model, isinstance(self.model.policy, MaskableActorCriticPolicy)
        require(
            env.has_masks or not masked,
            "a MaskablePPO teacher needs an environment with action_masks(), and this one has "
            "none. Wrap it as in training and pass it as `env` in Python",
        )
        env.require_spaces(*self.spaces)
        normalizer, notes = find_normalizer(
            env,
            options,
            recorded=self.statistics,
            beside=None if model.normalized is False else self.file,
            last_observation=model.last_observation,
        )
        require(
            normalizer or not model.normalized,
            "the teacher was trained on normalised observations and its statistics are missing. "
            "Give the RL Zoo run folder that holds its vecnormalize.pkl, or that file with "
            "--vec-normalize (`vec_normalize` in Python). If only rewards were normalised, pass "
            "--vec-normalize none",
        )
        fields = self.teacher_fields(env)
        fields.update(gamma=model.gamma, uses_masks=masked)
        if normalizer is None and model.normalized is None:
            fields["training_return"] = model.training_return
            notes.append(
                f"A saved {model.family} model cannot show whether it was trained under "
                "VecNormalize. Raw observations are assumed"
                + ("." if model.training_return else ": check the teacher's return.")
            )
        normalizer = normalizer or Normalizer(env.observation_space)
        if network := _copy_network(model.policy, self.predictor):
            teacher = layers.NetworkTeacher(
                network=network, normalizer=normalizer, notes=tuple(notes), **fields
            )
            if _matches_predict(teacher, self.predictor):
                return teacher
        notes.append("The teacher acts in its own way, so its predict is called at each step.")
        return FunctionTeacher(
            function=_NormalizedPredict(*function_and_keywords(self.predictor), normalizer),
            keywords=PREDICT_KEYWORDS | {"action_masks"} if masked else PREDICT_KEYWORDS,
            is_recurrent=isinstance(model.policy, RecurrentActorCriticPolicy),
            notes=tuple(notes),
            **fields,
        )


class Sb3ModelSource(_Sb3Source):
    """A live model, such as a `PPO`."""

    def __init__(self, agent: Any) -> None:
        family = type(agent).__name__.replace("QRDQN", "QR-DQN")
        # A loaded model has lost its VecNormalize, but an on-policy one still shows that it had it.
        normalized: bool | None = agent._last_original_obs is not None
        if hasattr(agent, "replay_buffer"):
            normalized = False if agent.replay_buffer and agent.replay_buffer.size() else None
        returns = TrainingReturn.of(info["r"] for info in agent.ep_info_buffer or ())
        model = Sb3Model(agent.policy, family, getattr(agent, "gamma", None), normalized, returns)
        super().__init__(model, agent, agent.env, None)
        weights = (tensor.cpu().numpy() for tensor in agent.policy.state_dict().values())
        self.provenance = Provenance.of_weights(family, weights)

    def training_env(self) -> Any:
        env = self.predictor.env
        return None if env is None or getattr(env.unwrapped, "closed", False) else env


class Sb3FileSource(_Sb3Source):
    """A zip, on its own or in an RL Zoo run folder."""

    def __init__(self, saved: SavedModel) -> None:
        self.run, model = read_run(saved), read_sb3_zip(saved.file)
        if self.run:
            normalized = model.normalized if self.run.normalized is None else self.run.normalized
            model = replace(model, normalized=bool(normalized))
        super().__init__(model, model.policy, saved.statistics, saved.file)
        self.provenance = Provenance.of_file(saved.file)

    def training_env(self) -> Any:
        return self.run and self.run.recipe()


@dataclass
class _NormalizedPredict:
    """A model's `predict`, which takes these `keywords`, as a function of raw observations."""

    predict: Callable[..., Any]
    keywords: frozenset[str]
    normalizer: Normalizer
    steps: int = 0

    def __call__(self, observation: Any, **offered: Any) -> Any:
        self.steps = 0 if offered["episode_start"][0] else self.steps + 1
        steps = np.array([self.steps]) if self.steps else None  # it may belong to no episode
        parts, columns = self.normalizer.parts, self.normalizer.columns
        raw = [np.ravel(observation if key is None else observation[key]) for key in parts]
        flat = self.normalizer(np.concatenate(raw)[None], steps)[0]
        shaped = {key: flat[columns[key]].reshape(part.shape) for key, part in parts.items()}
        keywords = {name: offered[name] for name in self.keywords.intersection(offered)}
        return self.predict(shaped.get(None, shaped), **keywords)


# Where each family of policies keeps its actor, its noise and its critics.


def _copy_network(policy: Any, predictor: Any) -> PolicyNetwork | None:
    """A snapshot that later training does not change, or None if code may act differently."""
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
    return not all(getattr(call, "__module__", "").startswith(LIBRARIES) for call in methods)


def _actor_critic(policy: Any) -> PolicyNetwork:
    extractor, hidden = policy.pi_features_extractor, policy.mlp_extractor
    if type(hidden) is MlpExtractor:
        hidden_layer = _to_layer(hidden.policy_net)
    else:
        hidden_layer = layers.TorchLayer(_frozen(hidden), "forward_actor")
    std = None
    if getattr(policy, "use_sde", False):
        std = _state_dependent_std(policy)
    elif isinstance(policy.action_space, spaces.Box):
        constant = _to_array(policy.log_std.exp())
        std = Affine(np.zeros((hidden.latent_dim_pi, len(constant)), np.float32), constant)
    acting = [extractor, getattr(hidden, "policy_net", hidden), policy.action_net]
    body, lstm = Chain([_to_layer(extractor), hidden_layer]), None
    if isinstance(policy, RecurrentActorCriticPolicy):
        acting.append(policy.lstm_actor)
        body, lstm = Chain([hidden_layer]), _lstm(_to_layer(extractor), policy.lstm_actor)
    return PolicyNetwork(
        lstm=lstm,
        body=body,
        head=_to_layer(policy.action_net),
        n_parameters=_count_parameters(*acting),
        meaning="logits" if std is None else "actions",
        std=std,
        squashed=policy.squash_output,
    )


def _lstm(extractor: Layer, lstm: nn.LSTM) -> layers.Lstm:
    gates = []
    for from_input, from_hidden, *biases in lstm.all_weights:
        weights = _to_array(torch.hstack([from_input, from_hidden]).T)
        gates.append(Affine(weights, sum(map(_to_array, biases), np.zeros(1, np.float32))))
    return layers.Lstm(extractor, gates, lstm.hidden_size)


def _q_network(network: Any, hidden: nn.Module, *last: Layer) -> PolicyNetwork:
    return PolicyNetwork(
        body=_to_layer(network.features_extractor),
        head=Chain([_to_layer(hidden), *last]),
        n_parameters=_count_parameters(network),
        meaning="values",
    )


def _soft_actor(policy: Any) -> PolicyNetwork:
    actor = policy.actor
    if actor.use_sde:
        std = _state_dependent_std(actor)
    else:
        std = Chain([_to_layer(actor.log_std), layers.Clamp(LOG_STD_MIN, LOG_STD_MAX), np.exp])
    return PolicyNetwork(
        body=Chain([_to_layer(actor.features_extractor), _to_layer(actor.latent_pi)]),
        head=_to_layer(actor.mu),
        n_parameters=_count_parameters(actor.features_extractor, actor.latent_pi, actor.mu),
        meaning="actions",
        std=std,
        squashed=True,
        critics=_critics(policy),
    )


def _deterministic(
    actor: Any, hidden: nn.Sequential, critics: layers.Critics | None
) -> PolicyNetwork:
    return PolicyNetwork(
        body=_to_layer(actor.features_extractor),
        head=_to_layer(hidden[:-1] if actor.squash_output else hidden),
        n_parameters=_count_parameters(actor),
        meaning="actions" if isinstance(actor.action_space, spaces.Box) else "scores",
        squashed=actor.squash_output,
        critics=critics,
    )


def _state_dependent_std(actor: Any) -> Layer:
    """gSDE: the variance is linear in the squares of the last hidden layer."""
    variances = _to_array(actor.action_dist.get_std(actor.log_std) ** 2)
    floor = np.full(1, actor.action_dist.epsilon, np.float32)
    return Chain([np.square, Affine(variances, floor), np.sqrt])


def _critics(policy: Any) -> layers.Critics:
    critic = policy.critic
    heads = [_to_layer(network) for network in critic.q_networks]
    return layers.Critics(
        _to_layer(critic.features_extractor), heads, isinstance(policy, TQCPolicy)
    )


def _to_layer(module: Any) -> Layer:
    """Only exact types are translated, because a subclass may compute anything."""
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
        return layers.Clamp(module.min_val, module.max_val)
    if kind in (FlattenExtractor, nn.Flatten):
        return layers.flatten
    if kind is CombinedExtractor:
        return layers.Concatenate({key: _to_layer(part) for key, part in module.extractors.items()})
    return layers.TorchLayer(_frozen(module))


def _frozen(module: nn.Module) -> nn.Module:
    return copy.deepcopy(module).cpu().eval()


def _to_array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy().astype(np.float32, order="C")


def _count_parameters(*modules: nn.Module) -> int:
    return sum(parameter.numel() for parameter in nn.ModuleList(modules).parameters())


# The check of the copy, against Stable-Baselines3's own wrappers and `predict`.


def _matches_predict(teacher: layers.NetworkTeacher, predictor: Any) -> bool:
    """Whether both act alike through the first steps of some synthetic episodes.

    `predictor` sees them through real `VecNormalize` and `VecFrameStack` wrappers.
    """
    space, frames, count = teacher.observation_space, teacher.frames, _CHECK_EPISODES
    episodes = np.split(teacher.normalizer.probe_features(count * _CHECK_STEPS), count)
    makers: list[Any] = [partial(_ReplayEnv, space, frames, episode) for episode in episodes]
    raw_env = _wrapped(DummyVecEnv(makers), Normalizer(space), frames)
    normalized_env = _wrapped(DummyVecEnv(makers), teacher.normalizer, frames)
    memories, state = [teacher.begin(seed) for seed in range(count)], None
    rng = np.random.default_rng(0)
    for step in range(_CHECK_STEPS):
        raw, inputs = (
            env.step(np.zeros(count))[0] if step else env.reset()
            for env in (raw_env, normalized_env)
        )
        keywords, masks = {}, None
        if teacher.uses_masks:
            masks = rng.random((count, teacher.score_slices[-1].stop)) < 0.7
            masks[:, [part.start for part in teacher.score_slices]] = True
            keywords["action_masks"] = masks
        starts = np.full(count, step == 0)
        expected, state = predictor.predict(inputs, state, starts, deterministic=True, **keywords)
        parts = [raw[key] for key in space.keys] if isinstance(raw, dict) else [raw]
        features = np.hstack([np.reshape(part, (count, -1)) for part in parts], dtype=np.float64)
        labels = teacher.label(ObservationBatch((), features, masks, memories))
        if not _labels_match(teacher, labels, np.reshape(expected, (count, -1))):
            return False
    return True


def _labels_match(teacher: Teacher, labels: np.ndarray, actions: np.ndarray) -> bool:
    slack = _CHECK_TOLERANCE * np.abs(labels[np.isfinite(labels)]).max(initial=1e-3)
    if teacher.action_space.kind == "box":
        return bool(np.abs(labels - actions).max() <= slack)
    chosen = np.where(teacher.one_hot(actions), labels, -np.inf)
    return all(
        np.all(chosen[:, part].max(1) >= labels[:, part].max(1) - slack)
        for part in teacher.score_slices
    )


def _wrapped(env: VecEnv, normalizer: Normalizer, frames: int) -> VecEnv:
    """`env` under the wrappers that `normalizer` stands for, in their order in training."""
    for entry in normalizer.statistics:
        if not entry.moments:
            continue
        key, (mean, _) = next(iter(entry.moments.items()))
        if frames > 1 and mean.shape == normalizer.parts[key].shape:
            env, frames = VecFrameStack(env, frames), 1
        keys: Any = None if key is None else list(entry.moments)
        env = wrapper = VecNormalize(
            env, training=False, clip_obs=entry.clip, epsilon=entry.epsilon, norm_obs_keys=keys
        )
        running: Any = wrapper.obs_rms
        for name, moments in entry.moments.items():
            part = running if name is None else running[name]
            part.mean, part.var = moments
    return VecFrameStack(env, frames) if frames > 1 else env


class _ReplayEnv(gym.Env[Any, Any]):
    """Shows the newest frame of each row of `features` in turn."""

    action_space = spaces.Discrete(1)

    def __init__(self, space: Space, frames: int, features: np.ndarray) -> None:
        self._rows, self._frames = map(space.unflatten, features), frames
        self.observation_space = self._newest(to_gymnasium(space))

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        return self._newest(next(self._rows)), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self._newest(next(self._rows)), 0.0, False, False, {}

    def _newest(self, value: Any) -> Any:
        """The newest frame of an observation, or the space of one frame."""
        if self._frames == 1:
            return value
        if isinstance(value, dict | spaces.Dict):
            parts = [(key, self._newest(part)) for key, part in value.items()]
            return dict(parts) if isinstance(value, dict) else spaces.Dict(parts)
        if isinstance(value, spaces.Box):
            low, high = self._newest(value.low), self._newest(value.high)
            return spaces.Box(low, high, dtype=low.dtype.type)
        return np.split(value, self._frames, axis=-1)[-1]
