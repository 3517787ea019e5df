"""The replay check: showing that the fast way gives the episodes that a plain loop gives.

A few episodes are played one at a time on the user's own environment, and their actions taped.
Each faster way must then give the same observations, rewards and advice for the same tape. That
one test finds changes that copies lose, shared simulators, hidden randomness and teachers with
state, without knowing which it has found.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fuzzy_gym.runtime.errors import FuzzyGymError
from fuzzy_gym.tasks.actors import Actor, Sight, as_actor, at_random
from fuzzy_gym.tasks.arena import Arena, Job, Way
from fuzzy_gym.tasks.conditions import Condition, Site
from fuzzy_gym.tasks.episodes import Episodes
from fuzzy_gym.tasks.insides import global_generators, kept_as_they_are, numbers_in
from fuzzy_gym.tasks.seeds import Seeds
from fuzzy_gym.tasks.source import env_source
from fuzzy_gym.tasks.task import ON_OWN, Player, Task

_WAYS = (Way(), Way(in_workers=False), Way(width=1), Way(width=1, in_workers=False))
_TAPED_STEPS, _LEAST_EPISODES, _MOST_EPISODES = 1000, 3, 32
_EPISODES_TO_FIND_AN_EFFECT = (2, 16, 256)
# Differences below this share of a quantity's size are rounding, which chaos may then amplify.
_ROUNDING = 1e-4


@dataclass(frozen=True)
class Tape(Actor):
    """Repeats the actions of recorded episodes, whatever it sees."""

    actions: dict[int, np.ndarray]

    @classmethod
    def of(cls, played: Episodes) -> "Tape":
        episodes = np.split(played.actions, played.starts[1:])
        return cls(dict(zip(played.seeds.tolist(), episodes, strict=True)))

    def begin(self, seed: int) -> list[np.ndarray]:
        return list(self.actions[seed][::-1])

    def step(self, sight: Sight) -> np.ndarray:
        return np.array([left.pop() if len(left) > 1 else left[0] for left in sight.memories])


class ReplayCheck:
    """Sets the task's route to the fastest that is right, and says in its notes what that is.

    `player` is the teacher, or the policy that is being measured; `adviser` gives its answers.

    Attributes:
        played: The player's episodes on the user's own environment.
    """

    def __init__(self, task: Task, player: Player, seed: int, adviser: Actor | None = None) -> None:
        self._task, self._player, self._adviser = task, as_actor(player), adviser
        self._seeds, self._lenient = Seeds("checks", seed), False
        first = self._on_own(task, self._player, 1).whole()
        self._count = int(np.clip(_TAPED_STEPS / first.lengths[0], _LEAST_EPISODES, _MOST_EPISODES))
        self.played = self._on_own(task, self._player, self._count, adviser).whole()
        self._random = at_random(task.action_space, self.played.actions)
        self._short = task.cut_at(max(_TAPED_STEPS, self.played.lengths.max() + 1))
        tapes = [self.played, self._on_own(self._short, self._random, self._count)]
        with kept_as_they_are(global_generators()):
            self._drawn = self._hidden_draws(tapes[0])
        if self._study_own(tapes):
            self._choose_ways(task, tapes)
            self._check_recipe(tapes)
            self._note_ways()
        else:
            task.arena.source = replace(task.source, recipe=self._recipe_if_named())

    def admit(self, conditions: Sequence[Condition], spread: np.ndarray) -> list[Condition]:
        """The conditions, bound to the environment and shown to have an effect there."""
        route = self._task.route
        bound = self.bind(conditions, spread)
        if bound and not route.repeats:
            route.notes.append("So it could not be checked that each condition has an effect.")
            return bound
        before = route.way, route.teachers_way
        for condition in bound:
            view = self._short.under(condition)
            self._choose_ways(view, [self._on_own(view, self._player, 2, self._adviser)])
            for setting in condition.settings:
                others = tuple(one for one in condition.settings if one is not setting)
                if not self._differ(condition, replace(condition, settings=others)):
                    raise condition.error(
                        setting,
                        "it has no effect on the episodes. It may be the value that is there "
                        "already, or one that the environment overwrites, or reads only when it is "
                        "built (then use env_kwargs)",
                    )
        if before != (route.way, route.teachers_way):
            route.notes.append(
                "Under the conditions its copies disturb each other, so fewer are used."
            )
        return bound

    def bind(self, conditions: Sequence[Condition], spread: np.ndarray) -> list[Condition]:
        task = self._task
        with task.arena.lend(task.route.way) as instance:
            site = Site(instance.env, task.observation_space, spread, task.masked)
            return [condition.bound(site) for condition in conditions]

    def _study_own(self, tapes: list[Episodes]) -> bool:
        """Whether the user's environment repeats an episode when it is given the same seed."""
        task, route = self._task, self._task.route
        # One episode is also played twice running, which shows what is carried between episodes.
        tapes, again, numbers = [*tapes, *[tapes[0].select([0])] * 2], [], []
        for tape in tapes:
            again.append(self._replay(task, tape, ON_OWN)(task.arena))
            numbers.append(numbers_in(task.arena.own.env, in_code=False))
        if not all(map(self._agree, tapes, again)):
            self._lenient = True
            route.repeats = all(map(self._agree, tapes, again))
            if route.repeats:
                route.way = route.teachers_way = replace(route.way, fresh=True)
                route.notes.append(
                    "The environment repeats an episode only up to rounding, so each is played on "
                    "a new copy."
                )
        seeded = not (route.repeats and tapes[0].all_alike and self._varies_unseeded())
        if not (route.repeats and seeded):
            route.repeats = route.teacher_repeats = False
            route.way = route.teachers_way = replace(ON_OWN, seeded=seeded)
            route.notes[:] = [
                "The environment ignores its seed or remembers earlier episodes, so episodes are "
                "not paired and cannot be replayed. They were played on the environment itself, "
                "one at a time."
            ]
            return False
        changed = [path for path, value in numbers[-1].items() if numbers[-2].get(path) != value]
        route.keeps_count = bool(changed) and not self._lenient
        if route.keeps_count:
            route.notes.append(
                f"{changed[0]} changes from one episode to the next, which copies would not "
                "follow, so the verdict rests on the environment itself, one episode at a time."
            )
        if self._drawn:
            route.notes.append(
                f"Episodes draw from {', '.join(sorted(self._drawn))}, which reset(seed=...) does "
                "not seed. That was seeded with each episode, so episodes differ and are paired."
            )
        return True

    def _choose_ways(self, view: Task, tapes: list[Episodes]) -> None:
        route = view.route
        route.way = next(
            (way for way in self._ways(route.way) if self._passes(view, tapes, way)), ON_OWN
        )
        slower = max(route.way, route.teachers_way, key=_rank)
        if self._adviser is None:
            route.teachers_way = slower
            return
        passes = partial(self._passes, view, tapes[:1], adviser=self._adviser)
        route.teachers_way = next(filter(passes, self._ways(slower, for_teacher=True)), ON_OWN)
        if route.teachers_way.on_own:
            route.teacher_repeats &= passes(ON_OWN)

    def _ways(self, fastest: Way, for_teacher: bool = False) -> Iterator[Way]:
        """From `fastest` on, without those that cannot be right."""
        for plain in _WAYS[_rank(fastest) :]:
            way = replace(plain, fresh=fastest.fresh)
            # Copies that disturb each other may share a rig, and then so would workers. Only the
            # global generators are known to stay within a process.
            is_safe = way.width > 1 or for_teacher or self._drawn & global_generators().keys()
            if not way.in_workers or (is_safe and self._task.workers):
                yield way

    def _passes(
        self, view: Task, tapes: list[Episodes], way: Way, adviser: Actor | None = None
    ) -> bool:
        workers = view.workers if way.in_workers else None
        trial = partial(_trial, [self._replay(view, tape, way, adviser) for tape in tapes])
        try:
            if workers is None:
                results = [trial(view.arena)]
            elif (message := workers.pack(trial)) is None:
                return False
            else:
                results = workers.run_everywhere(message)
        except Exception as error:
            if workers and workers.is_remote and adviser is None:
                raise FuzzyGymError(
                    f"the cluster's workers cannot play this environment ({error!r}). They need "
                    "fuzzy-gym and the environment's module"
                ) from error
            return False
        # A setting that the program changed in a class or a module is back to its default there.
        here = numbers_in(view.arena.own.env, in_code=True) if workers else {}
        return all(
            all(here.get(path, value) == value for path, value in there.items())
            and all(map(self._agree, tapes, played))
            and (adviser is None or self._agree(tapes[0], played[0], advice=True))
            for played, there in results
        )

    def _check_recipe(self, tapes: list[Episodes]) -> None:
        """A saved file must not name an environment that plays differently from this one."""
        task, source = self._task, self._task.source
        if source.recipe is None or source.from_recipe:
            return
        try:
            arena = Arena(replace(env_source(source.recipe), warned=[True]), task.masked)
            try:
                played = [self._replay(task, tape, _WAYS[-1])(arena) for tape in tapes]
            finally:
                arena.close()
        except Exception:
            played = []
        if not played or not all(map(self._agree, tapes, played)):
            task.arena.source = replace(source, recipe=None)
            task.route.notes.append(
                f"The environment is not the {source.recipe.id} that gym.make would give. The "
                "given one was played, and the saved policy does not say how to rebuild it."
            )

    def _recipe_if_named(self) -> Any:
        source = self._task.source
        return source.recipe if source.given is None else None

    def _note_ways(self) -> None:
        route, has_workers = self._task.route, self._task.workers is not None
        if route.way.on_own:
            route.notes.append(
                "No copy gives the episodes that the environment gives, so it was played itself, "
                "one episode at a time."
            )
        elif route.way.width == 1:
            route.notes.append("Its copies disturb each other, so each played alone.")
        elif has_workers and not route.way.in_workers:
            route.notes.append("Workers give other episodes than this process, so none was used.")
        if not route.teacher_repeats:
            route.notes.append(
                "The teacher is random, or remembers earlier episodes, so it was played as in a "
                "plain loop. If it has a state, give it a reset() method."
            )
        elif (route.teachers_way.width, route.teachers_way.on_own) != (
            route.way.width,
            route.way.on_own,
        ):
            route.notes.append(
                "The teacher keeps a state or looks into its environment, so it played one "
                "episode at a time."
            )

    def _hidden_draws(self, tape: Episodes) -> set[str]:
        """The generators other than `np_random` that the last episode of a tape draws from."""
        arena, seed = self._task.arena, int(tape.seeds[-1])
        job = self._replay(self._task, tape.select([-1]), ON_OWN)
        job.play(arena)
        return arena.own.generators.drawn_from(seed)

    def _varies_unseeded(self) -> bool:
        job = self._task.job(self._player, self._seeds.take(self._count))
        return not replace(job, way=replace(ON_OWN, seeded=False))(self._task.arena).all_alike

    def _differ(self, first: Condition, second: Condition) -> bool:
        """Whether any episode tells them apart. More are played while none does."""
        task = self._task
        for count in _EPISODES_TO_FIND_AN_EFFECT:
            for view, actor in ((task, self._player), (self._short, self._random)):
                tape = view.under(first).play(actor, self._seeds.take(count), record=True)
                other = view.under(second).play(Tape.of(tape), tape.seeds, record=True)
                if not (_same(tape, other, lenient=False) and _same_figures(tape, other)):
                    return True
            if tape.lengths.sum() > 10 * _TAPED_STEPS:
                break
        return False

    def _on_own(
        self, view: Task, actor: Actor, count: int, adviser: Actor | None = None
    ) -> Episodes:
        job = view.job(actor, self._seeds.take(count), record=True, adviser=adviser)
        return view.run([replace(job, way=ON_OWN)])[0]

    @staticmethod
    def _replay(view: Task, tape: Episodes, way: Way, adviser: Actor | None = None) -> Job:
        """Backwards, so that an environment's memory of the episode before shows."""
        job = view.job(Tape.of(tape), tape.seeds[::-1], record=True, adviser=adviser)
        return replace(job, way=way, horizon=int(tape.lengths.max()))

    def _agree(self, tape: Episodes, replayed: Episodes, advice: bool = False) -> bool:
        return _same(tape, replayed, self._lenient, advice)


