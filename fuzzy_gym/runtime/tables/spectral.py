"""Temporary: import this name from `fuzzy_gym.runtime.tables`."""

from fuzzy_gym.runtime.tables import MAX_WAVELET_LEVELS

__all__ = ["MAX_WAVELET_LEVELS"]
