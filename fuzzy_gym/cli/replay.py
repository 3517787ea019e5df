"""Moved to `fuzzy_gym.evaluation`. This file goes once its importers are renamed."""

import sys

from fuzzy_gym import evaluation

sys.modules[__name__] = evaluation
