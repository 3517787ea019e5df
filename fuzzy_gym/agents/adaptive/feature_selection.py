"""Which features a value can depend on, judged from replayed steps.

A feature is needed if the actions move it, or if it helps to predict the reward, the end of an
episode or the change in a feature that is needed. Leaving out any other feature changes no value.
Keeping an irrelevant feature slows learning, but dropping a goal makes it impossible, so a feature
is kept while there are too few steps to tell.

Rows are steps in the order of time. Successive steps are alike, so none of the statistics here
assumes independent rows.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtri

from fuzzy_gym.distributional.replay import NOTHING, ReplayBuffer

_SAMPLE_SIZE, _MIN_STEPS = 2000, 1500
_RARE_SHARE = 0.25  # of the sample, for the steps whose rewards or endings stand out most
_UNITS, _ACTION_COLUMNS = 64, 4
# Shares of variance that are explained: of a change, by a feature that it is tied to; and of a
# switch, by features that the actions move.
_TIED_SHARE, _FOLLOWING_SHARE = 0.4, 0.05
_FALSE_ALARMS = 0.1  # the chance that some irrelevant feature is taken for the next needed one
_SLOW = 0.5  # of the turnover of white noise
_NEAR = 0.5  # of a goal's standard deviation
_ENOUGH_DRAWS = 20  # with fewer, any feature that tells the episodes apart passes for the cause
# An outcome with this share unexplained must span this many blocks to rule out a cause.
_UNDECIDED_SHARE, _ENOUGH_BLOCKS = 1 / 3, 60

_MAX_DEVIATIONS = 3.0
_RIDGE = 1e-4
# Columns explain a target if they account for this share of its variance, and for this many times
# what they do when they are shifted in time by any of several distances.
_MIN_SHARE, _SHIFT_FACTOR, _SHIFTS = 0.01, 3.0, (0.17, 0.31, 0.46, 0.58, 0.73, 0.86)
_CONCLUSIVE_SHARE = 0.9  # a share so large that no shifted copy need be beaten
_NEGLIGIBLE_SHARE = 5e-4
_BLOCK = 8  # successive rows, which count as one piece of evidence


class StepSample(NamedTuple):
    """Columns, with a row for each step in the order in which they were taken."""

    raw: np.ndarray  # the features in their own units
    features: np.ndarray  # standardised, as are the next three
    actions: np.ndarray
    changes: np.ndarray  # in the features
    rewards: np.ndarray  # see `_reward_columns`
    terminated: np.ndarray  # flags, in one column
    past_limit: np.ndarray  # flags: a feature went beyond all the values that episodes survive
    turnover: np.ndarray  # (features,): 1 minus the autocorrelation over one step
    draws: np.ndarray  # (features,): about how many independent values the buffer holds

    @classmethod
    def of(cls, replay: ReplayBuffer, n_features: int, rng: np.random.Generator) -> Self | None:
        """A sample of the buffer's steps, or None while it holds too few."""
        oldest, capacity = replay.n_added[0] - replay.size(), len(replay.transitions)
        rows = np.arange(oldest, replay.n_added[0]) % capacity
        transitions = replay.transitions[rows]
        is_step = (transitions["action"] != NOTHING) & (transitions["previous"] >= oldest)
        rows, transitions = rows[is_step], transitions[is_step]
        if len(rows) < _MIN_STEPS:
            return None
        outcomes = np.column_stack([transitions["reward"], transitions["terminated"]]).astype(
            np.float64
        )
        chosen = _sample(outcomes, rng)
        before, after = (
            replay.states.inputs[indices, 1 : 1 + n_features].astype(np.float64)
            for indices in (transitions["previous"][chosen] % capacity, rows[chosen])
        )
        n_actions = replay.masks.shape[1]
        codes = rng.standard_normal((n_actions, min(n_actions - 1, _ACTION_COLUMNS)))
        actions = codes[transitions["action"][chosen]]
        rewards, terminated = outcomes[chosen, 0], outcomes[chosen, 1] > 0
        survived = after[~terminated]
        low, high = survived.min(axis=0, initial=np.inf), survived.max(axis=0, initial=-np.inf)
        turnover = (after - before).var(axis=0) / (2 * before.var(axis=0) + 1e-300)
        return cls(
            raw=before,
            features=standardize(before),
            actions=standardize(actions),
            changes=standardize(after - before),
            rewards=_reward_columns(rewards, terminated),
            terminated=terminated[:, None],
            past_limit=(after < low) | (after > high),
            turnover=turnover,
            draws=np.count_nonzero(~is_step) + len(rows) * turnover,
        )


