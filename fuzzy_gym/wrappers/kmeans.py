"""Observations as the number of the nearest k-means centre."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from fuzzy_gym.runtime.partitions import Voronoi
from fuzzy_gym.simulation.environment.wrapper_stack import Env
from fuzzy_gym.wrappers.base import ClusterWrapper, FitFile


class KMeansDiscretizer(ClusterWrapper):
    """Replaces each observation by its Voronoi cell: `Discrete(n_clusters)`.

    Args:
        env: The environment to wrap. Fitting never steps it.
        n_clusters: How many centres to fit; 50 if left out.
        seed: Seeds the rollouts and k-means.
        observations: Samples to fit on, in place of random rollouts.
        centers: Ready centres, (clusters, features), in place of a fit.
        scale: A multiplier for each feature in distances. A fit chooses one that takes out
            the units; with `centers` it defaults to 1.
        fit: A file written by `save`, in place of a fit.

    Raises:
        FuzzyGymError: The fit is given in two ways or does not suit the space, or the
            environment cannot be copied for one.

    Examples:
        >>> import gymnasium as gym
        >>> KMeansDiscretizer(gym.make("CartPole-v1"), 8).observation_space
        Discrete(8)
    """

    partition: Voronoi

    def __init__(
        self,
        env: Env,
        n_clusters: int | None = None,
        *,
        seed: int = 0,
        observations: Any = None,
        centers: ArrayLike | None = None,
        scale: ArrayLike | None = None,
        fit: FitFile | None = None,
    ) -> None:
        super().__init__(env)
        centers, scale = self._with_saved(fit, centers=centers, scale=scale)
        self.partition = Voronoi(
            *self._representatives(n_clusters, centers, scale, observations, seed)
        )
        self._record(centers=self.centers.tolist(), scale=self.scale.tolist())
        self.observation_space = spaces.Discrete(self.partition.n_cells)

    def observation(self, observation: Any) -> np.ndarray:
        return self.partition.cell(self._space.flatten(observation))
