"""Every learning agent, for the tests that all of them must pass."""

import pytest

from fuzzy_gym.agents import ALGORITHMS, NaturalActorCritic
from fuzzy_gym.agents.online import OnlineAgent
from fuzzy_gym.agents.thesis import ThesisAgent
from fuzzy_gym.agents.value_based import ValueBasedAgent


def for_each_agent(kind):
    agents = [agent for agent in ALGORITHMS.values() if issubclass(agent, kind)]
    return pytest.mark.parametrize("agent", agents, ids=lambda agent: agent.__name__)


every_learner, every_value_agent = for_each_agent(OnlineAgent), for_each_agent(ValueBasedAgent)


def small(agent, env, **settings):
    """An agent that is learning in earnest within a few hundred steps."""
    quick = {"learning_starts": 200} if issubclass(agent, ThesisAgent) else {}
    if agent is NaturalActorCritic:
        quick = {"batch_size": 200, "learning_rate": "lin_0.2"}
    return agent(agent.policy_name, env, **{"seed": 0, **quick, **settings})
