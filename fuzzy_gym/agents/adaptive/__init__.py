"""The agent that finds its own representatives while it learns."""

from fuzzy_gym.agents.adaptive.agent import AdaptiveFCDRL

__all__ = ["AdaptiveFCDRL"]
