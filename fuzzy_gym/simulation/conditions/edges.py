"""Episodes in which the environment's own uniform draws fall at the ends of their ranges.

A failure that comes once in a thousand ordinary episodes is often common there, so they are a cheap
way to find and train on it. They are no sample of the task, and no bound may rest on them.
"""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium.utils import seeding

from fuzzy_gym.simulation.conditions.condition import Condition
from fuzzy_gym.simulation.conditions.settings import Rng, Setting
from fuzzy_gym.simulation.copying import Borrowed
from fuzzy_gym.simulation.recipe import Env

_EDGE = 0.02  # of a range, at each end


def at_the_edges(condition: Condition) -> Condition:
    """The same bound condition, with its episodes at the edges."""
    return replace(condition, settings=(_Edges(None, None), *condition.settings))


class _EdgeGenerator(np.random.Generator):
    """`random` is left alone, since it mostly decides whether something happens and not how far."""

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        drawn = super().uniform(low, high, size)
        nearer = np.where(drawn - np.asarray(low) < np.asarray(high) - drawn, low, high)
        return drawn + (1 - 2 * _EDGE) * (nearer - drawn)


class _AtTheEdges(Borrowed):
    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """A seed replaces the generator, so a start that is drawn takes a second reset."""
        started, base = super().reset(seed=seed, options=options), self.unwrapped
        unused = seeding.np_random(seed)[0].bit_generator
        has_drawn = base.np_random.bit_generator.state != unused.state
        base.np_random = _EdgeGenerator(unused)
        return super().reset(options=options) if has_drawn else started


@dataclass(frozen=True)
class _Edges(Setting):
    key = "edges"

    def apply(self, env: Env, rng: Rng, undo: ExitStack) -> Env:
        undo.callback(setattr, env.unwrapped, "np_random", env.unwrapped.np_random)
        return _AtTheEdges(env)

    def __str__(self) -> str:
        return "its draws at the ends of their ranges"
