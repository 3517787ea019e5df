"""Checking a teacher against Stable-Baselines3's own wrappers and `predict`."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack, VecNormalize

from fuzzy_gym.compression.teachers.base import Teacher
from fuzzy_gym.compression.teachers.normalization import Normalizer
from fuzzy_gym.compression.teachers.probing import made_up_features
from fuzzy_gym.runtime.spaces import Space
from fuzzy_gym.simulation.actors import ObservationBatch
from fuzzy_gym.simulation.spaces import to_gymnasium

_EPISODES, _STEPS = 8, 6
# Of the size of an action or a score. NumPy and PyTorch round float32 sums differently.
_TOLERANCE = 1e-3


def acts_as_predict(teacher: Teacher, predictor: Any, normalizer: Normalizer) -> bool:
    """Whether both act alike through the first steps of some made-up episodes.

    `predictor` sees them through real `VecNormalize` and `VecFrameStack` wrappers.
    """
    space, frames = teacher.observation_space, teacher.frames
    features = made_up_features(normalizer, _EPISODES * _STEPS).reshape(_EPISODES, _STEPS, -1)
    raw, seen = (
        DummyVecEnv([lambda own=own: _Replay(space, frames, own) for own in features])  # type: ignore[misc]
        for _ in range(2)
    )
    raw_env, seen_env = _wrapped(raw, Normalizer(space), frames), _wrapped(seen, normalizer, frames)
    memories, state = [teacher.begin(seed) for seed in range(_EPISODES)], None
    rng = np.random.default_rng(0)
    shown, observed = raw_env.reset(), seen_env.reset()
    for step in range(_STEPS):
        if step:
            idle = np.zeros(_EPISODES)
            shown, observed = raw_env.step(idle)[0], seen_env.step(idle)[0]
        keywords, masks = {}, None
        if teacher.uses_masks:
            masks = rng.random((_EPISODES, teacher._dimensions[-1].stop)) < 0.7
            masks[:, [own.start for own in teacher._dimensions]] = True
            keywords["action_masks"] = masks
        starts = np.full(_EPISODES, step == 0)
        expected, state = predictor.predict(observed, state, starts, deterministic=True, **keywords)
        parts = [shown[key] for key in space.keys] if isinstance(shown, dict) else [shown]
        flat = np.hstack([np.reshape(part, (_EPISODES, -1)) for part in parts], dtype=np.float64)
        rows = teacher.label(ObservationBatch((), flat, masks, memories))
        if not _agree(teacher, rows, np.reshape(expected, (_EPISODES, -1))):
            return False
    return True


def _agree(teacher: Teacher, rows: np.ndarray, actions: np.ndarray) -> bool:
    slack = _TOLERANCE * np.abs(rows[np.isfinite(rows)]).max(initial=1e-3)
    if teacher.action_space.kind == "box":
        return bool(np.abs(rows - actions).max() <= slack)
    chosen = np.where(teacher._one_hot(actions), rows, -np.inf)
    return all(
        np.all(chosen[:, own].max(1) >= rows[:, own].max(1) - slack) for own in teacher._dimensions
    )


def _wrapped(env: VecEnv, normalizer: Normalizer, frames: int) -> VecEnv:
    for own in normalizer.statistics:
        if not own.moments:
            continue
        key, (mean, _) = next(iter(own.moments.items()))
        if frames > 1 and mean.shape == normalizer.parts[key].shape:
            env, frames = VecFrameStack(env, frames), 1
        keys: Any = None if key is None else list(own.moments)
        env = wrapper = VecNormalize(
            env, training=False, clip_obs=own.clip, epsilon=own.epsilon, norm_obs_keys=keys
        )
        running: Any = wrapper.obs_rms
        for name, moments in own.moments.items():
            part = running if name is None else running[name]
            part.mean, part.var = moments
    return VecFrameStack(env, frames) if frames > 1 else env


class _Replay(gym.Env[Any, Any]):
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
        """Of an observation or of its space."""
        if self._frames == 1:
            return value
        if isinstance(value, dict | spaces.Dict):
            parts = [(key, self._newest(part)) for key, part in value.items()]
            return dict(parts) if isinstance(value, dict) else spaces.Dict(parts)
        if isinstance(value, spaces.Box):
            low, high = self._newest(value.low), self._newest(value.high)
            return spaces.Box(low, high, dtype=low.dtype.type)
        return np.split(value, self._frames, axis=-1)[-1]
