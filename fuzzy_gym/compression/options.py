"""Moved to `fuzzy_gym.options`. This file goes once its importers are renamed."""

from typing import TYPE_CHECKING, Any

from fuzzy_gym import options
from fuzzy_gym.options import METHODS, TABLE_METHODS
from fuzzy_gym.options import SearchOptions as Request

__all__ = ["METHODS", "TABLE_METHODS", "GridOptions", "Request"]

if TYPE_CHECKING:
    GridOptions = Any
else:

    def GridOptions(*values, **keywords):  # one experiment still passes them by position
        names = ("recipe", "target", "n_bins", "action_bins", "temperature")
        return options.GridOptions(**dict(zip(names, values, strict=False)), **keywords)
