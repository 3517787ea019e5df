"""Mean returns: a value and slopes for each cell and action, fitted to replayed lambda-returns.

Q(x, a) = sum_j w_j(x) (value[j, a] + slopes[j, a] . (x - z_j))
"""

import math
from typing import NamedTuple

import numpy as np

from fuzzy_gym.distributional.choice import uniform
from fuzzy_gym.distributional.compiling import REORDER, kernel
from fuzzy_gym.distributional.lanes import WIDTH, load, repeat, store, total
from fuzzy_gym.distributional.nearest import States
from fuzzy_gym.distributional.replay import NOTHING, Replay, random_row, row_before

STRETCH = 32  # steps replayed together: the furthest that one backup looks ahead
IMITATION_STEP = 0.4


class Means(NamedTuple):
    """Along each last axis, slot 0 is for the value and the next d are for the slopes."""

    table: np.ndarray  # (cells, actions, padded)
    centers: np.ndarray  # (cells, padded): 0, then z_j
    gains: np.ndarray  # (cells, padded): 1, then factors that take the units out of x - z_j


class Rule(NamedTuple):
    """The constants of the update. `AdaptiveSettings` describes all but the last."""

    gamma: float
    trace_decay: float
    off_policy_trace: float
    sharing: float
    recency: float
    most_blame: float  # the largest loss that is traced back past an action that is not greedy


@kernel(inline="always")
def read(means: Means, states: States, row: int, action: int) -> float:
    table, centers, inputs = means.table, means.centers, states.inputs
    terms = repeat(0.0)
    for lane in range(0, table.shape[2], WIDTH):
        state = load(inputs, (row, lane))
        for k in range(states.cells.shape[1]):
            cell = states.cells[row, k]
            basis = (state - load(centers, (cell, lane))) * repeat(states.weights[row, k])
            terms = terms + basis * load(table, (cell, action, lane))
    return total(terms)


@kernel(_nrt=False)
def write(
    means: Means, states: States, row: int, action: int, target: float, step: float, sharing: float
) -> float:
    """Move Q(x, action) by `step` of its error, and the other actions by `sharing` of that.

    This is normalised least mean squares. Returns the error.
    """
    table, centers, gains = means
    inputs, cells, weights = states
    terms, squares = repeat(0.0), repeat(0.0)
    for lane in range(0, table.shape[2], WIDTH):
        state = load(inputs, (row, lane))
        for k in range(cells.shape[1]):
            cell = cells[row, k]
            basis = (state - load(centers, (cell, lane))) * repeat(weights[row, k])
            terms = terms + basis * load(table, (cell, action, lane))
            unitless = basis * load(gains, (cell, lane))
            squares = squares + unitless * unitless
    error = target - total(terms)
    norm = total(squares)
    if not math.isfinite(error * norm):  # a state vastly outside the range that was fitted
        return 0.0
    shared, own = repeat(sharing * step * error), repeat((1.0 - sharing) * step * error)
    for lane in range(0, table.shape[2], WIDTH):
        state = load(inputs, (row, lane))
        for k in range(cells.shape[1]):
            cell = cells[row, k]
            gain = load(gains, (cell, lane))
            basis = (state - load(centers, (cell, lane))) * repeat(weights[row, k])
            direction = basis * gain * repeat(1.0 / norm) * gain
            for other in range(table.shape[1] if sharing else 0):
                at = (cell, other, lane)
                store(table, at, load(table, at) + direction * shared)
            at = (cell, action, lane)
            store(table, at, load(table, at) + direction * own)
    return error


@kernel(_nrt=False)
def appraise(means: Means, replay: Replay, row: int, q: np.ndarray) -> int:
    """Fill `q` with the state's values, 0 if it is terminal; return its best allowed action."""
    best, highest = 0, -np.inf
    for action in range(len(q)):
        q[action] = (
            0 if replay.arrivals[row]["terminated"] else read(means, replay.states, row, action)
        )
        if replay.masks[row, action] and q[action] > highest:
            best, highest = action, q[action]
    return best


