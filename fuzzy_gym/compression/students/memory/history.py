"""Recorded episodes side by side, so that many terms can be computed along them at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fuzzy_gym.fuzzy.fitting import feature_scale
from fuzzy_gym.runtime.heads import Head
from fuzzy_gym.runtime.memory import Change, Earlier, EarlierAction, Integral, Memory
from fuzzy_gym.runtime.numbers import Numbers
from fuzzy_gym.runtime.spaces import FEATURE_LIMIT
from fuzzy_gym.simulation.episodes import Episodes

_ROWS = 4000
_MOST_STEPS, _LONGEST, _MOST_EPISODES = 8000, 1000, 48  # of each batch of episodes
_NEAR = 4.0  # deviations from the teacher's mean, beyond which a state counts for less
_LEAST_UNCLIPPED = 0.1


class Sum(NamedTuple):
    """An `Integral` with its rates."""

    feature: int
    minus: int | None = None
    limit: float = np.inf
    leak: float = 0.0
    setpoint: float = 0.0


Kept = Change | Earlier | EarlierAction | Sum


def memory_of(n_features: int, kept: Sequence[Kept]) -> Memory:
    """Integrals first, as a PID controller is written."""
    sums = sorted((own for own in kept if isinstance(own, Sum)), key=lambda own: own.feature)
    others = sorted((own for own in kept if not isinstance(own, Sum)), key=repr)
    terms = (*(Integral(own.feature, own.minus) for own in sums), *others)
    limits, leaks, setpoints = np.reshape([own[2:] for own in sums], (-1, 3)).T
    stored = (Numbers.exact(own) if own.any() else None for own in (limits, leaks, setpoints))
    return Memory(n_features, terms, *stored)


class History:
    """A sample of the steps of some episodes, with all that came before each.

    Args:
        shown: The teacher's own episodes, with its labels.
        lessons: Batches of students' episodes, with its labels.

    Attributes:
        present: The sampled steps' features.
        targets: The labels there: Box actions, or scores less their mean in each dimension.
        weights: Below 1 for states far from the teacher's own.
        folds: 0 or 1, the same for all steps that come from one seed.
        settled: The features in the later half of the teacher's episodes.
    """

    def __init__(
        self, shown: Episodes, lessons: Sequence[Episodes], head: Head, rng: np.random.Generator
    ) -> None:
        played = Episodes.join([_some(own, rng) for own in (shown, *lessons)])
        features, times, owners = played.features, played.times, played.owners
        features = features.clip(-FEATURE_LIMIT, FEATURE_LIMIT)
        kept = times < _LONGEST
        self._features, self._positions = (
            _side_by_side(own[kept], times[kept], owners[kept])
            for own in (features, head.to_positions(played.actions))
        )
        targets, usable = _targets(played.labels, head)
        rows = np.flatnonzero(kept & usable)
        # Each episode counts equally, and its start for more: that is where most happens.
        early = 1 / (1 + times)
        chances = 1 / played.lengths[owners] + 0.3 * early / np.bincount(owners, early)[owners]
        keys = rng.exponential(size=len(rows)) / chances[rows]
        rows = rows[np.argsort(keys)[: min(_ROWS, max(len(rows) // 2, _ROWS // 4))]]
        self._times, self._owners = times[rows], owners[rows]
        self._rows_at = [np.flatnonzero(self._times == time) for time in range(len(self._features))]
        self.present, self.targets = features[rows], targets[rows]
        usual = shown.sample(_ROWS).astype(np.float64)
        distances = np.abs((self.present - usual.mean(axis=0)) * feature_scale(usual))
        self.weights = _NEAR / distances.max(axis=1).clip(_NEAR)
        self.folds = (np.unique(played.seeds, return_inverse=True)[1] % 2)[self._owners]
        self.settled = shown.features[2 * shown.times + 1 >= shown.lengths[shown.owners]]
        self.n_features, self.n_actions = features.shape[1], head.space.size
        self.length = len(self._features)

    def columns(self, terms: Sequence[Kept]) -> np.ndarray:
        """Each term's value at the sampled steps, (steps, terms)."""
        values = np.empty((len(self.present), len(terms)))
        sums = {i: term for i, term in enumerate(terms) if isinstance(term, Sum)}
        if sums:
            values[:, list(sums)] = self._summed(list(sums.values()))
        for i, term in enumerate(terms):
            if isinstance(term, Sum):
                continue
            then = np.maximum(self._times - term.lag, 0)
            if isinstance(term, EarlierAction):
                earlier = self._positions[then, self._owners, term.dimension]
                values[:, i] = earlier * (self._times >= term.lag)
                continue
            earlier = self._features[then, self._owners, term.feature]
            is_change = isinstance(term, Change)
            values[:, i] = self.present[:, term.feature] - earlier if is_change else earlier
        return values

    def _summed(self, sums: list[Sum]) -> np.ndarray:
        mixing = np.zeros((self.n_features, len(sums)))
        for i, own in enumerate(sums):
            mixing[own.feature, i] = 1
            if own.minus is not None:
                mixing[own.minus, i] = -1
        limits, leaks, setpoints = np.transpose([own[2:] for own in sums])
        totals = np.zeros((self._features.shape[1], len(sums)))
        values = np.empty((len(self.present), len(sums)))
        for features, rows in zip(self._features, self._rows_at, strict=True):
            totals = totals * (1 - leaks) + (features.dot(mixing) - setpoints)
            totals = np.minimum(np.maximum(totals, -limits), limits)
            values[rows] = totals[self._owners[rows]]
        return values


def _some(episodes: Episodes, rng: np.random.Generator) -> Episodes:
    order = rng.permutation(len(episodes))[:_MOST_EPISODES]
    steps = episodes.lengths[order].clip(max=_LONGEST).cumsum()
    return episodes.select(order[steps <= _MOST_STEPS])


def _side_by_side(values: np.ndarray, times: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """(time, episode, columns), with zeros after an episode's end."""
    padded = np.zeros((times.max() + 1, owners.max() + 1, values.shape[1]))
    padded[times, owners] = values
    return padded


def _targets(labels: np.ndarray, head: Head) -> tuple[np.ndarray, np.ndarray]:
    """What is to be explained, and flags for the rows that tell."""
    labels, space = labels.astype(np.float64), head.space
    usable = ~np.isnan(labels).any(axis=1)
    if space.kind == "box":
        # A clipped action hides what the teacher computed, unless clipping is all that it does.
        inside = usable & np.any((labels > space.low) & (labels < space.high), axis=1)
        tells = inside.mean() >= _LEAST_UNCLIPPED and (
            labels[inside].std() > _LEAST_UNCLIPPED * labels[usable].std()
        )
        return head.to_positions(labels), inside if tells else usable
    ends = np.cumsum(space.high - space.low + 1).astype(int)
    centred = []
    for scores in np.split(labels, ends[:-1], axis=1):
        allowed = np.isfinite(scores)
        own = np.where(allowed, scores, 0)
        centred.append((own - (own.sum(axis=1) / allowed.sum(axis=1).clip(1))[:, None]) * allowed)
    return np.hstack(centred), usable
