"""Moved. This file goes when its importers have been updated."""

from fuzzy_gym.simulation.conditions import at_the_edges

__all__ = ["at_the_edges"]
