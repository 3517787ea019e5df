"""The installed RL Zoo, with this package's algorithms and hyperparameters added."""

import os

from fuzzy_gym.runtime.errors import FuzzyGymError

DEFAULT_ALGORITHM = "afcdrl"
DEFAULT_ENVIRONMENT = "CartPole-v1"


def standing_packages() -> list[str]:
    """The modules that the user has named once for every command."""
    return os.environ.get("FUZZY_GYM_PACKAGES", "").replace(",", " ").split()


class UnnamedModuleError(FuzzyGymError):
    """A run needs modules that only its files name. `flags` would name them."""

    def __init__(self, message: str, flags: list[str]) -> None:
        super().__init__(message)
        self.flags = flags
