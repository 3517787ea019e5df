"""`TestPlan`: the cases that a student must pass, with criteria set by the teacher's play."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fuzzy_gym.certification.acceptance import AcceptanceCriteria
from fuzzy_gym.certification.baseline import EPISODES, MAX_TRAINING_STATES, Baseline
from fuzzy_gym.certification.events import MORE
from fuzzy_gym.certification.limits import Limit
from fuzzy_gym.certification.probes import DELAY, NOISE, Probe, probe_episodes
from fuzzy_gym.options import CertificateOptions
from fuzzy_gym.simulation.actors import Actor, Player
from fuzzy_gym.simulation.conditions import AS_TRAINED, Condition
from fuzzy_gym.simulation.episodes import Ending, Episodes
from fuzzy_gym.simulation.figures import Figures
from fuzzy_gym.simulation.replay_check import ReplayCheck
from fuzzy_gym.simulation.scenario import Seeds
from fuzzy_gym.simulation.slots import distinct_slots
from fuzzy_gym.simulation.task import Task

_SELDOM = 0.05
_MIN_ROLLOUTS = 8


@dataclass(frozen=True)
class Case:
    """One condition, with the criteria that the teacher's play in it sets.

    Attributes:
        teacher_failure: Why the teacher is no standard there, if it is not.
    """

    condition: Condition
    task: Task
    acceptance: AcceptanceCriteria
    teacher_failure: str | None = None

    @property
    def name(self) -> str:
        return self.condition.name

    @property
    def baseline(self) -> Baseline:
        return self.acceptance.baseline

    @property
    def student_task(self) -> Task:
        """With episodes cut where the teacher's have long been over, lest a student's never end."""
        return self.task.with_horizon(self.baseline.horizon)


class TestPlan:
    """Runs the replay check, and measures the teacher as trained and in each condition.

    Args:
        teacher: The standard, which the task was also given.
        expert: The teacher's answers, which are checked and recorded with its demonstrations.
        rollouts: How many of its episodes to record as trained. By default 64, or fewer if they
            are so long that a student would not be trained on them all.
        loading_doubt: Given its returns, says why it may not be the agent that was trained.

    Attributes:
        cases: As trained, and then each condition.
        deadline: When the time limit runs out, as `time.time()` counts.
        spread: Each feature's standard deviation under the teacher, as trained.
        probes: The small disturbances that are tried when no condition is given.
        no_verdict_reason: Why no verdict can be given, if none can.
    """

    __test__ = False  # for pytest

    def __init__(
        self,
        task: Task,
        teacher: Actor,
        options: CertificateOptions,
        seed: int,
        *,
        conditions: Sequence[Condition] = (),
        limits: Sequence[Limit] = (),
        expert: Actor | None = None,
        rollouts: int | None = None,
        loading_doubt: Callable[[np.ndarray], str | None] = lambda _: None,
    ) -> None:
        self.task, self.teacher, self.options, self.seed = task, teacher, options, seed
        self.deadline = time.time() + options.time_limit
        check = ReplayCheck(task, self.teacher, seed, expert)
        check.bind(conditions, check.played.features.std(axis=0))  # a misspelling is refused early
        useful = math.ceil(MAX_TRAINING_STATES / check.played.lengths.mean())
        default_rollouts = min(EPISODES, max(useful, _MIN_ROLLOUTS, 2 * len(conditions) + 2))
        rollouts = rollouts or default_rollouts
        baseline = Baseline.measure(task, self.teacher, seed, rollouts, expert, self.deadline)
        self.spread = spread = baseline.demonstrations.require_complete().features.std(axis=0)
        self.no_verdict_reason = loading_doubt(baseline.teacher.returns) or self._weakness(baseline)
        in_plants = distinct_slots(task, baseline.demonstrations, conditions)
        admitted = check.admit([*conditions, *in_plants], spread, {limit.key for limit in limits})
        views = [task.with_conditions(condition) for condition in admitted]
        baselines = [
            Baseline.measure(view, self.teacher, seed, default_rollouts, expert, self.deadline)
            for view in views
        ]
        figures = Figures.join(
            [measured.all_episodes.figures for measured in (baseline, *baselines)]
        )
        limits = [limit.resolved(figures) for limit in limits]
        self.cases = [Case(AS_TRAINED, task, AcceptanceCriteria(baseline, options, limits))]
        for condition, view, measured in zip(admitted, views, baselines, strict=True):
            acceptance = AcceptanceCriteria(measured, options, limits)
            self.cases.append(Case(condition, view, acceptance, self._teacher_failure(measured)))
        wanted = [NOISE] * bool(spread[~task.observation_space.discrete].any())
        wanted += [DELAY] * (not task.masked)
        self.probes = [] if conditions else check.bind(wanted, spread)
        self._probed: dict[tuple[str, str, int], Episodes | None] = {}

    @property
    def as_trained(self) -> Case:
        return self.cases[0]

    @property
    def passable_cases(self) -> list[Case]:
        """The cases in which the teacher holds up, so that a student can pass."""
        return [case for case in self.cases if case.teacher_failure is None]

    def probe(self, student: Player, purpose: str) -> dict[str, Probe]:
        """Both sides under each small disturbance, on that purpose's seeds.

        A disturbance is left out if the teacher or the environment cannot take it.
        """
        acceptance, results = self.as_trained.acceptance, {}
        count = probe_episodes(acceptance, is_late=time.time() >= self.deadline)
        seeds = Seeds(purpose, self.seed).take(count)
        for condition in self.probes:
            view, key = (
                self.task.with_horizon(acceptance.baseline.horizon).with_conditions(condition),
                condition.name,
            )
            if (key, purpose, count) not in self._probed:
                try:
                    self._probed[key, purpose, count] = view.play(self.teacher, seeds)
                except Exception as error:
                    self._probed[key, purpose, count] = None
                    note = f"The teacher could not be tried under {key}: {error!r:.200}."
                    if note not in self.task.notes:
                        self.task.notes.append(note)
            if (teacher := self._probed[key, purpose, count]) is not None:
                results[key] = Probe.of(
                    str(condition), acceptance, teacher, view.play(student, seeds)
                )
        return results

    def _weakness(self, baseline: Baseline) -> str | None:
        """With a tolerance in its own units, a teacher need only be better than chance."""
        if not baseline.beats_random:
            return "the teacher is no better than a random policy, so matching it shows nothing"
        if not baseline.beats_trivial and self.options.return_tolerance is None:
            return (
                f"the teacher is no better than {baseline.trivial_name}, so it has no lead for a "
                "tolerance to be a share of. Give one in the task's units with --return-tolerance"
            )
        return None

    def _teacher_failure(self, baseline: Baseline) -> str | None:
        nominal = self.as_trained.acceptance
        if np.any(baseline.teacher.endings >= Ending.CUT):
            return "some of its episodes diverge or never end"
        if self._weakness(baseline):
            return f"it is no better than {baseline.trivial_name}"
        before, now = nominal.baseline.teacher, baseline.teacher
        kinds = nominal.events.ending_kinds
        if kinds.time_limit:  # a condition may set one of its own
            kinds = replace(kinds, time_limit=min(kinds.time_limit, int(now.lengths.max())))
        endings = kinds.occurrences(now)
        for event in nominal.events.endings:
            for direction in event.directions:
                share = np.mean(endings[event.name] == (direction == MORE))
                if event.bad_rate(direction) <= _SELDOM and share > 0.5:
                    return f"{share:.0%} of its episodes do not end as they do as trained"
        is_cut_short = now.lengths.max() < before.lengths.max() and not now.terminated.any()
        drop = before.returns.mean() - now.returns.mean()
        if drop > nominal.baseline.score_unit / 2 > baseline.score_unit and not is_cut_short:
            return "it loses most of its lead over a trivial policy"
        return None
