"""One episode over time: a panel for each feature and action, with a line for each side."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from fuzzy_gym.reports.phrases import duration, label, number
from fuzzy_gym.reports.style import BLUE, INK, ORANGE, panels
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.simulation.traces import Trace, Track

# The teacher's line is wider and underneath, so both show where they agree, and in grey print.
_LINES: dict[str, dict[str, Any]] = {
    "teacher": {"color": ORANGE, "linewidth": 2.2, "zorder": 2},
    "student": {"color": BLUE, "linewidth": 1.0, "zorder": 3},
    "policy": {"color": BLUE, "linewidth": 1.3, "zorder": 3},
}
_CROSS: dict[str, Any] = {"marker": "X", "linestyle": "", "ms": 8, "mec": "white", "zorder": 4}
_ENDINGS = {
    "terminated": "when the task ended it (a fall or a goal)",
    "truncated": "the time limit",
    "cut": "when it was stopped",
    "diverged": "when its numbers overflowed or became NaN",
}
_EARLY = ("terminated", "diverged")
_PANEL_WIDTH, _PANEL_HEIGHT, _HEADING_LINE = 3.15, 1.4, 0.2
# A student that leaves the teacher's range by this many times its width has run away.
_RUNAWAY = 1000


def outcomes(trace: Trace, period: float | None) -> list[str]:
    """How it went for each side, in a sentence each."""
    sentences = []
    for side, track in trace["tracks"].items():
        time, ending = duration(int(track["steps"][-1]) + 1, period), track["ending"]
        total = f"a return of {number(float(track['returns'][-1]), 5)}"
        total = "no return" if ending == "diverged" else total
        sentences.append(f"{side.capitalize()}: {total} after {time}, {_ENDINGS[ending]}.")
    return sentences


@contextmanager
def drawn(
    trace: Trace,
    policy: Policy,
    period: float | None,
    features: Sequence[int],
    actions: Sequence[int],
    heading: Sequence[str] = (),
) -> Iterator[Figure]:
    """The figure of these features and action dimensions. Save it inside the block."""
    space, tracks = policy.action_space, trace["tracks"]
    names = policy.observation_space.names()
    action_names = [f"action: {name}" for name in space.labels] or space.names("action")
    if space.size == 1 and not space.labels:
        action_names = ["action"]
    wanted = [(names[i], "features", i) for i in features]
    wanted += [(action_names[i], "actions", i) for i in actions]
    wanted.append(("reward so far", "returns", 0))
    columns = 4 if len(wanted) > 15 else 2 if len(wanted) in (2, 4) else 3
    rows, top = math.ceil(len(wanted) / columns), 0.6 + _HEADING_LINE * len(heading)
    width, height = _PANEL_WIDTH * max(columns, 3), rows * _PANEL_HEIGHT + top
    end = (period or 1) * max(int(track["steps"][-1]) + 1 for track in tracks.values())
    with panels(rows, columns, (width / columns, height / rows), squeeze=False) as (figure, grid):
        figure.set_layout_engine(None)  # measuring every label would double the time
        edges = {"left": 0.6 / width, "right": 1 - 0.15 / width, "bottom": 0.45 / height}
        figure.subplots_adjust(**edges, top=1 - top / height, wspace=0.26, hspace=0.42)
        for index, (axes, (title, kind, column)) in enumerate(zip(grid.flat, wanted, strict=False)):
            _draw(
                axes, tracks, kind, column, period or 1, kind == "actions" and space.kind != "box"
            )
            axes.set_title(label(title), y=1, pad=4, fontsize=9, parse_math=False)
            axes.set_xlim(0, 1.02 * end)
            axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5], integer=not period))
            is_lowest = index + columns >= len(wanted)
            axes.tick_params(labelsize=8, labelbottom=is_lowest)
            if is_lowest:
                axes.set_xlabel("seconds" if period else "steps")
        for axes in grid.flat[len(wanted) :]:
            axes.remove()
        key = [Line2D([], [], label=side, **_LINES[side]) for side in tracks]
        if any(track["ending"] in _EARLY for track in tracks.values()):
            key.append(Line2D([], [], color=INK, label="the episode ends", **_CROSS))
        place = (0.5, 1 - (top - 0.6) / height)
        figure.legend(handles=key, loc="upper center", bbox_to_anchor=place, ncols=3, fontsize=9)
        for line, text in enumerate(heading, 1):
            weight = "bold" if line == 1 else "normal"
            place = (edges["left"], 1 - line * _HEADING_LINE / height)
            figure.text(*place, label(text, 110), weight=weight, parse_math=False)
        yield figure


def _draw(
    axes: Axes, tracks: dict[str, Track], kind: Any, column: int, period: float, is_choice: bool
) -> None:
    series = {}
    for order, (side, track) in enumerate(tracks.items()):
        rows: np.ndarray = dict(track)[kind]  # type: ignore[assignment]
        values = series[side] = rows.reshape(len(rows), -1)[:, column].astype(np.float64)
        times, color = period * (track["steps"] + (kind == "returns")), _LINES[side]["color"]
        if is_choice:  # a line that switches at every step would be a solid block
            values = values + 0.26 * ((len(tracks) - 1) / 2 - order)
            axes.plot(times, values, "|", color=color, ms=6, mew=0.6, rasterized=True)
        else:
            axes.plot(times, values, marker="." if len(times) == 1 else "", **_LINES[side])
        if track["ending"] in _EARLY:
            axes.plot(times[-1], values[-1], color=color, **_CROSS)
    axes.yaxis.set_major_locator(
        MaxNLocator(4, steps=[1, 2, 2.5, 5], integer=is_choice, min_n_ticks=2 - is_choice)
    )
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:.6g}"))
    axes.grid(axis="y")
    every = np.concatenate([*series.values()])
    if is_choice:
        axes.set_ylim(every.min() - 0.5, every.max() + 0.5)
    elif 0 < (width := np.ptp(usual := series.get("teacher", every))) < np.ptp(every) / _RUNAWAY:
        axes.set_ylim(usual.min() - 5 * width, usual.max() + 5 * width)
