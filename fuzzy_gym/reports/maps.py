"""Maps of a policy: its partition, values and actions over a plane of one or two features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_rgba, to_rgba_array
from matplotlib.ticker import MaxNLocator

from fuzzy_gym.reports.drawing import (
    BLUE,
    COLORS,
    DIVERGING,
    INK,
    MAX_LEGEND_ENTRIES,
    category_colors,
    cell_edges,
    draw_color_bar,
    draw_field,
    draw_image,
    draw_legend,
)
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.partitions import Representatives
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.spaces import Space

RESOLUTION = 192
MAX_DISCRETE_POINTS = 1000
_PROBES = 2000
_CANDIDATE_FEATURES = 4
MAX_DOTS = 3000
_MAX_BOUND_RATIO = 20


@dataclass(frozen=True, eq=False)
class Plane:
    """A grid over the `plotted` features. Every other feature has its value in `reference`."""

    space: Space
    plotted: tuple[int, ...]
    points: tuple[np.ndarray, ...]
    reference: np.ndarray

    @classmethod
    def of(
        cls,
        policy: Policy,
        visited: np.ndarray | None = None,
        plotted: Sequence[int] | None = None,
        reference: np.ndarray | None = None,
    ) -> "Plane":
        """By default it spans the most influential features, at a typical visited state."""
        space, landmarks = policy.observation_space, _landmarks(policy)
        if visited is None:
            visited = _synthetic_states(space, landmarks)
        if plotted is None:
            plotted = _most_influential(policy, visited)
        require(
            len(set(plotted)) == len(plotted) <= 2
            and plotted
            and set(plotted) <= set(range(space.size)),
            f"choose one or two different features from 0 to {space.size - 1}, not {list(plotted)}",
        )
        points = [_axis_points(space, i, np.append(visited[:, i], landmarks[i])) for i in plotted]
        reference = _typical_state(visited) if reference is None else reference
        return cls(space, tuple(plotted), tuple(points), reference)

    @property
    def is_line(self) -> bool:
        return len(self.plotted) == 1

    @property
    def is_slice(self) -> bool:
        return len(self.plotted) < self.space.size

    @cached_property
    def features(self) -> np.ndarray:
        """Every point of the grid, (points, d)."""
        grids = np.meshgrid(*self.points)
        features = np.tile(self.reference.astype(np.float32), (grids[0].size, 1))
        features[:, self.plotted] = np.stack([grid.ravel() for grid in grids], axis=1)
        return features

    def field(self, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """`function` of the features at every point, as (y, x, ...) or, on a line, (x, ...)."""
        batches = np.array_split(self.features, RESOLUTION // 16)
        values = np.concatenate([function(batch) for batch in batches if len(batch)])
        return values.reshape(*(len(axis) for axis in self.points[::-1]), *values.shape[1:])

    def slice_note(self) -> str:
        """A sentence that gives the values of the features that are not plotted."""
        names = self.space.names()
        others = [i for i in range(self.space.size) if i not in self.plotted]
        values = ", ".join(f"{names[i]} = {self.reference[i]:.3g}" for i in others[:6])
        more = f" and {len(others) - 6} more" if len(others) > 6 else ""
        return f"The maps are a slice at {values}{more}." if others else ""

    def label_axes(self, axes: Axes, title: str) -> None:
        """Set the title, and each axis's label, ticks and limits."""
        axes.set_title(title)
        sides: Any = ((axes.xaxis, axes.set_xlim), (axes.yaxis, axes.set_ylim))
        for feature, points, (axis, set_limits) in zip(
            self.plotted, self.points, sides, strict=False
        ):
            axis.set_label_text(self.space.names()[feature], parse_math=False)
            is_discrete = bool(self.space.discrete[feature])
            axis.set_major_locator(
                MaxNLocator(5, steps=[1, 2, 5], integer=is_discrete, min_n_ticks=1)
            )
            set_limits(*cell_edges(points)[[0, -1]])


def _landmarks(policy: Policy) -> list[np.ndarray]:
    """For each feature, the values at which the partition has a centre or an edge."""
    landmarks = [np.empty(0)] * policy.observation_space.size
    for position, values in zip(policy.positions, policy.partition.landmarks, strict=False):
        landmarks[position] = values
    return landmarks


def _synthetic_states(space: Space, landmarks: list[np.ndarray]) -> np.ndarray:
    """Plausible states, for when no episode was played."""
    rng, columns = np.random.default_rng(0), []
    for feature, known in enumerate(landmarks):
        if len(known) < 2:
            middle = np.clip(0, space.low[feature], space.high[feature])
            known = _axis_points(space, feature, np.append(known, middle), at_bounds=True)
        columns.append(rng.choice(known, _PROBES))
    states = np.stack(columns, axis=1)
    return np.where(space.discrete, states.round(), states).astype(np.float32)


