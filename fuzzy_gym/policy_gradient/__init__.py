"""Natural policy gradient for small policies, on plain arrays of transitions."""

from fuzzy_gym.policy_gradient.critic import Critic, Transitions, generalized_advantages
from fuzzy_gym.policy_gradient.gaussian import Gaussian, natural_step, pooled_noise
from fuzzy_gym.policy_gradient.means import Mean, Network, Rules

__all__ = [
    "Critic",
    "Gaussian",
    "Mean",
    "Network",
    "Rules",
    "Transitions",
    "generalized_advantages",
    "natural_step",
    "pooled_noise",
]