@kernel
def value_limits(reward_range: np.ndarray, gamma: float) -> tuple[float, float]:
    """The least and most that any return can be.

    `reward_range` holds the lowest and highest reward, or 0, of steps that went on and then of
    steps that ended an episode.
    """
    horizon = 1.0 / max(1.0 - gamma, 1e-12)
    return (
        min(reward_range[0, 0] * horizon, reward_range[1, 0]),
        max(reward_range[0, 1] * horizon, reward_range[1, 1]),
    )


@kernel
def lambda_returns(
    means: Means,
    replay: Replay,
    last_rows: np.ndarray,
    rule: Rule,
    limits: tuple[float, float],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows, actions and targets for the stretches of steps that end at `last_rows`."""
    rows, actions = np.empty((2, len(last_rows) * STRETCH), np.int64)
    targets, count = np.empty(len(rows)), 0
    q = np.empty(means.table.shape[1])
    low, high = limits
    for row in last_rows:
        ahead = min(max(q[appraise(means, replay, row, q)], low), high)
        for _ in range(STRETCH):
            arrival = replay.arrivals[row]
            row, action = row_before(replay, row), arrival["action"]
            if row == NOTHING:
                break
            best = appraise(means, replay, row, q)
            value = min(max(q[best], low), high)
            if action == NOTHING:
                ahead = value
                continue
            target = arrival["reward"] + rule.gamma * ahead
            rows[count], actions[count], targets[count] = row, action, target
            count += 1
            surprise = target - value
            if q[action] < q[best]:
                surprise = rule.off_policy_trace * max(surprise, -rule.most_blame)
            ahead = value + rule.trace_decay * surprise
    return rows[:count], actions[:count], targets[:count]


@kernel
def learn_means(
    means: Means,
    replay: Replay,
    n_stretches: int,
    rule: Rule,
    step: float,
    reward_range: np.ndarray,
    random_state: np.ndarray,
) -> float:
    """Replay random stretches and return the mean absolute error.

    Every target is fixed before the first write, and the writes come in random order.
    """
    last_rows = np.empty(n_stretches, np.int64)
    for i in range(n_stretches):
        last_rows[i] = random_row(replay, rule.recency, random_state)
    limits = value_limits(reward_range, rule.gamma)
    rows, actions, targets = lambda_returns(means, replay, last_rows, rule, limits)
    errors = 0.0
    for last in range(len(rows) - 1, -1, -1):
        i = int(uniform(random_state) * (last + 1))
        errors += abs(
            write(means, replay.states, rows[i], actions[i], targets[i], step, rule.sharing)
        )
        rows[i], actions[i], targets[i] = rows[last], actions[last], targets[last]
    return errors / max(len(rows), 1)


@kernel
def q_values(means: Means, states: States) -> np.ndarray:
    q = np.empty((len(states.inputs), means.table.shape[1]))
    for row in range(len(q)):
        for action in range(q.shape[1]):
            q[row, action] = read(means, states, row, action)
    return q


@kernel
def imitate(means: Means, states: States, q: np.ndarray) -> None:
    """Move the table towards the values `q` (n, actions), in one pass."""
    for row, action in np.ndindex(q.shape):
        write(means, states, row, action, q[row, action], IMITATION_STEP, 0.0)


@kernel(fastmath=REORDER)
def cell_variances(centers: np.ndarray, states: States) -> tuple[np.ndarray, np.ndarray]:
    """For each cell, the weighted sum of squared offsets (cells, d) and the sum of the weights."""
    squares, weight_sums = np.zeros(centers.shape), np.zeros(len(centers))
    for row in range(len(states.inputs)):
        for k in range(states.cells.shape[1]):
            cell, weight = states.cells[row, k], states.weights[row, k]
            weight_sums[cell] += weight
            for feature in range(centers.shape[1]):
                offset = states.inputs[row, 1 + feature] - centers[cell, feature]
                squares[cell, feature] += weight * offset * offset
    return squares, weight_sums
