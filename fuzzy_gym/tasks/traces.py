"""One episode over time, for each of some players: what pictures are drawn from."""

from collections.abc import Mapping
from typing import TypedDict

import numpy as np

from fuzzy_gym.tasks.episodes import RUIN, Ending
from fuzzy_gym.tasks.task import Player, Task

_MOST_ENTRIES = 64_000


class Track(TypedDict):
    """A row for each kept step. `returns` is the reward so far, and `ending` an `Ending`'s name."""

    steps: np.ndarray
    features: np.ndarray
    actions: np.ndarray
    returns: np.ndarray
    ending: str


class Trace(TypedDict):
    title: str
    seed: int
    condition: str
    tracks: dict[str, Track]


def trace(task: Task, players: Mapping[str, Player], seed: int, title: str) -> Trace:
    """`task` has one condition. A long episode with many features keeps only some of its steps."""
    tracks = {}
    for name, played in zip(
        players, task.play_each([*players.values()], [seed], True), strict=True
    ):
        length = int(played.lengths[0])
        steps = np.union1d(
            np.arange(0, length, 1 + played.features.size // _MOST_ENTRIES), length - 1
        )
        actions = played.actions.reshape(length, -1).clip(
            task.action_space.low, task.action_space.high
        )
        tracks[name] = Track(
            steps=steps.astype(np.int32),
            features=played.features[steps].astype(np.float32),
            actions=actions[steps].astype(np.float32),
            returns=played.rewards.cumsum()[steps].clip(RUIN, -RUIN).astype(np.float32),
            ending=Ending(played.endings[0]).name.lower(),
        )
    return Trace(title=title, seed=int(seed), condition=task.conditions[0].name, tracks=tracks)
