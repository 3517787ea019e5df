"""Reading a hyperparameter file as people type it, and checking it before anything is written."""

import argparse
import difflib
import inspect
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import rl_zoo3
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import StoreDict
from stable_baselines3.common.vec_env import VecNormalize

from fuzzy_gym.runtime.errors import FuzzyGymError, require, unknown
from fuzzy_gym.terminal import say
from fuzzy_gym.yaml_files import YamlFile, coerce, is_plain, parse_scalar, python_value, read_yaml
from fuzzy_gym.zoo import lookup
from fuzzy_gym.zoo.registry import LEARNERS

COUNT_KEYS = ("n_timesteps", "n_envs", "frame_stack")
# Each names classes, with the number of arguments that the zoo gives them before the file's.
CLASS_KEYS = {"env_wrapper": 1, "vec_env_wrapper": 1, "callback": 0}
# The keys that the zoo uses itself. It hands every other one to the algorithm.
ZOO_KEYS = (*COUNT_KEYS, *CLASS_KEYS, "env_kwargs", "monitor_kwargs", "normalize", "policy")
NOISE_KEYS = ("noise_type", "noise_std")
_MAKE_KEYS = ("max_episode_steps", "disable_env_checker")


def default_config(algo: str) -> Path:
    package = Path(__file__).parents[1] if algo in LEARNERS else Path(rl_zoo3.__file__).parent
    return package / "hyperparams" / f"{algo}.yml"


def hyperparameters(
    algo: str, env_id: str, path: Path, changes: Mapping[str, Any]
) -> dict[str, Any]:
    """The file's entry for one environment, with `changes` made, as values that the zoo takes.

    Raises:
        FuzzyGymError: For what the zoo would misread, stumble over later, or with `-i` ignore.
    """
    file, known = read_yaml(path), _known_keys(algo)
    name = _entry_name(file, env_id)
    typed = file.get(name, kind=dict, default={})
    for key in file.data.keys() - typed.keys():
        if key in known:
            raise file.error(key, problem=f"indent {key} under the entry that it belongs to")

    @contextmanager
    def line_number_added(*keys: Hashable) -> Iterator[None]:
        """Add the line of the first of these keys that an error mentions."""
        try:
            yield
        except FuzzyGymError as error:
            key = next((key for key in keys if str(key) in str(error)), None)
            if key is None or key in changes or key not in typed:
                raise
            raise file.error(name, key, problem=str(error)) from error

    entry: dict[str, Any] = {"policy": LEARNERS[algo].policy_name} if algo in LEARNERS else {}
    for key, value in {**typed, **changes}.items():
        with line_number_added(key):
            if key not in known:
                raise unknown(f"{algo} hyperparameter", key, known)
            try:
                entry[key] = _value(algo, env_id, key, value)
            except FuzzyGymError as error:
                raise FuzzyGymError(f"{key}: {error}") from error
    for key in ("n_timesteps", "policy"):
        if key not in entry:
            raise file.error(name, problem=f"{name} needs the key {key!r}")
    if algo in LEARNERS:
        if entry.pop("normalize", False):
            # The zoo keeps only the final statistics, which would not suit earlier checkpoints.
            print(f"Leaving out normalize: {algo} scales features and returns itself")
        settings = LEARNERS[algo].settings_class
        with line_number_added(*entry):
            LEARNERS[algo].require_policy_name(entry["policy"])
            settings(**{key: entry[key] for key in settings.names() if key in entry})
    return entry


