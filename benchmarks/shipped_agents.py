"""The returns and sizes of the agents that ship with the package, and how they are made.

python benchmarks/shipped_agents.py [--retrain ALGO ...]
"""

import argparse
import io
import tempfile
from contextlib import redirect_stdout

import numpy as np

from fuzzy_gym.agents import load_agent
from fuzzy_gym.cli.main import main as fuzzy_gym
from fuzzy_gym.runtime.archive import read_archive, write_archive
from fuzzy_gym.tasks.seeds import Seeds
from fuzzy_gym.tasks.task import Task
from fuzzy_gym.trained import FOLDER, shipped

SURFACE = "FuzzySurface-v0"
CLASSIC = ("Acrobot-v1", "CartPole-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1")
TASKS = {
    "afcdrl": (*CLASSIC, SURFACE),
    "cdrl": (SURFACE,),
    "fast_fcdrl": (SURFACE,),
    "fcdrl": (SURFACE,),
    "gfcdrl": (SURFACE,),
}
EPISODES = 100


def retrain(algo: str, env_id: str) -> None:
    with tempfile.TemporaryDirectory() as logs, redirect_stdout(io.StringIO()):
        flags = ["--algo", algo, "--env", env_id, "--seed", "0", "--eval-freq", "-1", "-f", logs]
        if status := fuzzy_gym(["train", *flags]):
            raise SystemExit(status)
        tree = read_archive(f"{logs}/{algo}/{env_id}_1")
    state = tree["agent"]["state"]
    if "probabilities" in state:
        state["probabilities"] = rounded(state["probabilities"])
    write_archive(FOLDER / algo / f"{env_id}.zip", tree)


def rounded(probabilities: np.ndarray) -> np.ndarray:
    """To multiples of 2**-16, which deflate to a fifth. The policy and its means are untouched."""
    cumulative = probabilities.cumsum(axis=-1)
    return np.diff(np.rint(cumulative / cumulative[..., -1:] * 2**16), prepend=0) / 2**16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--retrain", nargs="+", default=[], choices=TASKS, metavar="ALGO")
    for algo in parser.parse_args().retrain:
        for env_id in TASKS[algo]:
            retrain(algo, env_id)
    print("| Name | Return | Policy, bytes | File, kB |\n|---|---|---|---|")
    for name, path in shipped().items():
        agent = load_agent(path)
        policy, recipe = agent.policy, agent.recipe
        with Task(recipe) as task:
            returns = task.play(policy, Seeds("evaluation", 0).take(EPISODES)).returns
        sizes = f"{policy.nbytes:,} | {path.stat().st_size / 1000:,.0f}"
        print(f"| `{name}` | {returns.mean():.1f} ± {returns.std():.1f} | {sizes} |")


if __name__ == "__main__":
    main()
