"""Base classes of the wrappers: collecting samples, fitting centres and saving a fit."""

from functools import partial
from os import PathLike
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from fuzzy_gym.fuzzy.fitting import as_samples, feature_scale, fit_centers
from fuzzy_gym.runtime.archive import read_archive, write_archive
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.numbers import Numbers
from fuzzy_gym.runtime.partitions import Representatives
from fuzzy_gym.runtime.spaces import Space
from fuzzy_gym.simulation.actors import FunctionActor
from fuzzy_gym.simulation.environment.source import env_source
from fuzzy_gym.simulation.environment.spaces import from_gymnasium
from fuzzy_gym.simulation.environment.wrapper_stack import Env
from fuzzy_gym.simulation.task import Task

FitFile = str | PathLike[str]

ROLLOUT_STEPS = 10_000
MAX_EPISODE_STEPS = 1_000
_PARALLEL_EPISODES = 8
DEFAULT_CLUSTERS = 50
MAX_CLUSTERS = 4096


class FittedWrapper(gym.ObservationWrapper[Any, Any, Any], gym.utils.RecordConstructorArgs):
    """An observation wrapper that records its fitted values as its constructor's arguments.

    `gymnasium.make(env.spec)` and saved agents then get the same fit, with no rollouts. Saved
    agents name each wrapper by its module, so the subclasses must stay where they are.
    """

    def __init__(self, env: Env) -> None:
        gym.ObservationWrapper.__init__(self, env)
        self._space = from_gymnasium(env.observation_space)

    def save(self, path: FitFile) -> None:
        """Write the fit to a file that the constructor takes as `fit`."""
        write_archive(path, {"wrapper": type(self).__name__, "fit": self._saved_kwargs})

    def _record(self, **fit: Any) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, **fit)

    def _with_saved(self, path: FitFile | None, **given: Any) -> list[Any]:
        """The given values, with those that are None taken from the file, if there is one."""
        if path is None:
            return list(given.values())
        tree, name = read_archive(path), type(self).__name__
        saved: Any = tree.get("fit")
        require(
            tree.get("wrapper") == name and isinstance(saved, dict) and saved.keys() == set(given),
            f"{path} does not hold the fit of a {name}",
        )
        return [saved[key] if value is None else value for key, value in given.items()]

    def _samples(self, observations: Any, seed: int) -> np.ndarray:
        """Flat features (n, d) of the given observations, or else of random rollouts."""
        require(
            isinstance(seed, int | np.integer) and seed >= 0,
            f"seed must be a whole number of at least 0, not {seed!r}: every copy of the "
            "environment has to get the same fit",
        )
        if observations is None:
            return as_samples(_random_rollouts(self.env, seed))
        space = self._space
        if space.parts and not isinstance(observations, np.ndarray):
            return as_samples(
                np.array([space.flatten(observation) for observation in observations])
            )
        samples = real_array("observations", observations)
        require(
            samples.ndim > 0 and samples.shape[1:] in (space.shape, (space.size,)),
            f"observations must have shape (n, {space.size}), not {samples.shape}",
        )
        return as_samples(samples.reshape(len(samples), space.size))


def real_array(name: str, values: ArrayLike) -> np.ndarray:
    try:
        reals = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise FuzzyGymError(f"{name} must be an array of numbers: {error}") from error
    require(np.isfinite(reals).all(), f"{name} must not hold a non-finite value (NaN or inf)")
    return reals


def require_count(name: str, count: Any, limit: int) -> None:
    require(
        isinstance(count, int | np.integer) and 1 <= count <= limit,
        f"{name} must be a whole number from 1 to {limit:,}, not {count!r}",
    )


def _random_rollouts(env: Env, seed: int) -> np.ndarray:
    """Features from a random policy, on copies so that the environment is left untouched."""
    source = env_source(env)
    require(
        source.build, "this environment cannot be copied for rollouts; pass `observations` or `fit`"
    )
    actions = from_gymnasium(env.action_space)
    require(actions.bounded, "random rollouts need bounded actions; pass `observations` or `fit`")
    actor = FunctionActor(partial(_random_actions, actions, np.random.default_rng(seed)))
    rng, steps = np.random.default_rng(seed), 0
    batches: list[np.ndarray] = []
    with Task(source.make) as task:
        while steps < ROLLOUT_STEPS:
            seeds = rng.integers(2**31, size=_PARALLEL_EPISODES)
            (played,) = task.with_horizon(MAX_EPISODE_STEPS).play_each([actor], seeds, record=True)
            batches.append(played.features[np.argsort(played.times, kind="stable")])
            steps += len(batches[-1])
    return np.concatenate(batches, dtype=np.float32)


def _random_actions(
    space: Space, rng: np.random.Generator, features: np.ndarray, masks: np.ndarray | None = None
) -> np.ndarray:
    """Uniform actions. The draws must never change: trained agents rely on a seed's fit."""
    draws = rng.random((len(features), space.size))
    if space.kind == "box":
        return space.unflatten(space.low + draws * (space.high - space.low))
    counts = (space.high - space.low + 1).astype(int)
    if masks is None:
        return space.unflatten(space.low + np.floor(draws * counts))
    ranks = np.split((1 + rng.random(masks.shape)) * masks, counts.cumsum()[:-1], axis=1)
    return space.unflatten(space.low + np.stack([row.argmax(1) for row in ranks], 1))


class ClusterWrapper(FittedWrapper):
    """The k-means centres behind `KMeansDiscretizer` and `FuzzyMembershipEncoder`."""

    partition: Representatives

    @property
    def centers(self) -> np.ndarray:
        """The representatives, (clusters, features), in the observation's own units."""
        return self.partition.centers.values.copy()

    @property
    def scale(self) -> np.ndarray:
        """What each feature is multiplied by before distances are measured."""
        return self.partition.scale.values.copy()

    def _representatives(
        self,
        n_clusters: int | None,
        centers: ArrayLike | None,
        scale: ArrayLike | None,
        observations: Any,
        seed: int,
    ) -> tuple[Numbers, Numbers]:
        """The centres and scale: as given, or else fitted."""
        size = self._space.size
        if scale is not None:
            scale = real_array("scale", scale)
            require(
                scale.shape == (size,),
                f"the scale has shape {scale.shape}, but this environment needs ({size},)",
            )
        if centers is None:
            n_clusters = DEFAULT_CLUSTERS if n_clusters is None else n_clusters
            require_count("n_clusters", n_clusters, MAX_CLUSTERS)
            samples = self._samples(observations, seed)
            scale = feature_scale(samples) if scale is None else scale
            return Numbers.of(fit_centers(samples, n_clusters, scale, seed)), Numbers.of(scale)
        require(observations is None, "give `observations` to fit on or ready centres, not both")
        centers = real_array("centers", centers)
        require(
            centers.shape[1:] == (size,),
            f"the centres have shape {centers.shape}, but this environment needs (n, {size})",
        )
        require(
            n_clusters in (None, len(centers)),
            f"n_clusters is {n_clusters} but there are {len(centers)} centres",
        )
        return Numbers.of(centers), Numbers.of(np.ones(size) if scale is None else scale)
