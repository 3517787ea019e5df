"""A neural teacher: from raw features, through its layers, to actions, chances and values."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, Literal

import numpy as np
from scipy.special import ndtr, softmax

from fuzzy_gym.compression.teachers.base import Memory, Teacher, advance
from fuzzy_gym.compression.teachers.layers import Layer, Lstm
from fuzzy_gym.compression.teachers.normalization import Normalizer
from fuzzy_gym.runtime.spaces import Space
from fuzzy_gym.simulation.actors import ObservationBatch

# Bounds the memory that hidden layers take when a whole table is asked for at once.
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Preprocessor:
    """Raw features to a network's input: normalised, and discrete values one-hot."""

    normalizer: Normalizer

    def __call__(self, features: np.ndarray, steps: np.ndarray | None = None) -> Any:
        return _encoded(self.normalizer.space, self.normalizer(features, steps))


def _encoded(space: Space, features: np.ndarray) -> Any:
    if space.parts:
        pieces = np.split(features, np.cumsum([part.size for part in space.parts])[:-1], axis=1)
        return dict(zip(space.keys, map(_encoded, space.parts, pieces), strict=True))
    if space.kind in ("discrete", "multi_discrete"):
        states = np.rint(features).clip(space.low, space.high)
        flags = [states[:, [i]] == np.arange(top + 1) for i, top in enumerate(space.high)]
        return np.hstack(flags).astype(np.float32)
    return np.asarray(features, np.float32).reshape(-1, *space.shape)


@dataclass(frozen=True)
class Critics:
    """An ensemble over (features, action in [-1, 1]). TQC's members each give many quantiles."""

    body: Layer
    members: Sequence[Layer]
    quantiles: bool

    def __call__(self, inputs: Any, actions: np.ndarray) -> np.ndarray:
        states = self.body(inputs)
        pairs = np.hstack([states.repeat(len(actions), axis=0), np.tile(actions, (len(states), 1))])
        values = np.hstack([member(pairs) for member in self.members])
        agreed = values.mean(axis=1) if self.quantiles else values.min(axis=1)
        return agreed.reshape(len(states), len(actions))


@dataclass(frozen=True)
class Networks:
    """`output(body(x))` has the given `meaning`; "scores" rank actions and say nothing more.

    Actions are a Gaussian's mean, with `deviation(body(x))` where the actor is stochastic. They
    are `squashed` into their bounds by tanh, or else clipped. `memory` comes before `body`.
    """

    body: Layer
    output: Layer
    n_parameters: int
    meaning: Literal["logits", "values", "scores", "actions"]
    deviation: Layer | None = None
    squashed: bool = False
    critics: Critics | None = None
    memory: Lstm | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class NetworkTeacher(Teacher):
    networks: Networks
    preprocess: Preprocessor

    @property
    def n_parameters(self) -> int:
        return self.networks.n_parameters

    @property
    def has_memory(self) -> bool:
        return self.networks.memory is not None

    def begin(self, seed: int) -> Memory:
        memory = self.networks.memory
        return Memory(state=memory and memory.blank())

    def _rows(self, batch: ObservationBatch) -> np.ndarray:
        outputs, space = self._outputs(batch), self.action_space
        if space.kind == "multi_binary" and outputs.shape[1] == space.size:  # the logits of 1
            return np.stack([np.zeros_like(outputs), outputs], axis=-1).reshape(len(outputs), -1)
        if space.kind == "box" and self.networks.squashed:
            low, high = self._bounds
            return low + 0.5 * (np.tanh(outputs) + 1.0) * (high - low)
        return outputs

    def actor_probabilities(
        self, features: np.ndarray, edges: np.ndarray | None = None
    ) -> np.ndarray:
        networks = self.networks
        if networks.meaning == "logits":
            return softmax(self.scores(features).astype(np.float64), axis=1)
        if networks.deviation is None:
            return super().actor_probabilities(features, edges)
        features = self._glance(features).features
        thresholds = self._before_bounding(self._inner_edges(edges))
        joint = []
        for batch in _batches(features, _ROWS_AT_ONCE):
            hidden = networks.body(self.preprocess(batch))
            mean, deviation = networks.output(hidden), networks.deviation(hidden)
            below = ndtr((thresholds - mean[..., None]) / deviation[..., None])
            joint.append(reduce(_outer, np.diff(below, prepend=0, append=1).swapaxes(0, 1)))
        return np.concatenate(joint)

    def critic_values(self, features: np.ndarray, actions: np.ndarray | None = None) -> np.ndarray:
        critics = self.networks.critics
        if self.networks.meaning == "values":
            return self.scores(features)
        if critics is None:
            return super().critic_values(features, actions)
        scaled = self._to_unit(self._flat_actions(actions)).astype(np.float32)
        batches = _batches(features, max(1, _ROWS_AT_ONCE // len(scaled)))
        return np.concatenate([critics(self.preprocess(batch), scaled) for batch in batches])

    @cached_property
    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        space = self.action_space
        return space.low.astype(space.dtype), space.high.astype(space.dtype)

    def _outputs(self, batch: ObservationBatch) -> np.ndarray:
        networks, steps = self.networks, advance(batch.memories)
        if steps is None and len(batch.features) > _ROWS_AT_ONCE:
            batches = _batches(batch.features, _ROWS_AT_ONCE)
            return np.concatenate([self._outputs(self._glance(own)) for own in batches])
        inputs = self.preprocess(batch.features, steps)
        if networks.memory:
            states = np.stack([own.state for own in batch.memories])
            inputs = networks.memory(inputs, states)
            for own, state in zip(batch.memories, states, strict=True):
                own.state = state
        return networks.output(networks.body(inputs))

    def _to_unit(self, actions: np.ndarray) -> np.ndarray:
        low, high = self.action_space.low, self.action_space.high
        return 2 * (actions - low) / np.where(high > low, high - low, 1) - 1

    def _before_bounding(self, edges: np.ndarray) -> np.ndarray:
        """The Gaussian's values that squashing or clipping takes to these edges."""
        if self.networks.squashed:
            with np.errstate(divide="ignore"):
                return np.arctanh(self._to_unit(edges.T).T.clip(-1, 1))
        low, high = self.action_space.low[:, None], self.action_space.high[:, None]
        return np.where(edges <= low, -np.inf, np.where(edges > high, np.inf, edges))


def _batches(features: np.ndarray, size: int) -> list[np.ndarray]:
    return np.split(features, range(size, len(features), size))


def _outer(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("ni,nj->nij", left, right).reshape(len(left), left.shape[1] * right.shape[1])
