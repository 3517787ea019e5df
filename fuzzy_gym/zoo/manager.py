"""The zoo's `ExperimentManager`, given checked hyperparameters and made safe to stop and crowd."""

import copy
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from pprint import pprint
from typing import Any
from unittest.mock import patch

import gymnasium as gym
import optuna
from filelock import FileLock
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import get_latest_run_id
from sqlalchemy.exc import SQLAlchemyError
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from fuzzy_gym.agents.tidying import tidied
from fuzzy_gym.runtime.errors import FuzzyGymError
from fuzzy_gym.runtime.interrupts import deferred_interrupt
from fuzzy_gym.zoo.registry import LEARNERS

Entry = dict[str, Any]
# How the zoo, Stable-Baselines3 and Optuna refuse a setting.
_REFUSALS = (
    AssertionError,
    AttributeError,
    ImportError,
    LookupError,
    NameError,
    SQLAlchemyError,
    SyntaxError,
    TypeError,
    ValueError,
)


class Manager(ExperimentManager):
    """Takes the zoo's arguments, and an `entry` from `config.hyperparameters`.

    Without an entry the zoo reads its `config`, which is then Python.
    """

    def __init__(self, *args: Any, entry: Entry | None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._entry = entry
        self._is_making_envs = False
        if self.vec_env_class is SubprocVecEnv:
            self.vec_env_class = _StoppableWorkers

    def setup_experiment(self) -> tuple[BaseAlgorithm, Entry] | None:
        with self._refusals_as_errors(*_REFUSALS):
            if self.storage and not self.storage.endswith(".log"):
                with self._lock():  # two at once race to create its tables
                    optuna.storages.RDBStorage(self.storage)
            return super().setup_experiment()

    def read_hyperparameters(self) -> tuple[Entry, Entry]:
        if self._entry is None:
            return super().read_hyperparameters()
        entry = copy.deepcopy(self._entry)
        if self.storage and self.study_name and self.trial_id is not None:
            trial = self.load_trial(self.storage, self.study_name, self.trial_id)
            entry |= {key: trial[key] for key in trial.keys() - set(self.custom_hyperparams or ())}
        if env_kwargs := entry.get("env_kwargs"):
            # The zoo gives a file's env_kwargs neither to its evaluations nor to its videos.
            self.args.env_kwargs = self.env_kwargs = env_kwargs
            self.eval_env_kwargs = getattr(self.args, "eval_env_kwargs", None) or env_kwargs
        saved = OrderedDict(sorted(entry.items()))
        print(f"Hyperparameters from {self.config} (any that are being tuned are replaced):")
        pprint(dict(saved))
        return entry, saved

    def create_log_folder(self) -> None:
        """The zoo numbered the run when it was made, and another may have started since."""
        with self._lock():
            if Path(self.save_path).exists():
                number = get_latest_run_id(self.log_path, self.env_name) + 1
                self.save_path = str(Path(self.log_path, f"{self.env_name}_{number}"))
                self.params_path = str(Path(self.save_path, self.env_name))
            super().create_log_folder()

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        own = self.env_wrapper

        def wrap(env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
            return tidied(own(env) if own else env)

        self._is_making_envs = True
        self.env_wrapper = wrap if self.algo in LEARNERS else own
        env = super().create_envs(n_envs, eval_env, no_log)
        self.env_wrapper, self._is_making_envs = own, False
        return env

    def learn(self, model: BaseAlgorithm) -> None:
        # Within `torch.save` an interrupt becomes another error, after which the zoo saves nothing.
        with patch.object(type(model), "save", deferred_interrupt()(type(model).save)):
            super().learn(model)

    def save_trained_model(self, model: BaseAlgorithm) -> None:
        with deferred_interrupt():  # the zoo's own algorithms write their files in place
            super().save_trained_model(model)

    def hyperparameters_optimization(self) -> None:
        # Within a trial, the zoo takes a ValueError for a reason to prune it.
        with self._refusals_as_errors(SQLAlchemyError, ValueError):
            super().hyperparameters_optimization()

    def _lock(self) -> FileLock:
        Path(self.log_path).mkdir(parents=True, exist_ok=True)
        return FileLock(Path(self.log_path, ".lock"))

    @contextmanager
    def _refusals_as_errors(self, *kinds: type[Exception]) -> Iterator[None]:
        """One line for a bad setting. A fault in the user's environment keeps its traceback."""
        try:
            yield
        except kinds as error:
            if isinstance(error, FuzzyGymError) or self._is_making_envs or self.verbose > 1:
                raise
            cause = " ".join(str(error).split())
            raise FuzzyGymError(
                f"{type(error).__name__}: {cause} (`train --verbose 2` shows where)"
            ) from error


class _StoppableWorkers(SubprocVecEnv):
    """The zoo closes its environments before it saves, so closing must neither fail nor hang."""

    def close(self) -> None:
        if self.waiting:  # stopped within a step: some answers have been read, and will not recur
            for process in self.processes:
                process.terminate()
        with suppress(ConnectionError, EOFError):  # a signal to the whole group ends the workers
            super().close()
