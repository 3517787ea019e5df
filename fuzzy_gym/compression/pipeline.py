"""Compression from end to end: measure the teacher, search, certify, report."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fuzzy_gym.compression.baseline import EPISODES, Baseline
from fuzzy_gym.compression.certificate import Certificate, Terms, certify
from fuzzy_gym.compression.options import Criteria, Request
from fuzzy_gym.compression.report import build_report, verdict_fields
from fuzzy_gym.compression.search import Search
from fuzzy_gym.compression.selection import Candidate, Selector
from fuzzy_gym.compression.students.tables.tabulation import (
    MAX_TABULATED_CELLS,
    action_head,
    planned_counts,
)
from fuzzy_gym.compression.teachers import Teacher
from fuzzy_gym.compression.workers import Workers
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.partitions import require_few_cells
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.tasks.episodes import Episodes
from fuzzy_gym.tasks.seeds import Seeds
from fuzzy_gym.tasks.spaces import require_same_layout

Progress = Callable[[str], None]

_GRID_ROLLOUTS = 200
_SEARCH_SHARE_OF_TIME = 0.75
# What each try at a certificate may spend of the error probability. They sum to 1.
_ATTEMPT_SHARES = (0.6, 0.25, 0.15)


@dataclass(frozen=True)
class Compressed:
    policy: Policy
    report: dict[str, Any]
    states: dict[str, np.ndarray]


def compress_teacher(teacher: Teacher, request: Request, progress: Progress) -> Compressed:
    started, criteria = time.time(), request.criteria
    require(action_head(teacher.action_space).n_outputs, "there is only one action to choose from")
    if not request.uses_rules:
        counts = planned_counts(teacher.observation_space, request.grid.n_bins)
        require_few_cells(counts, MAX_TABULATED_CELLS)
    with Workers(teacher, request.n_jobs) as workers:
        rollouts = request.rollouts or (EPISODES if request.uses_rules else _GRID_ROLLOUTS)
        baseline = Baseline.measure(workers, request.seed, rollouts)
        progress(baseline.sentence())
        deadline = started + _SEARCH_SHARE_OF_TIME * criteria.time_limit
        selector = Selector(workers, baseline, request, deadline, progress)
        search = Search(workers, baseline.teacher, selector, request)
        if baseline.beats_random:
            terms, deadline = baseline.terms(criteria), started + criteria.time_limit
            chosen, certificate = _find(workers, search, request, terms, deadline, progress)
        else:
            chosen, certificate = search.first(), None
        report, states = build_report(
            workers, baseline, request, chosen, certificate, selector.trials
        )
    report |= {"stopped_early": selector.stopped_early, "seconds": time.time() - started}
    return Compressed(chosen.policy, report, states)


def _find(
    workers: Workers,
    search: Search,
    request: Request,
    terms: Terms,
    deadline: float,
    progress: Progress,
) -> tuple[Candidate, Certificate]:
    """Certify the search's choice. If it does not pass, search on and try again on new seeds."""
    seeds = Seeds("certificate", request.seed)
    may_retry = request.components is None and request.max_bytes is None
    shares = _ATTEMPT_SHARES if may_retry else (1.0,)
    trial = search.run()
    for attempt, share in enumerate(shares, 1):
        chosen = trial.candidate
        progress(f"Certifying {chosen} ({trial.nbytes:,} bytes) on fresh seeds")
        own_terms = replace(terms, share=share, attempt=attempt)
        certificate = _certify(workers, chosen.policy, own_terms, seeds, deadline)
        is_last = attempt == len(shares) or not trial.accepted or time.time() >= deadline
        if certificate.verdict == "pass" or is_last:
            break
        progress(f"The verdict is {certificate.verdict}; looking for another candidate")
        trial = search.run(rejecting=trial)
        if trial.candidate is chosen or not trial.accepted:
            break
    return chosen, certificate


def certify_again(
    policy: Policy, teacher: Teacher, criteria: Criteria, seed: int, n_jobs: int | None
) -> dict[str, Any]:
    """The verdict fields of a report, from seeds that no compression uses."""
    deadline = time.time() + criteria.time_limit
    require_same_layout("observations", policy.observation_space, teacher.observation_space)
    require_same_layout("actions", policy.action_space, teacher.action_space)
    with Workers(teacher, n_jobs) as workers:
        baseline, certificate = Baseline.measure(workers, seed), None
        if baseline.beats_random:
            seeds = Seeds("evaluation", seed)
            certificate = _certify(workers, policy, baseline.terms(criteria), seeds, deadline)
    fields = verdict_fields(baseline, certificate)
    if certificate is not None:
        fields["summary"].append(baseline.sentence())
    return fields


def _certify(
    workers: Workers, policy: Policy, terms: Terms, seeds: Seeds, deadline: float
) -> Certificate:
    def play_pairs(count: int) -> tuple[Episodes, Episodes]:
        play = partial(workers.play, seeds=seeds.take(count), replayable=True)
        return play(None), play(policy)

    return certify(play_pairs, terms, deadline)
