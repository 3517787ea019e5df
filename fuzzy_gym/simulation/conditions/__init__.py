"""Conditions: the ways in which a real rig differs from the environment as it was trained."""

from fuzzy_gym.simulation.conditions.condition import AS_TRAINED, Condition
from fuzzy_gym.simulation.conditions.reading import ConditionsLike, read_conditions
from fuzzy_gym.simulation.conditions.settings import Site

__all__ = ["AS_TRAINED", "Condition", "ConditionsLike", "Site", "read_conditions"]
