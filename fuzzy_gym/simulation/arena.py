"""Playing episodes in one process, side by side, so that an actor is asked once for many."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fuzzy_gym.runtime.errors import FuzzyGymError
from fuzzy_gym.simulation.actors import Actor, ObservationBatch
from fuzzy_gym.simulation.conditions import AS_TRAINED, Condition
from fuzzy_gym.simulation.episodes import RUIN, Ending, Episodes
from fuzzy_gym.simulation.figures import Figures
from fuzzy_gym.simulation.instability import InstabilityWatch
from fuzzy_gym.simulation.introspection import Generators, global_generators, kept_as_they_are
from fuzzy_gym.simulation.recipe import Env
from fuzzy_gym.simulation.slots import slot_of
from fuzzy_gym.simulation.source import EnvSource, quietly
from fuzzy_gym.simulation.spaces import as_reward, features_of, from_gymnasium
from fuzzy_gym.simulation.tally import Tally

_LARGEST_FEATURE = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Way:
    """How episodes are played. The replay check finds the fastest way that is right."""

    width: int = 32  # episodes side by side
    in_workers: bool = True
    on_own: bool = False  # the user's own instance, and no copy
    fresh: bool = False  # a new copy for each episode
    seeded: bool = True


@dataclass(frozen=True)
class Job:
    """Episode i has seed `seeds[i]`, and the condition and slot that this seed picks."""

    actor: Actor
    seeds: np.ndarray
    way: Way
    horizon: float
    conditions: tuple[Condition, ...] = (AS_TRAINED,)
    record: bool = False
    expert: Actor | None = None
    may_crash: bool = False  # an error from the environment ruins the episode, and no more

    def __call__(self, arena: "Arena") -> Episodes:
        with kept_as_they_are(global_generators() if self.way.seeded else {}):
            return self.play(arena)

    def play(self, arena: "Arena") -> Episodes:
        """Leaves the global generators where the last episode left them."""
        with quietly(), ExitStack() as running:
            return _Play(arena, self, running).episodes()


class Instance:
    """An environment with what is needed to seed and mask it."""

    def __init__(self, env: Env, slot: int) -> None:
        self.slot = slot
        self.env, self.generators, self.instability = env, Generators(env), InstabilityWatch(env)

    @cached_property
    def masks(self) -> Callable[[], Any]:
        return self.env.get_wrapper_attr("action_masks")


class Arena:
    """The instances that one process has of an environment, or of each slot of a VecEnv.

    Attributes:
        own: The user's own instance, in the slot that was last lent.
    """

    def __init__(self, source: EnvSource, masked: bool) -> None:
        self.source, self._closing = source, ExitStack()
        self._idle: dict[tuple[int, str], list[Instance]] = defaultdict(list)
        self._given: dict[int, Instance] = {}
        self._played_slots: set[int] = set()
        self.own = self.own_in(0)
        env = self.own.env
        self.observation_space = from_gymnasium(env.observation_space)
        self.action_space = from_gymnasium(env.action_space)
        self.masked = masked and env.has_wrapper_attr("action_masks")

    def close(self) -> None:
        for instances in self._idle.values():
            while instances:
                instances.pop().env.close()
        self._closing.close()

    @contextmanager
    def lend(
        self, way: Way, condition: Condition = AS_TRAINED, seed: int = 0
    ) -> Iterator[Instance]:
        """An instance for one episode."""
        arguments, pool = condition.arguments(seed), condition.instances
        slot = slot_of(condition, seed, 1 + len(self.source.other_slots))
        if way.on_own and not arguments:
            self._played_slots.add(slot)
            self.own = self.own_in(slot)
            yield self.own
            return
        idle = None if pool is None or way.fresh or way.on_own else self._idle[slot, pool]
        if idle:
            instance = idle.pop()
        else:
            source = self.source.slots[slot]
            instance = Instance(source.remade(arguments) if arguments else source.make(), slot)
        try:
            yield instance
        finally:
            if idle is None:
                instance.env.close()
            else:
                idle.append(instance)

    def own_in(self, slot: int) -> Instance:
        """The user's environment or, if they only named one, the one that they would make."""
        if slot not in self._given:
            self._given[slot] = self._take(self.source.slots[slot], slot)
        return self._given[slot]

    def _take(self, source: EnvSource, slot: int) -> Instance:
        if source.given is None:
            return Instance(self._closing.enter_context(source.make()), slot)
        instance = Instance(source.given, slot)
        base = instance.env.unwrapped
        self._closing.enter_context(kept_as_they_are(instance.generators.own))
        self._closing.callback(setattr, base, "np_random", base.np_random)
        if base.render_mode is not None:
            self._closing.callback(setattr, base, "render_mode", base.render_mode)
            base.render_mode = None
        self._closing.callback(lambda: slot in self._played_slots and instance.env.reset())
        return instance


class _Episode:
    def __init__(self, arena: Arena, job: Job, position: int, undo: ExitStack) -> None:
        seed = int(job.seeds[position])
        condition = job.conditions[seed % len(job.conditions)]
        self.position, self.undo, self.tally = position, undo, Tally()
        self.instance = undo.enter_context(arena.lend(job.way, condition, seed))
        env = condition.apply(self.instance.env, seed, undo)
        if job.way.seeded:
            self.instance.generators.seed(seed)
        self.observation, _ = env.reset(seed=seed if job.way.seeded else None)
        self.step = self.instance.instability.watched(env.step)
        self.memory = job.actor.begin(seed)
        self.experts_memory = job.expert.begin(seed) if job.expert else None
        self.rewards: list[float] = []
        self.ending: Ending | None = None


