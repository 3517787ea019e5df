"""Temporary: import this name from `fuzzy_gym.runtime.tables`."""

from fuzzy_gym.runtime.tables import require_few_entries

__all__ = ["require_few_entries"]
