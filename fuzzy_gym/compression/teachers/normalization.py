"""`VecNormalize`'s observation statistics: where a teacher's are, and applying them frozen."""

import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fuzzy_gym.compression.teachers.damage import reading
from fuzzy_gym.compression.teachers.found import Setting
from fuzzy_gym.compression.teachers.pickles import read_pickle, to_array, to_flat
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.spaces import Space

MAX_STATISTICS_BYTES = 64 << 20
Moments = tuple[np.ndarray, np.ndarray]
_ANOTHER_TEACHERS = "Give the statistics saved with this teacher."


@dataclass(frozen=True)
class Statistics:
    """Mean and variance by key of a Dict observation, or under None for a plain one.

    `moments` is empty where only rewards were normalised. `last_seen` is the flat raw observation
    at the time of saving, which a model that was saved at the same time has too.
    """

    moments: dict[str | None, Moments]
    clip: float
    epsilon: float
    last_seen: np.ndarray | None = None

    def __post_init__(self) -> None:
        for mean, variance in self.moments.values():
            valid = np.isfinite(mean).all() and np.isfinite(variance).all() and self.clip > 0
            if not (valid and mean.shape == variance.shape and (variance + self.epsilon > 0).all()):
                raise FuzzyGymError(
                    "the VecNormalize statistics are damaged: they need finite means, "
                    "positive variances and a positive clip_obs"
                )

    @classmethod
    def of(cls, wrapper: Any) -> "Statistics":
        """A copy of what a live `VecNormalize` holds now."""
        running = _by_key(wrapper.obs_rms) if wrapper.norm_obs else {}
        moments = {key: (np.array(part.mean), np.array(part.var)) for key, part in running.items()}
        return cls(moments, float(wrapper.clip_obs), float(wrapper.epsilon))

    @classmethod
    def read(cls, path: Path) -> "Statistics":
        """From a file that `VecNormalize.save` wrote."""
        with reading(path, "VecNormalize statistics", max_bytes=MAX_STATISTICS_BYTES):
            state = read_pickle(path.read_bytes()).state
            running = _by_key(state["obs_rms"]) if state["norm_obs"] else {}
            moments = {
                key: (to_array(part.state["mean"]), to_array(part.state["var"]))
                for key, part in running.items()
            }
            clip, epsilon = (float(to_array(state[name])) for name in ("clip_obs", "epsilon"))
            return cls(moments, clip, epsilon, to_flat(state.get("old_obs")))


@dataclass(frozen=True)
class _Stage:
    """One `VecNormalize` on one part of the observation, whose last axis may hold `frames`."""

    columns: slice
    mean: np.ndarray
    deviation: np.ndarray
    clip: float
    frames: np.ndarray | None  # each column's frame, where stacking came after normalising
    dtype: str

    def __call__(self, raw: np.ndarray, steps: np.ndarray | None) -> np.ndarray:
        seen = ((raw - self.mean) / self.deviation).clip(-self.clip, self.clip).astype(np.float32)
        if self.frames is None:
            return seen
        newest = self.frames.max()
        if steps is None:
            first = np.where(raw != 0, self.frames, newest).min(axis=1)
        else:
            first = newest - steps
        # VecFrameStack pads with zeros, in a buffer of the raw observation's type.
        return np.where(self.frames < first[:, None], 0, seen).astype(self.dtype)


