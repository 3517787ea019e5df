"""Playing the few further episodes that a report needs, and building it."""

import platform
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from statistics import fmean
from typing import Any

import numpy as np

from fuzzy_gym.certification.findings import Findings
from fuzzy_gym.certification.grounds import Grounds, encode_conditions
from fuzzy_gym.certification.plan import TestPlan
from fuzzy_gym.certification.sequential import Seen
from fuzzy_gym.certification.setup import Setup
from fuzzy_gym.certification.spelling import percent
from fuzzy_gym.compression import analysis, report
from fuzzy_gym.compression.bounds import three_errors
from fuzzy_gym.compression.candidates import Candidate, Trial
from fuzzy_gym.compression.options import Request
from fuzzy_gym.compression.readable import rule_table
from fuzzy_gym.compression.students.tables.tabulation import Tabulation
from fuzzy_gym.compression.teachers import Teacher
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.simulation.actors import Player, Student
from fuzzy_gym.simulation.episodes import Episodes
from fuzzy_gym.simulation.executor import Job
from fuzzy_gym.simulation.recipe import EnvRecipe
from fuzzy_gym.simulation.seeds import Seeds
from fuzzy_gym.simulation.task import Task
from fuzzy_gym.simulation.traces import Trace, trace

SHOWN_STATES = 1500
_RECORDED_EPISODES = 20
_TABLE_EPISODES = 200
_UNCERTIFIED_EPISODES = 100
_PACKAGES = {
    "fuzzy_gym": "fuzzy-gym",
    "numpy": "numpy",
    "gymnasium": "gymnasium",
    "stable_baselines3": "stable-baselines3",
    "torch": "torch",
    "onnxruntime": "onnxruntime",
    "mujoco": "mujoco",
}


@dataclass(frozen=True)
class Compressed:
    """`states` samples what both sides visited, and their actions in the teacher's states.

    `conditions` has their definitions, as a file holds them.
    """

    policy: Policy
    report: report.Report
    conditions: dict[str, Any]
    states: dict[str, np.ndarray]
    traces: list[Trace]
    recipe: EnvRecipe | None


@dataclass(frozen=True)
class Certified:
    """What certifying again replaces in an agent and its report."""

    findings: Findings
    grounds: Grounds
    conditions: dict[str, Any]
    teacher: report.TeacherFacts
    environment: report.EnvironmentFacts
    traces: list[Trace]
    recipe: EnvRecipe | None


def environment_facts(test_plan: TestPlan) -> report.EnvironmentFacts:
    task, shown = test_plan.task, test_plan.as_trained.baseline.demonstrations
    period, period_from = task.control_period(shown.actions[0])
    return report.EnvironmentFacts(
        name=task.source.name,
        kwargs=task.source.recipe.shown_kwargs() if task.source.recipe else {},
        inputs=task.observation_space.names(),
        actions=task.action_space.names("action"),
        spread=test_plan.spread.tolist(),
        control_period=period,
        control_period_from=period_from,
        input_wrappers=list(task.input_wrappers),
    )


def gather(
    test_plan: TestPlan,
    teacher: Teacher,
    request: Request,
    setup: Setup,
    chosen: Candidate,
    findings: Findings,
    seen: Seen,
    trials: list[Trial],
    run: report.Run,
) -> Compressed:
    """After an interruption no episode is played: the teacher's demonstrations have to do."""
    task, baseline, table = test_plan.task, test_plan.as_trained.baseline, chosen.tabulation
    policy = chosen.policy.named(task.observation_space.labels, task.action_space.labels)
    sides = baseline.random, baseline.trivial, baseline.teacher
    built = report.Report(
        student=_facts(chosen),
        findings=findings,
        grounds=Grounds().renewed(policy, setup, test_plan, seen),
        run=run,
        seed=int(request.seed),
        recipe=request.grid.recipe if table else None,
        target=table.target if table else "action",
        bins=list(table.partition.counts) if table else None,
        environment=environment_facts(test_plan),
        teacher=report.TeacherFacts.of(teacher),
        versions=_versions(),
        returns=report.Returns(*(float(side.returns.mean()) for side in sides)),
        rules=rule_table(policy),
        candidates=[_candidate_facts(trial, chosen) for trial in trials],
    )
    conditions, recipe = encode_conditions(setup.conditions), task.source.recipe
    if run.interrupted:
        shown = baseline.demonstrations
        return Compressed(policy, built, conditions, _states(policy, shown, shown), [], recipe)

    seeds, original, projected = _paired_returns(test_plan, policy, findings)
    theirs = task.play(teacher, seeds[:_RECORDED_EPISODES], record=True)
    views = [case.student_task for case in test_plan.open_cases]
    jobs = [Job(policy, view.scenarios(theirs.seeds), record=True) for view in views]
    ours = Episodes.join(task.executor.spread(jobs))
    states = _states(policy, theirs, ours)
    w1 = analysis.mean_wasserstein(teacher, chosen, states, request.grid.temperature)
    built = replace(
        built,
        returns=replace(built.returns, teacher=fmean(original), projected=fmean(projected)),
        w1=w1,
        bounds=analysis.applicable_bounds(teacher, theirs, states, w1),
    )
    if table:
        paired = (own[:_TABLE_EPISODES] for own in (seeds, original, projected))
        built = _with_stages(built, views[0], table, *paired)
    if policy.is_integer:
        built = _with_saturation(built, policy, ours)
    traces = chosen_traces(test_plan, policy, findings)
    return Compressed(policy, built, conditions, states, traces, recipe)


