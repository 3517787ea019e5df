"""Moved. This file goes when its importers have been updated."""

from fuzzy_gym.simulation.conditions.attributes import is_numeric, same_value
from fuzzy_gym.simulation.conditions.settings import Range, ends_of

__all__ = ["Range", "ends_of", "is_numeric", "same_value"]
