"""Fuzzy memberships as a differentiable layer (Malle 2021, chapter 5)."""

from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.cluster import kmeans_plusplus
from torch import Tensor, nn

from fuzzy_gym.fuzzy.fitting import resolve_fuzzifier
from fuzzy_gym.runtime.errors import FuzzyGymError


def squared_distances(points: Tensor, centers: Tensor, metric: Tensor | None = None) -> Tensor:
    """|metric * (x - z)|^2 for points (..., n, d), centers (..., C, d) and metric (..., d).

    Returns (..., n, C). Leading dimensions broadcast.
    """
    if metric is not None:
        points, centers = points * metric.unsqueeze(-2), centers * metric.unsqueeze(-2)
    # The matrix-product form cancels badly near a centre, where memberships are most sensitive.
    return torch.cdist(points, centers, compute_mode="donot_use_mm_for_euclid_dist").square()


def memberships(squared: Tensor, fuzzifier: float) -> Tensor:
    """Eq. 2.5 along the last axis of squared distances: weights as distance^(-2 / (m - 1)).

    This is `runtime.partitions.memberships` for autograd. As a softmax of logarithms, its values
    and gradients stay finite on a centre and for a fuzzifier close to 1.
    """
    logarithms = squared.clamp_min(torch.finfo(squared.dtype).tiny).log()
    return torch.softmax(logarithms / (1 - fuzzifier), dim=-1)


class MembershipLayer(nn.Module):
    """Maps points (..., d) to their memberships (..., C) of learnable representatives.

    Args:
        centers: The initial representatives, (C, d). They are copied.
        fuzzifier: m > 1. Memberships harden as it nears 1.
        learn_metric: Also learn a positive weight for each feature in the distance, from 1.

    Examples:
        >>> MembershipLayer(torch.eye(2))(torch.zeros(2)).tolist()
        [0.5, 0.5]
    """

    def __init__(
        self, centers: ArrayLike | Tensor, *, fuzzifier: float = 1.5, learn_metric: bool = False
    ) -> None:
        super().__init__()
        start = torch.as_tensor(centers, dtype=torch.get_default_dtype()).detach().clone()
        if start.ndim != 2 or start.numel() == 0 or not start.isfinite().all():
            raise FuzzyGymError(
                "centers must be finite, with shape (representatives, features); "
                f"got shape {tuple(start.shape)}"
            )
        self.fuzzifier = resolve_fuzzifier(fuzzifier, start.shape[1])
        self.centers = nn.Parameter(start)
        self.log_metric = nn.Parameter(start.new_zeros(start.shape[1])) if learn_metric else None

    @classmethod
    def from_zeros(
        cls, n_centers: int, n_features: int, *, fuzzifier: float = 1.5, learn_metric: bool = False
    ) -> Self:
        """Start every representative at the origin. The next layer's weights break the tie."""
        centers = torch.zeros(n_centers, n_features)
        return cls(centers, fuzzifier=fuzzifier, learn_metric=learn_metric)

    @classmethod
    def from_samples(
        cls,
        samples: ArrayLike,
        n_centers: int,
        *,
        fuzzifier: float = 1.5,
        learn_metric: bool = False,
        seed: int = 0,
    ) -> Self:
        """Start from the rows of `samples`, (n, d), that k-means++ picks."""
        rows = np.asarray(samples)
        distinct = len(np.unique(rows, axis=0))
        if not 1 <= n_centers <= distinct:
            raise FuzzyGymError(
                f"cannot pick {n_centers} representatives from {distinct} distinct samples"
            )
        centers, _ = kmeans_plusplus(rows, n_centers, random_state=seed)
        return cls(centers, fuzzifier=fuzzifier, learn_metric=learn_metric)

    @property
    def metric(self) -> Tensor | None:
        """What each feature's difference is multiplied by, if that is learned."""
        return None if self.log_metric is None else self.log_metric.exp()

    def forward(self, points: Tensor) -> Tensor:
        n_centers, n_features = self.centers.shape
        if points.shape[-1:] != (n_features,):
            raise FuzzyGymError(
                f"expected {n_features} features on the last axis, got shape {tuple(points.shape)}"
            )
        squared = squared_distances(points.reshape(-1, n_features), self.centers, self.metric)
        return memberships(squared, self.fuzzifier).reshape(*points.shape[:-1], n_centers)

    def extra_repr(self) -> str:
        n_centers, n_features = self.centers.shape
        return f"features={n_features}, centers={n_centers}, fuzzifier={self.fuzzifier}"
