"""The membership layer as a Stable-Baselines3 features extractor."""

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from fuzzy_gym.fuzzy.fitting import as_samples, feature_scale
from fuzzy_gym.fuzzy.layer import MembershipLayer
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.spaces import Space


class MembershipExtractor(BaseFeaturesExtractor):
    """Describes an observation by its memberships of representatives that learn with the policy.

    Pass it as `features_extractor_class` in `policy_kwargs`, and the arguments below as
    `features_extractor_kwargs`.

    Args:
        observation_space: A Box that is not an image.
        n_centers: The number of representatives, and so of features.
        observations: Samples that set each feature's scale and the k-means++ start. Without them
            the space must be bounded, and is sampled uniformly.
        fuzzifier: m > 1. Memberships harden as it nears 1.
        learn_metric: Also learn a weight for each feature in the distance.
        seed: Seeds the start.

    Examples:
        >>> from gymnasium.spaces import Box
        >>> MembershipExtractor(Box(-1, 1, (3,)), 8)(torch.zeros(5, 3)).shape
        torch.Size([5, 8])
    """

    offset: torch.Tensor
    scale: torch.Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        n_centers: int = 32,
        *,
        observations: ArrayLike | None = None,
        fuzzifier: float = 1.5,
        learn_metric: bool = True,
        seed: int = 0,
    ) -> None:
        if not isinstance(observation_space, spaces.Box) or is_image_space(observation_space):
            raise FuzzyGymError(
                f"MembershipExtractor needs a Box that is not an image, not {observation_space}; "
                "flatten a structured space with gymnasium.wrappers.FlattenObservation"
            )
        super().__init__(observation_space, n_centers)
        if observations is None:
            observations = _uniform_samples(observation_space, 20 * n_centers, seed)
        given = np.asarray(observations)
        require(
            given.shape[1:] == observation_space.shape,
            f"observations of shape {given.shape} are not rows of {observation_space}",
        )
        samples = as_samples(given.reshape(len(given), -1))
        offset, scale = samples.mean(axis=0), feature_scale(samples)
        # Representatives live in standardised units, so one learning rate suits every feature.
        self.register_buffer("offset", torch.tensor(offset, dtype=torch.float32))
        self.register_buffer("scale", torch.tensor(scale, dtype=torch.float32))
        self.layer = MembershipLayer.from_samples(
            (samples - offset) * scale,
            n_centers,
            fuzzifier=fuzzifier,
            learn_metric=learn_metric,
            seed=seed,
        )

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return self.layer((observations.reshape(len(observations), -1) - self.offset) * self.scale)


def _uniform_samples(space: spaces.Box, count: int, seed: int) -> np.ndarray:
    require(
        Space("box", (space.low.size,), "float32", space.low.ravel(), space.high.ravel()).bounded,
        "the observation space is unbounded, so representatives cannot be spread over it; "
        "pass sample observations as features_extractor_kwargs={'observations': ...}",
    )
    return np.random.default_rng(seed).uniform(space.low, space.high, (count, *space.shape))
