"""Forwards a name until its importers are renamed."""

from fuzzy_gym.experiments.tables import print_tables

__all__ = ["print_tables"]
