"""`Task`: the one place where environments are made, copied, seeded and stepped."""

import copy
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from threadpoolctl import threadpool_limits

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.simulation.actors import Actor, as_actor
from fuzzy_gym.simulation.arena import Arena, Job, Way
from fuzzy_gym.simulation.conditions import AS_TRAINED, Condition
from fuzzy_gym.simulation.describing import control_period, input_wrappers, named, names_in
from fuzzy_gym.simulation.episodes import Episodes
from fuzzy_gym.simulation.introspection import global_generators, kept_as_they_are
from fuzzy_gym.simulation.source import EnvSource, env_source
from fuzzy_gym.simulation.spaces import require_same_layout
from fuzzy_gym.simulation.workers import Workers, start_workers

Player = Actor | Policy
SeedList = Sequence[int] | np.ndarray

MAX_UNLIMITED_STEPS = 20_000
ON_OWN = Way(width=1, in_workers=False, on_own=True)
_EPISODES_PER_JOB = 25


@dataclass
class Route:
    """The way for each kind of play, and what the user should know about it.

    Attributes:
        way: For anything that does not involve the teacher.
        teachers_way: For the teacher, whether it acts or advises.
        repeats: Whether a seed decides an episode, so that two players can be paired.
        teacher_repeats: Whether the teacher answers the same episode alike each time.
        keeps_count: Whether the environment carries numbers from one episode to the next.
    """

    way: Way = field(default_factory=Way)
    teachers_way: Way = field(default_factory=Way)
    repeats: bool = True
    teacher_repeats: bool = True
    keeps_count: bool = False
    notes: list[str] = field(default_factory=list)


@dataclass
class _Shared:
    """What a task and its views have in common."""

    arena: Arena
    workers: Workers | None = None
    route: Route = field(default_factory=Route)
    steps: int = 0


