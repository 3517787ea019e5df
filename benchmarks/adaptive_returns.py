"""Greedy returns of AdaptiveFCDRL over training seeds that no setting was chosen on.

    python benchmarks/adaptive_returns.py SUITE... --out results

Results that are already in the output folder are kept.
"""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TransformObservation, TransformReward

from fuzzy_gym.agents import AdaptiveFCDRL
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.tasks.task import Task
from fuzzy_gym.zoo.config import default_config, hyperparameters

FIRST_SEED = 2000
STEPS = {
    "CartPole-v1": 50_000,
    "MountainCar-v0": 120_000,
    "Acrobot-v1": 100_000,
    "LunarLander-v3": 100_000,
    "Pendulum-v1": 20_000,
    "MountainCarContinuous-v0": 50_000,
    "FuzzySurface-v0": 200_000,
}
ABLATIONS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "one neighbour": {"n_neighbors": 1},
    "no slopes": {"slope_gain": 0},
    "no refits": {"refit_until": 0},
    "one-step targets": {"trace_decay": 0},
    "one update a step": {"updates_per_step": 1},
    "uniform replay": {"recency": 1},
    "whole traces": {"off_policy_trace": 1},
    "no sharing": {"sharing": 0},
    "no held actions": {"longest_hold": 1},
}


@dataclass
class Case:
    name: str
    make: Callable[[], gym.Env]
    steps: int
    settings: dict[str, Any] = field(default_factory=dict)
    n_seeds: int = 3
    n_episodes: int = 100
    exact: bool = False  # score by dynamic programming on the environment's own model


def plain(task: str, steps: int, note: str = "", **options: Any) -> Case:
    return Case(f"{task} {note}".strip(), partial(gym.make, task), steps, **options)


def altered(task: str, change: Callable[[np.ndarray], np.ndarray], reward: float = 1) -> gym.Env:
    env = gym.make(task)
    space = gym.spaces.Box(-np.inf, np.inf, change(env.observation_space.sample()).shape)
    env = TransformObservation(env, lambda x: change(x).astype(np.float32), space)
    return TransformReward(env, lambda r: reward * r)


def with_noise(task: str, n_features: int, persistence: float) -> gym.Env:
    rng, noise = np.random.default_rng(0), np.zeros(n_features)

    def added(x: np.ndarray) -> np.ndarray:
        noise[:] = persistence * noise + np.sqrt(1 - persistence**2) * rng.normal(size=n_features)
        return np.concatenate([x, noise])

    return altered(task, added)


def tuned() -> list[Case]:
    cases = []
    for task in STEPS:
        settings = hyperparameters("afcdrl", task, default_config("afcdrl"), {})
        steps, _ = settings.pop("n_timesteps"), settings.pop("policy")
        if settings or steps != STEPS[task]:
            cases.append(plain(task, steps, settings=settings, n_seeds=5))
    return cases


def unseen() -> list[Case]:
    def messy(x: np.ndarray) -> np.ndarray:
        return np.array([1e6 * x[0], 1e-6 * x[1], 500 + x[2], x[3], 7, x[0], x[0], x[0] + x[1]])

    slippery_chain = partial(gym.make, "ChainWalk-v0", slip=0.1)
    return [
        plain("FrozenLake-v1", 100_000, exact=True),
        plain("FrozenLake8x8-v1", 200_000, exact=True),
        plain("Taxi-v4", 100_000, exact=True),
        plain("CliffWalking-v1", 20_000, exact=True),
        plain("CliffWalkingSlippery-v1", 100_000, exact=True),
        Case("ChainWalk-v0 slip 0.1", slippery_chain, 20_000, exact=True),
        plain("Blackjack-v1", 100_000, exact=True),
        plain("InvertedPendulum-v5", 50_000, n_episodes=10),
        plain("InvertedDoublePendulum-v5", 50_000, n_episodes=10),
        Case("CartPole-v1 messy", partial(altered, "CartPole-v1", messy, 1e-4), 50_000, {}, 3, 20),
    ]


SUITES: dict[str, Callable[[], list[Case]]] = {
    "defaults": lambda: [plain(task, steps, n_seeds=5) for task, steps in STEPS.items()],
    "tuned": tuned,
    "unseen": unseen,
    "ablation": lambda: (
        [
            plain(task, steps, name, settings=settings, n_episodes=30)
            for task, steps in (("Pendulum-v1", 10_000), ("MountainCar-v0", 40_000))
            for name, settings in ABLATIONS.items()
        ]
        + [
            plain("LunarLander-v3", 100_000, name, settings=ABLATIONS[name], n_episodes=30)
            for name in (
                "defaults",
                "no slopes",
                "one-step targets",
                "no sharing",
                "uniform replay",
            )
        ]
    ),
    "dimension": lambda: [
        Case(
            f"{3 + n} features, persistence {persistence}",
            partial(with_noise, "Pendulum-v1", n, persistence),
            20_000,
            n_seeds=5,
            n_episodes=30,
        )
        for n, persistence in [(0, 0), *product((5, 13, 29), (0, 0.99))]
    ],
}


