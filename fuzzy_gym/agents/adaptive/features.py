"""Which features a value can depend on, judged from replayed steps.

A feature is needed if the actions move it, or if it helps to predict the reward, the end of an
episode or the change in a feature that is needed. Any other is outside the problem: leaving it out
changes no value.
"""

from typing import NamedTuple, Self

import numpy as np

from fuzzy_gym.distributional.replay import NOTHING, Replay

_STEPS, _LEAST_STEPS = 2000, 1500
_RARE_SHARE = 0.25  # of the sample, for the steps whose rewards or endings stand out most
_MOST_DEVIATIONS = 3.0
_UNITS, _ACTION_COLUMNS = 64, 4
_RIDGE = 1e-4
# Columns tell something if they explain this share of a target's variance, and this many times what
# they do when they are moved along the steps by any of several distances.
_LEAST_SHARE, _ODDS, _SHIFTS = 0.01, 3.0, (0.17, 0.31, 0.46, 0.58, 0.73, 0.86)
# Shares of variance that are explained: of a change, by a feature that it is tied to; of a switch,
# by features that the actions move; and of any target, so much that no copy need be beaten.
_TIED_SHARE, _FOLLOWING_SHARE, _BEYOND_DOUBT = 0.4, 0.05, 0.9


class Steps(NamedTuple):
    """Standardised columns, with a row for each step in the order in which they were taken."""

    features: np.ndarray
    actions: np.ndarray
    changes: np.ndarray  # in the features
    outcomes: np.ndarray  # the reward, and whether the episode terminated

    @classmethod
    def of(cls, replay: Replay, n_features: int, rng: np.random.Generator) -> Self | None:
        """None while there are too few to judge by."""
        oldest, capacity = replay.n_added[0] - replay.size(), len(replay.arrivals)
        rows = np.arange(oldest, replay.n_added[0]) % capacity
        arrivals = replay.arrivals[rows]
        is_step = (arrivals["action"] != NOTHING) & (arrivals["previous"] >= oldest)
        rows, arrivals = rows[is_step], arrivals[is_step]
        if len(rows) < _LEAST_STEPS:
            return None
        outcomes = np.column_stack([arrivals["reward"], arrivals["terminated"]]).astype(np.float64)
        chosen = _sample(outcomes, rng)
        before, after = (
            replay.states.inputs[own, 1 : 1 + n_features].astype(np.float64)
            for own in (arrivals["previous"][chosen] % capacity, rows[chosen])
        )
        n_actions = replay.masks.shape[1]
        codes = rng.standard_normal((n_actions, min(n_actions - 1, _ACTION_COLUMNS)))
        actions = codes[arrivals["action"][chosen]]
        return cls(*map(_standard, (before, actions, after - before, outcomes[chosen])))


def needed_features(replay: Replay, n_features: int) -> np.ndarray:
    """Flags (n_features,). All are set where nothing tells them apart."""
    rng = np.random.default_rng(replay.n_added[0])
    if (steps := Steps.of(replay, n_features, rng)) is None:
        return np.ones(n_features, bool)
    # One that has hardly varied has had no chance to show an effect.
    needed = _moved(steps) | (np.mean(steps.features == np.median(steps.features, 0), 0) > 0.9)
    while not needed.all() and (telling := _telling(steps, needed, rng)).any():
        needed |= telling
    return needed | ~needed.any()


def _moved(steps: Steps) -> np.ndarray:
    """Flags for the features that the actions change, directly or through others.

    Collisions can hide that, so any two that are tied as a place is to its speed are flagged too.
    """
    features = steps.features
    # What each one's own value says of its change is no effect, even if the actions follow it.
    misses = steps.changes - features * np.mean(features * steps.changes, axis=0)
    ties = np.array([_explained(own[:, None], misses, least=_TIED_SHARE) for own in features.T])
    moved = ties.any(axis=0) | ties.any(axis=1)
    causes = np.hstack([steps.actions, features[:, moved]])
    while not moved.all() and (new := _explained(causes, misses) & ~moved).any():
        moved |= new
        causes = features[:, new]
    # A contact switch follows a position, though it changes too seldom for that to show.
    is_switch = np.all((features == features.min(axis=0)) | (features == features.max(axis=0)), 0)
    left = np.square(_misses(features[:, moved], features)).mean(axis=0)
    return moved | (is_switch & (left < 1 - _FOLLOWING_SHARE))


def _telling(steps: Steps, needed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Flags for the other features that explain some of what the needed ones leave."""
    known = np.hstack([np.ones((len(steps.actions), 1)), steps.actions, steps.features[:, needed]])
    directions = rng.standard_normal((known.shape[1], _UNITS)) / np.sqrt(known.shape[1])
    basis = np.hstack([known, known[:, 1:] ** 2, np.maximum(known @ directions, 0)])
    misses = _misses(basis, np.hstack([steps.outcomes, steps.changes[:, needed]]))
    telling = np.zeros_like(needed)
    for feature in np.flatnonzero(~needed):
        own = steps.features[:, [feature]]
        shapes = (own, _standard(np.abs(own)))
        telling[feature] = any(_explained(shape, misses, known).any() for shape in shapes)
    return telling


def _explained(
    causes: np.ndarray,
    misses: np.ndarray,
    beside: np.ndarray | None = None,
    least: float = _LEAST_SHARE,
) -> np.ndarray:
    """Flags for the targets that `causes` explain, each cause times each column `beside` it.

    The shifted copies keep the causes' drift and the misses' bursts, and lose only their relation.
    """
    shares = []
    for shift in (0.0, *_SHIFTS):
        design = np.roll(causes, round(shift * len(causes)), axis=0)
        design = design if beside is None else design * beside
        shares.append(np.square(misses - _misses(design, misses)).mean(axis=0))
    return shares[0] > np.clip(_ODDS * np.max(shares[1:], axis=0), least, _BEYOND_DOUBT)


def _misses(design: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """What least squares leaves."""
    gram = design.T @ design + _RIDGE * len(design) * np.eye(design.shape[1])
    return targets - design @ np.linalg.solve(gram, design.T @ targets)


def _sample(outcomes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Rising positions. A goal that is seldom reached must not be left out."""
    if len(outcomes) <= _STEPS:
        return np.arange(len(outcomes))
    oddness = np.abs(outcomes - outcomes.mean(axis=0)) / (outcomes.std(axis=0) + 1e-300)
    rare = rng.permutation(np.flatnonzero(oddness.max(axis=1) > _MOST_DEVIATIONS))
    usual = rng.choice(len(outcomes), _STEPS, replace=False)
    return np.union1d(rare[: round(_RARE_SHARE * _STEPS)], usual)


def _standard(columns: np.ndarray) -> np.ndarray:
    """With outliers drawn in, so that a few collisions do not decide every fit."""
    for _ in range(2):
        centred = columns - columns[0] - (columns - columns[0]).mean(axis=0)
        scaled = centred / (centred.std(axis=0) + 1e-300)
        columns = scaled.clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
    return scaled
