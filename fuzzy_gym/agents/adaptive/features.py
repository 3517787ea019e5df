"""Which features a value can depend on, judged from replayed steps.

A feature is needed if the actions move it, or if it helps to predict the reward, the end of an
episode or the change in a feature that is needed. Any other is outside the problem: leaving it out
changes no value. Keeping an idle one slows learning, but dropping a goal ends it, so a feature is
kept while the steps are too few to tell.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtri

from fuzzy_gym.agents.adaptive.dependence import (
    MOST_DEVIATIONS,
    evidence,
    explained,
    occasions,
    residuals,
    standard,
)
from fuzzy_gym.distributional.replay import NOTHING, Replay

_STEPS, _LEAST_STEPS = 2000, 1500
_RARE_SHARE = 0.25  # of the sample, for the steps whose rewards or endings stand out most
_UNITS, _ACTION_COLUMNS = 64, 4
# Shares of variance that are explained: of a change, by a feature that it is tied to; and of a
# switch, by features that the actions move.
_TIED_SHARE, _FOLLOWING_SHARE = 0.4, 0.05
_FALSE_ALARMS = 0.1  # the chance that some idle feature is taken for the next needed one
_SLOW = 0.5  # of the turnover of white noise
_NEAR = 0.5  # of a goal's standard deviation
_ENOUGH_DRAWS = 20  # with fewer, any feature that tells the episodes apart passes for the cause
# An outcome with this share unexplained needs this many occasions to show what is not its cause.
_OPEN_SHARE, _ENOUGH_OCCASIONS = 1 / 3, 60


class Steps(NamedTuple):
    """Columns, with a row for each step in the order in which they were taken."""

    raw: np.ndarray  # the features in their own units
    features: np.ndarray  # standardised, as are the next three
    actions: np.ndarray
    changes: np.ndarray  # in the features
    rewards: np.ndarray  # see `_views`
    terminated: np.ndarray  # flags, in one column
    past_limit: np.ndarray  # flags: a feature went beyond all the values that episodes survive
    turnover: np.ndarray  # (features,): what a step renews of each; 1 for white noise
    draws: np.ndarray  # (features,): about how many independent values the buffer holds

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
        rewards, terminated = outcomes[chosen, 0], outcomes[chosen, 1] > 0
        survived = after[~terminated]
        low, high = survived.min(axis=0, initial=np.inf), survived.max(axis=0, initial=-np.inf)
        turnover = (after - before).var(axis=0) / (2 * before.var(axis=0) + 1e-300)
        return cls(
            raw=before,
            features=standard(before),
            actions=standard(actions),
            changes=standard(after - before),
            rewards=_views(rewards, terminated),
            terminated=terminated[:, None],
            past_limit=(after < low) | (after > high),
            turnover=turnover,
            draws=np.count_nonzero(~is_step) + len(rows) * turnover,
        )


def feature_weights(replay: Replay, n_features: int) -> np.ndarray:
    """What each counts for in a distance: 1 if it is needed, and 0 if it is idle.

    Those in doubt together count as one. All are needed where nothing tells them apart.
    """
    rng = np.random.default_rng(replay.n_added[0])
    if (steps := Steps.of(replay, n_features, rng)) is None:
        return np.ones(n_features)
    # One that has hardly varied has had no chance to show an effect.
    is_still = np.mean(steps.features == np.median(steps.features, axis=0), axis=0) > 0.9
    needed, is_untried = _moved(steps), is_still | (steps.draws < _ENOUGH_DRAWS)
    while not np.all(needed | is_untried):
        scores, is_open = _examine(steps, needed, rng)
        if scores.max() < 1:
            needed |= is_untried
            # A goal that is seldom reached has to stay put for a while.
            in_doubt = is_open & (steps.turnover < _SLOW) & ~needed
            weights = needed + in_doubt / np.sqrt(max(in_doubt.sum(), 1))
            return weights if needed.any() else np.ones(n_features)
        # One at a time, since idle features also seem to explain what a missing one causes.
        needed[scores.argmax()] = True
    return np.ones(n_features)


def _moved(steps: Steps) -> np.ndarray:
    """Flags for the features that the actions change, directly or through others.

    Collisions can hide that, so any two that are tied as a place is to its speed are flagged too.
    """
    features = steps.features
    # What each one's own value says of its change is no effect, even if the actions follow it.
    misses = steps.changes - features * np.mean(features * steps.changes, axis=0)
    ties = np.array([explained(own[:, None], misses, least=_TIED_SHARE) for own in features.T])
    moved = ties.any(axis=0) | ties.any(axis=1)
    causes = np.hstack([steps.actions, features[:, moved]])
    while not moved.all() and (new := explained(causes, misses) & ~moved).any():
        moved |= new
        causes = features[:, new]
    # A contact switch follows a position, though it changes too seldom for that to show.
    is_switch = np.all((features == features.min(axis=0)) | (features == features.max(axis=0)), 0)
    left = np.square(residuals(features[:, moved], features)).mean(axis=0)
    return moved | (is_switch & (left < 1 - _FOLLOWING_SHARE))


def _examine(steps: Steps, needed: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, bool]:
    """The evidence that each feature explains what the needed ones leave; 1 is enough.

    Also whether they leave much of an outcome that is too rare for evidence to show.
    """
    known = np.c_[np.ones(len(steps.actions)), steps.actions, steps.features[:, needed]]
    outcomes, rest = _unexplained(steps, known, needed, rng)
    misses, scores = np.hstack([outcomes, rest]), np.zeros(len(needed))
    others = np.flatnonzero(~needed & (np.ptp(steps.raw, axis=0) > 0))
    for feature in others:
        own = steps.features[:, [feature]]
        nearness = _nearness(steps.raw[:, [feature]], steps.raw[:, needed])
        probes = np.hstack([own * known, standard(np.abs(own)) * known, nearness])
        n_tests = len(others) * probes.shape[1] * misses.shape[1]
        scores[feature] = evidence(probes, misses) / -ndtri(_FALSE_ALARMS / (2 * n_tests))
    is_large = np.square(outcomes).mean(axis=0) > _OPEN_SHARE
    return scores, bool(np.any(is_large & (occasions(outcomes) < _ENOUGH_OCCASIONS)))


def _nearness(goal: np.ndarray, places: np.ndarray) -> np.ndarray:
    """How much nearer each place is to the goal than to goals of other times.

    A goal has its place's units, and may matter only close by.
    """
    goals = np.array([np.roll(goal, shift * len(goal) // 4) for shift in range(4)])
    own, *others = np.exp(-np.square((places - goals) / (_NEAR * goal.std())))
    return own - np.mean(others, axis=0)


def _unexplained(
    steps: Steps, known: np.ndarray, needed: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """What `known` leaves of the outcomes; and of the changes, and of the sizes of such misses.

    Two features that act only as a product show in those sizes.
    """
    directions = rng.standard_normal((known.shape[1], _UNITS)) / np.sqrt(known.shape[1])
    basis = np.hstack([known, known[:, 1:] ** 2, np.maximum(known @ directions, 0)])
    rewards = residuals(np.hstack([basis, standard(1.0 * steps.terminated) * known]), steps.rewards)
    # Ends at a limit need no other cause, and would outweigh those at a goal.
    is_inside = ~steps.past_limit[:, needed].any(axis=1, keepdims=True)
    ends = residuals(basis, standard(1.0 * (steps.terminated & is_inside)))
    changes = residuals(basis, steps.changes[:, needed])
    sizes = residuals(basis, np.abs(np.hstack([rewards, changes])))
    return np.hstack([rewards, ends]), np.hstack([changes, sizes])


def _views(rewards: np.ndarray, terminated: np.ndarray) -> np.ndarray:
    """The rewards; their ranks, in which a rare fine hides no everyday cost; and the final ones."""
    final = np.zeros(len(rewards))
    if terminated.any():
        final[terminated] = standard(rewards[terminated]) / np.sqrt(terminated.mean())
    _, places, ties = np.unique(rewards, return_inverse=True, return_counts=True)
    ranks = (ties.cumsum() - (ties - 1) / 2)[places]  # scipy.stats takes most of a second to import
    return np.c_[standard(np.c_[rewards, ranks]), final]


def _sample(outcomes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Rising positions. A goal that is seldom reached must not be left out."""
    if len(outcomes) <= _STEPS:
        return np.arange(len(outcomes))
    oddness = np.abs(outcomes - outcomes.mean(axis=0)) / (outcomes.std(axis=0) + 1e-300)
    rare = rng.permutation(np.flatnonzero(oddness.max(axis=1) > MOST_DEVIATIONS))
    usual = rng.choice(len(outcomes), _STEPS, replace=False)
    return np.union1d(rare[: round(_RARE_SHARE * _STEPS)], usual)