@dataclass(frozen=True)
class Normalizer:
    """Maps flat raw features (n, d) to what the teacher saw in training.

    `steps` says how far each row's episode has come. Without it, the oldest frames count as
    padding for as long as they are exactly zero.
    """

    space: Space
    statistics: tuple[Statistics, ...] = ()  # from the inside out
    frames: int = 1
    _stages: list[_Stage] = field(default_factory=list)

    def __post_init__(self) -> None:
        ends = np.cumsum([part.size for part in self.parts.values()]).tolist()
        columns = dict(zip(self.parts, map(slice, [0, *ends], ends), strict=False))
        for own in self.statistics:
            for key, (mean, variance) in own.moments.items():
                part = self.parts.get(key)
                if part is None or part.kind != "box":
                    raise FuzzyGymError(
                        "the VecNormalize statistics are for another kind of observation. "
                        + _ANOTHER_TEACHERS
                    )
                count = 1 if mean.shape == part.shape else self.frames
                require(
                    np.tile(mean, count).shape == (part.shape or (1,)),
                    f"the VecNormalize statistics have shape {mean.shape} and the teacher's "
                    f"observations {part.shape}. {_ANOTHER_TEACHERS}",
                )
                mean, deviation = (
                    np.tile(one, count).ravel() for one in (mean, np.sqrt(variance + own.epsilon))
                )
                frames = None
                if count > 1:
                    frames = np.indices(part.shape)[-1].ravel() * count // part.shape[-1]
                self._stages.append(
                    _Stage(columns[key], mean, deviation, own.clip, frames, part.dtype)
                )

    @property
    def parts(self) -> dict[str | None, Space]:
        space = self.space
        return dict(zip(space.keys, space.parts, strict=True)) if space.keys else {None: space}

    def __call__(self, features: np.ndarray, steps: np.ndarray | None = None) -> np.ndarray:
        if not self._stages:
            return features
        seen = np.array(features, np.float64)
        for index, stage in enumerate(self._stages):
            raw = seen[:, stage.columns]
            if all(other.columns != stage.columns for other in self._stages[:index]):
                raw = raw.astype(stage.dtype)  # as a VecEnv's buffer does
            seen[:, stage.columns] = stage(raw, steps)
        return seen

    def typical(self, draws: np.ndarray) -> np.ndarray:
        """Raw features that come out near these standard normal `draws` (n, d)."""
        features = draws.copy()
        for stage in reversed(self._stages):
            features[:, stage.columns] = stage.mean + stage.deviation * features[:, stage.columns]
        return features


def find_normalizer(
    setting: Setting,
    own: Any = None,
    file: Path | None = None,
    last_seen: np.ndarray | None = None,
) -> Normalizer | None:
    """What the caller gave; else the teacher's `own`; else `env`'s, which may be untrained.

    Failing those, statistics beside `file` are used if they were saved at its `last_seen`
    observation, and asked about if not. None means that nothing is known.
    """
    given, space = setting.vec_normalize, setting.observations
    if given is False:
        return Normalizer(space)
    if isinstance(holder := given or own, str | os.PathLike):
        statistics = [Statistics.read(Path(holder).expanduser())]
    else:
        statistics = _statistics_in(holder)
        require(statistics or not given, "vec_normalize must be a VecNormalize or its saved file")
        statistics = statistics or _statistics_in(setting.asked)
    if not statistics and file is not None:
        statistics = _statistics_beside(file, last_seen, setting)
    if not statistics:
        return None
    if any(one.moments for one in statistics):
        setting.notes.append(
            "The teacher's VecNormalize statistics are folded in, so the student needs none."
        )
    return Normalizer(space, tuple(statistics), setting.frames)


def _statistics_in(env: Any) -> list[Statistics]:
    found: list[Statistics] = []
    # `vars`, because a VecEnvWrapper answers for the attributes of those inside it.
    while "venv" in getattr(env, "__dict__", ()):
        if "norm_obs" in vars(env):
            found.insert(0, Statistics.of(env))
        env = env.venv
    return found


def _statistics_beside(
    file: Path, last_seen: np.ndarray | None, setting: Setting
) -> list[Statistics]:
    unproven = []
    for path in sorted(file.parent.iterdir(), key=lambda path: file.stem not in path.name):
        try:
            if not _holds_statistics(path):
                continue
            statistics = Statistics.read(path)
            Normalizer(setting.observations, (statistics,), setting.frames)
        except (FuzzyGymError, OSError):
            continue  # it is another teacher's, or no one's
        theirs = statistics.last_seen
        if last_seen is not None and theirs is not None and np.array_equal(theirs, last_seen):
            setting.notes.append(f"{path.name} was saved with the teacher, so it is used.")
            return [statistics]
        if statistics.moments:
            unproven.append(path)
    if unproven:
        raise FuzzyGymError(
            f"{unproven[0].name} lies beside {file.name} and may hold its normalisation. If so, "
            f"add --vec-normalize {shlex.quote(str(unproven[0]))}, and if not, --vec-normalize "
            "none (`vec_normalize` in Python)"
        )
    return []


def _holds_statistics(path: Path) -> bool:
    """A pickle names its class first. People save it under any suffix, or none."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        start = stream.read(128)
    return start.startswith(b"\x80") and b"VecNormalize" in start


def _by_key(running: Any) -> dict[str | None, Any]:
    return running if isinstance(running, dict) else {None: running}
