"""CPU time, memory and learning curves of AdaptiveFCDRL beside the zoo's tuned DQN, SAC and PPO.

    python benchmarks/adaptive_speed.py --out results [--tasks CartPole-v1 ...]

Each measurement has a process and one thread to itself. Imports, compiling and evaluation are
left out of the times. Results that are already in the output folder are kept.
"""

import argparse
import json
import math
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from fuzzy_gym.tasks.actors import Reflex
from fuzzy_gym.tasks.task import Task

TASKS = {
    "CartPole-v1": ("dqn", 50_000),
    "Pendulum-v1": ("sac", 20_000),
    "MountainCar-v0": ("dqn", 120_000),
    "LunarLander-v3": ("dqn", 100_000),
    "Acrobot-v1": ("dqn", 100_000),
}
SEEDS = (1000, 1001, 1002)  # the networks get the first only
EPISODES = range(50_000, 50_020)
POINTS = 10
PPO_SECONDS = 60
Result = dict[str, Any]


class Curve(BaseCallback):
    """Greedy returns on fixed episodes, against steps and the CPU time of training alone."""

    def __init__(self, task: str, every: int, goal: float = math.inf, seconds: float = math.inf):
        super().__init__()
        self.task = Task(task)
        self.every, self.due, self.goal, self.limit = every, every, goal, seconds
        self.points: Result = {"steps": [], "seconds": [], "returns": []}

    def _on_training_start(self) -> None:
        self.spent, self.started = 0.0, time.process_time()

    def _on_step(self) -> bool:
        if self.num_timesteps < self.due:
            return True
        self.spent += time.process_time() - self.started
        self.due += self.every
        mean = float(self.task.play(Reflex(self._act), EPISODES).returns.mean())
        for name, value in zip(self.points, (self.num_timesteps, self.spent, mean), strict=True):
            self.points[name].append(value)
        self.started = time.process_time()
        return mean < self.goal and self.spent < self.limit

    def _act(self, observations: np.ndarray) -> np.ndarray:
        if normalizer := self.model.get_vec_normalize_env():
            observations = normalizer.normalize_obs(observations)
        return self.model.predict(observations, deterministic=True)[0]


def network(algo: str, task: str, steps: int, **stop: float) -> Result:
    """With `stop`, the zoo's own number of steps, cut short at a return or a time."""
    from rl_zoo3.exp_manager import ExperimentManager

    with tempfile.TemporaryDirectory() as folder:
        manager = ExperimentManager(
            argparse.Namespace(), algo, task, folder, eval_freq=-1, seed=SEEDS[0], verbose=0
        )
        model, _ = manager.setup_experiment()
        curve = Curve(task, steps // POINTS, **stop)
        model.learn(manager.n_timesteps if stop else steps, curve)
    return curve.points


def adaptive(task: str, steps: int, seed: int) -> Result:
    from fuzzy_gym.agents import AdaptiveFCDRL

    AdaptiveFCDRL("TablePolicy", task).learn(3000)  # compiles, or loads the compiled kernels
    curve = Curve(task, steps // POINTS)
    AdaptiveFCDRL("TablePolicy", task, seed=seed).learn(steps, curve)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return curve.points | {"megabytes": peak, "floor": floor(task, steps)}


def floor(task: str, steps: int) -> float:
    """Seconds to step the same VecEnv with no agent."""
    env = make_vec_env(partial(gym.make, task), seed=0)  # from an id it would be ready to render
    actions = np.array([[env.action_space.sample()] for _ in range(1000)])
    env.reset()
    started = time.process_time()
    for step in range(steps):
        env.step(actions[step % len(actions)])
    return time.process_time() - started


def measured(path: Path, function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    if not path.exists():
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, context, torch.set_num_threads, (1,)) as pool:
            path.write_text(json.dumps(pool.submit(function, *args, **kwargs).result()))
    return json.loads(path.read_text())


def draw(networks: dict[str, Result], ours: dict[str, list[Result]], path: Path) -> None:
    from fuzzy_gym.reports.drawing import draw_band
    from fuzzy_gym.reports.style import panels, save

    with panels(2, len(ours), size=(2.6, 2.3), squeeze=False, sharey="col") as (figure, axes):
        for column, (task, runs) in zip(axes.T, ours.items(), strict=True):
            for panel, unit in zip(column, ("steps", "seconds"), strict=True):
                x = np.mean([run[unit] for run in runs], axis=0)
                draw_band(panel, x, np.array([run["returns"] for run in runs]), label="afcdrl")
                panel.plot(networks[task][unit], networks[task]["returns"], label=TASKS[task][0])
            column[0].set(title=task, xlabel="steps")
            column[0].xaxis.set_major_formatter(lambda steps, _: f"{steps / 1000:g}k")
            column[0].legend()
            column[1].set(xlabel="CPU seconds", xscale="log")
        for panel in axes[:, 0]:
            panel.set_ylabel("greedy return")
        save(figure, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    arguments = parser.parse_args()
    out, tasks = arguments.out, {task: TASKS[task] for task in arguments.tasks}
    out.mkdir(parents=True, exist_ok=True)

    networks = {
        task: measured(out / f"{task}-{algo}.json", network, algo, task, steps)
        for task, (algo, steps) in tasks.items()
    }
    ours = {
        task: [
            measured(out / f"{task}-afcdrl-{seed}.json", adaptive, task, steps, seed)
            for seed in SEEDS
        ]
        for task, (_, steps) in tasks.items()
    }
    draw(networks, ours, out / "curves.png")
    short, long = (
        measured(out / f"scaling-{steps}.json", adaptive, "CartPole-v1", steps, SEEDS[0])
        for steps in (50_000, 500_000)
    )
    growth = long["seconds"][-1] / short["seconds"][-1]
    print(f"Ten times the steps: {growth:.1f} times the time, {long['megabytes']:.0f} MB\n")

    print("| Task | afcdrl | Floor | DQN or SAC | PPO to afcdrl's lowest return | Memory |")
    print("|---|---|---|---|---|---|")
    for task, runs in ours.items():
        returns = [run["returns"][-1] for run in runs]
        stop = {"goal": min(returns), "seconds": PPO_SECONDS}
        ppo = measured(out / f"{task}-ppo.json", network, "ppo", task, tasks[task][1], **stop)
        seconds = np.mean([run["seconds"][-1] for run in runs])
        bare, deep = np.mean([run["floor"] for run in runs]), networks[task]["seconds"][-1]
        missed = "" if ppo["returns"][-1] >= min(returns) else "not in "
        print(
            f"| {task} | {seconds:.1f} s, return {np.mean(returns):.0f} "
            f"| {bare:.1f} s ({seconds / bare:.1f}x) "
            f"| {deep:.0f} s ({deep / seconds:.0f}x), return {networks[task]['returns'][-1]:.0f} "
            f"| {missed}{ppo['seconds'][-1]:.0f} s | {max(r['megabytes'] for r in runs):.0f} MB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
