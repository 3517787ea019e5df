"""`fuzzy-gym benchmark`."""

import argparse
from pathlib import Path

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.files import require_replaceable
from fuzzy_gym.terminal import say
from fuzzy_gym.zoo import DEFAULT_ALGORITHM, DEFAULT_ENVIRONMENT


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="fuzzy-gym benchmark",
        description="Train algorithms x environments x seeds with their zoo settings, and compare "
        "return, CPU time and policy size. Repeating a command runs only what is missing.",
    )
    add = parser.add_argument
    add("--algos", nargs="+", default=[DEFAULT_ALGORITHM], help="ours and the zoo's")
    add("--envs", nargs="+", default=[DEFAULT_ENVIRONMENT], help="environment ids")
    add("--seeds", type=int, default=5, help="training seeds for each pair (default: 5)")
    add("--first-seed", type=int, default=0, help="where the seeds start (default: 0)")
    add("--episodes", type=int, default=100, help="greedy episodes for each run (default: 100)")
    add("-n", "--n-timesteps", type=float, help="steps for every run, in place of its YAML's")
    add("--conf", nargs="+", default=[], metavar="ALGO:FILE", help="your own hyperparameter files")
    add("--gym-packages", nargs="+", default=[], metavar="MODULE", help="modules to import first")
    add("--out", type=Path, default="results/benchmark", help="default: results/benchmark")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--jobs", type=int, default=-1, help="local processes (default: one a core)")
    where.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster instead")
    options = parser.parse_args(argv)
    require(all(":" in pair for pair in options.conf), "write --conf as ALGO:FILE")

    from fuzzy_gym.experiments.benchmark import FILES, plan, run_benchmark
    from fuzzy_gym.experiments.tables import print_tables

    for name in FILES:
        require_replaceable(options.out / name)
    jobs = plan(
        options.algos,
        options.envs,
        range(options.first_seed, options.first_seed + options.seeds),
        episodes=options.episodes,
        n_timesteps=options.n_timesteps,
        conf_files=dict(pair.split(":", 1) for pair in options.conf),
        gym_packages=options.gym_packages,
    )
    rows, failures = run_benchmark(
        jobs, options.out, n_jobs=options.jobs, scheduler=options.scheduler
    )
    if rows:
        tables: dict[str, list[dict[str, str]]] = {}
        for row in rows:
            tables.setdefault(row.pop("Environment"), []).append(row)
        print_tables(tables)
        say(f"Wrote results.md, results.csv and results.png in {options.out}")
    require(not failures, "; ".join(f"{pair} failed with {why}" for pair, why in failures.items()))
    return 0
