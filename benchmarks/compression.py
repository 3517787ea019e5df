"""Size, verdict, time and memory of `fuzzy-gym compress`, run as a user runs it.

    python benchmarks/compression.py --out results TEACHER... [--env ID] [--seeds 10 11]
        [--alternatives] [-- FLAG...]

A teacher is a zoo run folder, or an ONNX file with `--env`. Flags after `--` go to the command.
Results that are already in the output folder are kept, so a run can be resumed.
"""

import argparse
import hashlib
import json
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from alternatives import compare

COLUMNS = "Teacher|Seed|Student|Bytes|Score|Verdict|Wall s|CPU s|MB"
ALTERNATIVES = "|Return: teacher|Student|Teacher in int8 (bytes)|Cloned (bytes)"


def measure(command: list[str], log: Path) -> dict[str, float]:
    """Wall time, and the CPU time and peak summed memory of the command and its workers."""
    started, peak = time.perf_counter(), 0
    cpu: dict[int, float] = {}
    with log.open("w") as output, psutil.Popen(command, stdout=output) as process:
        while process.poll() is None:
            with suppress(psutil.Error):  # a process may end while it is being read
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
                cpu |= {member.pid: sum(member.cpu_times()[:2]) for member in family}
            time.sleep(0.25)
    if process.returncode not in (0, 1) or not log.with_name("report.json").exists():
        sys.exit(f"the command failed: see {log}")
    return {"wall": time.perf_counter() - started, "cpu": sum(cpu.values()), "memory": peak / 1e6}


def cached(path: Path, compute: Callable[[], Any]) -> Any:
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def row(teacher: Path, seed: int, options: argparse.Namespace, flags: list[str]) -> list[str]:
    flags = [*flags, *(["--env", options.env] if options.env else [])]
    variant = hashlib.sha256(json.dumps(flags).encode()).hexdigest()[:6]
    folder = options.out / f"{teacher.parent.name}-{teacher.stem}-{variant}-seed{seed}"
    folder.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "fuzzy_gym", "compress", str(teacher), "--overwrite"]
    command += ["--out", str(folder), "--seed", str(seed), *flags]
    cost = cached(folder / "cost.json", partial(measure, command, folder / "log.txt"))
    report = json.loads((folder / "report.json").read_text())
    if report["interrupted"]:
        (folder / "cost.json").unlink()
        sys.exit("the command was interrupted")
    cells = [
        f"{teacher.parent.name} {report['environment']['name']}",
        str(seed),
        f"{report['method']} {report['components'] or ''}, {report['format']}",
        f"{report['bytes']:,}",
        f"{report['score'] or float('nan'):.3f}",
        str(report["verdict"]),
        f"{cost['wall']:.0f}",
        f"{cost['cpu']:.0f}",
        f"{cost['memory']:.0f}",
    ]
    if options.alternatives:
        work = partial(compare, teacher, options.env, folder / "policy.zip", seed)
        others = cached(folder / "alternatives.json", work)
        cells += [f"{others[name]['return']:,.0f}" for name in ("teacher", "student")]
        cells += ["{return:,.0f} ({bytes:,})".format(**others[name]) for name in ("int8", "cloned")]
    return cells


def main() -> None:
    arguments = sys.argv[1:]
    split = arguments.index("--") if "--" in arguments else len(arguments)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("teachers", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--env")
    parser.add_argument("--seeds", nargs="+", type=int, default=[10, 11])
    parser.add_argument("--alternatives", action="store_true", help="what a user would do instead")
    options = parser.parse_args(arguments[:split])
    columns = (COLUMNS + ALTERNATIVES * options.alternatives).split("|")
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for teacher in options.teachers:
        for seed in options.seeds:
            cells = row(teacher, seed, options, arguments[split + 1 :])
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
