"""The Stable-Baselines3 algorithms."""

from typing import Any

from fuzzy_gym.agents.adaptive import AdaptiveFCDRL
from fuzzy_gym.agents.base import PolicyAgent, saved_class
from fuzzy_gym.agents.compressed import CompressedAgent
from fuzzy_gym.agents.natural import NaturalActorCritic
from fuzzy_gym.agents.thesis import CDRL, FCDRL, GFCDRL, FastFCDRL
from fuzzy_gym.runtime.archive import File, read_archive
from fuzzy_gym.runtime.errors import FuzzyGymError

__all__ = [
    "ALGORITHMS",
    "CDRL",
    "FCDRL",
    "GFCDRL",
    "AdaptiveFCDRL",
    "CompressedAgent",
    "FastFCDRL",
    "NaturalActorCritic",
    "load_agent",
]

# By their names on the command line.
ALGORITHMS: dict[str, type[PolicyAgent]] = {
    "cdrl": CDRL,
    "fcdrl": FCDRL,
    "gfcdrl": GFCDRL,
    "fast_fcdrl": FastFCDRL,
    "afcdrl": AdaptiveFCDRL,
    "nac": NaturalActorCritic,
    "compressed": CompressedAgent,
}


def load_agent(path: File, **kwargs: Any) -> Any:
    """Load any saved agent as the class that saved it. Nothing in the file is executed.

    Args:
        path: A stream, a zip, a run's or `compress`'s folder, or a shipped agent's name.
        **kwargs: Those of that class's `load`, such as `env`.

    Raises:
        FuzzyGymError: The file is missing or damaged, holds no agent, or does not fit `env`.

    Examples:
        >>> type(load_agent("afcdrl/CartPole-v1")).__name__
        'AdaptiveFCDRL'
    """
    tree = read_archive(path)
    name = saved_class(tree, str(path))
    for agent in ALGORITHMS.values():
        if agent.__name__ == name:
            return agent._from_tree(tree, str(path), **kwargs)
    raise FuzzyGymError(f"{path} holds a {name:.40}, which this release does not have")
