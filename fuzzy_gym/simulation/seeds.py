"""Episode seeds, from a range of their own for each purpose."""

import numpy as np

# Ranges cannot meet, whatever seeds the user picks: no certificate reuses a seed that chose it.
PURPOSES = (
    "imitation",
    "refinement",
    "selection",
    "certificate",
    "evaluation",
    "baseline",
    "checks",
    "robustness",
    "edges",
)
_RANGE = 10**8


class Seeds:
    """Hands out seeds that it has not handed out before."""

    def __init__(self, purpose: str, seed: int) -> None:
        start = int(np.random.default_rng(seed).integers(_RANGE // 2))
        self._next = (1 + PURPOSES.index(purpose)) * _RANGE + start

    def take(self, count: int) -> np.ndarray:
        self._next += count
        return np.arange(self._next - count, self._next)
