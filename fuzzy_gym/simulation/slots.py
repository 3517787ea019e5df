"""Which slot of a VecEnv plays an episode."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from fuzzy_gym.simulation.conditions import AS_TRAINED, Condition

_STREAM = 3  # other uses of an episode's seed have other numbers


@dataclass(frozen=True)
class InSlots(Condition):
    """A condition whose episodes are played only in some slots."""

    slots: tuple[int, ...] = ()

    @classmethod
    def of(cls, slots: tuple[int, ...], condition: Condition = AS_TRAINED) -> "InSlots":
        place = f"slot {slots[0]}"
        name = place if condition is AS_TRAINED else f"{condition.name} in {place}"
        return cls(**{**_fields_of(condition), "name": name}, slots=slots)

    def __str__(self) -> str:
        numbers = ", ".join(map(str, self.slots))
        place = f"the plant in the VecEnv's slot{'s' * (len(self.slots) > 1)} {numbers}"
        return f"{super().__str__()}, on {place}" if self.settings else place


def slot_of(condition: Condition, seed: int, count: int) -> int:
    """One of `count` slots. It is drawn, since the seed's remainder already picks the condition."""
    slots = condition.slots if isinstance(condition, InSlots) else range(count)
    if len(slots) == 1:
        return slots[0]
    return slots[np.random.default_rng([seed, _STREAM]).integers(len(slots))]


def _fields_of(condition: Condition) -> dict[str, Any]:
    return {field.name: getattr(condition, field.name) for field in fields(Condition)}
