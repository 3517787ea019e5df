"""Temporary: import these names from `fuzzy_gym.fuzzy.fitting`."""

from fuzzy_gym.fuzzy.fitting import fade_width, slope_operator

__all__ = ["fade_width", "slope_operator"]
