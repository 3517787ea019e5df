"""Adding our algorithms to the zoo's tables, and running its scripts with them."""

import sys
from collections.abc import Callable, Sequence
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


def run_script(command: str, script: Callable[[], object], argv: Sequence[object]) -> None:
    """Call one of the zoo's entry points, which take their arguments from `sys.argv`."""
    before, sys.argv = sys.argv, [f"fuzzy-gym {command}", *map(str, argv)]
    try:
        script()
    finally:
        sys.argv = before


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


def require_cpu(device: str) -> None:
    require(device in ("auto", "cpu"), f"--device {device}: fuzzy-gym's agents run on the CPU")


def _sampler(agent: type[OnlineAgent]) -> Callable[..., dict[str, Any]]:
    return lambda trial, *_: agent.settings_class.suggest(trial)