def feature_weights(replay: ReplayBuffer, n_features: int) -> np.ndarray:
    """Each feature's weight in a distance: 1 if it is needed, and 0 if it is irrelevant.

    The doubtful features together weigh as much as one. If nothing can be told, all weigh 1.
    """
    rng = np.random.default_rng(replay.n_added[0])
    if (steps := StepSample.of(replay, n_features, rng)) is None:
        return np.ones(n_features)
    # A feature that has hardly varied has had no chance to show an effect.
    is_still = np.mean(steps.features == np.median(steps.features, axis=0), axis=0) > 0.9
    needed, is_untried = _controllable(steps), is_still | (steps.draws < _ENOUGH_DRAWS)
    while not np.all(needed | is_untried):
        scores, is_undecided = _score_candidates(steps, needed, rng)
        if scores.max() < 1:
            needed |= is_untried
            # Only a feature that changes slowly could be a goal that is seldom reached.
            in_doubt = is_undecided & (steps.turnover < _SLOW) & ~needed
            weights = needed + in_doubt / np.sqrt(max(in_doubt.sum(), 1))
            return weights if needed.any() else np.ones(n_features)
        # Add one at a time: irrelevant features also seem to explain what a missing one causes.
        needed[scores.argmax()] = True
    return np.ones(n_features)


def _controllable(steps: StepSample) -> np.ndarray:
    """Flags for the features that the actions change, directly or through others.

    Collisions can hide that, so pairs that relate as position and velocity are flagged too.
    """
    features = steps.features
    # Remove the part of each change that the feature's value predicts. The actions may correlate
    # with that part without causing it.
    errors = steps.changes - features * np.mean(features * steps.changes, axis=0)
    ties = np.array([is_explained(column[:, None], errors, _TIED_SHARE) for column in features.T])
    moved = ties.any(axis=0) | ties.any(axis=1)
    causes = np.hstack([steps.actions, features[:, moved]])
    while not moved.all() and (new := is_explained(causes, errors) & ~moved).any():
        moved |= new
        causes = features[:, new]
    # A contact switch follows a position, though it changes too seldom for that to show.
    is_switch = np.all((features == features.min(axis=0)) | (features == features.max(axis=0)), 0)
    left = np.square(residuals(features[:, moved], features)).mean(axis=0)
    return moved | (is_switch & (left < 1 - _FOLLOWING_SHARE))


def _score_candidates(
    steps: StepSample, needed: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, bool]:
    """Score how well each feature explains what the needed ones do not; 1 is significant.

    Also returns whether much of an outcome is unexplained while it is too rare to be tested.
    """
    known = np.c_[np.ones(len(steps.actions)), steps.actions, steps.features[:, needed]]
    outcomes, rest = _unexplained(steps, known, needed, rng)
    errors, scores = np.hstack([outcomes, rest]), np.zeros(len(needed))
    others = np.flatnonzero(~needed & (np.ptp(steps.raw, axis=0) > 0))
    for feature in others:
        column = steps.features[:, [feature]]
        nearness = _nearness(steps.raw[:, [feature]], steps.raw[:, needed])
        probes = np.hstack([column * known, standardize(np.abs(column)) * known, nearness])
        n_tests = len(others) * probes.shape[1] * errors.shape[1]
        scores[feature] = correlation_score(probes, errors) / -ndtri(_FALSE_ALARMS / (2 * n_tests))
    is_large = np.square(outcomes).mean(axis=0) > _UNDECIDED_SHARE
    return scores, bool(np.any(is_large & (effective_blocks(outcomes) < _ENOUGH_BLOCKS)))


