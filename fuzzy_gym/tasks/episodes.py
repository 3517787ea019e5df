"""Seeded episodes, played in lockstep so that a policy is asked once for many observations."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.tasks.recipe import Env
from fuzzy_gym.tasks.spaces import from_gymnasium

# Maps flat features (n, d) to actions; it also gets masks where the arena is told to use them.
Act = Callable[..., np.ndarray]

MAX_UNLIMITED_STEPS = 20_000


@dataclass(frozen=True)
class Episodes:
    """The arrays from `features` on have a row for each step, and are empty unless recorded."""

    seeds: np.ndarray
    returns: np.ndarray
    lengths: np.ndarray
    ends: np.ndarray  # (episodes, 2, d): the first and last observation
    features: np.ndarray  # what the policy was shown
    masks: np.ndarray  # no columns where there were none
    rewards: np.ndarray
    owners: np.ndarray  # the position in `seeds` of the step's episode

    @classmethod
    def join(cls, parts: Sequence["Episodes"]) -> "Episodes":
        starts = np.cumsum([0] + [len(part.seeds) for part in parts[:-1]])
        shifted = [
            vars(part) | {"owners": part.owners + start}
            for part, start in zip(parts, starts, strict=True)
        ]
        return cls(**{name: np.concatenate([one[name] for one in shifted]) for name in shifted[0]})

    def sample(self, most: int) -> np.ndarray:
        """At most this many of the recorded features, evenly spaced."""
        return self.features[:: 1 + len(self.features) // most]

    @property
    def times(self) -> np.ndarray:
        """How many steps into its episode each recorded step came."""
        rank = np.argsort(np.argsort(self.owners, kind="stable"))
        return rank - (np.cumsum(self.lengths) - self.lengths)[self.owners]

    @property
    def all_alike(self) -> bool:
        """Whether the seed made no difference."""
        return all(np.all(own == own[0]) for own in (self.returns, self.lengths, self.ends))


class Arena:
    """A pool of copies of one environment."""

    def __init__(self, make_env: Callable[[], Env], width: int = 32) -> None:
        self._make_env, self._width = make_env, width
        self._envs = [first := make_env()]
        self.observation_space = from_gymnasium(first.observation_space)
        self.action_space = from_gymnasium(first.action_space)
        self.has_masks = first.has_wrapper_attr("action_masks")
        has_limit = first.has_wrapper_attr("_max_episode_steps")
        self._step_limit = math.inf if has_limit else MAX_UNLIMITED_STEPS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for env in self._envs:
            env.close()

    def play(
        self,
        act: Act,
        seeds: Sequence[int] | np.ndarray,
        record: bool = False,
        masked: bool = False,
        replayable: bool = False,
    ) -> Episodes:
        """Episode i starts from `reset(seed=seeds[i])`.

        Some environments, such as BipedalWalker, remember earlier episodes through a reset.
        `replayable` makes a new one for each episode, so that a plain loop gives the same return.
        """
        seeds = np.asarray(seeds, dtype=np.int64)
        require(len(seeds) > 0, "the number of episodes must be at least 1")
        returns, lengths = [0.0] * len(seeds), [0] * len(seeds)
        waiting = iter(range(len(seeds)))
        firsts, lasts = [None] * len(seeds), [None] * len(seeds)

        def begin(slot: int, episode: int) -> tuple[int, int, Any]:
            if slot == len(self._envs):
                self._envs.append(self._make_env())
            elif replayable:
                self._envs[slot].close()
                self._envs[slot] = self._make_env()
            observation, _ = self._envs[slot].reset(seed=int(seeds[episode]))
            firsts[episode] = copy.deepcopy(observation)
            return slot, episode, observation

        running = [begin(*pair) for pair in zip(range(self._width), waiting, strict=False)]
        shown, shown_masks, rewards, owners = [], [], [], []
        while running:
            slots, episodes, observations = zip(*running, strict=True)
            envs = [self._envs[slot] for slot in slots]
            features = self._features(observations)
            if masked and self.has_masks:
                masks = np.array([env.get_wrapper_attr("action_masks")() for env in envs], bool)
                actions = act(features, masks)
            else:
                masks = np.empty((len(envs), 0), bool)
                actions = act(features)
            if record:
                shown.append(features)
                shown_masks.append(masks)
                owners.extend(episodes)
            # Python ints pass an environment's `contains` check several times faster.
            ready = actions.tolist() if self.action_space.kind == "discrete" else actions
            running = []
            for slot, env, episode, action in zip(slots, envs, episodes, ready, strict=True):
                observation, reward, terminated, truncated, _ = env.step(action)
                returns[episode] += float(reward)
                lengths[episode] += 1
                if record:
                    rewards.append(float(reward))
                if not (terminated or truncated):
                    running.append((slot, episode, observation))
                    continue
                lasts[episode] = copy.deepcopy(observation)
                if (following := next(waiting, None)) is not None:
                    running.append(begin(slot, following))
            if lengths[episodes[0]] > self._step_limit:
                raise FuzzyGymError(
                    f"an episode did not end within {self._step_limit:,} steps, so it has no "
                    "return. Set a time limit: --env-kwargs max_episode_steps:1000"
                )
        for seed, total in zip(seeds, returns, strict=True):
            if not math.isfinite(total):
                raise FuzzyGymError(f"non-finite reward: the episode with seed {seed} got {total}")
        return Episodes(
            seeds=seeds,
            returns=np.array(returns),
            lengths=np.array(lengths),
            ends=np.stack([self._features(firsts), self._features(lasts)], axis=1),
            features=np.concatenate(shown or [features[:0]]),
            masks=np.concatenate(shown_masks or [masks[:0]]),
            rewards=np.array(rewards),
            owners=np.array(owners, dtype=np.int64),
        )

    def random_policy(self, seed: int) -> Act:
        """Uniform over the action space, or over what a mask allows."""
        rng, space = np.random.default_rng(seed), self.action_space

        def act(features: np.ndarray, masks: np.ndarray | None = None) -> np.ndarray:
            draws = rng.random((len(features), space.size))
            if space.kind == "box":
                return space.unflatten(space.low + draws * (space.high - space.low))
            counts = (space.high - space.low + 1).astype(int)
            if masks is None:
                return space.unflatten(space.low + np.floor(draws * counts))
            ranks = np.split((1 + rng.random(masks.shape)) * masks, counts.cumsum()[:-1], axis=1)
            return space.unflatten(space.low + np.stack([own.argmax(1) for own in ranks], 1))

        return act

    def _features(self, observations: Sequence[Any]) -> np.ndarray:
        space = self.observation_space
        if space.parts:
            return np.stack([space.flatten(observation) for observation in observations])
        return space.flatten(observations)
