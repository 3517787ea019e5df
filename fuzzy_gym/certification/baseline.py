"""What the teacher and the trivial policies return: the scale on which students are judged."""

import math
import time
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import bdtrc, stdtr

from fuzzy_gym.runtime.spaces import Space
from fuzzy_gym.tasks.actors import Actor, Uniform, at_random
from fuzzy_gym.tasks.episodes import Episodes
from fuzzy_gym.tasks.figures import Figures
from fuzzy_gym.tasks.seeds import Seeds
from fuzzy_gym.tasks.task import Task

EPISODES = 64
RANDOM = "a random policy"
# The default tolerance, 2% of the scale, is then 5% of the teacher's own return or cost.
_OWN_RETURNS_IN_SCALE = 2.5
_SCREENING_EPISODES = 8
_MOST_CONSTANTS = 8
_SIGNIFICANCE = 0.01
# Cheap episodes are doubled up to the first number of steps; with an unclear lead, the second.
_LEAST_STEPS, _MOST_STEPS = 5_000, 50_000
_MOST_EPISODES = 512
_EXTREME_SHARE = 0.03
_NO_COST = 1e-9
_FLOOR_SHARE = 0.01  # of the lead: the scale of a teacher that has no cost


@dataclass(frozen=True)
class Baseline:
    """The teacher and the best trivial policy on the same seeds.

    Attributes:
        demonstrations: The teacher's first episodes, with every step recorded.
        horizon: Where the episodes of anyone else are cut, if the environment never ends them.
        figures: From every episode played, to show which keys `info` has.
        first_losses: How large the trivial policy's first rewards are.
    """

    demonstrations: Episodes
    teacher: Episodes
    random: Episodes
    trivial: Episodes
    trivial_name: str
    horizon: float
    figures: Figures
    first_losses: float

    @classmethod
    def measure(
        cls,
        task: Task,
        teacher: Actor,
        seed: int,
        rollouts: int = EPISODES,
        adviser: Actor | None = None,
        deadline: float = math.inf,
    ) -> "Baseline":
        """Past the deadline (`time.time()`) it plays no more episodes than it must."""
        seeds = Seeds("baseline", seed)
        shown = task.play(teacher, seeds.take(rollouts), record=True, adviser=adviser)
        horizon = task.horizon
        if horizon < math.inf:
            horizon = min(horizon, max(1000, 10 * int(shown.lengths.max())))
        short, trivial = task.cut_at(horizon), _trivial_policies(task.action_space, shown.actions)
        screened = short.play_each(trivial, shown.seeds[:_SCREENING_EPISODES], record=True)
        kept = [0, max(range(1, len(trivial)), key=lambda index: _strength(screened[index]))]

        def play_trivial(own: np.ndarray) -> list[Episodes]:
            return short.play_all([short.job(trivial[index], own) for index in kept])

        theirs = shown.select(range(min(rollouts, EPISODES))).unrecorded()
        sides = [theirs, *play_trivial(theirs.seeds)]
        while True:
            index, best = max(zip(kept, sides[1:], strict=True), key=lambda own: _strength(own[1]))
            figures = Figures.join([one.figures for one in (shown, *sides, *screened)])
            name, losses = _name(trivial[index]), _first_losses(screened[index])
            baseline = cls(shown, sides[0], sides[1], best, name, horizon, figures, losses)
            wanted = _LEAST_STEPS if baseline.beats_trivial else _MOST_STEPS
            is_enough = sides[0].lengths.sum() >= wanted or time.time() >= deadline
            if len(best) >= (EPISODES if is_enough else _MOST_EPISODES):
                return baseline
            more = seeds.take(max(len(best), EPISODES - len(best)))
            further = [task.play(teacher, more), *play_trivial(more)]
            sides = [Episodes.join(pair) for pair in zip(sides, further, strict=True)]

    @cached_property
    def lead(self) -> float:
        """Over the best trivial policy, without the few episodes in which that did worst."""
        return _calm_mean(self.teacher.returns - self.trivial.returns)

    @cached_property
    def lead_over_random(self) -> float:
        return _calm_mean(self.teacher.returns - self.random.returns)

    @cached_property
    def beats_trivial(self) -> bool:
        return _is_better(self.teacher, self.trivial) and self.beats_random

    @cached_property
    def beats_random(self) -> bool:
        return _is_better(self.teacher, self.random)

    @cached_property
    def unit(self) -> float:
        """What a score of 1 stands for."""
        if self.beats_trivial:
            return self.lead
        return self.lead_over_random if self.beats_random else 1.0

    @cached_property
    def scale(self) -> float:
        """The lead, unless the teacher's own return or cost is much smaller.

        Under a quadratic cost a trivial policy is arbitrarily bad, so a share of the lead alone
        could be many times all that the teacher pays.
        """
        own = _calm_mean(np.abs(self.teacher.returns))
        if own > _NO_COST * min(1, self.unit):
            return min(self.unit, _OWN_RETURNS_IN_SCALE * own)
        if np.abs(self.teacher.returns).max() > _NO_COST:  # it pays, or earns, only now and then
            own = float(np.abs(self.teacher.returns).mean())
        floor = _FLOOR_SHARE * min(
            self.unit, self.first_losses * float(self.teacher.lengths.mean())
        )
        return min(self.unit, max(floor, own))

    def score(self, mean_difference: float) -> float:
        """0 is the best trivial policy and 1 the teacher."""
        return 1 + mean_difference / self.unit


