"""Observations as fuzzy memberships of k-means centres."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from fuzzy_gym.fuzzy.fitting import default_fuzzifier
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.numbers import Numbers
from fuzzy_gym.runtime.partitions import Memberships
from fuzzy_gym.simulation.environment.wrapper_stack import Env
from fuzzy_gym.wrappers.base import ClusterWrapper, FitFile, real_array


class FuzzyMembershipEncoder(ClusterWrapper):
    """Replaces each observation by its memberships (Malle's Eq. 2.5): `Box(0, 1, (n_clusters,))`.

    Args:
        env: The environment to wrap. Fitting never steps it.
        n_clusters: How many centres to fit; 50 if left out.
        fuzzifier: Above 1. Near 1 the memberships are one-hot, and larger values spread them.
            The default is min(1.75, 1 + 1 / features).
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
        >>> FuzzyMembershipEncoder(gym.make("CartPole-v1"), 8).reset()[0].shape
        (8,)
    """

    partition: Memberships

    def __init__(
        self,
        env: Env,
        n_clusters: int | None = None,
        *,
        fuzzifier: float | None = None,
        seed: int = 0,
        observations: Any = None,
        centers: ArrayLike | None = None,
        scale: ArrayLike | None = None,
        fit: FitFile | None = None,
    ) -> None:
        super().__init__(env)
        centers, scale, m = self._with_saved(fit, centers=centers, scale=scale, fuzzifier=fuzzifier)
        m = real_array("fuzzifier", default_fuzzifier(self._space.size) if m is None else m)
        require(m.ndim == 0 and m > 1, f"the fuzzifier must be greater than 1, not {m}")
        self.partition = Memberships(
            *self._representatives(n_clusters, centers, scale, observations, seed), Numbers.of(m)
        )
        self._record(
            centers=self.centers.tolist(), scale=self.scale.tolist(), fuzzifier=self.fuzzifier
        )
        self.observation_space = spaces.Box(0.0, 1.0, (self.partition.n_cells,))

    @property
    def fuzzifier(self) -> float:
        return self.partition.m

    def observation(self, observation: Any) -> np.ndarray:
        return self.partition.locate(self._space.flatten(observation)).weights.astype(np.float32)
