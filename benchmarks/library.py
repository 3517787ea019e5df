"""Fuzzy c-means against scikit-fuzzy, and the membership layer against a dense one."""

import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from benchmarks import Benchmark, Places, Result
from fuzzy_gym.compression.teachers import load_teacher
from fuzzy_gym.fuzzy.cmeans import FuzzyCMeans
from fuzzy_gym.fuzzy.extractor import MembershipExtractor
from fuzzy_gym.fuzzy.fitting import default_fuzzifier
from fuzzy_gym.simulation.task import Task

POINTS, FEATURES, CLUSTERS, ITERATIONS = 100_000, 8, 50, 50


def measure(fit: Callable[[int], int]) -> str:
    """CPU seconds and peak megabytes of `fit`, which returns the iterations that it made."""
    start = time.process_time()
    assert fit(ITERATIONS) == ITERATIONS
    seconds = time.process_time() - start
    tracemalloc.start()
    fit(2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{seconds:.1f} s, {peak / 1e6:.0f} MB"


def against_scikit_fuzzy(seed: int, _: Places) -> Result:
    from skfuzzy import cmeans

    samples = np.random.default_rng(seed).normal(size=(POINTS, FEATURES))
    m = default_fuzzifier(FEATURES)

    def fit_fuzzy_gym(iterations: int) -> int:
        model = FuzzyCMeans(CLUSTERS, fuzzifier=m, max_iter=iterations, tol=0, random_state=0)
        return model.fit(samples).n_iter_

    def fit_scikit_fuzzy(iterations: int) -> int:
        return cmeans(samples.T, CLUSTERS, m, error=0, maxiter=iterations, seed=0)[5]

    return {"FuzzyCMeans": measure(fit_fuzzy_gym), "scikit-fuzzy": measure(fit_scikit_fuzzy)}


STEPS, EPISODES = 50_000, 20
# CartPole's space is unbounded, so samples say where its states lie.
LIMITS = np.array([2.4, 2, 0.21, 2])
SAMPLES = np.random.default_rng(0).uniform(-LIMITS, LIMITS, (1000, 4))
MEMBERSHIPS: dict[str, Any] = {
    "features_extractor_class": MembershipExtractor,
    "features_extractor_kwargs": {"observations": SAMPLES},
    "net_arch": [32],
}
DENSE: dict[str, Any] = {"net_arch": [32, 32]}


def trained_return(policy_kwargs: dict[str, Any], seed: int) -> float:
    model = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", 16),
        learning_rate=lambda remaining: 0.01 * remaining,
        n_steps=32,
        batch_size=512,
        gamma=0.98,
        gae_lambda=0.8,
        policy_kwargs=policy_kwargs,
        seed=seed,
        device="cpu",
    ).learn(STEPS)
    teacher = load_teacher(model, "CartPole-v1")
    with Task(teacher.env, teacher) as task:
        return float(task.play(teacher, range(1000, 1000 + EPISODES)).returns.mean())


FIRST_LAYERS = {
    "32 memberships": lambda seed, _: {"Return": trained_return(MEMBERSHIPS, seed)},
    "32 dense units": lambda seed, _: {"Return": trained_return(DENSE, seed)},
}
BENCHMARKS = {
    "c-means": Benchmark({"100,000 points": against_scikit_fuzzy}, [0], timed=True),
    "membership-layer": Benchmark(FIRST_LAYERS, range(5)),
}
