"""Sections 5.2.2 and 5.2.3: reconstructing SAC's actor and Boltzmann critic."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fuzzy_gym.compression import bounds
from fuzzy_gym.compression.tabulation import tabulate, teacher_probabilities
from fuzzy_gym.compression.teachers import Teacher, load_teacher
from fuzzy_gym.experiments.mazoure import NAMES, sac_teachers
from fuzzy_gym.experiments.mazoure.sac_teachers import Training
from fuzzy_gym.experiments.run import Results, Run, gather, stack, summarize
from fuzzy_gym.experiments.tables import mean_std
from fuzzy_gym.fuzzy.fitting import fit_grid
from fuzzy_gym.options import GridOptions, Recipe, Target
from fuzzy_gym.reports.drawing import GREY, INK, draw_band
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.heads import Probabilities
from fuzzy_gym.runtime.numbers import Numbers
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.tables import CellTable
from fuzzy_gym.simulation.actors import Act, FunctionActor
from fuzzy_gym.simulation.scenario import Seeds
from fuzzy_gym.simulation.task import Task

TEMPERATURE = 1.0
ACTION_BINS = 16
# The original policy is sampled at the exact state, from this many even bins of the action.
FINE_ACTION_BINS = 48
ORACLE_DRAWS = 100
COVERAGE_BINS = 8
COEFFICIENTS: tuple[int, ...] = (16, 64, 256, 1024, 2048, 8192)
RANKS: tuple[int, ...] = (1, 2, 3, 4, 8, 12)
TARGETS: tuple[Target, ...] = ("actor", "critic")
STEPS = ("original", "binned", "pruned", "oracle")
PLOTTED = {
    "W1": "W1, mean over cells",
    "visited W1": "W1, mean over visits",
    "return": "return",
    "coverage": "shift in coverage",
}


class Case(NamedTuple):
    stage: str  # which snapshot of the teacher
    target: Target
    recipe: Recipe

    def __str__(self) -> str:
        return f"{self.stage} {self.target}" + (", repaired" if self.recipe == "repaired" else "")


@dataclass(frozen=True)
class Plan:
    state_bins: int
    rollouts: int  # to place the bins and count visits
    episodes: int  # to measure each policy, on other seeds
    components: dict[str, tuple[int, ...]]


def _fine_head(teacher: Teacher) -> Probabilities:
    space = teacher.action_space
    edges = np.linspace(space.low, space.high, FINE_ACTION_BINS + 1, axis=1)
    return Probabilities(space, Numbers.of(edges))


def reconstruct(teacher: Teacher, case: Case, plan: Plan, seed: int) -> Results:
    """Bin, prune and project a teacher, and play the policy of each step.

    Every policy acts by sampling a bin, with uniform noise inside it (section 3.4).
    """
    rng, fine = np.random.default_rng(seed), _fine_head(teacher)
    options = GridOptions(
        recipe=case.recipe,
        target=case.target,
        n_bins=plan.state_bins,
        action_bins=ACTION_BINS,
        temperature=TEMPERATURE,
    )
    test_seeds = Seeds("evaluation", seed).take(plan.episodes)

    def original(features: np.ndarray) -> np.ndarray:
        chances = teacher_probabilities(teacher, features, fine, case.target, TEMPERATURE)
        return fine.sample(chances, rng, noise=True)

    with Task(teacher.env) as task:
        visits = task.play(
            FunctionActor(original), Seeds("imitation", seed).take(plan.rollouts), True
        )
        states = visits.features.astype(np.float32)
        table = tabulate(teacher, states, options)
        head, regions = table.head, fit_grid(states, COVERAGE_BINS, uniform_share=1)
        assert isinstance(head, Probabilities)

        def coverage(features: np.ndarray) -> np.ndarray:
            return np.bincount(regions.cell(features), minlength=regions.n_cells) / len(features)

        original_coverage = coverage(states)

        def play(act: Act) -> Results:
            episodes = task.play(FunctionActor(act), test_seeds, record=True)
            shift = bounds.total_variation(original_coverage, coverage(episodes.features))
            return {"return": episodes.returns.mean(), "coverage": float(shift)}

        def sample(policy: Policy) -> Results:
            return play(partial(policy.sample, rng=rng, noise=True)) | {"bytes": policy.nbytes}

        def measure(policy: Policy) -> Results:
            assert isinstance(policy.table, CellTable)
            rows = head.probabilities(policy.table.dense)
            distances = bounds.wasserstein(table.pruned_rows, rows, head.actions.ravel())
            visited = np.average(distances, weights=table.visits)
            return sample(policy) | {"W1": distances.mean(), "visited W1": visited}

        counts = rng.multinomial(ORACLE_DRAWS, head.probabilities(table.rows))
        results = {
            "original": play(original) | {"bytes": 4 * (teacher.n_parameters or 0)},
            "binned": sample(table.binned()),
            "pruned": sample(table.pruned()),
            "oracle": measure(replace(table, rows=counts / ORACLE_DRAWS).pruned()),
            "kept": table.kept.mean(),
        }
        for method, sizes in plan.components.items():
            points = []
            for size in sizes:
                start = time.process_time()
                policy = table.projected(method, size)
                points.append({"seconds": time.process_time() - start} | measure(policy))
            results[method] = stack(points)
    return results


def mountain_car(run: Run) -> Results:
    return _reproduce(run, sac_teachers.MOUNTAIN_CAR)


def pendulum(run: Run) -> Results:
    return _reproduce(run, sac_teachers.PENDULUM)


def _reproduce(run: Run, training: Training) -> Results:
    sizes = slice(1, None, 3) if run.quick else slice(None)
    components = {"dft": COEFFICIENTS[sizes], "svd": RANKS[sizes], "db4": COEFFICIENTS[sizes]}
    plan = Plan(12, 10, 2, components) if run.quick else Plan(32, 200, 30, components)
    trials = run.trials(partial(_trial, training, plan))
    cases = {case: [trial[case] for trial in trials] for case in trials[0]}
    _draw_curves(run, plan, cases)
    _draw_errors(run, plan, cases)
    return {
        "settings": {
            "environment": training.env_id,
            "teacher": run.source or {"steps": training.steps, **training.settings},
            **vars(plan),
            "action_bins": ACTION_BINS,
            "temperature": TEMPERATURE,
            "oracle_draws": ORACLE_DRAWS,
        },
        "tables": {
            f"{case}: each step, and each basis at a tenth and at all of the network's size": (
                _summary(plan, results)
            )
            for case, results in cases.items()
        },
        "curves": {case: _curves(plan, results) for case, results in cases.items()},
    }


def _trial(training: Training, plan: Plan, run: Run, seed: int) -> Results:
    paths: dict[str, Any] = {"given": run.source}
    if run.source is None and run.quick:
        paths = sac_teachers.snapshot_paths(training, sac_teachers.SHIPPED, 0)
    elif run.source is None:
        paths = sac_teachers.train_snapshots(training, run.folder / "teachers", seed)
    results = {}
    for stage, path in paths.items():
        teacher = load_teacher(path, training.env_id)
        cases = [Case(stage, target, "paper") for target in _targets(teacher)]
        if stage != "early":
            cases.append(cases[0]._replace(recipe="repaired"))
        for case in cases:
            results[str(case)] = run.cached(
                f"{seed} {case}", reconstruct, teacher, case, plan, seed
            )
    return results


def _targets(teacher: Teacher) -> list[Target]:
    state, targets = np.zeros((1, teacher.observation_space.size), np.float32), []
    for target in TARGETS:
        with suppress(FuzzyGymError):  # PPO has no such critic, and TD3 no such actor
            teacher_probabilities(teacher, state, _fine_head(teacher), target, 1.0)
            targets.append(target)
    require(
        targets,
        f"this {teacher.family} teacher has neither a stochastic actor nor a critic of actions, "
        "so there is no distribution to reconstruct; give a SAC agent",
    )
    return targets


def _errors(trials: list[Results], method: str) -> dict[str, np.ndarray]:
    """Eq. 16 for each trial and size."""
    before = [gather(trials, step, "return")[:, None] for step in STEPS[:3]]
    returns: list[Any] = [*np.broadcast_arrays(*before, gather(trials, method, "return"))]
    return bounds.three_errors(*returns)._asdict()


def _curves(plan: Plan, trials: list[Results]) -> Results:
    curves: Results = {
        name: {key: summarize(trials, name, key) for key in trials[0][name]}
        for name in (*STEPS, *plan.components)
    }
    for method in plan.components:
        curves[method]["errors"] = {
            name: mean_std(errors) for name, errors in _errors(trials, method).items()
        }
    return curves | {"share of cells kept": summarize(trials, "kept")}


def _summary(plan: Plan, trials: list[Results]) -> list[Results]:
    def row(label: str, name: str, size: Any = ...) -> Results:
        found = {key: gather(trials, name, key)[:, size] for key in trials[0][name]}
        cells = {key: mean_std(found[key]) if key in found else None for key in PLOTTED}
        return {"policy": label, "bytes": round(found["bytes"].mean()), **cells}

    rows = [row(step, step) for step in STEPS]
    network = rows[0]["bytes"]
    for method, sizes in plan.components.items():
        stored = gather(trials, method, "bytes").max(axis=0)
        fitting = np.searchsorted(stored, [network / 10, network], "right") - 1
        for size in np.unique(fitting.clip(min=0)):
            rows.append(row(f"{NAMES[method]} {sizes[size]}", method, size))
    return rows


def _draw_curves(run: Run, plan: Plan, cases: dict[str, list[Results]]) -> None:
    layout = {"size": (2.7, 2), "sharex": True, "squeeze": False}
    with run.figure("curves", len(PLOTTED), len(cases), **layout) as panels:
        for column, (case, trials) in zip(panels.T, cases.items(), strict=True):
            for axes, key in zip(column, PLOTTED, strict=True):
                for method in plan.components:
                    stored, values = (gather(trials, method, k) for k in ("bytes", key))
                    draw_band(axes, stored.mean(axis=0), values, marker=".", label=NAMES[method])
                for step, look in (("oracle", "--"), ("original", "-")):
                    if key in trials[0][step]:
                        level = gather(trials, step, key).mean()
                        axes.axhline(level, color=INK, linestyle=look, lw=0.9, label=step)
                network = trials[0]["original"]["bytes"]
                axes.axvline(network, color=GREY, linestyle=":", label="network's size")
            column[0].set_title(case)
            column[-1].set(xlabel="bytes", xscale="log")
        for axes, label in zip(panels[:, 0], PLOTTED.values(), strict=True):
            axes.set_ylabel(label)
        entries = panels[-1, 0].get_legend_handles_labels()
        axes.figure.legend(*entries, loc="outside lower center", ncols=6)


def _draw_errors(run: Run, plan: Plan, cases: dict[str, list[Results]]) -> None:
    layout = {"size": (2.6, 2.5), "sharex": True, "squeeze": False}
    with run.figure("errors-and-time", 2, len(cases), **layout) as panels:
        for (errors, times), (case, trials) in zip(panels.T, cases.items(), strict=True):
            for method in plan.components:
                stored, split = (
                    gather(trials, method, "bytes").mean(axis=0),
                    _errors(trials, method),
                )
                label = f"projection, {NAMES[method]}"
                draw_band(errors, stored, split["projection"], marker=".", label=label)
                draw_band(times, stored, 1e3 * gather(trials, method, "seconds"), marker=".")
            for name, look in (("discretization", "-"), ("pruning", "--")):
                errors.axhline(split[name].mean(), color=INK, linestyle=look, lw=0.9, label=name)
            errors.set_title(case)
            times.set(xlabel="bytes", xscale="log", ylim=(0, None))
        panels[0, 0].set_ylabel("change in return")
        panels[1, 0].set_ylabel("CPU ms to project")
        entries = panels[0, 0].get_legend_handles_labels()
        times.figure.legend(*entries, loc="outside lower center", ncols=5)
