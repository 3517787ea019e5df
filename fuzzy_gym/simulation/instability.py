"""Noticing that a MuJoCo simulation has blown up.

On a huge or NaN position, speed or acceleration MuJoCo resets its state, and on such a control it
uses zero. It then goes on with finite numbers, and only a counter in `data.warning` tells.
"""

import math
import sys
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from fuzzy_gym.simulation.environment.object_graph import reachable
from fuzzy_gym.simulation.environment.remote import RemoteEnv, call_on
from fuzzy_gym.simulation.environment.wrapper_stack import Env

Step = Callable[[Any], Any]


class InstabilityWatch:
    """Watches every `MjData` that one environment holds."""

    def __init__(self, env: Env) -> None:
        self._env = env

    def watched(self, step: Step) -> Step:
        """For the episode that was just reset: a `step` whose reward is NaN after a blow-up."""
        if not self._has_simulation:
            return step
        if isinstance(self._env.unwrapped, RemoteEnv):
            call_on(self._env, _clear)
            return partial(self._remote_step, step)
        # A reset may build a new simulation, so those that the instance holds are looked up again.
        counters = _clear(self._env, code=self._is_held_by_code)

        def watched_step(action: Any) -> Any:
            result = step(action)
            for counts in counters:
                if any(counts.tolist()):
                    return result[0], math.nan, *result[2:]
            return result

        return watched_step

    def _remote_step(self, step: Step, action: Any) -> Any:
        """The counters keep their count, so another process is asked only at the end."""
        result = step(action)
        if (result[2] or result[3]) and np.any(call_on(self._env, _counters)):
            return result[0], math.nan, *result[2:]
        return result

    @cached_property
    def _has_simulation(self) -> bool:
        return bool(call_on(self._env, _counters))

    @cached_property
    def _is_held_by_code(self) -> bool:
        return len(_counters(self._env)) > len(_counters(self._env, code=False))


def _counters(env: Env, code: bool = True) -> list[np.ndarray]:
    """For each `MjData`, a view of its counts of bad numbers."""
    if (mujoco := sys.modules.get("mujoco")) is None:
        return []
    first, last = mujoco.mjtWarning.mjWARN_BADQPOS, mujoco.mjtWarning.mjWARN_BADCTRL
    found = (value for _, value, _ in reachable(env, code) if isinstance(value, mujoco.MjData))
    return [data.warning.number[int(first) : int(last) + 1] for data in found]


def _clear(env: Env, code: bool = True) -> list[np.ndarray]:
    """Not every environment's reset sets the counters to zero."""
    counters = _counters(env, code)
    for counts in counters:
        counts[:] = 0
    return counters
