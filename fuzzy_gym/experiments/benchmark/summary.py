"""A benchmark's table and picture."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, NullFormatter
from scipy import stats

from fuzzy_gym.experiments.benchmark.harness import Result, markdown
from fuzzy_gym.reports import style
from fuzzy_gym.reports.drawing import draw_band
from fuzzy_gym.runtime.files import write_text

FILES = ("results.csv", "results.md", "results.png")


def write_summary(results: list[Result], folder: Path) -> list[dict[str, str]]:
    """Write `FILES`, and return the table as text."""
    groups = defaultdict(list)
    for result in sorted(results, key=lambda one: (one["env"], one["algo"], one["seed"])):
        groups[result["env"], result["algo"]].append(result)
    table = pd.DataFrame([_row(runs) for runs in groups.values()])
    write_text(folder / "results.csv", table.to_csv(index=False))
    rows = [_readable(row) for row in table.to_dict("records")]
    write_text(folder / "results.md", markdown(rows))
    _draw(table, groups, folder / "results.png")
    return rows


def seed_interval(means: np.ndarray) -> tuple[float, float]:
    """Student's 95% interval for the mean over training seeds. One seed gives none."""
    if len(means) < 2:
        return np.nan, np.nan
    margin = stats.t.ppf(0.975, len(means) - 1) * stats.sem(means)
    return float(means.mean() - margin), float(means.mean() + margin)


def _row(runs: list[Result]) -> Result:
    """A training run is the unit: its episodes share one policy, so they count once."""
    means = np.array([np.mean(run["returns"]) for run in runs])
    low, high = seed_interval(means)
    return {
        "env": runs[0]["env"],
        "algo": runs[0]["algo"],
        "seeds": len(runs),
        "steps": round(np.mean([run["steps"] for run in runs])),
        "return": means.mean(),
        "return_low": low,
        "return_high": high,
        "worst_seed": means.min(),
        "cpu_seconds": np.mean([run["cpu_seconds"] for run in runs]),
        "bytes": round(np.mean([run["bytes"] for run in runs])),
        "most_cpu_seconds": max(run["cpu_seconds"] for run in runs),
    }


def _readable(row: Result) -> dict[str, str]:
    low, high = row["return_low"], row["return_high"]
    return {
        "Environment": row["env"],
        "Algorithm": row["algo"],
        "Seeds": str(row["seeds"]),
        "Steps": f"{row['steps']:,}",
        "Return": f"{row['return']:.4g}",
        "95% interval": "" if np.isnan(low) else f"{low:.4g} to {high:.4g}",
        "Worst": f"{row['worst_seed']:.4g}",
        "CPU s": f"{row['cpu_seconds']:.1f}",
        "Slowest": f"{row['most_cpu_seconds']:.1f}",
        "Bytes": f"{row['bytes']:,}",
    }


def _draw(table: pd.DataFrame, groups: dict[tuple[str, str], list[Result]], path: Path) -> None:
    colors = {
        algo: style.COLORS[index % len(style.COLORS)]
        for index, algo in enumerate(sorted(set(table["algo"])))
    }
    size = (3.6, 2.7)
    with style.panels(table["env"].nunique(), 3, size, squeeze=False) as (figure, grid):
        for (curves, times, sizes), (env, rows) in zip(grid, table.groupby("env"), strict=True):
            for row in rows.to_dict("records"):
                look = {"color": colors[row["algo"]], "label": row["algo"]}
                if runs := [run["curve"] for run in groups[env, row["algo"]] if run["curve"]]:
                    steps = np.linspace(0, row["steps"], len(runs[0]) + 1)[1:]
                    draw_band(curves, steps, np.array(runs), **look)
                _draw_return(times, row["cpu_seconds"], row, look)
                _draw_return(sizes, row["bytes"], row, look)
            curves.set_title(env, parse_math=False)
            curves.set(xlabel="steps", ylabel="training return")
            times.set(xlabel="CPU seconds", ylabel="greedy return")
            sizes.set(xlabel="policy bytes", ylabel="greedy return")
            for axes, column in ((times, "cpu_seconds"), (sizes, "bytes")):
                powers = np.log10(rows[column].clip(lower=0.01))
                limits = 10 ** np.floor(powers.min() - 0.05), 10 ** np.ceil(powers.max() + 0.05)
                axes.set(xscale="log", xlim=limits)
                axes.xaxis.set_minor_formatter(NullFormatter())
            times.xaxis.set_major_formatter("{x:g}")
            for axes in (curves, sizes):
                axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            sizes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
        style.save(figure, path)


def _draw_return(axes: Axes, x: float, row: Result, look: dict[str, str]) -> None:
    axes.plot([x, x], [row["return_low"], row["return_high"]], color=look["color"])
    axes.plot(x, row["return"], "o", color=look["color"], label=look["label"])