def _trivial_policies(space: Space, actions: np.ndarray) -> list[Uniform]:
    """Random play, and then the constant actions that are likeliest to do well."""
    random, taken = at_random(space, actions), actions.reshape(len(actions), -1)
    low, high = random.low, random.high
    if space.kind == "box":
        usual = taken.clip(space.low, space.high).mean(axis=0)
        constants = [np.zeros(space.size).clip(space.low, space.high), usual, (low + high) / 2]
    else:
        seen, counts = np.unique(taken, axis=0, return_counts=True)
        constants = [*seen[np.argsort(-counts, kind="stable")[:3]], (low + high) // 2]
        constants += [low + step for step in range(int((high - low).min()))]
    distinct = dict.fromkeys(tuple(1.0 * own) for own in [*constants[:_MOST_CONSTANTS], low, high])
    return [random, *(Uniform(space, action, action) for action in map(np.array, distinct))]


def _name(policy: Uniform) -> str:
    if np.any(policy.low != policy.high):
        return RANDOM
    return "a constant action" if np.ptp(policy.low) else f"the constant action {policy.low[0]:.3g}"


def _strength(played: Episodes) -> float:
    return -_calm_mean(-played.returns)


def _calm(values: np.ndarray) -> np.ndarray:
    """With the few largest lowered to the next, so that no rare accident widens a tolerance."""
    return np.minimum(values, np.sort(values)[-1 - math.ceil(_EXTREME_SHARE * (len(values) - 1))])


def _calm_mean(values: np.ndarray) -> float:
    return float(_calm(values).mean())


def _is_better(teacher: Episodes, other: Episodes) -> bool:
    """By a t-test or a sign test: no heavy tail can blunt both."""
    leads = _calm(teacher.returns - other.returns)
    if leads.mean() <= 0:
        return False
    error = leads.std(ddof=1) / math.sqrt(len(leads))
    by_mean = stdtr(len(leads) - 1, -leads.mean() / error) if error else 0.0
    by_sign = bdtrc(int(np.sum(leads > 0)) - 1, int(np.sum(leads != 0)), 0.5)
    return bool(min(by_mean, by_sign) < _SIGNIFICANCE / 2)


def _first_losses(played: Episodes) -> float:
    """A usual size of the first reward that is not zero: before an unstable plant has run away."""
    episodes = np.split(np.abs(played.rewards), played.starts[1:])
    firsts = [own[own > _NO_COST][0] for own in episodes if np.any(own > _NO_COST)]
    return float(np.median(firsts)) if firsts else math.inf
