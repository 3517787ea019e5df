"""Moved. This file goes when its importers have been updated."""

from fuzzy_gym.simulation.wrapper_stack import Borrowed

__all__ = ["Borrowed"]
