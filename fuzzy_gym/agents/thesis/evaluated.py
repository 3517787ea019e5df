"""The policy whose returns an agent learns in evaluation mode."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fuzzy_gym.agents.thesis.settings import UNSAVED
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.heads import Scores
from fuzzy_gym.runtime.partitions import Lattice
from fuzzy_gym.runtime.spaces import Space

# From features (n, d) and a generator to the numbers of the chosen actions.
Chooser = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def chooser_for(policy: Any, space: Space, head: Scores) -> Chooser:
    if hasattr(policy, "predict"):
        return _asking(lambda state: policy.predict(state, deterministic=True)[0], space, head)
    if callable(policy):
        return _asking(policy, space, head)
    if isinstance(policy, str) and policy == UNSAVED:
        return _missing
    return _drawing(policy, space, head)


def _asking(function: Callable[[Any], Any], space: Space, head: Scores) -> Chooser:
    def observation(features: np.ndarray) -> Any:
        return int(features[0]) if space.kind == "discrete" else space.unflatten(features)

    def choose(features: np.ndarray, _: np.random.Generator) -> np.ndarray:
        actions = np.array([function(observation(row)) for row in features])
        numbers = head.index(actions).reshape(len(features))
        if head.space.kind == "box":
            gaps = abs(head.space.flatten(head.actions[numbers]) - head.space.flatten(actions))
            require(
                np.all(gaps <= 1e-5 * (head.space.high - head.space.low)),
                "evaluated_policy chose an action between the levels of the action grid. "
                "Round its actions to `agent.head.actions`, with more n_action_levels if need be",
            )
        return numbers

    return choose


def _drawing(policy: Any, space: Space, head: Scores) -> Chooser:
    try:
        probabilities = np.array(policy, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise FuzzyGymError(
            f"evaluated_policy must be a function, a model or probabilities, not {policy!r:.80}"
        ) from error
    lattice, shape = None, (head.n_actions,)
    if probabilities.ndim > 1 and space.discrete.all():
        counts = space.high - space.low + 1
        lattice = Lattice(tuple(map(int, counts)), tuple(map(int, space.low)))
    expected = (lattice.n_cells, *shape) if lattice else shape
    require(
        probabilities.shape == expected
        and probabilities.min() >= 0
        and np.allclose(probabilities.sum(axis=-1), 1),
        f"evaluated_policy must have shape {expected} and rows of probabilities that sum to 1",
    )
    thresholds = probabilities.cumsum(axis=-1)[..., :-1]

    def choose(features: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        rows = thresholds[lattice.cell(features)] if lattice else thresholds
        return (rng.random((len(features), 1)) >= rows).sum(axis=-1)

    return choose


def _missing(*_: Any) -> np.ndarray:
    raise FuzzyGymError(
        "this agent was evaluating a function or a model, which a file cannot hold. "
        "To go on learning, pass it again: load(path, env, evaluated_policy=...)"
    )