def _axis_points(
    space: Space, feature: int, known: np.ndarray, at_bounds: bool = False
) -> np.ndarray:
    """The declared range, unless it is unbounded or the known values fill little of it."""
    low, high = space.low[feature], space.high[feature]
    if space.discrete[feature]:
        return np.arange(low, high + 1, np.ceil((high - low + 1) / MAX_DISCRETE_POINTS))
    spread = float(np.ptp(known))
    bounded = np.isfinite(space.bounds[:, feature]).all()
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
    leading = sorted(np.argsort(-np.array(effects), kind="stable")[:_CANDIDATE_FEATURES].tolist())

    def merit(pair: tuple[int, int]) -> float:
        # A sine against its cosine is only a circle, however much both matter.
        filled = np.count_nonzero(np.histogramdd(probes[:, pair].astype(float), bins=24)[0])
        return filled * (effects[pair[0]] + effects[pair[1]] + 1e-9)

    return list(max(combinations(leading, 2), key=merit))


def _typical_state(states: np.ndarray) -> np.ndarray:
    """The state nearest the median, which itself may be impossible (a sine and a cosine of 0)."""
    spread = states.std(axis=0)
    offsets = (states - np.median(states, axis=0)) / np.where(spread > 0, spread, 1)
    return states[np.abs(offsets).sum(axis=1).argmin()]


@dataclass(frozen=True, eq=False)
class ActionColors:
    """The colours of one action dimension: a category each if it has few values, or a scale.

    The colour scale spans the action's bounds, unless they are far beyond the given `actions`.
    """

    space: Space
    dimension: int
    actions: np.ndarray

    @cached_property
    def label(self) -> str:
        plain = self.space.size == 1 and not self.space.labels
        return "action" if plain else self.space.names("action")[self.dimension]

    @cached_property
    def bounds(self) -> tuple[float, float]:
        low, high = self.space.low[self.dimension], self.space.high[self.dimension]
        if self.space.kind != "box":
            return low, high
        largest = float(np.abs(self.values(self.actions)).max()) or 1.0
        if max(-low, high) <= _MAX_BOUND_RATIO * largest:
            return low, high
        return max(low, -largest), min(high, largest)

    @cached_property
    def levels(self) -> np.ndarray | None:
        low, high = self.bounds
        few = self.space.kind != "box" and high - low < MAX_LEGEND_ENTRIES
        return np.arange(int(low), int(high) + 1) if few else None

    def values(self, actions: np.ndarray) -> np.ndarray:
        return self.space.flatten(actions)[..., self.dimension]

    def rgba(self, actions: np.ndarray) -> np.ndarray:
        if self.levels is None:
            return self._scale.to_rgba(self.values(actions))
        return category_colors(len(self.levels))[self.values(actions).astype(int) - self.levels[0]]

    def draw_legend(self, axes: Axes) -> None:
        if self.levels is None:
            draw_color_bar(axes, self._scale, self.label)
        else:
            labels = [str(level) for level in self.levels]
            draw_legend(axes, labels, category_colors(len(labels)), self.label)

    @cached_property
    def _scale(self) -> ScalarMappable:
        return ScalarMappable(Normalize(*self.bounds), DIVERGING)


def draw_values(axes: Axes, plane: Plane, values: np.ndarray, title: str, label: str) -> None:
    """A field of the plane as a heat map or, on a line, as a curve."""
    if plane.is_line:
        axes.stairs(values, cell_edges(plane.points[0]), baseline=None, color=BLUE, linewidth=1.6)
        axes.set_ylabel(label, parse_math=False)
    else:
        draw_field(axes, plane.points[0], plane.points[1], values, label)
    plane.label_axes(axes, title)


def draw_actions(
    axes: Axes, plane: Plane, actions: np.ndarray, colors: ActionColors, title: str
) -> None:
    """One dimension of a field of actions."""
    if plane.is_line:
        draw_values(axes, plane, colors.values(actions), title, colors.label)
        _set_action_axis(axes, colors)
    else:
        draw_image(axes, plane.points[0], plane.points[1], colors.rgba(actions))
        colors.draw_legend(axes)
        plane.label_axes(axes, title)


