"""The one or two features that a picture shows, and where the others are held."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from fuzzy_gym.reports.drawing import cell_edges
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.spaces import NO_BOUND, Space

RESOLUTION = 192
MAX_DISCRETE_POINTS = 1000
_PROBES = 2000
_CONTENDERS = 4


@dataclass(frozen=True, eq=False)
class Plane:
    """A grid over the `shown` features. Every other feature has its value in `reference`."""

    space: Space
    shown: tuple[int, ...]
    points: tuple[np.ndarray, ...]
    reference: np.ndarray

    @classmethod
    def of(
        cls,
        policy: Policy,
        visited: np.ndarray | None = None,
        shown: Sequence[int] | None = None,
        reference: np.ndarray | None = None,
    ) -> "Plane":
        """By default, the features that sway the action most, through a typical visited state."""
        space, landmarks = policy.observation_space, _landmarks(policy)
        if visited is None:
            visited = _stand_ins(space, landmarks)
        if shown is None:
            shown = _most_influential(policy, visited)
        require(
            len(set(shown)) == len(shown) <= 2 and shown and set(shown) <= set(range(space.size)),
            f"choose one or two different features from 0 to {space.size - 1}, not {list(shown)}",
        )
        points = [_points(space, i, np.append(visited[:, i], landmarks[i])) for i in shown]
        reference = _typical(visited) if reference is None else reference
        return cls(space, tuple(shown), tuple(points), reference)

    @property
    def is_line(self) -> bool:
        return len(self.shown) == 1

    @property
    def is_slice(self) -> bool:
        return len(self.shown) < self.space.size

    @cached_property
    def features(self) -> np.ndarray:
        """Every point of the grid, (points, d)."""
        grids = np.meshgrid(*self.points)
        features = np.tile(self.reference.astype(np.float32), (grids[0].size, 1))
        features[:, self.shown] = np.stack([grid.ravel() for grid in grids], axis=1)
        return features

    def field(self, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """`function` of the features at every point, as (y, x, ...) or, on a line, (x, ...)."""
        batches = np.array_split(self.features, RESOLUTION // 16)
        values = np.concatenate([function(batch) for batch in batches if len(batch)])
        return values.reshape(*(len(axis) for axis in self.points[::-1]), *values.shape[1:])

    def held(self) -> str:
        """A sentence on the features that are not shown."""
        names = self.space.names()
        others = [i for i in range(self.space.size) if i not in self.shown]
        listed = ", ".join(f"{names[i]} = {self.reference[i]:.3g}" for i in others[:6])
        more = f" and {len(others) - 6} more" if len(others) > 6 else ""
        return f"The maps are a slice at {listed}{more}." if others else ""

    def frame(self, axes: Axes, title: str) -> None:
        axes.set_title(title)
        sides: Any = ((axes.xaxis, axes.set_xlim), (axes.yaxis, axes.set_ylim))
        for feature, points, (axis, set_limits) in zip(
            self.shown, self.points, sides, strict=False
        ):
            axis.set_label_text(self.space.names()[feature], parse_math=False)
            whole = bool(self.space.discrete[feature])
            axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5], integer=whole, min_n_ticks=1))
            set_limits(*cell_edges(points)[[0, -1]])


def _landmarks(policy: Policy) -> list[np.ndarray]:
    """For each feature, the values at which the partition has a centre or an edge."""
    landmarks = [np.empty(0)] * policy.observation_space.size
    for position, own in zip(policy.positions, policy.partition.landmarks, strict=False):
        landmarks[position] = own
    return landmarks


def _stand_ins(space: Space, landmarks: list[np.ndarray]) -> np.ndarray:
    """States to go by where no episode was played."""
    rng, columns = np.random.default_rng(0), []
    for feature, known in enumerate(landmarks):
        if len(known) < 2:
            middle = np.clip(0, space.low[feature], space.high[feature])
            known = _points(space, feature, np.append(known, middle), at_bounds=True)
        columns.append(rng.choice(known, _PROBES))
    states = np.stack(columns, axis=1)
    return np.where(space.discrete, states.round(), states).astype(np.float32)


def _points(space: Space, feature: int, known: np.ndarray, at_bounds: bool = False) -> np.ndarray:
    """The declared range, unless it is unbounded or the known values fill little of it."""
    low, high = space.low[feature], space.high[feature]
    if space.discrete[feature]:
        return np.arange(low, high + 1, np.ceil((high - low + 1) / MAX_DISCRETE_POINTS))
    spread = float(np.ptp(known))
    bounded = max(-low, high) < NO_BOUND
    if not (bounded and (at_bounds or spread == 0 or spread > (high - low) / 2)):
        margin = spread / 8 or max(1.0, abs(known[0]))
        low, high = max(low, known.min() - margin), min(high, known.max() + margin)
    if low >= high:
        return np.array([low])
    return np.linspace(low, high, 2 * RESOLUTION + 1)[1::2]


def _most_influential(policy: Policy, states: np.ndarray) -> list[int]:
    """Two features that change the action when shuffled among the states, and fill a picture."""
    size = policy.observation_space.size
    if size <= 2:
        return list(range(size))
    if len(policy.positions) <= 2:
        return policy.positions.tolist()
    rng = np.random.default_rng(0)
    probes = rng.choice(states, min(_PROBES, 32 * _PROBES // size))
    actions, effects = policy.act(probes), []
    for feature in range(size):
        shuffled = probes.copy()
        shuffled[:, feature] = rng.permutation(probes[:, feature])
        change = np.abs(policy.act(shuffled).astype(float) - actions)
        effects.append(np.mean(change if policy.action_space.kind == "box" else change > 0))
    leading = sorted(np.argsort(-np.array(effects), kind="stable")[:_CONTENDERS].tolist())

    def merit(pair: tuple[int, int]) -> float:
        # A sine against its cosine is only a circle, however much both matter.
        filled = np.count_nonzero(np.histogramdd(probes[:, pair].astype(float), bins=24)[0])
        return filled * (effects[pair[0]] + effects[pair[1]] + 1e-9)

    return list(max(combinations(leading, 2), key=merit))


def _typical(states: np.ndarray) -> np.ndarray:
    """The state nearest the median, which itself may be impossible (a sine and a cosine of 0)."""
    spread = states.std(axis=0)
    offsets = (states - np.median(states, axis=0)) / np.where(spread > 0, spread, 1)
    return states[np.abs(offsets).sum(axis=1).argmin()]