def _with_stages(
    built: report.Report,
    task: Task,
    table: Tabulation,
    seeds: np.ndarray,
    original: np.ndarray,
    projected: np.ndarray,
) -> report.Report:
    """What binning, pruning and projecting each cost, all on the same seeds."""
    prunes = not table.kept.all()
    binned = task.play(table.binned(), seeds, record=prunes)
    pruned = task.play(table.pruned(), seeds) if prunes else binned
    means = [fmean(own) for own in (original, binned.returns, pruned.returns, projected)]
    return replace(
        built,
        returns=report.Returns(built.returns.random, built.returns.trivial, *means),
        errors=three_errors(*means)._asdict(),
        bounds=built.bounds + ([analysis.pruning_bound(table, binned)] if prunes else []),
    )


def _with_saturation(built: report.Report, policy: Policy, played: Episodes) -> report.Report:
    flags = policy.saturated(played.features.astype(np.float32))
    shares = zip(policy.observation_space.names(), flags.mean(axis=0).tolist(), strict=True)
    by_name = {name: share for name, share in shares if share}
    own = report.InputSaturation(len(flags), float(flags.any(axis=1).mean()), by_name)
    line = f"An input lay beyond its integer range in {percent(own.share)} of {own.steps:,} steps."
    findings = replace(built.findings, summary=[*built.findings.summary, line])
    return replace(built, findings=findings, input_saturation=own)


def _paired_returns(
    test_plan: TestPlan, policy: Policy, findings: Findings
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Seeds, and the teacher's and the student's returns on them."""
    if own := findings.certificate:
        return np.array(own.seeds), np.array(own.teacher_returns), np.array(own.student_returns)
    seeds = Seeds("certificate", test_plan.seed).take(_UNCERTIFIED_EPISODES)
    task = test_plan.task.cut_at(test_plan.as_trained.baseline.horizon)
    return seeds, task.play(test_plan.teacher, seeds).returns, task.play(policy, seeds).returns


def _states(policy: Policy, theirs: Episodes, ours: Episodes) -> dict[str, np.ndarray]:
    space, shown = policy.action_space, slice(None, None, 1 + len(theirs.features) // SHOWN_STATES)
    their_actions = theirs.actions.reshape(-1, space.size).clip(space.low, space.high)
    return {
        "teacher": theirs.sample(SHOWN_STATES),
        **student_states(policy, ours),
        "teacher_actions": space.unflatten(their_actions[shown]),
        "student_actions": Student(policy).along(theirs)[shown],
    }


def student_states(policy: Policy, played: Episodes) -> dict[str, np.ndarray]:
    """A sample of its states and, if it has memory, of all that its `core` read in them."""
    states = {"student": played.sample(SHOWN_STATES)}
    if policy.memory:
        read = Student(policy).inputs(played)
        states["remembered"] = replace(played, features=read).sample(SHOWN_STATES)
    return states


def chosen_traces(test_plan: TestPlan, policy: Policy, findings: Findings) -> list[Trace]:
    """A typical episode as trained, and the worst in any condition if it lost enough to matter."""
    if findings.certificate is None or not test_plan.task.plan.repeats:
        return []
    usual = findings.certificate
    gains = np.subtract(usual.student_returns, usual.teacher_returns)
    # Typical in the teacher's return and in the difference alike.
    ranks = np.argsort(np.argsort(np.vstack([gains, usual.teacher_returns]), kind="stable"))
    typical = usual.seeds[np.abs(ranks - len(gains) / 2).sum(axis=0).argmin()]
    wanted = [(test_plan.as_trained, typical, "A typical episode")]
    certificates = {name: own.certificate for name, own in findings.conditions.items()}
    losses = []
    for case in test_plan.open_cases:
        own = certificates.get(case.name, usual)
        loss = own.worst[0]["teacher"] - own.worst[0]["student"]
        losses += [(loss / own.scale, case, int(own.worst[0]["seed"]))] * (
            loss > own.tolerance / 10
        )
    if losses and not usual.exact:
        wanted.append((*max(losses, key=lambda one: one[0])[1:], "The worst episode"))
    players: dict[str, Player] = {"teacher": test_plan.teacher, "student": policy}
    return [trace(case.task, players, seed, title) for case, seed, title in wanted]


def _facts(candidate: Candidate) -> report.StudentFacts:
    policy = candidate.policy
    return report.StudentFacts(
        method=candidate.method,
        components=candidate.components and int(candidate.components),
        format=candidate.format,
        refined=candidate.refined,
        integer=policy.is_integer,
        bytes=policy.nbytes,
        state_bytes=policy.state_nbytes,
    )


def _candidate_facts(trial: Trial, chosen: Candidate) -> report.CandidateFacts:
    return report.CandidateFacts(
        **asdict(_facts(trial.candidate)),
        episodes=trial.episodes,
        mean_return=trial.mean_return,
        score=trial.score,
        loss=float(trial.loss),
        accepted=trial.accepted,
        flaws=list(trial.flaws),
        chosen=trial.candidate is chosen,
    )


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for module, package in _PACKAGES.items():
        if module in sys.modules:
            with suppress(PackageNotFoundError):
                versions[package] = version(package)
    return versions
