"""A teacher that was trained on stacked frames, as one that is shown a frame at a time."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from fuzzy_gym.compression.teachers.base import TeacherWrapper
from fuzzy_gym.compression.teachers.found import Setting
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.simulation.actors import ObservationBatch
from fuzzy_gym.simulation.recipe import Env, frames_in, stacked
from fuzzy_gym.simulation.source import EnvSource


@dataclass
class _Stack:
    frames: np.ndarray  # (count, d), oldest first
    readers_memory: Any


@dataclass(frozen=True, kw_only=True, eq=False)
class StackingTeacher(TeacherWrapper):
    """Keeps each episode's last frames as `VecFrameStack` does, and hands them to `reader`."""

    @property
    def has_memory(self) -> bool:
        return True

    @property
    def kept_frames(self) -> int:
        return self.reader.frames

    def begin(self, seed: int) -> _Stack:
        frames = np.zeros((self.kept_frames, self.observation_space.size))
        return _Stack(frames, self.reader.begin(seed))

    def _for_reader(self, batch: ObservationBatch) -> ObservationBatch:
        for own, frame in zip(batch.memories, batch.features, strict=True):
            own.frames[:-1], own.frames[-1] = own.frames[1:], frame
        features = np.array([own.frames.take(self._order) for own in batch.memories])
        observations = [self.reader.observation_space.unflatten(row) for row in features]
        memories = [own.readers_memory for own in batch.memories]
        return ObservationBatch(observations, features, batch.masks, memories)

    @cached_property
    def _order(self) -> np.ndarray:
        """Each part of an observation is stacked by itself, along its last axis."""
        space = self.observation_space
        parts = space.parts or (space,)
        places = np.arange(self.kept_frames * space.size).reshape(self.kept_frames, -1)
        pieces = np.split(places, np.cumsum([part.size for part in parts])[:-1], axis=1)
        return np.hstack(
            [
                np.concatenate(piece.reshape(-1, *part.shape), axis=-1).ravel()
                for piece, part in zip(pieces, parts, strict=True)
            ]
        )


def build_stacking(setting: Setting, frames: int) -> StackingTeacher:
    """A teacher of `frames` frames, for an environment that gives as many or gives one."""
    require(
        setting.frames in (1, frames),
        f"the teacher's environment stacks {setting.frames} frames, not {frames}",
    )
    space = setting.observations
    require(
        space.kind != "tuple"
        and all(part.kind == "box" and part.shape for part in space.parts or (space,)),
        "only observations that are a Box, or a Dict of them, can be stacked",
    )
    single = setting if setting.frames == 1 else setting.moved(restacked(setting.env, 1))
    many = setting.moved(restacked(setting.env, frames)) if single is setting else setting
    reader = setting.found.build(many)
    single.notes = [
        *reader.notes[:-1],
        f"The teacher is given the last {frames} frames, oldest first and zero before the start.",
    ]
    return StackingTeacher.around(reader, **single.fields(), feature_names=None)


def restacked(source: EnvSource, frames: int) -> EnvSource:
    """With `frames` stacked, in place of however many it stacks."""
    recipe = source.recipe and replace(source.recipe, frame_stack=frames)
    return replace(source.wrapped(partial(_restacked, frames=frames)), recipe=recipe)


def _restacked(env: Any, frames: int) -> Env:
    return stacked(env.env if frames_in(env) > 1 else env, frames)
