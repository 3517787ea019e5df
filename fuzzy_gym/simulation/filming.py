"""What a recorded episode looked like: its actions, repeated in an instance that renders."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.simulation.conditions import Condition
from fuzzy_gym.simulation.env_simulator import PLAIN_LOOP
from fuzzy_gym.simulation.episodes import Episodes
from fuzzy_gym.simulation.executor import Job
from fuzzy_gym.simulation.recipe import Env
from fuzzy_gym.simulation.source import EnvSource
from fuzzy_gym.simulation.tapes import Tape
from fuzzy_gym.simulation.task import Task

RENDER_MODE = "rgb_array"
_UNSEEN = 1e-3  # of a feature's size: a difference that no picture would show
Keep = Callable[[int, np.ndarray], None]


def film(
    source: EnvSource, condition: Condition, episode: Episodes, every: int, keep: Keep
) -> None:
    """Hand `keep` the steps so far and an RGB image: at the start, `every` so many, and the end.

    Raises:
        FuzzyGymError: If the episode does not repeat, so that the images would be of another.
    """

    def build(**arguments: Any) -> Env:
        return _Camera(source.remade(arguments | {"render_mode": RENDER_MODE}), every, keep)

    with Task(EnvSource(build, None), masked=False) as task:
        scenarios = task.under(condition).cut_at(episode.lengths[0]).scenarios(episode.seeds)
        (again,) = task.executor.run([Job(Tape.of(episode), scenarios, True, mode=PLAIN_LOOP)])
    size = np.abs(episode.features).max(axis=0)
    require(
        again.features.shape == episode.features.shape
        and np.all(np.abs(again.features - episode.features) <= _UNSEEN * size),
        "the environment does not repeat the episode from its seed and actions",
    )


class _Camera(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Env, every: int, keep: Keep) -> None:
        super().__init__(env)
        self._every, self._keep, self._steps = every, keep, 0

    def reset(self, **keywords: Any) -> Any:
        result, self._steps = self.env.reset(**keywords), 0
        self._shoot()
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._steps += 1
        if self._steps % self._every == 0 or any(result[2:4]):
            self._shoot()
        return result

    def _shoot(self) -> None:
        image = np.asarray(self.env.render())
        require(image.ndim == 3 and image.shape[2] in (3, 4), "its render() gives no RGB image")
        self._keep(self._steps, image[..., :3].astype(np.uint8))