def tabular_model(env: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Chances (S, A, S) of going on to each state, mean rewards (S, A) and first states (S,)."""
    if hasattr(env, "transitions"):
        return env.transitions, env.rewards, env.initial_distribution
    shape = env.observation_space.n, env.action_space.n
    moves, rewards = np.zeros((*shape, shape[0])), np.zeros(shape)
    for state, action in np.ndindex(shape):
        for chance, after, reward, terminated in env.P[state][action]:
            moves[state, action, after] += chance * (not terminated)
            rewards[state, action] += chance * reward
    return moves, rewards, env.initial_state_distrib


def exact_returns(env: gym.Env, policy: Policy, gamma: float) -> tuple[float, float]:
    """The expected return of the policy, and of the one that is optimal under the discount."""
    if env.spec.id == "Blackjack-v1":
        return blackjack(policy), blackjack(None)
    moves, rewards, start = tabular_model(env.unwrapped)
    states, q = np.arange(len(start)), np.zeros_like(rewards)
    for _ in range(2000):
        q, before = rewards + gamma * (moves @ q.max(axis=1)), q
        if np.allclose(q, before, rtol=1e-10, atol=0):
            break

    def expected(actions: np.ndarray) -> float:
        values, own_moves = np.zeros(len(start)), moves[states, actions]
        for _ in range(env.spec.max_episode_steps or 1000):
            values = rewards[states, actions] + own_moves @ values
        return float(start @ values)

    return expected(policy.predict(states)[0]), expected(q.argmax(axis=1))


def blackjack(policy: Policy | None) -> float:
    """The expected return of a policy, or of the best, under Blackjack-v1's rules."""
    cards = [min(card, 10) for card in range(1, 14)]

    def points(hard: int, ace: bool) -> int:
        return hard + 10 * (ace and hard <= 11)

    @cache
    def stick(mine: int, natural: bool, hard: int, ace: bool, n_cards: int) -> float:
        dealer = points(hard, ace)
        if dealer < 17:
            hands = ((hard + card, ace or card == 1, n_cards + 1) for card in cards)
            return float(np.mean([stick(mine, natural, *hand) for hand in hands]))
        if dealer > 21 or (natural and (dealer, n_cards) != (21, 2)):
            return 1.0
        return float(np.sign(mine - dealer))

    @cache
    def play(hard: int, ace: bool, shown: int, first: bool) -> float:
        if hard > 21:
            return -1.0
        mine = points(hard, ace)
        values = (
            stick(mine, first and mine == 21, shown, shown == 1, 1),
            np.mean([play(hard + card, ace or card == 1, shown, False) for card in cards]),
        )
        if policy is None:
            return max(values)
        return values[int(policy.predict((mine, shown, int(mine != hard)))[0])]

    deals = ((a + b, 1 in (a, b), shown) for a in cards for b in cards for shown in cards)
    return float(np.mean([play(*deal, True) for deal in deals]))


def measure(case: Case, seed: int) -> dict[str, float]:
    agent = AdaptiveFCDRL("TablePolicy", case.make(), seed=seed, **case.settings)
    started = time.process_time()
    policy = agent.learn(case.steps).to_policy()
    result = {"seconds": time.process_time() - started, "bytes": policy.nbytes}
    if case.exact:
        found, best = exact_returns(case.make(), policy, agent.gamma)
        return result | {"return": found, "best": best}
    with Task(case.make, masked=False) as task:
        episodes = task.play(policy, 1000 * seed + np.arange(case.n_episodes))
    return result | {"return": float(episodes.returns.mean())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    for suite in arguments.suites:
        (folder := arguments.out / suite).mkdir(parents=True, exist_ok=True)
        print(f"\n| {suite} | Steps | Return | Each seed | Optimum | Bytes |\n{'|---' * 6}|")
        for case in SUITES[suite]():
            runs = []
            for seed in range(FIRST_SEED, FIRST_SEED + case.n_seeds):
                if not (path := folder / f"{case.name}-{seed}.json").exists():
                    path.write_text(json.dumps(measure(case, seed)))
                runs.append(json.loads(path.read_text()))
            returns = np.array([run["return"] for run in runs])
            best = f"{runs[0]['best']:.4g}" if case.exact else ""
            print(
                f"| {case.name} | {case.steps:,} "
                f"| {returns.mean():.4g} ± {returns.std(ddof=1):.2g} "
                f"| {', '.join(f'{one:.4g}' for one in returns)} "
                f"| {best} | {runs[0]['bytes']:,} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
