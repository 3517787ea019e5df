"""A teacher's layers as NumPy functions.

Rollouts ask for a few actions at a time, where PyTorch's overhead is most of the cost, and a
worker that unpickles these need not import PyTorch at all.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

Layer = Callable[[Any], np.ndarray]


@dataclass(frozen=True)
class Chain:
    layers: Sequence[Layer]

    def __call__(self, inputs: Any) -> np.ndarray:
        for layer in self.layers:
            inputs = layer(inputs)
        return inputs


@dataclass(frozen=True)
class Affine:
    weights: np.ndarray  # (inputs, outputs)
    bias: np.ndarray

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        outputs = inputs @ self.weights
        outputs += self.bias
        return outputs


@dataclass(frozen=True)
class Clamp:
    low: float
    high: float

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(inputs, self.low), self.high)


@dataclass(frozen=True)
class Concatenate:
    """Runs one layer on each part of a Dict observation and joins the results."""

    parts: dict[str, Layer]

    def __call__(self, inputs: dict[str, np.ndarray]) -> np.ndarray:
        return np.hstack([layer(inputs[key]) for key, layer in self.parts.items()])


@dataclass(frozen=True)
class MeanOfQuantiles:
    n_quantiles: int

    def __call__(self, quantiles: np.ndarray) -> np.ndarray:
        per_quantile = quantiles.shape[1] // self.n_quantiles
        return quantiles.reshape(-1, self.n_quantiles, per_quantile).mean(axis=1)


@dataclass(frozen=True)
class Lstm:
    """`before`, then stacked LSTM cells. Each cell's `gates` take its input and last output."""

    before: Layer
    gates: Sequence[Affine]
    width: int

    def blank(self) -> np.ndarray:
        """One episode's state at its start: each cell's output and contents."""
        return np.zeros((len(self.gates), 2, self.width), np.float32)

    def __call__(self, inputs: Any, states: np.ndarray) -> np.ndarray:
        """Advances `states` (n, cells, 2, width) in place."""
        values = self.before(inputs)
        for gates, state in zip(self.gates, states.transpose(1, 2, 0, 3), strict=True):
            admit, keep, news, emit = np.split(gates(np.hstack([values, state[0]])), 4, axis=1)
            state[1] = expit(keep) * state[1] + expit(admit) * np.tanh(news)
            state[0] = values = expit(emit) * np.tanh(state[1])
        return values


@dataclass(frozen=True)
class TorchLayer:
    """Any other module, run by PyTorch."""

    module: Any
    method: str = "__call__"

    def __call__(self, inputs: np.ndarray | dict[str, np.ndarray]) -> np.ndarray:
        import torch

        tensors: Any
        if isinstance(inputs, dict):
            tensors = {key: torch.tensor(part) for key, part in inputs.items()}
        else:
            tensors = torch.tensor(inputs)
        with torch.no_grad():
            return getattr(self.module, self.method)(tensors).numpy()


def relu(inputs: np.ndarray) -> np.ndarray:
    return np.maximum(inputs, 0)


def flatten(inputs: np.ndarray) -> np.ndarray:
    return inputs if inputs.ndim == 2 else inputs.reshape(-1, math.prod(inputs.shape[1:]))
