"""The shape of the return around its mean, learned by a distributional Bellman update.

Each cell and action holds a categorical distribution of D = Z - Q. Since Z(x, a) is distributed
as r + gamma Z(x', a*),

    D(x, a)  =  r + gamma Q(x', a*) - Q(x, a)  +  gamma D(x', a*)

Slopes thus slide a distribution along the return axis, and probabilities stay probabilities.
"""

import math
from typing import NamedTuple

import numpy as np

from fuzzy_gym.distributional.jit import REORDER, kernel
from fuzzy_gym.distributional.partitions import LocatedStates
from fuzzy_gym.distributional.q_learning import SEGMENT_LENGTH, QTable, UpdateRule, evaluate_actions
from fuzzy_gym.distributional.replay import NOTHING, ReplayBuffer, random_row, row_before
from fuzzy_gym.distributional.support import regrid, shift_to_mean

MIDDLE = 31
# Atoms are densest around 0, so that one support serves states of both low and high variance.
UNIT_ATOMS = np.linspace(-1, 1, 2 * MIDDLE + 1) * np.abs(np.linspace(-1, 1, 2 * MIDDLE + 1))
# A cell's n-th target counts as n ** (FORGETTING - 1), so those of earlier policies fade.
FORGETTING = 6.0
_MAX_END_MASS = 0.01
_PER_GAP = 1 / np.diff(UNIT_ATOMS)


class Deviations(NamedTuple):
    probabilities: np.ndarray  # (cells, actions, atoms), on the atoms reach * UNIT_ATOMS
    counts: np.ndarray  # (cells, actions): the weight of the targets so far
    reach: np.ndarray  # (1,), which grows to hold the deviations

    @classmethod
    def certain(cls, n_cells: int, n_actions: int) -> "Deviations":
        probabilities = np.zeros((n_cells, n_actions, len(UNIT_ATOMS)), np.float32)
        probabilities[..., MIDDLE] = 1
        return cls(probabilities, np.zeros((n_cells, n_actions)), np.full(1, 1e-60))


@kernel(fastmath=REORDER, _nrt=False)
def project(probabilities: np.ndarray, shift: float, factor: float, out: np.ndarray) -> None:
    """Write the Cramér projection of `shift + factor * D` onto UNIT_ATOMS into `out`."""
    out[:] = 0
    below = 0
    for atom in range(len(UNIT_ATOMS)):
        value = min(max(shift + factor * UNIT_ATOMS[atom], -1.0), 1.0)
        while UNIT_ATOMS[below + 1] < value:
            below += 1
        upper = min((value - UNIT_ATOMS[below]) * _PER_GAP[below], 1.0)
        out[below] += probabilities[atom] * (1.0 - upper)
        out[below + 1] += probabilities[atom] * upper


@kernel(fastmath=REORDER, _nrt=False)
def blend(
    deviations: Deviations, states: LocatedStates, row: int, action: int, out: np.ndarray
) -> None:
    out[:] = 0
    for k in range(states.cells.shape[1]):
        weight = states.weights[row, k]
        probabilities = deviations.probabilities[states.cells[row, k], action]
        for atom in range(len(out)):
            out[atom] += weight * probabilities[atom]


@kernel(fastmath=REORDER, _nrt=False)
def _mix_in(
    deviations: Deviations, states: LocatedStates, row: int, action: int, target: np.ndarray
) -> None:
    """Malle's Eq. 4.4, with a step that falls as a cell gathers targets."""
    for k in range(states.cells.shape[1]):
        cell, weight = states.cells[row, k], states.weights[row, k]
        step = np.float32(
            FORGETTING * weight / (deviations.counts[cell, action] + FORGETTING * weight)
        )
        deviations.counts[cell, action] += weight
        probabilities = deviations.probabilities[cell, action]
        for atom in range(len(probabilities)):
            # The floor keeps fading mass out of the subnormal numbers, which are slow.
            mixed = probabilities[atom] + step * (target[atom] - probabilities[atom])
            probabilities[atom] = max(mixed, np.float32(1e-20))


@kernel
def _widen(deviations: Deviations, reach: float, pending: np.ndarray) -> None:
    """Move every distribution, and the `pending` one, to atoms that reach further."""
    factor, deviations.reach[0] = deviations.reach[0] / reach, reach
    for probabilities in deviations.probabilities.reshape(-1, len(UNIT_ATOMS)):
        project(probabilities.copy(), 0.0, factor, probabilities)
    project(pending.copy(), 0.0, factor, pending)


@kernel
def learn_deviations(
    deviations: Deviations,
    q_table: QTable,
    replay: ReplayBuffer,
    n_segments: int,
    rule: UpdateRule,
    random_state: np.ndarray,
) -> None:
    """Back distributions up along replayed segments.

    A backup spans as many steps as were greedy, so it is exact for the greedy policy, and the
    blur of projecting and of mixing cells enters once and not at every step.
    """
    q = np.empty(q_table.table.shape[1])
    tail, target = np.empty((2, len(UNIT_ATOMS)), np.float32)
    for _ in range(n_segments):
        row = random_row(replay, rule.recency, random_state)
        best, on_policy = evaluate_actions(q_table, replay, row, q), False
        for _ in range(SEGMENT_LENGTH):
            transition = replay.transitions[row]
            if not on_policy:  # from here the return is `next_return + discount * tail`
                next_return, discount = q[best], 0.0 if transition["terminated"] else 1.0
                blend(deviations, replay.states, row, best, tail)
            row, action = row_before(replay, row), transition["action"]
            if row == NOTHING:
                break
            best, on_policy = evaluate_actions(q_table, replay, row, q), False
            if action == NOTHING:
                continue
            next_return = transition["reward"] + rule.gamma * next_return
            discount *= rule.gamma
            shift, on_policy = next_return - q[action], q[action] >= q[best]
            if not math.isfinite(shift):
                break
            if 2 * abs(shift) > deviations.reach[0]:
                _widen(deviations, 4 * abs(shift), tail)
            project(tail, shift / deviations.reach[0], discount, target)
            _mix_in(deviations, replay.states, row, action, target)
            if target[0] + target[-1] > _MAX_END_MASS:
                _widen(deviations, 2 * deviations.reach[0], tail)


@kernel
def interpolate(deviations: Deviations, states: LocatedStates) -> np.ndarray:
    """Probabilities (n, actions, atoms) of the deviations at `states`."""
    shapes = np.empty((len(states.inputs), *deviations.probabilities.shape[1:]), np.float32)
    for row in range(len(shapes)):
        for action in range(shapes.shape[1]):
            blend(deviations, states, row, action, shapes[row, action])
    return shapes


@kernel
def to_return_distributions(
    shapes: np.ndarray, reach: float, q: np.ndarray, atoms: np.ndarray
) -> np.ndarray:
    """Distributions of the return on even `atoms`, with these shapes and exactly the means `q`."""
    out, placed = np.empty((*q.shape, len(atoms))), np.empty(len(atoms))
    for row, action in np.ndindex(q.shape):
        shape = shapes[row, action].astype(np.float64)
        shape /= shape.sum()
        centred = reach * (UNIT_ATOMS - (shape * UNIT_ATOMS).sum())
        regrid(shape, q[row, action] + centred, atoms, placed)
        shift_to_mean(placed, atoms, q[row, action], out[row, action])
    return out
