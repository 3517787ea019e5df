"""Sections 5.2.2 and 5.2.3: reconstructing SAC's actor and Boltzmann critic."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from fuzzy_gym.compression.bounds import three_errors
from fuzzy_gym.compression.students.tables.tabulation import teacher_probabilities
from fuzzy_gym.compression.teachers import Teacher, load_teacher
from fuzzy_gym.experiments.mazoure import control_trial, sac_teachers
from fuzzy_gym.experiments.mazoure.control_trial import Case, Plan, fine_head, reconstruct
from fuzzy_gym.experiments.mazoure.reconstruction import NAMES
from fuzzy_gym.experiments.mazoure.sac_teachers import Training
from fuzzy_gym.experiments.run import Results, Run, gather, spread
from fuzzy_gym.reports.drawing import draw_band
from fuzzy_gym.reports.style import GREY, INK
from fuzzy_gym.runtime.errors import FuzzyGymError, require

COEFFICIENTS: tuple[int, ...] = (16, 64, 256, 1024, 2048, 8192)
RANKS: tuple[int, ...] = (1, 2, 3, 4, 8, 12)
TARGETS = ("actor", "critic")
STEPS = ("original", "binned", "pruned", "oracle")
PLOTTED = {
    "W1": "W1, mean over cells",
    "visited W1": "W1, mean over visits",
    "return": "return",
    "coverage": "shift in coverage",
}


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
            "action_bins": control_trial.ACTION_BINS,
            "temperature": control_trial.TEMPERATURE,
            "oracle_draws": control_trial.ORACLE_DRAWS,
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
            results[str(case)] = run.kept(f"{seed} {case}", reconstruct, teacher, case, plan, seed)
    return results


def _targets(teacher: Teacher) -> list[str]:
    state, targets = np.zeros((1, teacher.observation_space.size), np.float32), []
    for target in TARGETS:
        with suppress(FuzzyGymError):  # PPO has no such critic, and TD3 no such actor
            teacher_probabilities(teacher, state, fine_head(teacher), target, 1.0)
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
    return three_errors(*returns)._asdict()


def _curves(plan: Plan, trials: list[Results]) -> Results:
    curves: Results = {
        name: {key: spread(gather(trials, name, key)) for key in trials[0][name]}
        for name in (*STEPS, *plan.components)
    }
    for method in plan.components:
        curves[method]["errors"] = {
            name: spread(errors) for name, errors in _errors(trials, method).items()
        }
    return curves | {"share of cells kept": spread(gather(trials, "kept"))}


def _summary(plan: Plan, trials: list[Results]) -> list[Results]:
    def row(label: str, name: str, size: Any = ...) -> Results:
        found = {key: gather(trials, name, key)[:, size] for key in trials[0][name]}
        cells = {key: spread(found[key]) if key in found else None for key in PLOTTED}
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
