"""Forwards a name until its importer is renamed."""

from fuzzy_gym.experiments.benchmark.sweep import FILES

__all__ = ["FILES"]
