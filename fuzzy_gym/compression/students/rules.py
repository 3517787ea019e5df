"""Fuzzy rules with learned positions, metric and slopes, fitted by gradient."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from sklearn.cluster import kmeans_plusplus
from torch import Tensor, nn
from torch.nn import functional

from fuzzy_gym.fuzzy.fitting import feature_scale
from fuzzy_gym.fuzzy.layer import memberships, squared_distances
from fuzzy_gym.runtime.heads import Continuous, Head
from fuzzy_gym.runtime.numbers import Numbers
from fuzzy_gym.runtime.partitions import Memberships, Partition, Whole
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.spaces import Space
from fuzzy_gym.runtime.tables import Sloped

FUZZIFIER = 1.25  # memberships fall as distance^-8
FORBIDDEN = -1e9  # the teacher's score for an action that is masked out
_BATCH = 256
_LEARNING_RATE = 0.04
_HUBER_WIDTH = 0.2
# Keeps the slopes of redundant features small, so that rounding them does no harm.
_SLOPE_PENALTY = 1e-5


@contextmanager
def _one_thread() -> Iterator[None]:
    """Threads only slow tensors this small, and would make the result depend on their number."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class RuleSets(nn.Module):
    """Several independent sets of rules, trained in one batch: restarts cost almost nothing.

    They work on standardised features; `policy` folds the standardisation back in.
    """

    def __init__(
        self,
        space: Space,
        head: Head,
        features: np.ndarray,
        n_rules: int,
        restarts: int,
        rng: np.random.Generator,
    ) -> None:
        super().__init__()
        self.space, self.head, self.rng = space, head, rng
        self.mean, self.scale = features.mean(axis=0, dtype=np.float64), feature_scale(features)
        points = self._standardise(features).numpy()
        points = np.tile(points, (-(-n_rules // len(points)), 1))
        centers = np.stack(
            [
                kmeans_plusplus(points, n_rules, random_state=rng.integers(2**31))[0]
                for _ in range(restarts)
            ]
        )
        # The jitter parts centres that began on the same state.
        self.centers = nn.Parameter(Tensor(centers + rng.normal(0, 0.01, centers.shape)))
        self.log_metric = nn.Parameter(torch.zeros(restarts, space.size))
        self.intercepts = nn.Parameter(torch.zeros(restarts, n_rules, head.n_outputs))
        self.slopes = nn.Parameter(torch.zeros(restarts, n_rules, head.n_outputs, space.size))

    def forward(self, points: Tensor) -> Tensor:
        """Outputs (restarts, n, outputs) for standardised points (n, d)."""
        local = torch.einsum("nd,brod->bnro", points, self.slopes) + self.intercepts[:, None]
        if local.shape[2] == 1:
            return local[:, :, 0]
        squared = squared_distances(points, self.centers, self.log_metric.exp())
        return (memberships(squared, FUZZIFIER)[..., None] * local).sum(dim=2)

    @_one_thread()
    @torch.enable_grad()
    def fit(
        self, features: np.ndarray, targets: np.ndarray, weights: np.ndarray, steps: int
    ) -> None:
        """`targets` are the teacher's outputs for a continuous head, and otherwise its scores.

        `weights` (n, restarts) says how much each state counts for each restart.
        """
        points, wanted = self._standardise(features), Tensor(targets)
        emphasis = Tensor(weights)
        continuous = isinstance(self.head, Continuous)
        chances = None if continuous else _importance(targets)
        optimizer = torch.optim.Adam(self.parameters(), betas=(0.9, 0.99), fused=True)
        batches = torch.from_numpy(self.rng.choice(len(points), (steps, _BATCH), p=chances))
        for step, batch in enumerate(batches):
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(1, 2 - 2 * step / steps)
            outputs = self(points[batch])
            losses = (_action_losses if continuous else _choice_losses)(outputs, wanted[batch])
            loss = (losses * emphasis[batch].T).sum()
            optimizer.zero_grad()
            (loss / _BATCH + _SLOPE_PENALTY * self.slopes.square().sum()).backward()
            optimizer.step()

    def policy(self, restart: int) -> Policy:
        centers, log_metric, intercepts, slopes = (
            parameter[restart].detach().double().numpy()
            for parameter in (self.centers, self.log_metric, self.intercepts, self.slopes)
        )
        partition: Partition
        if len(centers) == 1:
            partition, origins = Whole(self.space.size), np.zeros_like(centers)
        else:
            stored = Numbers.of(self.mean + centers / np.where(self.scale > 0, self.scale, np.inf))
            scale = Numbers.of(np.exp(log_metric) * self.scale)
            partition, origins = Memberships(stored, scale, Numbers.exact(FUZZIFIER)), stored.values
        slopes = slopes * self.scale
        values = intercepts + np.matvec(slopes, origins - self.mean)
        table = Sloped(Numbers.of(values), Numbers.of(slopes))
        return Policy(self.space, partition, table, self.head)

    def _standardise(self, features: np.ndarray) -> Tensor:
        return Tensor((features - self.mean) * self.scale)


def _action_losses(outputs: Tensor, wanted: Tensor) -> Tensor:
    # Overshooting a bound costs only what is left once the action is clipped.
    beyond = (outputs * wanted.sign() > 1) & (wanted.abs() > 0.95)
    errors = torch.where(beyond, 0.0, outputs - wanted)
    zero = torch.zeros_like(errors)
    return functional.smooth_l1_loss(errors, zero, reduction="none", beta=_HUBER_WIDTH).sum(dim=2)


def _choice_losses(outputs: Tensor, scores: Tensor) -> Tensor:
    logits = functional.pad(outputs, (1, 0)) + FORBIDDEN * (scores <= FORBIDDEN)
    best = scores.argmax(dim=1).expand(len(outputs), -1)
    return functional.cross_entropy(logits.transpose(1, 2), best, reduction="none")


def _importance(scores: np.ndarray) -> np.ndarray:
    """As in VIPER, a state is drawn more often where the choice of action matters more."""
    lead = scores.max(axis=1) - np.where(scores > FORBIDDEN, scores, np.inf).min(axis=1)
    weights = np.clip(lead / (lead.mean() or 1), 0.3, 3).astype(np.float64)
    return weights / weights.sum()
