"""Moved. This file goes when its importers have been updated."""

from fuzzy_gym.simulation.generators import Generators, global_generators, kept_as_they_are
from fuzzy_gym.simulation.object_graph import changed, is_library, numbers_in, reachable
from fuzzy_gym.simulation.wrapper_stack import layers_of

__all__ = [
    "Generators",
    "changed",
    "global_generators",
    "is_library",
    "kept_as_they_are",
    "layers_of",
    "numbers_in",
    "reachable",
]
