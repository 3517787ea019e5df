"""A video of one episode, with the sides next to each other.

The recorded actions are repeated in an instance of the environment that renders.
"""

import io
import math
import tempfile
from bisect import bisect_right
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fuzzy_gym.reports.drawing import INK, SIDE_COLORS, format_number
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.simulation.conditions import Condition
from fuzzy_gym.simulation.env_simulator import PLAIN_LOOP
from fuzzy_gym.simulation.environment.source import EnvSource
from fuzzy_gym.simulation.environment.wrapper_stack import Env
from fuzzy_gym.simulation.episodes import Episodes
from fuzzy_gym.simulation.tapes import Tape
from fuzzy_gym.simulation.task import Task

_MIN_FPS, _MAX_FPS = 2, 30
_MAX_FRAMES, _MAX_SECONDS = 600, 60
_MIN_WIDTH, _MAX_SIDE, _BANNER, _GAP = 360, 480, 52, 4
_FONT = Path(matplotlib.get_data_path()) / "fonts/ttf/DejaVuSans.ttf"
RENDER_MODE = "rgb_array"
_TOLERANCE = 1e-3  # of a feature's size: a difference that no picture would show


def record_video(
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

    longest = max(int(episode.lengths[0]) for episode in sides.values())
    stride = max(math.ceil(rate / _MAX_FPS - 1e-6), math.ceil(longest / _MAX_FRAMES), 1)
    fps = max(rate / stride, longest / stride / _MAX_SECONDS, _MIN_FPS)
    speed = fps * stride * period if period else 1
    pace = f", at {format_number(speed, 3)}\N{MULTIPLICATION SIGN} speed" * (abs(speed - 1) > 0.05)
    images = {side: _render(source, condition, episode, stride) for side, episode in sides.items()}
    fonts = [ImageFont.truetype(_FONT, size) for size in (17, 14)]

    def pane(side: str, step: int) -> np.ndarray:
        episode, steps = sides[side], [*images[side]]
        step = min(step, int(episode.lengths[0]))
        image = Image.open(io.BytesIO(images[side][steps[bisect_right(steps, step) - 1]]))
        # H.264 needs even sizes.
        size = (max(image.width, _MIN_WIDTH) + _GAP) // 2 * 2, (image.height + _BANNER) // 2 * 2
        canvas = Image.new("RGB", size, INK)
        canvas.paste(image, ((size[0] - image.width) // 2, _BANNER))
        ended = step == episode.lengths[0] and episode.terminated[0]
        clock = f"{step * period:.2f} s" if period else f"step {step}"
        status = (
            f"{clock}{pace}    reward so far {format_number(float(episode.rewards[:step].sum()))}"
        )
        pen = ImageDraw.Draw(canvas)
        pen.rectangle((8, 10, 19, 21), fill=SIDE_COLORS[side])
        pen.text((26, 5), side + ": its episode has ended" * bool(ended), "white", fonts[0])
        pen.text((8, 29), status, "white", fonts[1])
        return np.asarray(canvas)

    def frame(time: float) -> np.ndarray:
        return np.hstack([pane(side, round(time * fps) * stride) for side in sides])

    seconds = math.ceil(longest / stride) / fps + 1  # the end stays in view for a second
    with tempfile.TemporaryDirectory() as folder, VideoClip(frame, duration=seconds) as clip:
        path = Path(folder) / "episode.mp4"
        clip.write_videofile(str(path), fps, "libx264", preset="veryfast", logger=None)
        return path.read_bytes()


def _render(
    source: EnvSource, condition: Condition, episode: Episodes, stride: int
) -> dict[int, bytes]:
    """JPEG images by step: at the start, after every `stride` steps, and at the end.

    Raises:
        FuzzyGymError: If the episode does not repeat, so that the images would be of another.
    """
    images: dict[int, bytes] = {}

    def build(**arguments: Any) -> Env:
        return _Camera(source.remade(arguments | {"render_mode": RENDER_MODE}), stride, images)

    with Task(EnvSource(build, None), masked=False) as task:
        task.execution.mode = PLAIN_LOOP  # so that only one instance is made
        view = task.with_conditions(condition).with_horizon(episode.lengths[0])
        again = view.play(Tape.of(episode), episode.seeds, record=True)
    size = np.abs(episode.features).max(axis=0)
    require(
        again.features.shape == episode.features.shape
        and np.all(np.abs(again.features - episode.features) <= _TOLERANCE * size),
        "the environment does not repeat the episode from its seed and actions",
    )
    return images


class _Camera(gym.Wrapper[Any, Any, Any, Any]):
    """Adds rendered images to `images`, as JPEGs: hundreds of raw ones would take a gigabyte."""

    def __init__(self, env: Env, stride: int, images: dict[int, bytes]) -> None:
        super().__init__(env)
        self._stride, self._images, self._steps = stride, images, 0

    def reset(self, **keywords: Any) -> Any:
        result, self._steps = self.env.reset(**keywords), 0
        self._capture()
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._steps += 1
        if self._steps % self._stride == 0 or any(result[2:4]):
            self._capture()
        return result

    def _capture(self) -> None:
        pixels = np.asarray(self.env.render())
        require(pixels.ndim == 3 and pixels.shape[2] in (3, 4), "its render() gives no RGB image")
        image, buffer = Image.fromarray(pixels[..., :3].astype(np.uint8)), io.BytesIO()
        scale = min(_MAX_SIDE / max(image.size), max(1, _MIN_WIDTH // max(image.size)))
        size = max(round(scale * image.width), 1), max(round(scale * image.height), 1)
        resampling = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BILINEAR
        image.resize(size, resampling).save(buffer, "JPEG", quality=92)
        self._images[self._steps] = buffer.getvalue()
