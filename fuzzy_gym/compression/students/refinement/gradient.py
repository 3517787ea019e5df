"""Natural gradient on a float shadow of the stored numbers: for many numbers and Box actions."""

from dataclasses import dataclass

import numpy as np

from fuzzy_gym.compression.students.refinement.ground import (
    Ground,
    core_inputs,
    tame,
    usual_inputs,
)
from fuzzy_gym.compression.students.refinement.search import Outcome, Search, output_spread
from fuzzy_gym.compression.students.refinement.shadow import shadow_of, stored
from fuzzy_gym.policy_gradient import (
    Critic,
    Gaussian,
    Mean,
    Transitions,
    natural_step,
    pooled_noise,
)
from fuzzy_gym.runtime.heads import Continuous
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.spaces import FEATURE_LIMIT
from fuzzy_gym.simulation.actors import Actor, ObservationBatch
from fuzzy_gym.simulation.episodes import Episodes

_STEPS_PER_BATCH = 8000
_LEAST_PAIRS, _MOST_PAIRS = 2, 50
# The noise, as a share of each output's spread, and a step's KL divergence. A policy that falls now
# and then needs more noise, to be shown the edge in every episode.
_GENTLE, _BOLD = (0.1, 0.2), (0.3, 0.04)
_LEAST_KL_SHARE, _LEAST_NOISE_SHARE = 1 / 64, 1 / 8
_DISCOUNT, _LAMBDA = 0.99, 0.95
_HORIZON = 1 / (1 - _DISCOUNT)
_STEPS_PER_UNIT, _MOST_UNITS = 20, 200


@dataclass(frozen=True)
class Explorer(Actor):
    """A policy with Gaussian noise on its outputs, drawn from the episode's seed."""

    policy: Policy  # in floats
    deviation: np.ndarray  # negative for the mirror image of the noise

    def begin(self, seed: int) -> tuple[np.random.Generator, np.ndarray]:
        return np.random.default_rng([seed, 1]), self.policy.initial_state(1)[0]

    def step(self, batch: ObservationBatch) -> np.ndarray:
        policy, memory = self.policy, self.policy.memory
        noise = np.array([rng.standard_normal(len(self.deviation)) for rng, _ in batch.memories])
        inputs = np.minimum(np.maximum(batch.features, -FEATURE_LIMIT), FEATURE_LIMIT)
        if memory is None:
            return policy.head.act(policy.outputs(inputs) + self.deviation * noise)
        inputs, states = memory.advance(inputs, np.array([state for _, state in batch.memories]))
        actions, positions = policy.head.decide(
            policy.core.outputs(inputs) + self.deviation * noise
        )
        for (_, state), after in zip(batch.memories, memory.record(states, positions), strict=True):
            state[:] = after
        return actions

    def noise(self, played: Episodes, inputs: np.ndarray, signs: np.ndarray) -> np.ndarray:
        """The draws (steps, outputs) behind episodes of its own (sign 1) and its mirror (-1)."""
        head, width = self.policy.head, len(self.deviation)
        assert isinstance(head, Continuous)
        episodes = zip(played.seeds, played.lengths, strict=True)
        draws = np.vstack([self.begin(seed)[0].standard_normal((n, width)) for seed, n in episodes])
        draws *= signs[played.owners, None]
        low, high = (head.limits[:, None] - self.policy.core.outputs(inputs)) / self.deviation
        return pooled_noise(draws, low, high)


