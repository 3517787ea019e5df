"""Noticing that a MuJoCo simulation has blown up.

On a huge or NaN position, speed or acceleration MuJoCo resets its state, and on such a control it
uses zero. It then goes on with finite numbers, and only a counter in `data.warning` tells.
"""

import math
import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any

from fuzzy_gym.tasks.insides import reachable
from fuzzy_gym.tasks.recipe import Env

Step = Callable[[Any], Any]


class InstabilityWatch:
    """Watches every `MjData` that one environment holds."""

    def __init__(self, env: Env) -> None:
        self._env = env

    def watched(self, step: Step) -> Step:
        """For the episode that was just reset: a `step` whose reward is NaN after a blow-up."""
        if not self._found:
            return step
        # A reset may build a new simulation, so those that the instance holds are looked up again.
        simulations = [data for data, in_code in self._found if in_code]
        simulations += [data for data, _ in _simulations(self._env, code=False)]
        warnings = sys.modules["mujoco"].mjtWarning
        bad_numbers = slice(int(warnings.mjWARN_BADQPOS), int(warnings.mjWARN_BADCTRL) + 1)
        counters = [data.warning.number[bad_numbers] for data in simulations]
        for counts in counters:
            counts[:] = 0  # not every environment's reset clears them

        def watched_step(action: Any) -> Any:
            result = step(action)
            for counts in counters:
                if any(counts.tolist()):
                    return result[0], math.nan, *result[2:]
            return result

        return watched_step

    @cached_property
    def _found(self) -> list[tuple[Any, bool]]:
        return _simulations(self._env, code=True) if "mujoco" in sys.modules else []


def _simulations(env: Env, code: bool) -> list[tuple[Any, bool]]:
    """Each `MjData`, and whether a class or a module holds it."""
    kind = sys.modules["mujoco"].MjData
    found = reachable(env, code)
    return [(value, in_code) for _, value, in_code in found if isinstance(value, kind)]
