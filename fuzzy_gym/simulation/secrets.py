"""Moved. This file goes when its importers have been updated."""

from fuzzy_gym.simulation.arguments import Withheld, is_plain_dict, is_secret_name, without_secrets

__all__ = ["Withheld", "is_plain_dict", "is_secret_name", "without_secrets"]
