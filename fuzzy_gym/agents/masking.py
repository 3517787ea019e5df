"""Action masks for callers of `predict` that know nothing of them.

A forbidden action is never tried, so its value means nothing and may well be the highest.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback, EventCallback

from fuzzy_gym.runtime.spaces import Space


def flat_masks(masks: ArrayLike, batch: tuple[int, ...], actions: Space) -> np.ndarray:
    """Masks (*batch, flags), or (flags,) for all. As for MaskablePPO, only their order counts."""
    flags = np.asarray(masks, dtype=bool)
    width = int(np.sum(actions.high - actions.low + 1)) if actions.kind != "box" else None
    if width and flags.size == math.prod(batch) * width:
        return flags.reshape(*batch, width)
    return flags.ravel() if flags.size == width else flags


def mask_evaluations(callback: BaseCallback | None) -> None:
    """Make each `EvalCallback` in a tree of callbacks obey its environment's masks."""
    if isinstance(callback, EvalCallback) and is_masking_supported(callback.eval_env):
        callback.model = _MaskedAgent(callback.model, callback.eval_env)  # type: ignore[assignment]
    elif isinstance(callback, EventCallback):
        mask_evaluations(callback.callback)
    for child in getattr(callback, "callbacks", ()):
        mask_evaluations(child)


class _MaskedAgent:
    def __init__(self, agent: Any, env: Any) -> None:
        self._agent, self._env = agent, env

    def __getattr__(self, name: str) -> Any:
        return getattr(self._agent, name)

    def predict(self, observation: Any, **options: Any) -> Any:
        options["action_masks"] = get_action_masks(self._env).reshape(self._env.num_envs, -1)
        return self._agent.predict(observation, **options)
