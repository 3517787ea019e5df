"""Compression from end to end: examine the teacher, search, certify, report."""

import time
from collections.abc import Sequence

from fuzzy_gym.certification.advice import is_a_cause, tolerance_could_help
from fuzzy_gym.certification.findings import Findings
from fuzzy_gym.certification.grounds import Grounds, encode_conditions
from fuzzy_gym.certification.plan import TestPlan
from fuzzy_gym.certification.sequential import Seen, SequentialTest
from fuzzy_gym.certification.setup import Setup
from fuzzy_gym.certification.wording import baseline
from fuzzy_gym.compression.candidates import Candidate
from fuzzy_gym.compression.clock import Clock
from fuzzy_gym.compression.options import Request
from fuzzy_gym.compression.progress import Progress
from fuzzy_gym.compression.report import Run, TeacherFacts
from fuzzy_gym.compression.reporting import (
    Certified,
    Compressed,
    chosen_traces,
    environment_facts,
    gather,
)
from fuzzy_gym.compression.search import Search
from fuzzy_gym.compression.students.tables.tabulation import MAX_TABULATED_CELLS, planned_counts
from fuzzy_gym.compression.teachers import Teacher
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.heads import student_head
from fuzzy_gym.runtime.partitions import require_few_cells
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.simulation.task import Task

_GRID_ROLLOUTS = 200
# What each try at a certificate may spend of the error probability. They sum to 1.
_ATTEMPT_SHARES = (0.6, 0.25, 0.15)


def compress_teacher(
    teacher: Teacher, request: Request, setup: Setup, progress: Progress, command: str
) -> Compressed:
    """After Ctrl-C it returns the best student so far, if there is one, as `interrupted`."""
    clock = Clock(setup.criteria.time_limit)
    require(student_head(teacher.action_space).n_outputs, "there is only one action to choose from")
    if request.needs_table:
        counts = planned_counts(teacher.observation_space, request.grid.n_bins)
        require_few_cells(counts, MAX_TABULATED_CELLS)
    rollouts = request.rollouts or (_GRID_ROLLOUTS if request.needs_table else None)
    with _task(teacher, setup, setup.feature_names) as task:
        test_plan = _examine(task, teacher, setup, request.seed, rollouts)
        progress.say(baseline(test_plan.as_trained.baseline))
        search = Search(test_plan, teacher, request, clock, progress)

        def report(
            chosen: Candidate, findings: Findings, seen: Seen, interrupted: bool = False
        ) -> Compressed:
            run = Run(clock.seconds, task.steps, clock.stopped_early, interrupted, command)
            trials = search.trials
            return gather(test_plan, teacher, request, setup, chosen, findings, seen, trials, run)

        try:
            if test_plan.objection:
                findings = Findings.withheld(test_plan, test_plan.objection)
                return report(search.first(), findings, {})
            chosen, test = _find(test_plan, search, request, clock, progress)
            findings = Findings.of(test_plan, test)
            if not test.passes_where_it_can:
                findings.summary.append(_what_to_try(findings, request, clock))
            return report(chosen, findings, test.seen)
        except KeyboardInterrupt:
            task.executor.stop_workers(at_once=True)
            if (best := search.best()) is None:
                raise
            reason = "the run was interrupted, and this is the best student so far"
            findings = Findings.withheld(test_plan, reason)
            return report(best.candidate, findings, best.seen, interrupted=True)


def certify(
    policy: Policy, teacher: Teacher, setup: Setup, grounds: Grounds, seed: int
) -> Certified:
    """On seeds that no compression uses. The worst that `grounds` have seen of it still counts."""
    with _task(
        teacher, setup, setup.feature_names or policy.observation_space.labels or None
    ) as task:
        task.require_fit(policy)
        test_plan = _examine(task, teacher, setup, seed)
        test = SequentialTest(test_plan, policy, "evaluation", seen=grounds.seen_in(test_plan))
        if test_plan.objection:
            findings = Findings.withheld(test_plan, test_plan.objection)
        else:
            test.run(test_plan.deadline)
            findings = Findings.of(test_plan, test)
        return Certified(
            findings,
            grounds.renewed(policy, setup, test_plan, test.seen),
            encode_conditions(setup.conditions),
            TeacherFacts.of(teacher),
            environment_facts(test_plan),
            chosen_traces(test_plan, policy, findings),
            task.source.recipe,
        )


def _what_to_try(findings: Findings, request: Request, clock: Clock) -> str:
    broken = [limit for limit in findings.limits if is_a_cause(limit.verdict, findings)]
    ideas = {
        **{
            f"a looser limit than {limit.text}"
            + ", or a teacher that keeps it" * (not limit.teacher_keeps_it): True
            for limit in broken
        },
        "a longer --time-limit, as the search was cut short": clock.stopped_early,
        "a larger --max-bytes": request.max_bytes is not None,
        "more --components, or none so that the size is searched for": request.components,
        "--method auto": request.method != "auto",
        "leaving out --integer, to see if precision is the cause": request.integer,
        "more --rollouts if the teacher meets rare events": True,
        "a looser tolerance": tolerance_could_help(findings),
    }
    return f"To get a pass, try {'; '.join(idea for idea, applies in ideas.items() if applies)}."


def _task(teacher: Teacher, setup: Setup, feature_names: Sequence[str] | None) -> Task:
    return Task(
        teacher.env,
        teacher,
        masked=teacher.uses_masks,
        feature_names=feature_names,
        n_jobs=setup.n_jobs,
        scheduler=setup.scheduler,
    )


def _examine(
    task: Task, teacher: Teacher, setup: Setup, seed: int, rollouts: int | None = None
) -> TestPlan:
    return TestPlan(
        task,
        teacher,
        setup.criteria,
        seed,
        conditions=setup.conditions,
        limits=setup.limits,
        expert=teacher.expert,
        rollouts=rollouts,
        doubt=teacher.doubt,
    )


def _find(
    test_plan: TestPlan, search: Search, request: Request, clock: Clock, progress: Progress
) -> tuple[Candidate, SequentialTest]:
    """Certify the search's choice. If it does not pass, search on and try again on new seeds."""
    may_retry = request.components is None and request.max_bytes is None
    shares = _ATTEMPT_SHARES if may_retry else (1.0,)
    trial = search.run()
    for number, share in enumerate(shares, 1):
        chosen = trial.candidate
        progress.say(f"Certifying {chosen} ({trial.nbytes:,} bytes) on fresh seeds")
        test = SequentialTest(test_plan, chosen.policy, "certificate", number, share, trial.seen)
        if number == len(shares) or not trial.accepted:
            break
        test.run(clock.final_deadline, may_give_up=True)
        if test.passes_where_it_can or time.time() >= clock.final_deadline:
            break
        progress.say("It will not pass; looking for another candidate")
        search.reject(trial, test)
        trial = search.run()
        if trial.candidate is chosen or not trial.accepted:
            break
    test.run(clock.final_deadline)
    return chosen, test
