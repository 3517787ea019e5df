"""One episode as a video, with the sides next to each other."""

import io
import math
import tempfile
from bisect import bisect_right
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fuzzy_gym.reports.phrases import number
from fuzzy_gym.reports.style import BLUE, INK, ORANGE
from fuzzy_gym.simulation.conditions import Condition
from fuzzy_gym.simulation.episodes import Episodes
from fuzzy_gym.simulation.filming import film
from fuzzy_gym.simulation.source import EnvSource

_LEAST_FPS, _MOST_FPS = 2, 30
_MOST_FRAMES, _MOST_SECONDS = 600, 60
_LEAST_WIDTH, _LARGEST_SIDE, _BANNER, _GAP = 360, 480, 52, 4
_COLORS = {"teacher": ORANGE, "student": BLUE}
_FONT = Path(matplotlib.get_data_path()) / "fonts/ttf/DejaVuSans.ttf"


def record(
    source: EnvSource,
    condition: Condition,
    sides: Mapping[str, Episodes],
    period: float | None,
    rate: float,
) -> bytes:
    """An MP4 of one recorded episode for each side, at `rate` steps a second.

    A long episode is sped up. A side whose episode ends first stays on its last image.
    """
    from moviepy import VideoClip

    longest = max(int(own.lengths[0]) for own in sides.values())
    every = max(math.ceil(rate / _MOST_FPS - 1e-6), math.ceil(longest / _MOST_FRAMES), 1)
    fps = max(rate / every, longest / every / _MOST_SECONDS, _LEAST_FPS)
    speed = fps * every * period if period else 1
    pace = f", at {number(speed, 3)}\N{MULTIPLICATION SIGN} speed" * (abs(speed - 1) > 0.05)
    reels: dict[str, dict[int, bytes]] = {side: {} for side in sides}
    for side, episode in sides.items():
        film(source, condition, episode, every, partial(_keep, reels[side]))
    fonts = [ImageFont.truetype(_FONT, size) for size in (17, 14)]

    def pane(side: str, step: int) -> np.ndarray:
        episode, steps = sides[side], [*reels[side]]
        step = min(step, int(episode.lengths[0]))
        image = Image.open(io.BytesIO(reels[side][steps[bisect_right(steps, step) - 1]]))
        # H.264 needs even sizes.
        size = (max(image.width, _LEAST_WIDTH) + _GAP) // 2 * 2, (image.height + _BANNER) // 2 * 2
        canvas = Image.new("RGB", size, INK)
        canvas.paste(image, ((size[0] - image.width) // 2, _BANNER))
        ended = step == episode.lengths[0] and episode.terminated[0]
        clock = f"{step * period:.2f} s" if period else f"step {step}"
        status = f"{clock}{pace}    reward so far {number(float(episode.rewards[:step].sum()))}"
        pen = ImageDraw.Draw(canvas)
        pen.rectangle((8, 10, 19, 21), fill=_COLORS.get(side, BLUE))
        pen.text((26, 5), side + ": its episode has ended" * bool(ended), "white", fonts[0])
        pen.text((8, 29), status, "white", fonts[1])
        return np.asarray(canvas)

    def frame(time: float) -> np.ndarray:
        return np.hstack([pane(side, round(time * fps) * every) for side in sides])

    seconds = math.ceil(longest / every) / fps + 1  # the end stays in view for a second
    with tempfile.TemporaryDirectory() as folder, VideoClip(frame, duration=seconds) as clip:
        path = Path(folder) / "episode.mp4"
        clip.write_videofile(str(path), fps, "libx264", preset="veryfast", logger=None)
        return path.read_bytes()


def _keep(reel: dict[int, bytes], step: int, pixels: np.ndarray) -> None:
    """Compressed, since hundreds of raw images would take a gigabyte."""
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    scale = min(_LARGEST_SIDE / max(image.size), max(1, _LEAST_WIDTH // max(image.size)))
    size = max(round(scale * image.width), 1), max(round(scale * image.height), 1)
    resampling = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BILINEAR
    image.resize(size, resampling).save(buffer, "JPEG", quality=92)
    reel[step] = buffer.getvalue()
