"""The charts of a compression report. Each is None where it would say nothing."""

from typing import Any

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, LogLocator, NullFormatter, StrMethodFormatter

from fuzzy_gym.reports.drawing import category_colors
from fuzzy_gym.reports.style import BLUE, GREEN, GREY, INK, ORANGE, RED, data_url, panels

_PAGE_WIDTH = 9.45
_LEAST_DOTS = 3
# In tolerances. Losses are drawn from the first to the second, and at the edge beyond them.
_LOSSES = (-1.0, 1000.0)
_LEAST_SPREAD = 0.05
_LINEAR_UP_TO = 2


def size_against_loss(candidates: list[dict[str, Any]]) -> str | None:
    """Each candidate's `loss`, in tolerances: unlike a score, it means the same in every task."""
    sizes = np.array([max(one["bytes"], 1) for one in candidates])
    losses = np.clip([one["loss"] for one in candidates], *_LOSSES)
    if len({*zip(sizes, losses, strict=True)}) < _LEAST_DOTS or np.ptp(losses) < _LEAST_SPREAD:
        return None
    methods = list(dict.fromkeys(one["method"] for one in candidates))
    colors = dict(zip(methods, category_colors(len(methods)), strict=True))
    with panels(size=(_PAGE_WIDTH, 3.1)) as (figure, axes):
        for one, size, loss in zip(candidates, sizes, losses, strict=True):
            color, shape = colors[one["method"]], "^" if loss == _LOSSES[1] else "o"
            axes.plot(
                size, loss, shape, ms=6, color=color, mfc=color if one["accepted"] else "none"
            )
            if one["chosen"]:
                axes.plot(size, loss, "o", ms=14, color=INK, mfc="none")
        bottom, top = min(losses.min(), 0) - 0.3, 1.5 * max(losses.max(), 1)
        axes.axhspan(bottom, 1, color=GREEN, alpha=0.1, lw=0)
        axes.axhline(0, color=GREY, linewidth=0.8, zorder=0)
        for level, name in ((0, "as the teacher"), (1, "all that is allowed")):
            axes.text(1.01, level, name, transform=axes.get_yaxis_transform(), va="center")
        axes.set_yscale("symlog", linthresh=_LINEAR_UP_TO)
        axes.set(xscale="log", xlim=(sizes.min() / 1.5, sizes.max() * 1.5), ylim=(bottom, top))
        axes.set(xlabel="bytes", ylabel="loss, in tolerances (lower is better)")
        ticks = [-1, 0, 1, 2, *([5, 10, 20, 50] if top < 100 else [10, 100, 1000])]
        _plain_ticks(axes.yaxis, FixedLocator(ticks))
        is_narrow = sizes.max() < 300 * sizes.min()
        _plain_ticks(axes.xaxis, LogLocator(subs=(1, 2, 5) if is_narrow else (1,)))
        marks: list[tuple[str, Any, dict[str, Any], bool]] = [
            *((method, colors[method], {}, True) for method in methods),
            ("hollow: rejected", GREY, {"mfc": "none"}, not all(c["accepted"] for c in candidates)),
            ("off the scale", GREY, {"marker": "^", "mfc": "none"}, losses.max() == _LOSSES[1]),
            ("chosen", INK, {"mfc": "none", "ms": 14}, any(one["chosen"] for one in candidates)),
        ]
        dot: dict[str, Any] = {"marker": "o", "linestyle": ""}
        key = [
            Line2D([], [], color=color, label=name, **dot | look)
            for name, color, look, is_used in marks
            if is_used
        ]
        figure.legend(handles=key, loc="outside upper center", ncols=len(key), fontsize=9)
        return data_url(figure)


def spread_of_returns(certificate: dict[str, Any]) -> str | None:
    """What a mean would hide: each seed's difference or, without pairs, each side's returns."""
    teacher, student = (np.array(certificate[f"{side}_returns"]) for side in ("teacher", "student"))
    gains, margin = student - teacher, certificate["margin"]
    is_paired = certificate.get("paired", True)
    values = gains if is_paired else np.concatenate([teacher, student])
    if len(gains) < _LEAST_DOTS or np.ptp(values) <= _LEAST_SPREAD * certificate["tolerance"]:
        return None
    # One ruined episode would leave all the others in one bar.
    floor = np.median(values) - 100 * max(certificate["margin"], np.ptp(teacher))
    edges = np.histogram_bin_edges(values.clip(floor), 60)
    groups = {"teacher": (teacher, ORANGE), "student": (student, BLUE)}
    if is_paired:
        groups = {"": (gains[gains >= -margin], BLUE), "much worse": (gains[gains < -margin], RED)}
    if not edges[0] < edges[1]:
        return None
    with panels(size=(_PAGE_WIDTH, 2.0)) as (figure, axes):
        most = 1
        for name, (own, color) in groups.items():
            counts = np.histogram(own.clip(floor), edges)[0]
            if counts.any():
                axes.stairs(counts, edges, fill=True, color=color, alpha=0.75, label=name)
            most = max(most, counts.max())
        # A logarithmic count keeps a single crash visible beside a thousand good episodes.
        axes.set(yscale="log", ylim=(0.6, max(12, 1.5 * most)), ylabel="episodes")
        what = "the student's return less the teacher's" if is_paired else "return"
        axes.set_xlabel(what + " (the first bar holds all lower ones)" * bool(values.min() < floor))
        if is_paired:
            axes.axvline(0, color=INK, linewidth=0.8)
        _plain_ticks(axes.yaxis, LogLocator())
        if axes.get_legend_handles_labels()[1]:
            axes.legend(loc="upper left", fontsize=9)
        return data_url(figure)


def _plain_ticks(axis: Any, locator: Any) -> None:
    axis.set_major_locator(locator)
    axis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    axis.set_minor_formatter(NullFormatter())
