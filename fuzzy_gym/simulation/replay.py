"""The replay check: showing that the fast way gives the episodes that a plain loop gives.

A few episodes are played one at a time on the user's own environment, and their actions taped.
Each faster way must then give the same observations, rewards and labels for the same tape. That
one test finds changes that copies lose, shared simulators, hidden randomness and teachers with
state, without knowing which it has found.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fuzzy_gym.runtime.errors import FuzzyGymError
from fuzzy_gym.simulation.actors import Actor, as_actor, at_random
from fuzzy_gym.simulation.arena import Arena, Job, Way
from fuzzy_gym.simulation.conditions import AS_TRAINED, Condition
from fuzzy_gym.simulation.conditions.plant import OverwrittenError
from fuzzy_gym.simulation.effects import EffectCheck
from fuzzy_gym.simulation.episodes import Episodes
from fuzzy_gym.simulation.introspection import (
    changed,
    global_generators,
    kept_as_they_are,
    numbers_in,
)
from fuzzy_gym.simulation.seeds import Seeds
from fuzzy_gym.simulation.slots import InSlots
from fuzzy_gym.simulation.source import env_source
from fuzzy_gym.simulation.tapes import (
    Tape,
    differing_keys,
    first_departures,
    same_episodes,
    same_labels,
)
from fuzzy_gym.simulation.task import ON_OWN, Player, Task

_WAYS = (Way(), Way(in_workers=False), Way(width=1), Way(width=1, in_workers=False))
_ON_NEW_COPIES = replace(_WAYS[-1], fresh=True)
_TAPED_STEPS, _LEAST_EPISODES, _MOST_EPISODES = 1000, 3, 32
# Box2D keeps the order of its contacts through a reset. Many episodes then part by no more than
# rounding, and none by more than the second share. Hidden randomness would move them all.
_ROUNDING, _SOLVER_NOISE = 1e-5, 0.05


class ReplayCheck:
    """Sets the task's route to the fastest that is right, and says in its notes what that is.

    `player` is the teacher, or the policy that is being measured; `expert` gives its answers.

    Attributes:
        played: The player's episodes in a plain loop.
    """

    def __init__(self, task: Task, player: Player, seed: int, expert: Actor | None = None) -> None:
        self._task, self._player, self._adviser = task, as_actor(player), expert
        self._seeds, self._plain = Seeds("checks", seed), ON_OWN
        self._unsteady: set[str] = set()
        first = self._record(task, self._player, 1).whole()
        self._count = int(np.clip(_TAPED_STEPS / first.lengths[0], _LEAST_EPISODES, _MOST_EPISODES))
        self.played = self._record(task, self._player, self._count, expert).whole()
        self._random = at_random(task.action_space, self.played.actions)
        self._short = task.cut_at(max(_TAPED_STEPS, self.played.lengths.max() + 1))
        self._drawn = self._hidden_draws()
        if tapes := self._repeatable_tapes():
            self._choose_ways(task, tapes)
            self._check_recipe(tapes)
            task.route.notes += self._notes()
        elif task.source.given is not None:  # nothing shows that its recipe would play alike
            task.arena.source = replace(task.source, recipe=None)

    def admit(
        self, conditions: Sequence[Condition], spread: np.ndarray, limited: Collection[str] = ()
    ) -> list[Condition]:
        """The conditions, bound to the environment and shown to have an effect there.

        A change in `info` alone is an effect only for the keys that are `limited`.
        """
        route, effects = self._task.route, self._effects(spread, limited)
        bound, before = list(map(effects.bind, conditions)), (route.way, route.teachers_way)
        for condition in bound:
            effects.require_playable(condition)
            if route.repeats:
                # Beside episodes as trained, it shows whether copies share an attribute.
                mixed = (condition, AS_TRAINED) if condition.edit else (condition,)
                view = self._short.under(*mixed)
                tape = self._record(view, self._player, 2 * len(mixed), self._adviser)
                self._choose_ways(view, [tape])
            if not isinstance(condition, InSlots):  # one plant may already have what is set
                effects.require_effects(condition)
            if condition.edit and condition.edit.recomputed:
                route.notes.append(
                    f"In the condition {condition.name!r}, {', '.join(condition.edit.recomputed)} "
                    "changed too, as the environment's constructor computes that from what is set."
                )
        if before != (route.way, route.teachers_way):
            route.notes.append("Under the conditions its copies disturb each other: fewer played.")
        return bound

    def bind(self, conditions: Sequence[Condition], spread: np.ndarray) -> list[Condition]:
        """The conditions, ready to be played, without the check that they have an effect."""
        return list(map(self._effects(spread).bind, conditions))

    def _effects(self, spread: np.ndarray, limited: Collection[str] = ()) -> EffectCheck:
        players = self._task, self._player, self._short, self._random
        keys = set(limited) - self._unsteady
        return EffectCheck(*players, self._seeds, self.played, spread, keys)

    def _repeatable_tapes(self) -> list[Episodes]:
        """Episodes that their seeds decide. If there are none, no copy can be checked or used."""
        task, route = self._task, self._task.route
        tapes = [self.played, self._record(self._short, self._random, self._count)]
        # One episode is also played twice running, which shows what is carried between episodes.
        taped, again, numbers = [*tapes, *[self.played.select([0])] * 2], [], []
        for tape in taped:
            job = self._replay(task, tape, ON_OWN)
            again.append(job(task.arena))
            replace(job, seeds=job.seeds[:1], horizon=1)(task.arena)
            numbers.append(numbers_in(task.arena.own.env, in_code=False))
        repeats = all(map(same_episodes, taped, again))
        # Such as the time that a solver took. Every other key of `info` must repeat on copies.
        self._unsteady = set().union(*map(differing_keys, taped, again))
        carried = changed(numbers[-2], numbers[-1], 0 if repeats else 100 * _ROUNDING)
        gaps = np.concatenate(list(map(first_departures, taped, again)))
        is_noise = np.all(np.quantile(gaps, [0.25, 1]) <= [_ROUNDING, _SOLVER_NOISE])
        if not repeats and is_noise and not carried and task.source.given is None:
            self._plain = _ON_NEW_COPIES
            tapes = [self._record(task, self._player, self._count, self._adviser)]
            tapes.append(self._record(self._short, self._random, self._count))
            repeats = self._passes(task, tapes, self._plain)
            route.way = route.teachers_way = Way(fresh=True)
        seeded = not (repeats and tapes[0].all_alike and self._varies_unseeded())
        if not (repeats and seeded):
            route.repeats = route.teacher_repeats = False
            route.way = route.teachers_way = replace(ON_OWN, seeded=seeded)
            route.notes.append(
                "The environment ignores its seed or remembers earlier episodes, so episodes are "
                "not paired and cannot be replayed. They were played on the environment itself, "
                "one at a time."
            )
            return []
        if carried:
            route.keeps_count = True
            route.notes.append(
                f"{carried[0]} changes from one episode to the next, which copies would not "
                "follow, so the verdict rests on the environment itself, one episode at a time."
            )
        return tapes

    def _choose_ways(self, view: Task, tapes: list[Episodes]) -> None:
        route, passes = view.route, partial(self._passes, view, tapes)
        route.way = next(filter(passes, self._ways(route.way)), ON_OWN)
        route.teachers_way = max(route.way, route.teachers_way, key=_rank)
        if self._adviser is not None:
            passes = partial(self._passes, view, tapes[:1], expert=self._adviser)
            ways = self._ways(route.teachers_way, for_teacher=True)
            route.teachers_way = next(filter(passes, ways), ON_OWN)
            if route.teachers_way.on_own:
                route.teacher_repeats &= passes(ON_OWN)

    def _ways(self, fastest: Way, for_teacher: bool = False) -> Iterator[Way]:
        """From `fastest` on, without those that cannot be right."""
        for plain in _WAYS[_rank(fastest) :]:
            # Copies that disturb each other may share a rig, and then so would workers. Only the
            # global generators are known to stay within a process.
            is_safe = plain.width > 1 or for_teacher or self._drawn & global_generators().keys()
            if not plain.in_workers or (is_safe and self._task.workers):
                yield replace(plain, fresh=fastest.fresh)

    def _passes(
        self, view: Task, tapes: list[Episodes], way: Way, expert: Actor | None = None
    ) -> bool:
        workers = view.workers if way.in_workers else None
        trial = partial(_trial, [self._replay(view, tape, way, expert) for tape in tapes])
        try:
            if workers is None:
                results = [trial(view.arena)]
            elif (message := workers.pack(trial)) is None:
                return False
            else:
                results = workers.run_everywhere(message)
        except OverwrittenError:  # by another copy, with which it is shared
            return False
        except Exception as error:
            if workers and workers.is_remote and expert is None:
                raise FuzzyGymError(
                    f"the cluster's workers cannot play this environment ({error!r}). They need "
                    "fuzzy-gym and the environment's module"
                ) from error
            return False
        # A setting that the program changed in a class or a module is back to its default there.
        here = numbers_in(view.arena.own.env, in_code=True) if workers else {}
        return all(
            all(map(self._same, tapes, played))
            and (expert is None or same_labels(tapes[0], played[0]))
            and not set(changed(here, there)) & here.keys()
            for played, there in results
        )

    def _same(self, tape: Episodes, played: Episodes) -> bool:
        return same_episodes(
            tape, played, {*tape.figures.table, *played.figures.table} - self._unsteady
        )

    def _check_recipe(self, tapes: list[Episodes]) -> None:
        """A saved file must not name an environment that plays differently from this one."""
        task, source = self._task, self._task.source
        if source.recipe is None or source.from_recipe:
            return
        way = replace(_WAYS[-1], fresh=self._plain.fresh)
        try:
            with Task(
                replace(env_source(source.recipe), warned=[True]), masked=task.masked
            ) as made:
                played = made.run([self._replay(task, tape, way) for tape in tapes])
        except Exception:
            played = []
        if not played or not all(map(self._same, tapes, played)):
            task.arena.source = replace(source, recipe=None)
            task.route.notes.append(
                f"The environment is not the {source.recipe.id} that gym.make would give. The "
                "given one was played, and the saved policy does not say how to rebuild it."
            )

    def _notes(self) -> Iterator[str]:
        route = self._task.route
        way, teachers = route.way, route.teachers_way
        if self._drawn:
            yield (
                f"Episodes draw from {', '.join(sorted(self._drawn))}, which reset(seed=...) does "
                "not seed. That was seeded with each episode, so episodes differ and are paired."
            )
        if way.fresh:
            yield "The simulator repeats an episode exactly only when new, so each had a new one."
        if way.on_own:
            yield (
                "No copy gives the episodes that the environment gives, so it was played itself, "
                "one episode at a time."
            )
        elif way.width == 1:
            yield "Its copies disturb each other, so each played alone."
        elif self._task.workers and not way.in_workers:
            yield "Workers give other episodes than this process, so none was used."
        if not route.teacher_repeats:
            yield (
                "The teacher is random, or remembers earlier episodes, so it was played as in a "
                "plain loop. If it has a state, give it a reset() method."
            )
        elif (teachers.width, teachers.on_own) != (way.width, way.on_own):
            yield (
                "The teacher keeps a state or looks into its environment, so it played one "
                "episode at a time."
            )

    def _hidden_draws(self) -> set[str]:
        """The generators other than `np_random` that an episode draws from."""
        arena, job = self._task.arena, self._replay(self._task, self.played.select([0]), ON_OWN)
        with kept_as_they_are(global_generators()):
            job.play(arena)
            return arena.own.generators.drawn_from(int(job.seeds[0]))

    def _varies_unseeded(self) -> bool:
        job = self._task.job(self._player, self._seeds.take(self._count))
        return not replace(job, way=replace(ON_OWN, seeded=False))(self._task.arena).all_alike

    def _record(
        self, view: Task, actor: Actor, count: int, expert: Actor | None = None
    ) -> Episodes:
        job = view.job(actor, self._seeds.take(count), record=True, expert=expert)
        return view.run([replace(job, way=self._plain)])[0]

    @staticmethod
    def _replay(view: Task, tape: Episodes, way: Way, expert: Actor | None = None) -> Job:
        """Backwards, so that an environment's memory of the episode before shows."""
        job = view.job(Tape.of(tape), tape.seeds[::-1], record=True, expert=expert)
        return replace(job, way=way, horizon=int(tape.lengths.max()))


def _trial(jobs: list[Job], arena: Arena) -> tuple[list[Episodes], dict[str, np.ndarray]]:
    return [job(arena) for job in jobs], numbers_in(arena.own.env, in_code=True)


def _rank(way: Way) -> int:
    return len(_WAYS) if way.on_own else _WAYS.index(replace(way, fresh=False))