def _same(tape: Episodes, replayed: Episodes, lenient: bool, advice: bool = False) -> bool:
    """Whether each episode is the same or, if `lenient`, first departs by rounding."""
    replayed = replayed.select([list(replayed.seeds).index(seed) for seed in tape.seeds])
    ours, theirs = _rows(tape), _rows(replayed)
    allowed = _ROUNDING * np.abs(np.concatenate(ours)).max(axis=0)
    for i, (one, other) in enumerate(zip(ours, theirs, strict=True)):
        shared = min(len(one), len(other))
        departures = np.flatnonzero((one[:shared] != other[:shared]).any(axis=1))
        step = departures[0] if len(departures) else shared
        if step == shared:
            if len(one) != len(other) or tape.endings[i] != replayed.endings[i]:
                return False
        elif not lenient or (np.abs(one[step] - other[step]) > allowed).any():
            return False
        if advice and not _same_advice(tape.select([i]), replayed.select([i]), step):
            return False
    return True


def _trial(jobs: list[Job], arena: Arena) -> tuple[list[Episodes], dict[str, bytes]]:
    return [job(arena) for job in jobs], numbers_in(arena.own.env, in_code=True)


def _rank(way: Way) -> int:
    return len(_WAYS) if way.on_own else _WAYS.index(replace(way, fresh=False))


def _rows(played: Episodes) -> list[np.ndarray]:
    """For each episode, all that the environment gave at each step."""
    rows = np.column_stack([played.features, played.masks, played.rewards])
    return np.split(rows, played.starts[1:])


def _same_advice(first: Episodes, second: Episodes, steps: int) -> bool:
    """A network rounds a little differently in a batch."""
    ours, theirs = first.advice[:steps], second.advice[:steps]
    size = np.abs(ours[np.isfinite(ours)]).max(initial=0)
    return bool(np.allclose(ours, theirs, rtol=0, atol=_ROUNDING * size))


def _same_figures(first: Episodes, second: Episodes) -> bool:
    ours, theirs = first.figures.table, second.figures.table
    return ours.keys() == theirs.keys() and all(
        np.array_equal(rows, theirs[key], equal_nan=True) for key, rows in ours.items()
    )
