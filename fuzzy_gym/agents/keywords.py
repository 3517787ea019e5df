"""Moved to `fuzzy_gym.keywords`. This file goes once its importers are renamed."""

from fuzzy_gym.keywords import arguments, checked, require_known

__all__ = ["arguments", "checked", "require_known"]
