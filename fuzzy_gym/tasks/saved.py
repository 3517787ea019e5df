"""Measuring a saved policy in the environment that its file describes."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import stats

from fuzzy_gym.runtime.archive import read_archive
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.policy import Policy, policy_in
from fuzzy_gym.tasks.episodes import Arena, Episodes
from fuzzy_gym.tasks.recipe import EnvRecipe, recipe_in
from fuzzy_gym.tasks.source import env_source
from fuzzy_gym.tasks.spaces import require_same_layout


def open_saved(
    path: str | os.PathLike[str], env_id: str | None = None
) -> tuple[Policy, EnvRecipe | None]:
    """The file's policy and environment. Another id keeps the saved wrappers and arguments."""
    tree = read_archive(path)
    recipe = recipe_in(tree)
    if env_id is not None:
        recipe = replace(recipe, id=env_id) if recipe else EnvRecipe(env_id)
    return policy_in(tree, path), recipe


def play_policy(
    policy: Policy,
    env: Any,
    seeds: Sequence[int] | np.ndarray,
    env_kwargs: dict[str, Any] | None = None,
    rng: np.random.Generator | None = None,
) -> Episodes:
    """One episode for each seed. Given `rng`, a table of probabilities is sampled."""
    require(
        env is not None,
        "the file does not say how to rebuild its environment; pass --env or, if it has wrappers "
        "of your own, evaluate it from Python",
    )

    def act(features: np.ndarray, masks: np.ndarray | None = None) -> np.ndarray:
        if rng is None:
            return policy.act(features, masks)
        return policy.sample(policy.observation_space.unflatten(features), rng, action_masks=masks)

    with Arena(env_source(env, env_kwargs).make) as arena:
        require_same_layout("observations", policy.observation_space, arena.observation_space)
        require_same_layout("actions", policy.action_space, arena.action_space)
        return arena.play(act, seeds, masked=True, replayable=True)


def mean_interval(values: np.ndarray, confidence: float = 0.95) -> tuple[float, float]:
    """A percentile bootstrap interval for the mean. It cannot allow for crashes never seen."""
    if np.ptp(values) == 0:
        return float(values[0]), float(values[0])
    low, high = stats.bootstrap(
        (values,),
        np.mean,
        batch=500,
        confidence_level=confidence,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return float(low), float(high)
