"""The natural gradient of one affine map, with its Fisher matrix as a Kronecker product."""

from typing import NamedTuple

import numpy as np

# A spread below this share of a column's size is rounding error.
_CONSTANT = 1e-12


def inverse_spread(columns: np.ndarray) -> np.ndarray:
    """1 over each column's standard deviation; 0 for a constant one."""
    spread = (columns - columns[0]).std(axis=0)
    varies = spread > _CONSTANT * np.abs(columns[0])
    return np.divide(1, spread, out=np.zeros_like(spread), where=varies)


class Block(NamedTuple):
    """An affine map y = W x + b within a policy, on n states. Its matrix is [W b], (o, i + 1)."""

    inputs: np.ndarray  # (n, i): x
    deltas: np.ndarray  # (n, o): the derivative by y of each state's log-likelihood
    units: np.ndarray  # (o,): a large change in each y


class Frame(NamedTuple):
    """Coordinates for changes to a block's matrix in which neither x nor y has units."""

    center: np.ndarray  # (i,)
    scale: np.ndarray  # (i,)
    units: np.ndarray  # (o,)

    @classmethod
    def of(cls, block: Block) -> "Frame":
        return cls(_emphasis(block) @ block.inputs, inverse_spread(block.inputs), block.units)

    def change(self, standard: np.ndarray) -> np.ndarray:
        """The change in [W b] for one in these coordinates. Slopes tilt about the centre."""
        slopes = standard[:, :-1] * self.scale
        return self.units[:, None] * np.c_[slopes, standard[:, -1] - slopes @ self.center]


def natural_gradient(block: Block, slopes: np.ndarray, damping: float) -> np.ndarray:
    """G^-1 E[slope x^T] A^-1, with G = E[delta delta^T] and A = E[x x^T]: (o, i + 1).

    `slopes` (n, o) are the objective's derivatives by y, such as advantage times delta.

    Martens and Grosse 2015, "Optimizing Neural Networks with Kronecker-factored Approximate
    Curvature". Here A weights each state by its squared delta, so that a unit or a rule is measured
    where it acts. `damping` is added to both factors in the block's `Frame`, as a share of their
    usual size: it keeps weights small along directions that the states barely show.
    """
    frame, count = Frame.of(block), len(slopes)
    inputs = np.c_[(block.inputs - frame.center) * frame.scale, np.ones(count)]
    deltas = block.deltas * block.units
    gradient = (slopes * block.units).T @ inputs / count
    of_inputs = (inputs.T * _emphasis(block)) @ inputs
    of_deltas = deltas.T @ deltas / count
    of_inputs += damping * np.eye(len(of_inputs))
    of_deltas += damping * (of_deltas.diagonal().mean() or 1) * np.eye(len(of_deltas))
    return frame.change(np.linalg.solve(of_deltas, np.linalg.solve(of_inputs, gradient.T).T))


def _emphasis(block: Block) -> np.ndarray:
    """Each state's share (n,) of the block's effect."""
    effects = np.square(block.deltas) @ np.square(block.units)
    return effects / effects.sum() if effects.any() else np.full(len(effects), 1 / len(effects))
