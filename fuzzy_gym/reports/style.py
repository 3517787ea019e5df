"""The one look of every figure, kept apart from pyplot and from the user's own settings."""

import base64
import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib.style
from cycler import cycler
from matplotlib.figure import Figure

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.files import atomic_write

# Okabe and Ito's colours, which stay distinct under colour blindness, and two more.
BLUE, ORANGE, GREEN, RED = "#0072b2", "#e69f00", "#009e73", "#d55e00"
COLORS = (BLUE, ORANGE, GREEN, RED, "#cc79a7", "#56b4e9", "#f0e442", "#6a3d9a", "#8c6d4f")
INK, GREY = "#1f2430", "#8a909c"
SEQUENTIAL, DIVERGING = "viridis", "RdBu_r"
FORMATS = ("png", "svg", "pdf")

_SETTINGS = {
    "font.size": 9,
    "text.color": INK,
    "axes.prop_cycle": cycler(color=COLORS),
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.edgecolor": GREY,
    "axes.labelcolor": INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "grid.color": "#e4e6ea",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "lines.linewidth": 1.6,
    "image.cmap": SEQUENTIAL,
    "savefig.dpi": 110,
    "svg.hashsalt": "fuzzy-gym",
}


@contextmanager
def panels(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (4.2, 3.4), **options: Any
) -> Iterator[tuple[Figure, Any]]:
    """A figure and its axes, as from `subplots(**options)`. `size` is one panel's, in inches.

    Draw and save inside the block: Matplotlib reads the style as it goes.
    """
    with matplotlib.style.context(_SETTINGS, after_reset=True):
        figure = Figure(figsize=(columns * size[0], rows * size[1]), layout="constrained")
        yield figure, figure.subplots(rows, columns, **options)


def picture_format(path: str | os.PathLike[str]) -> str:
    kind = Path(path).suffix.lower().removeprefix(".")
    require(kind in FORMATS, f"{path} must end in one of .{', .'.join(FORMATS)}")
    return kind


def save(figure: Figure, path: str | os.PathLike[str]) -> None:
    kind = picture_format(path)
    with atomic_write(path) as file:
        figure.savefig(file, format=kind)


def data_url(figure: Figure) -> str:
    """The figure as the source of an `img`, for a page that stands alone."""
    buffer = io.BytesIO()
    # The browser draws the text, so a name may be in a script that Matplotlib's font lacks.
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(buffer, format="svg", dpi=160, metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
