"""The steps that `NaturalActorCritic` has taken lately, and the advantages that they show."""

from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from fuzzy_gym.agents.natural.horizon import Longest, horizon
from fuzzy_gym.agents.natural.rollout import Rollout
from fuzzy_gym.agents.stepping import Step
from fuzzy_gym.policy_gradient import Critic, Transitions
from fuzzy_gym.policy_gradient.advantages import sums_behind

KEPT_BATCHES = 8  # that a critic is renewed on
_EARLY_RENEWALS, _RENEWAL_INTERVAL = (3, 8), 20  # counted in batches
_CRITIC: dict[str, Any] = {"n_units": 300, "memory": 0.9, "ridge": 1e-4, "fan_in": 4}
# Least squares heeds the largest errors, so a batch whose rewards spread this many times wider
# would drown the newest. Under a quadratic cost, those of a worse policy soon do.
_DROWNING = 2.0
_RUNAWAY = 10.0  # times the range of a feature
_RECENCY = 4  # an episode's latest rewards span a horizon divided by this


def stretches(
    rows: list[Step], times: np.ndarray, longest: Longest
) -> tuple[Transitions, np.ndarray]:
    """One environment after another, and flags for the truncated steps.

    Each step's time in its episode is a last feature.

    A row is one step of every environment: features, rewards, next features, terminated,
    truncated, and whether the next features are known. `times` (environments,) and `longest` are
    brought up to date.
    """
    features, _, rewards, following, terminated, truncated, known = (
        np.array(column).swapaxes(0, 1) for column in zip(*rows, strict=True)
    )
    following, last = np.where(known, following, features), terminated | truncated
    clock = times[:, None] + np.arange(len(rows))
    for env, step in zip(*np.nonzero(last), strict=True):
        length = int(clock[env, step]) + 1
        longest.note(length, bool(terminated[env, step]))
        clock[env, step + 1 :] -= length
    times[:] = np.where(last[:, -1], 0, clock[:, -1] + 1)
    last[:, -1] = True
    columns = np.dstack([features, clock]), rewards, np.dstack([following, clock + 1])
    return Transitions(*map(np.concatenate, (*columns, terminated, last))), truncated.ravel()


def settled(
    steps: Transitions, truncated: np.ndarray, values: np.ndarray, discount: float
) -> Transitions:
    """With each truncated episode ending in its next state's value, as far as that is credible.

    No step shows what follows a truncation, so a critic can believe anything of states that only
    drift away, and the policy would chase that belief. Each of `values` is therefore held to what
    its episode's latest rewards, give or take their deviation, would add up to if they went on.
    """
    powers = steps.rewards[:, None] ** np.arange(3)
    weight, total, squares = sums_behind(powers, steps.links(discount**_RECENCY))[truncated].T
    mean = total / weight
    deviation = np.sqrt(np.maximum(squares / weight - mean**2, 0))
    low, high = np.array([mean - deviation, mean + deviation]) * horizon(discount, len(truncated))
    rewards = steps.rewards.copy()
    rewards[truncated] += discount * values.clip(low, high)
    return steps._replace(rewards=rewards, terminated=steps.terminated | truncated)


class _Batch(NamedTuple):
    rollout: Rollout
    spread: float  # of the rewards, leaving out the rare ones of a fall or a goal

    @classmethod
    def of(cls, rollout: Rollout) -> Self:
        return cls(rollout, float(np.ptp(np.quantile(rollout.steps.rewards, (0.05, 0.95)))))

    def lesson(self, critic: Critic, timed: bool) -> Transitions:
        seen, truncated = _as_seen(self.rollout.steps, timed), self.rollout.truncated
        values = critic(seen.next_features[truncated])
        return settled(seen, truncated, values, critic.discount)


def _as_seen(steps: Transitions, timed: bool) -> Transitions:
    if timed:
        return steps
    features, following = steps.features[:, :-1], steps.next_features[:, :-1]
    return steps._replace(features=features, next_features=following)


class Experience:
    """The latest batches from `stretches`, and a critic that follows the states in them."""

    def __init__(self, rollouts: Iterable[Rollout] = ()) -> None:
        self._batches = deque(map(_Batch.of, rollouts), maxlen=KEPT_BATCHES)
        self._critic: Critic | None = None
        self._timed, self._count = False, 0
        self._widest = 0.0  # the largest spread among the batches that the critic remembers

    @property
    def rollouts(self) -> list[Rollout]:
        return [batch.rollout for batch in self._batches]

    def advantages(
        self,
        rollout: Rollout,
        discount: float,
        trace_decay: float,
        timed: bool,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Those (n,) of a new batch. If `timed`, the critic is told the time in the episode."""
        self._batches.append(_Batch.of(rollout))
        spread = self._batches[-1].spread
        self._count += 1
        critic, seen = self._critic, _as_seen(rollout.steps, timed)
        is_due = self._count in _EARLY_RENEWALS or self._count % _RENEWAL_INTERVAL == 0
        if critic is None or (critic.discount, self._timed) != (discount, timed):
            critic = Critic(seen.features, rng, discount=discount, **_CRITIC)
            critic.update(seen)
            self._timed, is_due = timed, True
        self._widest = max(self._widest, spread)
        if is_due or self._widest > _DROWNING * spread > 0:
            alike = [one for one in self._batches if not one.spread > _DROWNING * spread > 0]
            critic = critic.renewed([one.lesson(critic, timed) for one in alike], rng)
            self._widest = max(one.spread for one in alike)
        else:
            critic.update(self._batches[-1].lesson(critic, timed))
        self._critic = critic
        return critic.advantages(seen, trace_decay)

    def is_runaway(self, steps: Transitions) -> bool:
        """Whether a new batch is far outside the latest, and on average below their worst step."""
        latest = [rollout.steps for rollout in self.rollouts]
        if steps.rewards.mean() >= min(batch.rewards.min() for batch in latest):
            return False
        usual = np.ptp(np.vstack([batch.features for batch in latest]), axis=0)
        return bool(np.any((np.ptp(steps.features, axis=0) > _RUNAWAY * usual)[usual > 0]))

    def recent_features(self) -> np.ndarray:
        """A batch's worth of states, spread over the latest batches and without their times."""
        stride = len(self._batches)
        return np.vstack([rollout.steps.features[::stride, :-1] for rollout in self.rollouts])