def _nearness(goal: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """How much nearer each position is to a candidate goal than to the goals of other times.

    A goal has the same units as a position, and may matter only when the two are close.
    """
    goals = np.array([np.roll(goal, shift * len(goal) // 4) for shift in range(4)])
    actual, *shifted = np.exp(-np.square((positions - goals) / (_NEAR * goal.std())))
    return actual - np.mean(shifted, axis=0)


def _unexplained(
    steps: StepSample, known: np.ndarray, needed: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Residuals given `known`: of the outcomes, and of the changes and the residuals' magnitudes.

    The magnitudes reveal two features that act only through their product.
    """
    directions = rng.standard_normal((known.shape[1], _UNITS)) / np.sqrt(known.shape[1])
    basis = np.hstack([known, known[:, 1:] ** 2, np.maximum(known @ directions, 0)])
    rewards = residuals(
        np.hstack([basis, standardize(1.0 * steps.terminated) * known]), steps.rewards
    )
    # Ends at a limit need no other cause, and would outweigh those at a goal.
    is_inside = ~steps.past_limit[:, needed].any(axis=1, keepdims=True)
    ends = residuals(basis, standardize(1.0 * (steps.terminated & is_inside)))
    changes = residuals(basis, steps.changes[:, needed])
    sizes = residuals(basis, np.abs(np.hstack([rewards, changes])))
    return np.hstack([rewards, ends]), np.hstack([changes, sizes])


def _reward_columns(rewards: np.ndarray, terminated: np.ndarray) -> np.ndarray:
    """The rewards, their ranks and the terminal rewards. Ranks resist a rare, large penalty."""
    final = np.zeros(len(rewards))
    if terminated.any():
        final[terminated] = standardize(rewards[terminated]) / np.sqrt(terminated.mean())
    _, places, ties = np.unique(rewards, return_inverse=True, return_counts=True)
    ranks = (ties.cumsum() - (ties - 1) / 2)[places]  # scipy.stats takes most of a second to import
    return np.c_[standardize(np.c_[rewards, ranks]), final]


def _sample(outcomes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sorted row indices: a random sample, and the rare outcomes such as reaching a goal."""
    if len(outcomes) <= _SAMPLE_SIZE:
        return np.arange(len(outcomes))
    z_scores = np.abs(outcomes - outcomes.mean(axis=0)) / (outcomes.std(axis=0) + 1e-300)
    rare = rng.permutation(np.flatnonzero(z_scores.max(axis=1) > _MAX_DEVIATIONS))
    uniform = rng.choice(len(outcomes), _SAMPLE_SIZE, replace=False)
    return np.union1d(rare[: round(_RARE_SHARE * _SAMPLE_SIZE)], uniform)


def standardize(columns: np.ndarray) -> np.ndarray:
    """Z-scores that outliers hardly affect, so that a few collisions do not decide every fit."""
    for _ in range(2):
        centred = columns - columns[0] - (columns - columns[0]).mean(axis=0)
        scaled = centred / (centred.std(axis=0) + 1e-300)
        columns = scaled.clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)
    return scaled


def residuals(design: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The residuals of a ridge regression."""
    gram = design.T @ design + _RIDGE * len(design) * np.eye(design.shape[1])
    return targets - design @ np.linalg.solve(gram, design.T @ targets)


def is_explained(
    causes: np.ndarray, errors: np.ndarray, min_share: float = _MIN_SHARE
) -> np.ndarray:
    """Flags for the columns of `errors` that `causes` clearly explain.

    The shifted copies keep the causes' drift and the errors' bursts, and lose only their relation.
    """
    shares = []
    for shift in (0.0, *_SHIFTS):
        design = np.roll(causes, round(shift * len(causes)), axis=0)
        shares.append(np.square(errors - residuals(design, errors)).mean(axis=0))
    return shares[0] > np.clip(
        _SHIFT_FACTOR * np.max(shares[1:], axis=0), min_share, _CONCLUSIVE_SHARE
    )


def correlation_score(probes: np.ndarray, errors: np.ndarray) -> float:
    """The strongest correlation of a probe with a column of `errors`, in standard errors.

    `errors` are residuals of standardised targets. A negligible effect counts for nothing.
    """
    sums = _blocks(probes).mT @ _blocks(errors)
    total, squares = sums.sum(axis=0), np.square(probes).sum(axis=0)
    counts = total**2 > _NEGLIGIBLE_SHARE * len(probes) * squares[:, None]
    return np.max(np.abs(total[counts]) / np.linalg.norm(sums, axis=0)[counts], initial=0)


def effective_blocks(errors: np.ndarray) -> np.ndarray:
    """For each column, the number of blocks that its squares are in effect spread over."""
    energies = np.square(_blocks(errors)).sum(axis=1)
    return energies.sum(axis=0) ** 2 / (np.square(energies).sum(axis=0) + 1e-300)


def _blocks(columns: np.ndarray) -> np.ndarray:
    filled = np.pad(columns, ((0, -len(columns) % _BLOCK), (0, 0)))
    return filled.reshape(-1, _BLOCK, columns.shape[1])