def draw_taken_actions(
    axes: Axes,
    plane: Plane,
    states: np.ndarray,
    actions: np.ndarray,
    colors: ActionColors,
    title: str,
) -> None:
    """Real states, projected on the plane and coloured by the action taken in each."""
    sample = np.random.default_rng(0).permutation(len(states))[:MAX_DOTS]
    places = states[sample][:, plane.plotted].T
    dots: dict[str, Any] = {"s": 9, "rasterized": True, "clip_on": False}
    if plane.is_line:
        axes.scatter(places[0], colors.values(actions[sample]), color=BLUE, **dots)
        _set_action_axis(axes, colors)
    else:
        # A grey background, because the middle of a continuous scale is white.
        axes.set_facecolor("#c9ccd3" if colors.levels is None else "white")
        axes.scatter(places[0], places[1], c=colors.rgba(actions[sample]), linewidths=0, **dots)
        colors.draw_legend(axes)
    plane.label_axes(axes, title)


def draw_partition(axes: Axes, plane: Plane, policy: Policy) -> None:
    """The cells of a policy that has several. For a policy with memory, pass its `core`."""
    partition, count = policy.partition, policy.partition.n_cells
    title = f"Partition: {count:,} {partition.adjective} cells"
    landmarks = dict(zip(policy.positions, partition.landmarks, strict=True))
    if isinstance(partition, Representatives):
        _draw_cells(axes, plane, policy)
        held = np.outer(plane.reference, np.ones(count))
        _draw_centers(axes, plane, [landmarks.get(i, held[i]) for i in plane.plotted])
        title += ", centres projected" * plane.is_slice
    else:
        _draw_edges(axes, plane, landmarks)
    plane.label_axes(axes, title)


def _draw_edges(axes: Axes, plane: Plane, landmarks: dict[int, np.ndarray]) -> None:
    axes.set_facecolor(to_rgba(BLUE, 0.1))
    if plane.is_line:
        axes.set(yticks=[], ylim=(0, 1))
    lines: Any = (
        (axes.vlines, axes.get_xaxis_transform()),
        (axes.hlines, axes.get_yaxis_transform()),
    )
    for feature, points, (draw, across) in zip(plane.plotted, plane.points, lines, strict=False):
        edges = landmarks.get(feature, np.empty(0))
        if feature in landmarks and not len(edges) and plane.space.discrete[feature]:
            edges = cell_edges(points)
        width = min(1, 30 / max(len(edges), 1))
        draw(edges, 0, 1, transform=across, color=BLUE, linewidth=width)


def _draw_cells(axes: Axes, plane: Plane, policy: Policy) -> None:
    """Each point has the colour of its strongest cell, paler where that cell's weight is low."""
    cells, weights = np.moveaxis(plane.field(partial(_strongest_cell, policy)), -1, 0)
    rgba = to_rgba_array(COLORS)[cells.astype(int) % len(COLORS)]
    rgba[..., 3] = 0.1 + 0.55 * weights / weights.max()
    x = plane.points[0]
    if plane.is_line:
        axes.bar(x, weights, np.diff(cell_edges(x)), color=rgba, linewidth=0)
        axes.set(ylabel="weight of the strongest cell", ylim=(0, 1.1))
        return
    if not plane.space.discrete[list(plane.plotted)].any():
        rgba[:-1][np.diff(cells, axis=0) != 0] = 1
        rgba[:, :-1][np.diff(cells, axis=1) != 0] = 1
    draw_image(axes, x, plane.points[1], rgba)


def _draw_centers(axes: Axes, plane: Plane, centers: list[np.ndarray]) -> None:
    """A few centres are numbered as the rules are, in the colours of their cells."""
    count = len(centers[0])
    x, y = centers[0], np.ones(count) if plane.is_line else centers[1]
    if count > len(COLORS):
        axes.scatter(x, y, s=max(400 / count, 2), color=INK, linewidths=0, zorder=3)
        return
    axes.scatter(x, y, s=40, c=COLORS[:count], edgecolors=INK, zorder=3)
    for number, place in enumerate(zip(x, y, strict=True), 1):
        axes.annotate(str(number), place, (4, 4), textcoords="offset points")


def _strongest_cell(policy: Policy, features: np.ndarray) -> np.ndarray:
    """The index and the weight of the cell with the most weight, (n, 2)."""
    cells, weights, *_ = policy.partition.locate(features[:, policy.positions])
    best = weights.argmax(axis=1)
    if not isinstance(cells, slice):
        best = cells[np.arange(len(features)), best]
    return np.stack([best, weights.max(axis=1)], axis=1)


def _set_action_axis(axes: Axes, colors: ActionColors) -> None:
    low, high = colors.bounds
    margin = (high - low) / 10 or 1
    axes.set_ylim(low - margin, high + margin)
    axes.set_ylabel(colors.label, parse_math=False)
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=colors.space.kind != "box"))