class _Play:
    """One job's episodes. Each that ends makes room for the next."""

    def __init__(self, arena: Arena, job: Job, resources: ExitStack) -> None:
        self._arena, self._job, self._resources = arena, job, resources
        self._played: list[_Episode] = []
        self._ends = np.zeros((len(job.seeds), 2, arena.observation_space.size))
        self._steps: dict[str, list[Any]] = defaultdict(list)

    def episodes(self) -> Episodes:
        job = self._job
        overlaps = job.actor.batched and (job.expert is None or job.expert.batched)
        running = [
            self._begin() for _ in range(min(job.way.width if overlaps else 1, len(job.seeds)))
        ]
        while running:
            running = self._advance(running)
        return self._gathered()

    def _begin(self) -> _Episode:
        undo = self._resources.enter_context(ExitStack())
        episode = _Episode(self._arena, self._job, len(self._played), undo)
        self._played.append(episode)
        first = features_of(self._arena.observation_space, [episode.observation])[0]
        if not np.abs(first).max() <= _LARGEST_FEATURE:
            seed = self._job.seeds[episode.position]
            raise FuzzyGymError(f"non-finite observation from reset(seed={seed}): {first}")
        self._ends[episode.position, 0] = first
        return episode

    def _advance(self, running: list[_Episode]) -> list[_Episode]:
        """One step of each episode. Returns those that run afterwards."""
        job, steps, space = self._job, self._steps, self._arena.observation_space
        observations = [episode.observation for episode in running]
        features = features_of(space, observations)
        if not np.abs(features).max() <= _LARGEST_FEATURE:
            for episode, own in zip(running, features, strict=True):
                if not np.abs(own).max() <= _LARGEST_FEATURE:
                    episode.ending = Ending.DIVERGED
            return self._replace_ended(running)
        masks = None
        if self._arena.masked:
            masks = np.array([_flat(episode.instance.masks()) for episode in running], bool)
        memories = [episode.memory for episode in running]
        slots = [episode.instance.slot for episode in running]
        batch = ObservationBatch(observations, features, masks, memories, slots)
        actions = job.actor.step(batch)
        steps["owners"] += [episode.position for episode in running]
        steps["actions"].append(actions)
        if job.record:
            nothing = np.empty((len(running), 0), bool)
            theirs = batch._replace(memories=[episode.experts_memory for episode in running])
            steps["features"].append(features)
            steps["masks"].append(nothing if masks is None else masks)
            steps["labels"].append(job.expert.step(theirs) if job.expert else nothing)
        any_ended = False
        # A copy, since an environment may clip its action in place, or keep it.
        for episode, action in zip(running, actions.copy(), strict=True):
            try:
                episode.observation, reward, terminated, truncated, info = episode.step(action)
            except (ArithmeticError, AssertionError, RuntimeError, ValueError) as error:
                # At the first step it is more likely a fault in how the action was given.
                if not (isinstance(error, ArithmeticError) or (job.may_crash and episode.rewards)):
                    raise
                reward, terminated, truncated, info = math.nan, True, False, {}
            episode.rewards.append(reward := reward if type(reward) is float else as_reward(reward))
            if info:
                episode.tally.add(info, len(episode.rewards))
            if not math.isfinite(reward):
                episode.ending, episode.rewards[-1] = Ending.DIVERGED, 0.0
            elif terminated or truncated:
                episode.ending = Ending.TERMINATED if terminated else Ending.TRUNCATED
            elif len(episode.rewards) >= job.horizon:
                episode.ending = Ending.CUT
            else:
                continue
            any_ended = True
        return self._replace_ended(running) if any_ended else running

    def _replace_ended(self, running: list[_Episode]) -> list[_Episode]:
        following = []
        for episode in running:
            if episode.ending is None:
                following.append(episode)
                continue
            last = features_of(self._arena.observation_space, [episode.observation])[0]
            self._ends[episode.position, 1] = last
            episode.undo.close()
            if len(self._played) < len(self._job.seeds):
                following.append(self._begin())
        return following

    def _gathered(self) -> Episodes:
        played, order = self._played, np.argsort(self._steps.pop("owners"), kind="stable")
        steps = {name: np.concatenate(rows)[order] for name, rows in self._steps.items()}
        lengths = np.array([len(episode.rewards) for episode in played])
        endings = np.array([episode.ending for episode in played], np.int8)
        returns = np.array([sum(episode.rewards) for episode in played]).clip(RUIN, -RUIN)
        actions = np.split(steps["actions"], lengths.cumsum()[:-1])
        figures = [
            episode.tally.summary(self._arena.action_space, own)
            for episode, own in zip(played, actions, strict=True)
        ]
        steps["rewards"] = np.concatenate([episode.rewards for episode in played])
        return Episodes(
            seeds=self._job.seeds,
            returns=np.where(endings == Ending.DIVERGED, RUIN, returns),
            lengths=lengths,
            endings=endings,
            ends=self._ends,
            last_rewards=np.array([episode.rewards[-1] for episode in played]),
            best_rewards=np.array([max(one.rewards[:-1], default=-math.inf) for one in played]),
            figures=Figures.of(figures),
            **(steps if self._job.record else {}),
        )


def _flat(masks: Any) -> np.ndarray | Sequence[bool]:
    """Each action dimension's flags end to end, however the environment groups them."""
    return np.hstack([np.ravel(own) for own in masks]) if np.ndim(masks[0]) else masks
