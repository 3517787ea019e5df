"""Rendering. Frames are painted with NumPy, and pygame is imported only for a window."""

from abc import ABC, abstractmethod
from typing import Any, TypeVar

import gymnasium
import numpy as np
from numpy.typing import NDArray

from fuzzy_gym.envs.checks import InvalidOption

Frame = NDArray[np.uint8]
Color = tuple[int, int, int]
Observation = TypeVar("Observation")
Action = TypeVar("Action")

PAPER: Color = (246, 244, 238)
INK: Color = (40, 44, 52)
AGENT: Color = (214, 69, 56)
REWARD: Color = (52, 158, 98)


def paint_disc(frame: Frame, column: float, row: float, radius: float, color: Color) -> None:
    rows, columns = np.ogrid[: frame.shape[0], : frame.shape[1]]
    frame[(columns - column) ** 2 + (rows - row) ** 2 <= radius**2] = color


class DrawnEnv(gymnasium.Env[Observation, Action], ABC):
    """An environment that gets both render modes from one `draw` method."""

    metadata = {"render_modes": ["human", "rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode: str | None) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise InvalidOption(f"render_mode must be 'human' or 'rgb_array', not {render_mode!r}")
        self.render_mode = render_mode
        self._window: Any = None
        self._clock: Any = None

    @abstractmethod
    def draw(self) -> Frame:
        """The present state as an image of shape (height, width, 3)."""

    def render(self) -> Any:
        if self.render_mode == "rgb_array":
            return self.draw()
        if self.render_mode is None:
            gymnasium.logger.warn("render() draws nothing unless you pass a render_mode to make()")
        self._update_window()
        return None

    def close(self) -> None:
        if self._window is not None:
            import pygame

            pygame.display.quit()
            self._window = None

    def _update_window(self) -> None:
        if self.render_mode != "human":
            return
        import pygame

        frame = self.draw()
        if self._window is None or not pygame.display.get_init():
            pygame.display.init()
            self._window = pygame.display.set_mode((frame.shape[1], frame.shape[0]))
            self._clock = pygame.time.Clock()
        self._window.blit(pygame.surfarray.make_surface(frame.swapaxes(0, 1)), (0, 0))
        pygame.event.pump()
        self._clock.tick(self.metadata["render_fps"])
        pygame.display.flip()
