"""Temporary: import this name from `fuzzy_gym.compression.students.fine_tuning`."""

from fuzzy_gym.compression.students.fine_tuning import Refinement

__all__ = ["Refinement"]
