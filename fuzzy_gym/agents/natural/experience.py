"""The steps that `NaturalActorCritic` has taken lately, and the advantages that they show."""

from collections import deque
from typing import Any

import numpy as np

from fuzzy_gym.agents.natural.horizon import Longest
from fuzzy_gym.policy_gradient import Critic, Transitions

KEPT_BATCHES = 8  # that a critic is renewed on
_EARLY_RENEWALS, _RENEWAL_INTERVAL = (3, 8), 20  # counted in batches
_CRITIC: dict[str, Any] = {"n_units": 300, "memory": 0.9, "ridge": 1e-4, "fan_in": 4}
# Least squares heeds the largest errors, so a batch whose rewards spread this many times wider
# would drown the newest. Under a quadratic cost, those of a worse policy soon do.
_DROWNING = 2.0
_RUNAWAY = 10.0  # times the range of a feature


def stretches(
    rows: list[tuple[np.ndarray, ...]], times: np.ndarray, longest: Longest
) -> Transitions:
    """One environment after another, with each step's time in its episode as a last feature.

    A row is one step of every environment: features, rewards, next features, terminated,
    truncated, and whether the next features are known. `times` (environments,) and `longest` are
    brought up to date.
    """
    features, rewards, following, terminated, truncated, known = (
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
    return Transitions(*map(np.concatenate, (*columns, terminated, last)))


def _spread(steps: Transitions) -> float:
    """Of the rewards, leaving out the rare ones of a fall or a goal."""
    return float(np.ptp(np.quantile(steps.rewards, (0.05, 0.95))))


class Experience:
    """The latest batches from `stretches`, and a critic that follows the states in them."""

    def __init__(self) -> None:
        self._batches: deque[Transitions] = deque(maxlen=KEPT_BATCHES)
        self._critic: Critic | None = None
        self._timed, self._count = False, 0
        self._widest = 0.0  # the largest `_spread` among the batches that the critic remembers

    def advantages(
        self,
        steps: Transitions,
        discount: float,
        trace_decay: float,
        timed: bool,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Those (n,) of a new batch. If `timed`, the critic is told the time in the episode."""
        self._batches.append(steps)
        self._count += 1
        critic, seen, spread = self._critic, self._as_seen(steps, timed), _spread(steps)
        is_due = self._count in _EARLY_RENEWALS or self._count % _RENEWAL_INTERVAL == 0
        if critic is None or (critic.discount, self._timed) != (discount, timed):
            critic = Critic(seen.features, rng, discount=discount, **_CRITIC)
            critic.update(seen)
            self._timed, is_due = timed, True
        self._widest = max(self._widest, spread)
        if is_due or self._widest > _DROWNING * spread > 0:
            alike = [one for one in self._batches if not _spread(one) > _DROWNING * spread > 0]
            critic = critic.renewed([self._as_seen(one, timed) for one in alike], rng)
            self._widest = max(map(_spread, alike))
        else:
            critic.update(seen)
        self._critic = critic
        return critic.advantages(seen, trace_decay)

    def is_runaway(self, steps: Transitions) -> bool:
        """Whether a new batch is far outside the latest, and on average below their worst step."""
        if steps.rewards.mean() >= min(own.rewards.min() for own in self._batches):
            return False
        usual = np.ptp(np.vstack([own.features for own in self._batches]), axis=0)
        return bool(np.any((np.ptp(steps.features, axis=0) > _RUNAWAY * usual)[usual > 0]))

    def recent_features(self) -> np.ndarray:
        """A batch's worth of states, spread over the latest batches and without their times."""
        return np.vstack([steps.features[:: len(self._batches), :-1] for steps in self._batches])

    @staticmethod
    def _as_seen(steps: Transitions, timed: bool) -> Transitions:
        if timed:
            return steps
        return steps._replace(
            features=steps.features[:, :-1], next_features=steps.next_features[:, :-1]
        )
