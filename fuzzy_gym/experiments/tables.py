"""Tables of results: their statistics, and their text for a terminal or for Markdown."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from rich import box
from rich.console import Console
from rich.table import Table
from scipy import stats


def mean_std(values: ArrayLike) -> dict[str, Any]:
    """The mean and standard deviation over trials, which run along the first axis."""
    array = np.asarray(values, dtype=np.float64)
    return {"mean": array.mean(axis=0), "std": array.std(axis=0)}


def t_margin(values: np.ndarray) -> float | None:
    """Half the width of Student's 95% interval for the mean, or None for a single value."""
    if len(values) < 2:
        return None
    return float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))


def markdown(rows: Sequence[Mapping[str, str]]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    cells = ([row.get(column, "") for column in columns] for row in rows)
    lines = [columns, ["---"] * len(columns), *cells]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def print_tables(tables: dict[str, list[dict[str, Any]]]) -> None:
    """Each table is a list of rows with the same keys."""
    console = Console(markup=False, highlight=False)
    for title, rows in tables.items():
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for column in rows[0]:
            table.add_column(column, overflow="fold")
        for row in rows:
            table.add_row(*map(cell_text, row.values()))
        console.print(title, table)


def cell_text(value: Any) -> str:
    """Three significant figures; for a mean with its deviation, both to the same place."""
    if isinstance(value, dict):
        size = max(abs(value["mean"]), value["std"])
        if 0 < size < 1e-4:
            return f"{value['mean']:.1e} ± {value['std']:.0e}"
        places = decimal_places(size)
        return f"{value['mean']:.{places}f} ± {value['std']:.{places}f}"
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)


def decimal_places(value: float) -> int:
    """How many decimals show three significant figures of `value`."""
    return max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
