"""Repeating recorded actions, and telling whether the same episodes came of them."""

from dataclasses import dataclass

import numpy as np

from fuzzy_gym.tasks.actors import Actor, Sight
from fuzzy_gym.tasks.episodes import Episodes

# A network's answers round a little differently in a batch.
_ROUNDING = 1e-4


@dataclass(frozen=True)
class Tape(Actor):
    """Repeats the actions of recorded episodes, whatever it sees."""

    actions: dict[int, np.ndarray]

    @classmethod
    def of(cls, played: Episodes) -> "Tape":
        episodes = np.split(played.actions, played.starts[1:])
        return cls(dict(zip(played.seeds.tolist(), episodes, strict=True)))

    def begin(self, seed: int) -> list[np.ndarray]:
        return list(self.actions[seed][::-1])

    def step(self, sight: Sight) -> np.ndarray:
        return np.array([left.pop() if len(left) > 1 else left[0] for left in sight.memories])


def same_episodes(taped: Episodes, replayed: Episodes) -> bool:
    """Whether the environment gave the same, bit for bit, for each seed."""
    replayed = _in_order(taped, replayed)
    names = ("lengths", "endings", "features", "masks", "rewards")
    return all(np.array_equal(getattr(taped, name), getattr(replayed, name)) for name in names)


def same_figures(taped: Episodes, replayed: Episodes) -> bool:
    ours, theirs = taped.figures.table, _in_order(taped, replayed).figures.table
    return ours.keys() == theirs.keys() and all(
        np.array_equal(rows, theirs[key], equal_nan=True) for key, rows in ours.items()
    )


def same_advice(taped: Episodes, replayed: Episodes) -> bool:
    size = np.abs(taped.advice[np.isfinite(taped.advice)]).max(initial=0)
    return bool(np.allclose(taped.advice, _in_order(taped, replayed).advice, 0, _ROUNDING * size))


def first_departures(taped: Episodes, replayed: Episodes) -> list[float]:
    """How far each episode differs at the first step that does, as a share of the feature."""
    replayed, departures = _in_order(taped, replayed), []
    is_switch = np.isin(taped.features, (0, 1)).all(axis=0)  # the least noise can flip a contact
    sizes = np.where(is_switch, np.inf, np.abs(taped.features).max(axis=0))
    for one, other in zip(*map(_by_episode, (taped, replayed)), strict=True):
        shared = min(len(one), len(other))
        gaps = (np.abs(one[:shared] - other[:shared]) / sizes).max(axis=1)
        departures.append(gaps[np.argmax(gaps > 0)])
    return departures


def _by_episode(played: Episodes) -> list[np.ndarray]:
    return np.split(played.features, played.starts[1:])


def _in_order(taped: Episodes, replayed: Episodes) -> Episodes:
    return replayed.select([replayed.seeds.tolist().index(seed) for seed in taped.seeds])
