"""Gathering what `report.json` and `report.html` say about a compressed policy."""

from dataclasses import asdict
from typing import Any

import numpy as np

from fuzzy_gym.compression import analysis
from fuzzy_gym.compression.baseline import Baseline
from fuzzy_gym.compression.bounds import three_errors
from fuzzy_gym.compression.certificate import BATCH, Certificate
from fuzzy_gym.compression.options import Request
from fuzzy_gym.compression.readable import rule_table
from fuzzy_gym.compression.selection import Candidate, Trial
from fuzzy_gym.compression.workers import Workers
from fuzzy_gym.tasks.seeds import Seeds

_RECORDED_EPISODES = 20
SHOWN_STATES = 1500


def verdict_fields(baseline: Baseline, certificate: Certificate | None) -> dict[str, Any]:
    if certificate is None:
        return {
            "verdict": None,
            "summary": baseline.no_verdict(),
            "score": None,
            "certificate": None,
        }
    return {
        "verdict": certificate.verdict,
        "summary": certificate.sentences(),
        "score": baseline.score(certificate.mean_difference),
        "certificate": asdict(certificate),
    }


def build_report(
    workers: Workers,
    baseline: Baseline,
    request: Request,
    chosen: Candidate,
    certificate: Certificate | None,
    trials: list[Trial],
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The report, and a sample of the states and actions behind its pictures."""
    teacher, policy, tabulation = workers.bench.teacher, chosen.policy, chosen.tabulation
    if certificate is None:
        seeds = Seeds("certificate", request.seed).take(BATCH)
        original, projected = (workers.play(one, seeds).returns for one in (None, policy))
    else:
        seeds = np.array(certificate.seeds)
        original, projected = np.array([certificate.teacher_returns, certificate.student_returns])
    if tabulation is not None:  # every stage is measured on the same seeds
        seeds, original, projected = (own[: 2 * BATCH] for own in (seeds, original, projected))
    returns = {
        "random": float(baseline.random.returns.mean()),
        "teacher": float(original.mean()),
        "binned": None,
        "pruned": None,
        "projected": float(projected.mean()),
    }

    theirs, ours = (workers.play(one, seeds[:_RECORDED_EPISODES], True) for one in (None, policy))
    stride = 1 + len(theirs.features) // SHOWN_STATES
    shown, masks = theirs.features[::stride], theirs.masks[::stride] if theirs.masks.size else None
    states = {
        "teacher": shown,
        "student": ours.sample(SHOWN_STATES),
        "teacher_actions": workers.bench.teacher_act(shown, masks),
        "student_actions": policy.act(shown, masks),
    }
    w1 = analysis.mean_wasserstein(teacher, chosen, states, request.grid.temperature)
    bounds = analysis.applicable_bounds(teacher, theirs, states, w1)

    errors = None
    if tabulation is not None:
        prunes = not tabulation.kept.all()
        binned = workers.play(tabulation.binned(), seeds, record=prunes)
        pruned = workers.play(tabulation.pruned(), seeds) if prunes else binned
        stages = [
            float(own.mean()) for own in (original, binned.returns, pruned.returns, projected)
        ]
        returns["binned"], returns["pruned"] = stages[1:3]
        errors = three_errors(*stages)._asdict()
        bounds += [analysis.pruning_bound(tabulation, binned)] if prunes else []

    recipe, parameters = teacher.env.recipe, teacher.n_parameters
    return {
        **_describe(chosen),
        **verdict_fields(baseline, certificate),
        "w1": w1,
        "seed": int(request.seed),
        "recipe": request.grid.recipe if tabulation else None,
        "target": tabulation.target if tabulation else "action",
        "bins": list(tabulation.partition.counts) if tabulation else None,
        "environment": {
            "name": teacher.env.name,
            "kwargs": {key: repr(value) for key, value in recipe.kwargs.items()} if recipe else {},
            "inputs": policy.observation_space.names(),
        },
        "teacher": {
            "family": teacher.family,
            "parameters": parameters,
            "bytes": parameters and 4 * parameters,
            "notes": list(teacher.notes),
        },
        "returns": returns,
        "errors": errors,
        "bounds": bounds,
        "rules": rule_table(policy),
        "candidates": [
            _describe(trial.candidate)
            | {
                "episodes": trial.episodes,
                "mean_return": trial.mean_return,
                "score": trial.score,
                "accepted": trial.accepted,
                "chosen": trial.candidate is chosen,
            }
            for trial in trials
        ],
    }, states


def _describe(candidate: Candidate) -> dict[str, Any]:
    return {
        "method": candidate.method,
        "components": candidate.components and int(candidate.components),
        "format": candidate.format,
        "refined": candidate.refined,
        "bytes": candidate.policy.nbytes,
    }
