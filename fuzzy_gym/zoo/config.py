"""Reading a hyperparameter file as people type it, and checking it before anything is written."""

import difflib
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import rl_zoo3
from rl_zoo3.exp_manager import ExperimentManager

from fuzzy_gym.runtime.errors import FuzzyGymError
from fuzzy_gym.yaml_files import read_yaml
from fuzzy_gym.zoo.registry import LEARNERS

# The keys that the zoo uses itself. It hands every other one to the algorithm.
ZOO_KEYS = (
    "callback",
    "env_kwargs",
    "env_wrapper",
    "frame_stack",
    "monitor_kwargs",
    "n_envs",
    "n_timesteps",
    "normalize",
    "policy",
    "vec_env_wrapper",
)
NOISE_KEYS = ("noise_type", "noise_std")
COUNT_KEYS = ("n_timesteps", "n_envs", "frame_stack")


def default_config(algo: str) -> Path:
    package = Path(__file__).parents[1] if algo in LEARNERS else Path(rl_zoo3.__file__).parent
    return package / "hyperparams" / f"{algo}.yml"


def hyperparameters(
    algo: str, env_id: str, path: Path, changes: Mapping[str, Any]
) -> dict[str, Any]:
    """The file's entry for one environment, with `changes` made, checked."""
    entry = {**_read_entry(path, env_id), **changes}
    if algo in LEARNERS:
        entry.setdefault("policy", LEARNERS[algo].policy_name)
        if entry.pop("normalize", False):
            # The zoo keeps only the final statistics, which would not suit earlier checkpoints.
            print(f"Leaving out normalize: {algo} scales features and returns itself")
    _check_entry(algo, entry)
    counts = {key: int(entry[key]) for key in COUNT_KEYS if key in entry}
    return entry | counts


@contextmanager
def offered(entry: dict[str, Any], env_id: str, path: Path) -> Iterator[str]:
    """A name for the zoo's `-conf`, which takes a module as well as a file."""
    module = ModuleType(f"{path.resolve()} (checked)")
    vars(module)["hyperparams"] = {env_id: dict(entry)}
    sys.modules[module.__name__] = module
    try:
        yield module.__name__
    finally:
        del sys.modules[module.__name__]


def _read_entry(path: Path, env_id: str) -> dict[str, Any]:
    """The entry that the zoo would choose."""
    entries = read_yaml(path).data
    fallback = "atari" if ExperimentManager.is_atari(env_id) else "default"
    name = env_id if env_id in entries else fallback
    if name != env_id:
        for other in entries:
            if str(other).casefold() == env_id.casefold():
                raise FuzzyGymError(f"{path} has an entry {other!r}; write it as {env_id!r}")
    if name not in entries:
        raise FuzzyGymError(
            f"{path} has no entry for {env_id} and no 'default'. "
            f"Its entries are {', '.join(map(str, entries))}."
        )
    if not isinstance(entries[name], dict):
        raise FuzzyGymError(f"in {path}, indent the 'key: value' lines under {name}")
    return {
        key: _number(value) if isinstance(value, str) else value
        for key, value in entries[name].items()
    }


def _check_entry(algo: str, entry: Mapping[str, Any]) -> None:
    """Refuse what the zoo would stumble over later, or with `-i` ignore."""
    settings = LEARNERS[algo].settings_class if algo in LEARNERS else None
    if settings:
        known = [*ZOO_KEYS, "stats_window_size", *settings.names()]
    else:
        known = [*ZOO_KEYS, *NOISE_KEYS, *inspect.signature(rl_zoo3.ALGOS[algo]).parameters]
    for key in entry:
        if key not in known:
            close = difflib.get_close_matches(str(key), known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It has {', '.join(known)}."
            raise FuzzyGymError(f"{algo} has no hyperparameter {key!r}. {hint}")
    for key in ("n_timesteps", "policy"):
        if key not in entry:
            raise FuzzyGymError(f"the hyperparameters need the key {key!r}")
    for key in COUNT_KEYS:
        value = entry.get(key, 1)
        if type(value) not in (int, float) or not float(value).is_integer() or value < 1:
            raise FuzzyGymError(f"{key} must be a whole number from 1 up, not {value!r}")
    if not isinstance(entry.get("env_kwargs", {}), dict):
        raise FuzzyGymError("env_kwargs must be indented 'key: value' lines")
    if settings:
        LEARNERS[algo].require_policy_name(entry["policy"])
        settings(**{key: entry[key] for key in settings.names() if key in entry})


def _number(text: str) -> Any:
    """The number that the text spells, an int if it is whole. Other text stays as it is."""
    with suppress(ValueError):
        value = float(text)
        return int(value) if value.is_integer() else value
    return text