def env_arguments(env_id: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Options of an environment, checked against its constructor."""
    if not given:
        return {}
    of_creator = {key: value for key, value in given.items() if key not in _MAKE_KEYS}
    of_make = {key: _unquoted(given[key]) for key in _MAKE_KEYS if key in given}
    return _arguments(lookup.env_creator(env_id), of_creator, 0) | of_make


def parse_changes(pairs: Sequence[str] | None) -> dict[str, Any]:
    """The KEY:VALUE words of `-params`. As in the zoo, each value is evaluated as Python."""
    parsed: dict[str, Any] = {}
    for pair in pairs or ():
        found = argparse.Namespace()
        try:
            StoreDict([], "pair")(None, found, [pair])
        except (AttributeError, NameError, SyntaxError) as error:
            raise FuzzyGymError(
                f"cannot read {pair!r}: write KEY:VALUE, with the value in Python. "
                """Text needs quotes of its own, as in partition:"'quantile'" """.strip()
            ) from error
        parsed |= found.pair
    return parsed


def _known_keys(algo: str) -> list[str]:
    if algo in LEARNERS:
        return [*ZOO_KEYS, "stats_window_size", *LEARNERS[algo].settings_class.names()]
    return [*ZOO_KEYS, *NOISE_KEYS, *inspect.signature(rl_zoo3.ALGOS[algo]).parameters]


def _entry_name(file: YamlFile, env_id: str) -> Any:
    """The entry that the zoo would choose, unless the file plainly meant another."""
    by_id = {str(name).rpartition(":")[2]: name for name in file.data}
    if env_id in by_id:
        return env_id if env_id in file.data else by_id[env_id]
    spellings = _letters(env_id), _letters(re.sub(r"-v\d+$", "", env_id))
    for spelt, name in by_id.items():
        if _letters(spelt) in spellings and spelt not in gym.registry:
            raise file.error(name, problem=f"there is an entry {name!r}; write it as {env_id!r}")
    fallback = "atari" if ExperimentManager.is_atari(env_id) else "default"
    require(
        fallback in file.data,
        f"{file.path} has no entry for {env_id} and no {fallback!r}. "
        f"Its entries are {', '.join(map(str, file.data))}.",
    )
    for close in difflib.get_close_matches(env_id, by_id, n=1, cutoff=0.8):
        problem = f"{close} is not {env_id}, so {fallback} is used"
        say(str(file.error(by_id[close], problem=problem)))
    return fallback


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _value(algo: str, env_id: str, key: str, value: Any) -> Any:
    if key in COUNT_KEYS:
        count = coerce(value, int)
        require(count >= 1, f"must be a whole number from 1 up, not {value!r}")
        return count
    if key == "env_kwargs":
        return env_arguments(env_id, coerce({} if value is None else value, dict))
    if key in CLASS_KEYS:
        if isinstance(value, list):
            return [_class_entry(item, CLASS_KEYS[key]) for item in value]
        return value and _class_entry(value, CLASS_KEYS[key])
    if key == "normalize":
        return _normalize(value)
    parameter = inspect.signature(rl_zoo3.ALGOS[algo]).parameters.get(key)
    return _as_declared(_unquoted(value), parameter)


def _normalize(value: Any) -> Any:
    """The zoo takes any text for true, and its `enjoy` cannot evaluate `np.inf`."""
    read = python_value(value) if isinstance(value, str) else value
    if isinstance(read, dict):
        is_code = isinstance(value, str) and not is_plain(read)
        return value if is_code else _arguments(VecNormalize, read, 1) or True
    return read is not None and coerce(value, bool)


def _class_entry(entry: Any, n_given: int) -> Any:
    """A dotted name, or {name: arguments}."""
    match list(entry.items()) if isinstance(entry, dict) else entry:
        case str(name):
            lookup.named_object(name)
            return name
        case [(str(name), dict() | None as arguments)]:
            return {name: _arguments(lookup.named_object(name), arguments or {}, n_given)}
        case list():
            raise FuzzyGymError(f"indent the arguments under the name in {entry!r:.80}")
    return entry


def _arguments(function: Callable[..., Any], given: dict[str, Any], n_given: int) -> dict[str, Any]:
    signature, read = inspect.signature(function), {}
    try:
        signature.bind_partial(*[None] * n_given, **given)
    except TypeError as error:
        raise FuzzyGymError(f"{getattr(function, '__name__', 'it')}: {error}") from None
    for name, value in given.items():
        try:
            read[name] = _as_declared(value, signature.parameters.get(name))
        except FuzzyGymError as error:
            raise FuzzyGymError(f"{name} {error}") from None
    return read


def _as_declared(value: Any, parameter: inspect.Parameter | None) -> Any:
    """Convert text if the parameter takes a boolean or a number. Python takes "false" for true."""
    if not isinstance(value, str) or parameter is None or "str" in str(parameter.annotation):
        return value
    kinds = {type(parameter.default).__name__, *re.findall(r"\w+", str(parameter.annotation))}
    if kinds & {"int", "float"}:
        return parse_scalar(value)
    return coerce(value, bool) if "bool" in kinds else value


def _unquoted(value: Any) -> Any:
    """Convert text that spells a number or a boolean, which no hyperparameter means as text."""
    if isinstance(value, dict):
        return {key: _unquoted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_unquoted(item) for item in value]
    return parse_scalar(value) if isinstance(value, str) else value
