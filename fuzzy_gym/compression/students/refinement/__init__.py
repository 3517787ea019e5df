"""Improving a stored policy on return, in its own number formats."""

from fuzzy_gym.compression.students.refinement.loop import Refinement

__all__ = ["Refinement"]
