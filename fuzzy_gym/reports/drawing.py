"""Pieces that figures share. Each draws on the axes that it is given.

A field is an array (len(y), len(x)) over the points of two rising axes, as `np.meshgrid` makes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import to_rgba_array
from matplotlib.patches import Circle, Patch
from matplotlib.typing import ColorType

from fuzzy_gym.envs import surface
from fuzzy_gym.envs.terrain import PUSHES, Terrain
from fuzzy_gym.reports.style import COLORS, INK, RED

MAX_LEGEND_ENTRIES = 12


def cell_edges(points: np.ndarray) -> np.ndarray:
    """The boundaries of the cells around evenly spaced points."""
    step = points[1] - points[0] if len(points) > 1 else 1.0
    return np.append(points - step / 2, points[-1] + step / 2)


def category_colors(count: int) -> np.ndarray:
    """RGBA rows: the palette while it lasts, then a smooth scale."""
    if count <= len(COLORS):
        return to_rgba_array(COLORS[:count])
    return colormaps["turbo"](np.linspace(0.05, 0.95, count))


def draw_field(
    axes: Axes, x: np.ndarray, y: np.ndarray, values: np.ndarray, label: str = "", **options: Any
) -> None:
    """A heat map with its colour bar. `options` go to `imshow`: cmap, vmin, vmax."""
    draw_color_bar(axes, draw_image(axes, x, y, values, **options), label)


def draw_color_bar(axes: Axes, scale: ScalarMappable, label: str) -> None:
    bar = axes.figure.colorbar(scale, cax=axes.inset_axes((1.03, 0, 0.04, 1)))
    bar.set_label(label, parse_math=False)
    bar.ax.spines[:].set_visible(False)


def draw_image(axes: Axes, x: np.ndarray, y: np.ndarray, values: np.ndarray, **options: Any) -> Any:
    """A field of numbers or of RGBA colours, with no colour bar."""
    (left, right), (bottom, top) = cell_edges(x)[[0, -1]], cell_edges(y)[[0, -1]]
    extent = (left, right, bottom, top)
    return axes.imshow(
        values, origin="lower", extent=extent, aspect="auto", interpolation="nearest", **options
    )


def draw_key(axes: Axes, labels: Sequence[str], colors: np.ndarray, title: str = "") -> None:
    """A legend of coloured squares beside the axes, unless it would be too long to read."""
    if len(labels) <= MAX_LEGEND_ENTRIES:
        squares = [Patch(color=color) for color in colors]
        key = axes.legend(
            squares, labels, title=title, loc="upper left", bbox_to_anchor=(1, 1), handlelength=1
        )
        key.get_title().set_parse_math(False)


def draw_distributions(
    axes: Axes, atoms: np.ndarray, probabilities: np.ndarray, labels: Sequence[str]
) -> None:
    """One ridge for each row of `probabilities` (rows, atoms), with a tick at its mean."""
    edges, tallest = cell_edges(atoms), probabilities.max()
    for row, (mass, color) in enumerate(
        zip(probabilities, category_colors(len(labels)), strict=True)
    ):
        axes.stairs(row + 0.9 * mass / tallest, edges, baseline=row, fill=True, color=color)
        axes.plot([mass @ atoms] * 2, [row, row + 0.6], color=INK, linewidth=1)
    axes.set_yticks(range(len(labels)), labels)
    axes.locator_params(axis="x", nbins=6)
    axes.grid(axis="y")
    axes.set_axisbelow(True)
    axes.set_xlabel("return")


def draw_band(axes: Axes, x: np.ndarray, runs: np.ndarray, **options: Any) -> None:
    """The mean of `runs` (runs, len(x)), in a band of one standard deviation."""
    mean, spread = np.mean(runs, axis=0), np.std(runs, axis=0)
    [line] = axes.plot(x, mean, **options)
    axes.fill_between(x, mean - spread, mean + spread, color=line.get_color(), alpha=0.18, lw=0)


def draw_terrain(axes: Axes, terrain: Terrain, color: ColorType = INK) -> None:
    """The surface's contours (dashed below ground level), start and goal, over what is there."""
    side = np.linspace(-1, 1, 121)
    height = terrain.height(side, side[:, None])
    levels = np.abs(height).max() * np.array([-0.65, -0.35, -0.02, 0.02, 0.4, 0.8])
    axes.contour(side, side, height, levels, colors=[color], linewidths=0.6, alpha=0.7)
    axes.add_patch(Circle(surface.GOAL, surface.GOAL_RADIUS, fill=False, color=RED, linewidth=2))
    axes.plot(*surface.START, "s", color="white", markeredgecolor=INK, zorder=5)
    axes.set(xlim=(-1, 1), ylim=(-1, 1), aspect="equal", xlabel="x", ylabel="y")


def draw_pushes(axes: Axes, x: np.ndarray, y: np.ndarray, actions: np.ndarray) -> None:
    """A field of the surface's actions, as arrows; doing nothing is a dot."""
    pushes = np.array(PUSHES)[actions] / np.hypot(*PUSHES[1])
    scale = 1.5 * len(x)
    axes.quiver(x, y, pushes[..., 0], pushes[..., 1], pivot="middle", color=INK, scale=scale)
