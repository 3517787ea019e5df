"""A policy's partition, values and actions, drawn over a plane."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_rgba, to_rgba_array
from matplotlib.ticker import MaxNLocator

from fuzzy_gym.reports.drawing import (
    MAX_LEGEND_ENTRIES,
    category_colors,
    cell_edges,
    draw_color_bar,
    draw_field,
    draw_image,
    draw_key,
)
from fuzzy_gym.reports.plane import Plane
from fuzzy_gym.reports.style import BLUE, COLORS, DIVERGING, INK
from fuzzy_gym.runtime.partitions import Partition, Representatives
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.spaces import Space

MAX_DOTS = 3000
_MOST_UNUSED = 20


@dataclass(frozen=True, eq=False)
class ActionColors:
    """How one dimension of the action is coloured: by name where it has few values.

    Given the actions that will be `shown`, the scale leaves out bounds that are far beyond them.
    """

    space: Space
    dimension: int
    shown: np.ndarray | None = None

    @cached_property
    def label(self) -> str:
        plain = self.space.size == 1 and not self.space.labels
        return "action" if plain else self.space.names("action")[self.dimension]

    @cached_property
    def bounds(self) -> tuple[float, float]:
        low, high = self.space.low[self.dimension], self.space.high[self.dimension]
        if self.space.kind != "box" or (self.shown is None and self.space.bounded):
            return low, high
        largest = 1.0 if self.shown is None else float(np.abs(self.values(self.shown)).max()) or 1.0
        if max(-low, high) <= _MOST_UNUSED * largest:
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

    def explain(self, axes: Axes) -> None:
        if self.levels is None:
            draw_color_bar(axes, self._scale, self.label)
        else:
            labels = [str(level) for level in self.levels]
            draw_key(axes, labels, category_colors(len(labels)), self.label)

    @cached_property
    def _scale(self) -> ScalarMappable:
        return ScalarMappable(Normalize(*self.bounds), DIVERGING)


def draw_numbers(axes: Axes, plane: Plane, values: np.ndarray, title: str, label: str) -> None:
    """A field of the plane as a heat map or, on a line, as a curve."""
    if plane.is_line:
        axes.stairs(values, cell_edges(plane.points[0]), baseline=None, color=BLUE, linewidth=1.6)
        axes.set_ylabel(label, parse_math=False)
    else:
        draw_field(axes, plane.points[0], plane.points[1], values, label)
    plane.frame(axes, title)


def draw_actions(
    axes: Axes, plane: Plane, actions: np.ndarray, colors: ActionColors, title: str
) -> None:
    """One dimension of a field of actions."""
    if plane.is_line:
        draw_numbers(axes, plane, colors.values(actions), title, colors.label)
        _span_actions(axes, colors)
    else:
        draw_image(axes, plane.points[0], plane.points[1], colors.rgba(actions))
        colors.explain(axes)
        plane.frame(axes, title)


def draw_taken_actions(
    axes: Axes,
    plane: Plane,
    states: np.ndarray,
    actions: np.ndarray,
    colors: ActionColors,
    title: str,
) -> None:
    """Real states, projected on the plane and coloured by the action taken in each."""
    some = np.random.default_rng(0).permutation(len(states))[:MAX_DOTS]
    places = states[some][:, plane.shown].T
    dots: dict[str, Any] = {"s": 9, "rasterized": True, "clip_on": False}
    if plane.is_line:
        axes.scatter(places[0], colors.values(actions[some]), color=BLUE, **dots)
        _span_actions(axes, colors)
    else:
        # A grey ground, because the middle of a continuous scale is white.
        axes.set_facecolor("#c9ccd3" if colors.levels is None else "white")
        axes.scatter(places[0], places[1], c=colors.rgba(actions[some]), linewidths=0, **dots)
        colors.explain(axes)
    plane.frame(axes, title)


def draw_partition(axes: Axes, plane: Plane, policy: Policy) -> None:
    """For a policy of several cells, with no memory in front of them."""
    partition, count = policy.partition, policy.partition.n_cells
    title = f"Partition: {count:,} {partition.adjective} cells"
    landmarks = dict(zip(policy.positions, partition.landmarks, strict=True))
    if isinstance(partition, Representatives):
        _draw_cells(axes, plane, lambda x: _strongest_cell(partition, x[:, policy.positions]))
        held = np.outer(plane.reference, np.ones(count))
        _draw_centers(axes, plane, [landmarks.get(i, held[i]) for i in plane.shown])
        title += ", centres projected" * plane.is_slice
    else:
        _draw_edges(axes, plane, landmarks)
    plane.frame(axes, title)


def _draw_edges(axes: Axes, plane: Plane, landmarks: dict[int, np.ndarray]) -> None:
    axes.set_facecolor(to_rgba(BLUE, 0.1))
    if plane.is_line:
        axes.set(yticks=[], ylim=(0, 1))
    lines: Any = (
        (axes.vlines, axes.get_xaxis_transform()),
        (axes.hlines, axes.get_yaxis_transform()),
    )
    for feature, points, (draw, across) in zip(plane.shown, plane.points, lines, strict=False):
        edges = landmarks.get(feature, np.empty(0))
        if feature in landmarks and not len(edges) and plane.space.discrete[feature]:
            edges = cell_edges(points)
        width = min(1, 30 / max(len(edges), 1))
        draw(edges, 0, 1, transform=across, color=BLUE, linewidth=width)


def _draw_cells(axes: Axes, plane: Plane, strongest: Callable[[np.ndarray], np.ndarray]) -> None:
    """Each point has the colour of its strongest cell, paler where that cell's weight is low."""
    cells, weights = np.moveaxis(plane.field(strongest), -1, 0)
    rgba = to_rgba_array(COLORS)[cells.astype(int) % len(COLORS)]
    rgba[..., 3] = 0.1 + 0.55 * weights / weights.max()
    x = plane.points[0]
    if plane.is_line:
        axes.bar(x, weights, np.diff(cell_edges(x)), color=rgba, linewidth=0)
        axes.set(ylabel="weight of the strongest cell", ylim=(0, 1.1))
        return
    if not plane.space.discrete[list(plane.shown)].any():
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


def _strongest_cell(partition: Partition, features: np.ndarray) -> np.ndarray:
    """Its number and its weight, (n, 2)."""
    cells, weights, *_ = partition.locate(features)
    best = weights.argmax(axis=1)
    if not isinstance(cells, slice):
        best = cells[np.arange(len(features)), best]
    return np.stack([best, weights.max(axis=1)], axis=1)


def _span_actions(axes: Axes, colors: ActionColors) -> None:
    low, high = colors.bounds
    margin = (high - low) / 10 or 1
    axes.set_ylim(low - margin, high + margin)
    axes.set_ylabel(colors.label, parse_math=False)
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=colors.space.kind != "box"))