class Ascent(Search):
    """The rounded policy plays, and its gradient moves the shadow, so that small steps add up.

    Each seed is played twice, with opposite noise. What the seed alone decides, such as commands
    and pushes, then cancels from the gradient.
    """

    rounds = 16
    _shadow: Mean
    _policy: Policy  # the shadow, rounded

    def __init__(
        self, policy: Policy, ground: Ground, visited: Episodes, rng: np.random.Generator
    ) -> None:
        self._ground, self._rng, self._best = ground, rng, policy
        noise, self._kl = _BOLD if _falls(visited, ground.merit(visited)) else _GENTLE
        self._deviation = noise * output_spread(policy, usual_inputs(policy, visited))
        self._length, self._longest = visited.lengths.mean(), visited.lengths.max()
        self._kl_share = self._noise_share = 1.0
        self._restart()

    def advance(self, effort: float) -> None:
        explorer = Explorer(self._policy.in_floats(), self._noise_share * self._deviation)
        mirror = Explorer(explorer.policy, -explorer.deviation)
        affordable = _STEPS_PER_BATCH / (2 * self._length)
        pairs = round(effort * np.clip(affordable, _LEAST_PAIRS, _MOST_PAIRS))
        played = self._ground.record([explorer, mirror], pairs)
        self._length = played.lengths.mean()
        self._longest = max(self._longest, played.lengths.max())
        if not len(kept := tame(played)):
            self.hear(Outcome.WORSE, self._best)
            return
        played = played.select(kept)
        inputs = core_inputs(self._policy, played)
        features = inputs[:, self._policy.positions]
        shadow = natural_step(
            Gaussian(self._shadow, explorer.deviation),
            features,
            explorer.noise(played, inputs, np.where(kept < pairs, 1, -1)),
            self._advantages(played, inputs),
            kl=self._kl_share * self._kl,
            deviation_gain=0,
        ).mean
        if policy := stored(shadow, self._best, features[:: 1 + len(features) // 2000]):
            self._shadow, self._policy = shadow, policy

    def propose(self, effort: float) -> Policy:
        return self._policy

    def hear(self, outcome: Outcome, best: Policy) -> None:
        self._best = best
        if outcome is Outcome.BETTER:
            self._kl_share = min(1.0, 1.5 * self._kl_share)
        elif outcome is not Outcome.AHEAD:
            shrinking = 0.5 if outcome is Outcome.WORSE else 0.7
            self._kl_share = max(_LEAST_KL_SHARE, shrinking * self._kl_share)
        if outcome is Outcome.WORSE:  # what is best with noise may not be best without
            self._noise_share = max(_LEAST_NOISE_SHARE, 0.7 * self._noise_share)
            self._restart()

    def _restart(self) -> None:
        shadow = shadow_of(self._best)
        assert shadow is not None
        self._shadow, self._policy = shadow, self._best
        self._critic: Critic | None = None

    def _advantages(self, played: Episodes, inputs: np.ndarray) -> np.ndarray:
        """Of merit. A short episode's end is in sight, so its critic is told the time."""
        is_short = self._longest <= _HORIZON
        states = np.c_[inputs, played.times * is_short]
        ends = played.starts + played.lengths - 1
        # Many environments report their time limit as a termination.
        stopped = played.terminated & (played.lengths < self._longest)
        extras = np.nan_to_num(self._ground.merit(played) - played.returns, posinf=0, neginf=0)
        rewards, following = played.rewards.astype(np.float64), np.roll(states, -1, axis=0)
        rewards[ends] += extras * stopped
        following[ends] = states[ends]
        last = played.times == played.lengths[played.owners] - 1
        terminated = last & (stopped | is_short)[played.owners]
        steps = Transitions(states, rewards, following, terminated, last)
        if self._critic is None:
            n_units = min(_MOST_UNITS, len(states) // _STEPS_PER_UNIT)
            self._critic = Critic(states, self._rng, discount=_DISCOUNT, n_units=n_units)
        self._critic.update(steps)
        # No one step is to blame for the other penalties: each bears a horizon's share of them.
        shared = extras * ~stopped * np.minimum(1, _HORIZON / played.lengths)
        return self._critic.advantages(steps, _LAMBDA) + shared[played.owners]


def _falls(played: Episodes, merits: np.ndarray) -> bool:
    """Whether some episodes end early, and are the worse for it."""
    early = played.terminated & (played.lengths < played.lengths.max())
    return bool(early.any() and merits[early].mean() < merits[~early].mean())
