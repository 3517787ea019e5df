"""Size, verdict, time and memory of `fuzzy-gym compress`, run as a user runs it."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import Benchmark, Places, Result

PENDULUM_RIG = """
light: {env_kwargs: {g: 8.0}}
short: {set: {l: 0.8}}
noisy: {noise: 0.1}
late: {delay: 1}
"""


class Case(NamedTuple):
    run: str | None  # in rl-trained-agents; None for Upkie
    flags: tuple[str, ...] = ()
    conditions: str = ""

    @property
    def env(self) -> str | None:
        return None if self.run else "upkie_env:Upkie-v0"

    def teacher(self, places: Places) -> Path:
        return places.agents / self.run if self.run else places.upkie / "policy.onnx"


CLASSIC = {
    "SAC MountainCarContinuous": Case("sac/MountainCarContinuous-v0_1"),
    "PPO CartPole": Case("ppo/CartPole-v1_1"),
    "PPO LunarLanderContinuous": Case("ppo/LunarLanderContinuous-v2_1"),
    "DQN MountainCar": Case("dqn/MountainCar-v0_1"),
    "PPO LunarLander": Case("ppo/LunarLander-v2_1"),
    "PPO Acrobot": Case("ppo/Acrobot-v1_1"),
    "SAC Pendulum": Case("sac/Pendulum-v1_1"),
}
ROBOTS = {
    "Upkie": Case(None),
    "TQC Hopper": Case("tqc/Hopper-v3_1", ("--tolerance", "0.05")),
    "SAC Walker2d": Case("sac/Walker2d-v3_1", ("--tolerance", "0.05")),
    "SAC HalfCheetah": Case("sac/HalfCheetah-v3_1", ("--tolerance", "0.05")),
}
INTEGER = {
    f"{name}, in integers": case._replace(flags=("--integer",))
    for name, case in (CLASSIC | {"Upkie": ROBOTS["Upkie"]}).items()
}
BASIS = {
    f"{name}, dct": CLASSIC[name]._replace(flags=("--method", "dct", "--components", "450"))
    for name in ("PPO CartPole", "DQN MountainCar", "SAC MountainCarContinuous", "SAC Pendulum")
}
CONDITIONS = {
    "SAC Pendulum, four conditions": Case("sac/Pendulum-v1_1", (), PENDULUM_RIG),
    "Upkie, pushed": Case(None, ("--limit", "fell<=0.01"), "pushed: {env_kwargs: {push: 0.8}}"),
}
CASES = CLASSIC | ROBOTS | INTEGER | BASIS | CONDITIONS


def student(name: str, seed: int, places: Places) -> Path:
    """The folder that `compress` wrote. The first benchmark that needs it runs the command."""
    case, folder = CASES[name], places.out / "students" / f"{name} {seed}"
    if not (folder / "cost.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "fuzzy_gym", "compress", case.teacher(places), *case.flags]
        command += ["--out", folder, "--overwrite", "--seed", str(seed)]
        command += ["--env", case.env] * bool(case.env)
        if case.conditions:
            (folder / "rig.yml").write_text(case.conditions)
            command += ["--conditions", folder / "rig.yml"]
        cost = cost_of(command, folder / "log.txt", places)
        (folder / "cost.json").write_text(json.dumps(cost))
    return folder


def cost_of(command: list, log: Path, places: Places) -> Result:
    """Wall time, and the peak summed memory of the command and its workers."""
    started, peak = time.perf_counter(), 0
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(places.upkie), *sys.path])}
    with log.open("w") as output, psutil.Popen(command, stdout=output, env=env) as process:
        while process.poll() is None:
            with suppress(psutil.Error):  # a process may end while it is being read
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.25)
    if process.returncode not in (0, 1) or not log.with_name("report.json").exists():
        raise RuntimeError(f"the command failed: see {log}")
    return {"Seconds": round(time.perf_counter() - started), "MB": round(peak / 1e6)}


def row(name: str, seed: int, places: Places) -> Result:
    folder = student(name, seed, places)
    report = json.loads((folder / "report.json").read_text())
    return {
        "Student": f"{report['method']} {report['components'] or ''}, {report['format']}",
        "Bytes": report["bytes"],
        "Score": f"{report['score'] or float('nan'):.3f}",
        "Verdict": report["verdict"],
        "Episodes": (report["certificate"] or {}).get("episodes", 0),
    } | json.loads((folder / "cost.json").read_text())


def benchmark(
    measure: Callable[[str, int, Places], Result],
    names: Iterable[str],
    seeds: Sequence[int] = (21,),
) -> Benchmark:
    return Benchmark({name: partial(measure, name) for name in names}, seeds, timed=True)


BENCHMARKS = {
    "classic": benchmark(row, CLASSIC),
    "robots": benchmark(row, ROBOTS, (21, 22)),
    "integer": benchmark(row, INTEGER),
    "basis": benchmark(row, BASIS),
    "conditions": benchmark(row, CONDITIONS),
}
