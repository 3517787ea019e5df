"""One training run and its measurements. A worker needs the job and no shared folder."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from sb3_contrib.common.maskable import evaluation as masked_evaluation
from sb3_contrib.common.maskable.utils import is_masking_supported
from stable_baselines3.common import evaluation
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import sync_envs_normalization

from fuzzy_gym.agents.base import PolicyAgent
from fuzzy_gym.compression.teachers import load_teacher
from fuzzy_gym.runtime.errors import FuzzyGymError
from fuzzy_gym.simulation.seeds import Seeds
from fuzzy_gym.zoo import registry, scripts
from fuzzy_gym.zoo.manager import Manager

CURVE_POINTS = 40
EVALUATION_WIDTH = 20
REHEARSAL_STEPS = 2000

_rehearsed: set[str] = set()


@dataclass(frozen=True)
class Job:
    algo: str
    env: str
    seed: int
    episodes: int
    hyperparameters: dict[str, Any]
    gym_packages: tuple[str, ...]


def run_job(job: Job) -> dict[str, Any]:
    """The job's own fields, and its measurements."""
    registry.register()
    scripts.import_packages(job.gym_packages)
    scripts.registered_id(job.env)
    _rehearse(job)
    return asdict(job) | _measure(job)


def _rehearse(job: Job) -> None:
    """Compile the kernels off the clock, once in each process."""
    if job.algo in registry.LEARNERS and job.algo not in _rehearsed:
        with _experiment(replace(job, seed=0)) as (_, model):
            model.learn(REHEARSAL_STEPS)
        _rehearsed.add(job.algo)


def _measure(job: Job) -> dict[str, Any]:
    with _experiment(job) as (manager, model):
        start = time.process_time()
        # Not the zoo's `learn`, which would pass off a run cut short by Ctrl-C as finished.
        model.learn(manager.n_timesteps, callback=manager.callbacks)
        seconds = time.process_time() - start
        return {
            "steps": model.num_timesteps,
            "cpu_seconds": seconds,
            "returns": _greedy_returns(manager, model, job.episodes),
            "bytes": _policy_bytes(model),
            "curve": _training_curve(manager.save_path),
        }


@contextmanager
def _experiment(job: Job) -> Iterator[tuple[Manager, Any]]:
    """The model that `fuzzy-gym train` would start from with this seed."""
    with tempfile.TemporaryDirectory() as folder:
        set_random_seed(job.seed)
        manager = Manager(
            argparse.Namespace(),
            job.algo,
            job.env,
            folder,
            eval_freq=-1,
            seed=job.seed,
            verbose=0,
            device="cpu",
            entry=job.hyperparameters,
        )
        model: Any = (manager.setup_experiment() or [None])[0]
        try:
            yield manager, model
        finally:
            model.env.close()


def _greedy_returns(manager: Manager, model: Any, episodes: int) -> list[float]:
    """Every algorithm and training seed meets the same episodes, which none has trained on."""
    manager.seed = int(Seeds("evaluation", 0).take(1)[0])
    env = manager.create_envs(min(episodes, EVALUATION_WIDTH), eval_env=True)
    try:
        if model.get_vec_normalize_env() is not None:
            sync_envs_normalization(model.get_env(), env)
        masked = isinstance(model, PolicyAgent) and is_masking_supported(env)
        evaluate: Any = (masked_evaluation if masked else evaluation).evaluate_policy
        returns, _ = evaluate(model, env, episodes, return_episode_rewards=True)
    finally:
        env.close()
    return [float(total) for total in returns]


def _policy_bytes(model: Any) -> int:
    """What acting needs: a table's constants, or an actor's weights as float32."""
    if isinstance(model, PolicyAgent):
        return model.policy.nbytes
    try:
        count = load_teacher(model).n_parameters
    except FuzzyGymError:  # recurrent or reading images: there is no actor to tell apart
        count = None
    return 4 * (count or sum(weights.numel() for weights in model.policy.parameters()))


def _training_curve(folder: str) -> list[float]:
    """Mean returns of the training episodes, exploration included, at even shares of the run."""
    episodes = load_results(folder)
    if episodes.empty:
        return []
    ends = episodes["l"].cumsum().to_numpy()
    slots = (ends - 1) * CURVE_POINTS // ends[-1]
    means = episodes["r"].groupby(slots).mean()
    return np.interp(np.arange(CURVE_POINTS), means.index, means).tolist()
