"""AdaptiveFCDRL's return distributions against Monte Carlo returns of its own greedy policy.

python benchmarks/adaptive_calibration.py --out calibration.png
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from scipy.stats import wasserstein_distance

from fuzzy_gym.agents import AdaptiveFCDRL
from fuzzy_gym.reports.style import panels, save
from fuzzy_gym.tasks.task import Task

SEEDS = (2000, 2001, 2002)
N_EPISODES = 400
LONG = 2000  # steps: the values assume that no time limit cuts an episode short


def gusty_car(max_episode_steps: int = 200) -> gym.Env:
    """MountainCar from one state, with a fifth of its actions replaced at random."""
    env = gym.make("MountainCar-v0", max_episode_steps=max_episode_steps)
    return _Gusts(env)


class _Gusts(gym.Wrapper):
    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        return self.env.reset(seed=seed, options={"low": -0.5, "high": -0.5})

    def step(self, action: int) -> tuple:
        gust = self.np_random.random() < 0.2
        return self.env.step(self.np_random.integers(3) if gust else action)


TASKS: dict[str, tuple[Callable[..., gym.Env], int]] = {
    "FrozenLake-v1": (partial(gym.make, "FrozenLake-v1"), 100_000),
    "MountainCar-v0 with gusts": (gusty_car, 120_000),
}


def compare(make: Callable[..., gym.Env], steps: int, seed: int) -> tuple[np.ndarray, ...]:
    """The atoms and probabilities predicted at the first state, and discounted returns from it."""
    agent = AdaptiveFCDRL("TablePolicy", make(), seed=seed).learn(steps)
    start, _ = make().reset(seed=0)
    atoms, probabilities = agent.return_distribution(start)
    with Task(partial(make, max_episode_steps=LONG)) as task:
        episodes = task.play(agent.policy, range(N_EPISODES), record=True)
    rewards = (episodes.rewards[episodes.owners == episode] for episode in range(N_EPISODES))
    returns = np.array([own @ agent.gamma ** np.arange(len(own)) for own in rewards])
    return atoms, probabilities[agent.q_values(start).argmax()], returns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True)
    path = parser.parse_args().out
    print(
        "| Task | Seed | Predicted | Monte Carlo | W1 | W1 of the mean alone |\n" + "|---" * 6 + "|"
    )
    with panels(1, len(TASKS), size=(3.8, 2.6)) as (figure, axes):
        for panel, (name, (make, steps)) in zip(axes, TASKS.items(), strict=True):
            for seed in SEEDS:
                atoms, probabilities, returns = compare(make, steps, seed)
                mean = probabilities @ atoms
                spread = np.sqrt(probabilities @ (atoms - mean) ** 2)
                print(
                    f"| {name} | {seed} | {mean:.3g} ± {spread:.2g} "
                    f"| {returns.mean():.3g} ± {returns.std():.2g} "
                    f"| {wasserstein_distance(atoms, returns, probabilities):.2g} "
                    f"| {np.abs(returns - mean).mean():.2g} |",
                    flush=True,
                )
                if seed == SEEDS[0]:
                    panel.step(atoms, probabilities.cumsum(), where="post", label="predicted")
                    panel.ecdf(returns, label="Monte Carlo")
            panel.set(title=name, xlabel="discounted return", ylabel="cumulative probability")
            panel.legend()
        save(figure, path)


if __name__ == "__main__":
    main()
