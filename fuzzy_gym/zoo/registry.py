"""Adding our algorithms to the zoo's tables."""

from collections.abc import Callable
from typing import Any

import rl_zoo3
import rl_zoo3.import_envs
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER

from fuzzy_gym.agents import ALGORITHMS
from fuzzy_gym.agents.online import OnlineAgent
from fuzzy_gym.runtime.errors import require

LEARNERS: dict[str, type[OnlineAgent]] = {
    name: agent for name, agent in ALGORITHMS.items() if issubclass(agent, OnlineAgent)
}


def register() -> None:
    """Make our algorithms available to every script of the zoo in this process."""
    rl_zoo3.ALGOS.update(ALGORITHMS)
    for name, agent in LEARNERS.items():
        HYPERPARAMS_SAMPLER[name] = _sampler(agent)
        HYPERPARAMS_CONVERTER[name] = lambda sampled_params: sampled_params  # already settings


def require_known(algo: str) -> None:
    require(
        algo in rl_zoo3.ALGOS,
        f"unknown algorithm {algo!r}. Choose from {', '.join(rl_zoo3.ALGOS)}.",
    )


def require_trainable(algo: str) -> None:
    require_known(algo)
    require(
        algo in LEARNERS or algo not in ALGORITHMS,
        f"a {algo} agent is not trained: make one with `fuzzy-gym compress`",
    )


def _sampler(agent: type[OnlineAgent]) -> Callable[..., dict[str, Any]]:
    return lambda trial, *_: agent.settings_class.suggest(trial)
