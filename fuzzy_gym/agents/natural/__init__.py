"""A small continuous policy, learned directly by natural gradient."""

from fuzzy_gym.agents.natural.agent import NaturalActorCritic

__all__ = ["NaturalActorCritic"]
