"""Observations as a quantile bin along each feature."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from fuzzy_gym.fuzzy.fitting import fit_edges
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.partitions import Grid
from fuzzy_gym.simulation.environment.wrapper_stack import Env
from fuzzy_gym.wrappers.base import FitFile, FittedWrapper, real_array, require_count

DEFAULT_BINS = 10
MAX_BINS = 1024


class QuantileBinner(FittedWrapper):
    """Replaces each feature by its bin: `MultiDiscrete`, or `Discrete` with `flatten`.

    Bins hold equal shares of the samples. A feature with few distinct values gets one bin for
    each, so the space may be smaller than `n_bins` asks for. The end bins are unbounded.

    Args:
        env: The environment to wrap. Fitting never steps it.
        n_bins: The most bins that a feature gets; 10 if left out.
        flatten: Number the cells of the whole grid, in C order.
        seed: Seeds the rollouts.
        observations: Samples to fit on, in place of random rollouts.
        edges: Each feature's inner edges, in place of a fit. A value on an edge goes above it.
        fit: A file written by `save`, in place of a fit.

    Raises:
        FuzzyGymError: The fit is given in two ways or does not suit the space, or the
            environment cannot be copied for one.

    Examples:
        >>> import gymnasium as gym
        >>> QuantileBinner(gym.make("CartPole-v1"), 3).observation_space
        MultiDiscrete([3 3 3 3])
    """

    def __init__(
        self,
        env: Env,
        n_bins: int | None = None,
        *,
        flatten: bool | None = None,
        seed: int = 0,
        observations: Any = None,
        edges: Sequence[ArrayLike] | None = None,
        fit: FitFile | None = None,
    ) -> None:
        super().__init__(env)
        edges, flatten = self._with_saved(fit, edges=edges, flatten=flatten)
        require(flatten in (None, True, False), f"flatten must be True or False, not {flatten!r}")
        if n_bins is not None:
            require_count("n_bins", n_bins, MAX_BINS)
        if edges is None:
            samples = self._samples(observations, seed)
            edges = [fit_edges(column, n_bins or DEFAULT_BINS) for column in samples.T]
        else:
            require(observations is None, "give `observations` to fit on or ready edges, not both")
        inner = [real_array("edges", values) for values in edges]
        require(
            len(inner) == self._space.size and all(values.ndim == 1 for values in inner),
            f"this environment needs a list of edges for each of its {self._space.size} features",
        )
        # A grid for each feature: only `flatten` is limited by the number of cells in all.
        self._axes = [Grid.from_edges([values]) for values in inner]
        self._grid = Grid.from_edges(inner) if flatten else None
        counts = [axis.n_cells for axis in self._axes]
        require(n_bins is None or max(counts) <= n_bins, f"the edges make over {n_bins} bins")
        self._record(edges=[values.tolist() for values in self.edges], flatten=bool(flatten))
        self.observation_space = (
            spaces.Discrete(self._grid.n_cells) if self._grid else spaces.MultiDiscrete(counts)
        )

    @property
    def edges(self) -> list[np.ndarray]:
        """Each feature's inner edges."""
        return [axis.edges.values.copy() for axis in self._axes]

    def observation(self, observation: Any) -> np.ndarray:
        features = self._space.flatten(observation)
        if self._grid:
            return self._grid.cell(features)
        bins = [axis.bins(features[..., i : i + 1]) for i, axis in enumerate(self._axes)]
        return np.concatenate(bins, axis=-1)
