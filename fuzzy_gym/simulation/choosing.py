"""Moved. This file goes when its importers have been updated."""

from fuzzy_gym.simulation.source import choose_env, successor

__all__ = ["choose_env", "successor"]
