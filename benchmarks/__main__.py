"""Measure what the output folder lacks of each benchmark, and print its table."""

import argparse
import sys
from functools import partial
from pathlib import Path
from urllib.parse import quote

import numpy as np

from benchmarks import (
    Benchmark,
    Places,
    Result,
    compression,
    deployment,
    learning,
    library,
    memory,
    shipped,
    surface,
)
from fuzzy_gym.experiments.benchmark.harness import markdown, measure_missing, read_result
from fuzzy_gym.folders import claim_folder

MODULES = learning, compression, memory, deployment, shipped, library, surface
BENCHMARKS: dict[str, Benchmark] = {
    name: benchmark for module in MODULES for name, benchmark in module.BENCHMARKS.items()
}


def number(value: float, like: float) -> str:
    """To the place of the third significant figure of `like`, and at least in whole numbers."""
    places = max(0, 2 - int(np.floor(np.log10(abs(like))))) if like else 0
    return f"{value:,.{places}f}"


def summary(results: list[Result]) -> dict[str, str]:
    """Measures as mean ± standard deviation, with the worst return; counts and words as a list."""
    row = {}
    for key in results[0]:
        values = [result[key] for result in results]
        if not isinstance(values[0], float):
            texts = (f"{value:,}" if isinstance(value, int) else str(value) for value in values)
            row[key] = "; ".join(dict.fromkeys(texts))
            continue
        mean = np.mean(values)
        row[key] = number(mean, mean)
        if len(values) > 1:
            row[key] += f" ± {number(np.std(values, ddof=1), mean)}"
            if key == "Return":
                row["Worst"] = number(min(values), mean)
    return row


def run(name: str, options: argparse.Namespace) -> bool:
    benchmark, places = BENCHMARKS[name], Places(options.out, options.agents, options.upkie)
    seeds, folder = options.seeds or benchmark.seeds, options.out / name
    paths = {
        case: {seed: folder / f"{quote(case, safe=' ')} {seed}.json" for seed in seeds}
        for case in benchmark.cases
        if options.only in case
    }
    trials = {
        path: partial(benchmark.cases[case], seed, places)
        for case, own in paths.items()
        for seed, path in own.items()
    }
    with claim_folder(folder):
        failures = measure_missing(trials, 1 if benchmark.timed else options.jobs)
    rows = [
        {name: case} | summary([read_result(path) for path in own.values()])
        for case, own in paths.items()
        if failures.keys().isdisjoint(own.values())
    ]
    print(markdown(rows), flush=True)
    for path, why in failures.items():
        print(f"{path.stem} failed with {why}", file=sys.stderr)
    return bool(rows) and not failures


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="+", choices=BENCHMARKS)
    add("--only", default="", metavar="TEXT", help="only the cases with this in their names")
    add("--seeds", nargs="+", type=int, help="in place of the benchmark's own")
    add("--jobs", type=int, default=-1, help="processes, unless it is timed (default: one a core)")
    add("--out", type=Path, default="results/benchmarks")
    add("--agents", type=Path, default="rl-trained-agents", help="a clone of that repository")
    add("--upkie", type=Path, default="upkie", help="holds policy.onnx and upkie_env.py")
    options = parser.parse_args(argv)
    succeeded = [run(name, options) for name in options.names]
    return 0 if all(succeeded) else 1


if __name__ == "__main__":
    sys.exit(main())