class Task:
    """An environment, in which any actor can play seeded episodes. Use it in a `with` block.

    Work is divided the same way whatever the number of processes, so results do not depend on it.
    Until a `ReplayCheck` has run, nothing shows that its episodes are those of a plain loop.

    Args:
        env: An id, a recipe, an Env, a VecEnv, a factory or an `EnvSource`.
        teacher: An actor that is sent to each worker once, and may need a slower way than others.
        masked: Whether to give actors the environment's action masks, if it has any.
        feature_names: By default those in the environment's metadata, the teacher's or a Dict's.
        n_jobs: Processes that play; None for the cores, up to 8.
        scheduler: The address of a Dask scheduler, whose workers then play.
    """

    def __init__(
        self,
        env: Any,
        teacher: Actor | None = None,
        *,
        masked: bool = True,
        feature_names: Sequence[str] | None = None,
        n_jobs: int | None = 1,
        scheduler: str | None = None,
    ) -> None:
        with ExitStack() as resources:
            arena = Arena(env_source(env), masked)
            resources.callback(arena.close)
            self.observation_space, self.action_space = (
                named(
                    space, asked, names_in(arena.own.env, key, space.size), getattr(teacher, key, 0)
                )
                for space, asked, key in (
                    (arena.observation_space, feature_names, "feature_names"),
                    (arena.action_space, None, "action_names"),
                )
            )
            resources.enter_context(threadpool_limits(1))  # the arrays are too small to share
            self._shared = _Shared(arena, start_workers(arena, teacher, n_jobs, scheduler))
            self._resources = resources.pop_all()
        if arena.source.build is None:
            self.route.way = self.route.teachers_way = ON_OWN
        self.teacher, self.masked = teacher, arena.masked
        self.conditions: tuple[Condition, ...] = (AS_TRAINED,)
        has_limit = arena.own.env.has_wrapper_attr("_max_episode_steps")
        self.horizon = math.inf if has_limit else MAX_UNLIMITED_STEPS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object = None, *_: object) -> None:
        with self._resources:
            if self.workers:
                self.workers.close(at_once=error is not None)

    def abandon_workers(self) -> None:
        """Stop them without waiting for the jobs that they have."""
        if self.workers:
            self.workers.close(at_once=True)
            self._shared.workers = None

    @property
    def arena(self) -> Arena:
        return self._shared.arena

    @property
    def workers(self) -> Workers | None:
        return self._shared.workers

    @property
    def source(self) -> EnvSource:
        return self.arena.source

    @property
    def route(self) -> Route:
        return self._shared.route

    @property
    def notes(self) -> list[str]:
        """What the user should know about how its episodes were played."""
        return self.route.notes

    @property
    def steps(self) -> int:
        """How many have been played, in this task and all its views."""
        return self._shared.steps

    @property
    def input_wrappers(self) -> tuple[str, ...]:
        """The wrappers between the unwrapped environment and a student, innermost first."""
        slots = range(len(self.source.slots))
        names = [input_wrappers(self.arena.own_in(slot).env) for slot in slots]
        return names[0] + tuple(dict.fromkeys(n for one in names for n in one if n not in names[0]))

    def under(self, *conditions: Condition) -> Self:
        """A view in which each episode meets one of these conditions, picked by its seed."""
        view = copy.copy(self)
        view.conditions = conditions
        return view

    def cut_at(self, horizon: float) -> Self:
        """A view in which no episode is longer, unless its condition asks for that."""
        view = copy.copy(self)
        view.horizon = horizon
        return view

    def control_period(self, action: np.ndarray) -> tuple[float | None, str | None]:
        """The seconds that a step stands for, and what says so. `action` may be played."""
        with self.arena.lend(self.route.way) as instance, kept_as_they_are(global_generators()):
            return control_period(instance.env, action)

    def require_fit(self, policy: Policy) -> None:
        require_same_layout("observations", policy.observation_space, self.observation_space)
        require_same_layout("actions", policy.action_space, self.action_space)

    def play(
        self, player: Player, seeds: SeedList, record: bool = False, expert: Actor | None = None
    ) -> Episodes:
        """An episode for each seed. An expert's answer at each step is recorded as `labels`."""
        return self.play_all([self.job(player, seeds, record, expert)])[0]

    def play_each(
        self, players: Sequence[Player], seeds: SeedList, record: bool = False
    ) -> list[Episodes]:
        """Several players on the same seeds, each in one process."""
        return self.run([self.job(player, seeds, record) for player in players])

    def job(
        self, player: Player, seeds: SeedList, record: bool = False, expert: Actor | None = None
    ) -> Job:
        """What `play` would do, for `play_all` to do along with other jobs."""
        require(len(seeds) > 0, "the number of episodes must be at least 1")
        is_teachers = expert is not None or player is self.teacher
        return Job(
            actor=as_actor(player),
            seeds=np.asarray(seeds, dtype=np.int64),
            way=self.route.teachers_way if is_teachers else self.route.way,
            horizon=max(self.horizon, *(one.longest + 1 for one in self.conditions)),
            conditions=self.conditions,
            record=record or expert is not None,
            expert=expert,
            may_crash=player is not self.teacher
            and not (self.teacher is None and isinstance(player, Policy)),
        )

    def play_all(self, jobs: Sequence[Job]) -> list[Episodes]:
        """Each job's episodes, spread over the workers."""
        pieces = []
        for job in jobs:
            count = min(len(job.seeds), 2 * math.ceil(len(job.seeds) / (2 * _EPISODES_PER_JOB)))
            pieces.append([replace(job, seeds=own) for own in np.array_split(job.seeds, count)])
        played = iter(self.run([piece for own in pieces for piece in own]))
        return [Episodes.join([next(played) for _ in own]) for own in pieces]

    def play_pairs(self, pairs: Sequence[tuple[Job, Job]]) -> list[tuple[Episodes, Episodes]]:
        """Two players' jobs on the same seeds, in a way that a certificate can rest on.

        An environment that may remember is played as a plain loop would play it, and a coin
        decides who goes first on each seed, so that neither side gets the easier turns.
        """
        if self._may_use_copies:
            played = self.play_all([job for pair in pairs for job in pair])
            return list(zip(played[::2], played[1::2], strict=True))
        results = []
        for pair in pairs:
            sides: tuple[list[Episodes], ...] = [], []
            for seed in pair[0].seeds:
                for side in np.random.default_rng([seed, 2]).permutation(2):
                    way = replace(ON_OWN, seeded=pair[side].way.seeded)
                    sides[side].extend(self.run([replace(pair[side], seeds=seed[None], way=way)]))
            results.append((Episodes.join(sides[0]), Episodes.join(sides[1])))
        return results

    def play_for_verdict(self, job: Job) -> Episodes:
        """The same for one player alone."""
        if self._may_use_copies:
            return self.play_all([job])[0]
        return self.run([replace(job, way=replace(ON_OWN, seeded=job.way.seeded))])[0]

    @property
    def _may_use_copies(self) -> bool:
        return self.route.repeats and not self.route.keeps_count

    def run(self, jobs: Sequence[Job]) -> list[Episodes]:
        """Each job whole: in a worker if it may go there, or else in this process."""
        workers, packed = self.workers, {}
        for index, job in enumerate(jobs):
            if workers and job.way.in_workers and (message := workers.pack(job)):
                packed[index] = message
        done = dict(zip(packed, workers.run(list(packed.values())), strict=True)) if workers else {}
        played = [done[i] if i in done else job(self.arena) for i, job in enumerate(jobs)]
        self._shared.steps += sum(int(episodes.lengths.sum()) for episodes in played)
        return played
