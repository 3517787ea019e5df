"""State values by least squares on fixed random features: one linear solve, and no step size."""

import numpy as np

from fuzzy_gym.policy_gradient.advantages import Transitions, generalized_advantages, sums_behind
from fuzzy_gym.policy_gradient.fisher import inverse_spread

_RIDGE = 1e-5
# Standardised features are clipped here, so that a rare state cannot get a wild value.
_MOST_DEVIATIONS = 6.0


def lstd_system(
    steps: Transitions, basis: np.ndarray, next_basis: np.ndarray, discount: float, lambda_: float
) -> tuple[np.ndarray, np.ndarray]:
    """A = sum of z (phi - discount phi')^T and b = sum of z r, z being the trace of phi.

    The values are phi . w, where A w = b. Boyan 2002, "Technical Update: Least-Squares Temporal
    Difference Learning". `basis` and `next_basis` are phi and phi', (n, k); A is (k, k), b (k,).
    """
    traces = np.ascontiguousarray(sums_behind(basis, steps.links(discount * lambda_)))
    differences = basis - steps.discounts(discount)[:, None] * next_basis
    return traces.T @ differences, traces.T @ steps.rewards


class Critic:
    """LSTD(lambda) on a constant, the features, their squares and random ReLU units of them.

    Args:
        features: States (n, d) that fix the features' units. If the policy moves on to quite
            different states, make a new critic.
        rng: Draws the units.
        discount: The discount of the values.
        lambda_: 0 fits one-step targets, and 1 whole returns.
        n_units: The number of random units.
        memory: What the earlier batches still count for at each `update`.
    """

    def __init__(
        self,
        features: np.ndarray,
        rng: np.random.Generator,
        *,
        discount: float,
        lambda_: float = 0.9,
        n_units: int = 200,
        memory: float = 0.8,
    ) -> None:
        self.discount, self.lambda_, self.memory = discount, lambda_, memory
        self._center, self._scale = features.mean(axis=0), inverse_spread(features)
        width = features.shape[1]
        self._directions = rng.standard_normal((width, n_units)) / np.sqrt(width)
        # Each unit bends at a state that was seen.
        bends = self._standardise(rng.choice(features, n_units))
        self._thresholds = np.vecdot(bends, self._directions.T)
        size = 1 + 2 * width + n_units
        self._matrix, self._vector, self._count = np.zeros((size, size)), np.zeros(size), 0.0
        self._weights = np.zeros(size)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """The values (n,) of states (n, d)."""
        return self._basis(features) @ self._weights

    def update(self, steps: Transitions) -> None:
        """Refit to these transitions and what is remembered of the earlier ones.

        Where a stretch is cut short, what follows is valued by the fit before this one. Solving
        for that too would be off-policy LSTD, whose answer can have any size and sign.
        """
        if not self._count:
            self._weights[0] = steps.rewards.mean() / (1 - self.discount or np.inf)
        cut, rewards = steps.last & ~steps.terminated, steps.rewards.astype(np.float64)
        rewards[cut] += self.discount * self(steps.next_features[cut])
        steps = steps._replace(rewards=rewards, terminated=steps.terminated | cut)
        bases = self._basis(steps.features), self._basis(steps.next_features)
        matrix, vector = lstd_system(steps, *bases, self.discount, self.lambda_)
        self._matrix = self.memory * self._matrix + matrix
        self._vector = self.memory * self._vector + vector
        self._count = self.memory * self._count + len(steps.rewards)
        ridge = np.full(len(vector), _RIDGE * self._count)
        ridge[0] *= _RIDGE  # the constant carries the rewards' offset, which may be vast
        self._weights = np.linalg.solve(self._matrix + np.diag(ridge), self._vector)

    def advantages(self, steps: Transitions, lambda_: float) -> np.ndarray:
        """Generalised advantages (n,) under these values."""
        values, next_values = self(steps.features), self(steps.next_features)
        return generalized_advantages(steps, values, next_values, self.discount, lambda_)

    def _standardise(self, features: np.ndarray) -> np.ndarray:
        return ((features - self._center) * self._scale).clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)

    def _basis(self, features: np.ndarray) -> np.ndarray:
        points = self._standardise(features)
        units = np.maximum(points @ self._directions - self._thresholds, 0)
        return np.hstack([np.ones((len(points), 1)), points, points**2 / 2, units])
