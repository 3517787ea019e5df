"""An environment as a stack of wrappers around a base environment."""

from typing import Any

import gymnasium as gym

Env = gym.Env[Any, Any]

# Gymnasium's `TimeLimit` keeps its limit here, as do environments that count their own steps.
LIMIT_ATTRIBUTE = "_max_episode_steps"


def layers_of(env: Env) -> list[Any]:
    """The base environment and its wrappers, from the inside out."""
    return [*layers_of(env.env), env] if isinstance(env, gym.Wrapper) else [env]


def limiting_layers(env: Env) -> list[Any]:
    """The layers that declare a time limit."""
    return [layer for layer in layers_of(env) if getattr(layer, LIMIT_ATTRIBUTE, None) is not None]


def time_limit(env: Env) -> int | None:
    """The number of steps after which an episode is truncated, or None if no limit is declared.

    `env.spec` is not consulted: it misses a limit that was added or changed after `gym.make`.
    """
    return min((getattr(layer, LIMIT_ATTRIBUTE) for layer in limiting_layers(env)), default=None)
