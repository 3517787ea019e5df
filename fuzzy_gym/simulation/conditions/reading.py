"""Conditions from a YAML file or a mapping."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from fuzzy_gym.runtime.errors import FuzzyGymError, require, unknown
from fuzzy_gym.simulation.conditions.condition import AS_TRAINED, Condition
from fuzzy_gym.simulation.conditions.settings import KINDS, Setting
from fuzzy_gym.yaml_files import read_yaml

ConditionsLike = Mapping[str, Mapping[str, Any]] | str | os.PathLike[str]

MAX_CONDITIONS = 64


def read_conditions(source: ConditionsLike | None) -> list[Condition]:
    """Checks all that can be checked without the environment."""
    if source is None:
        return []
    error: Callable[..., FuzzyGymError] = _plain_error
    if isinstance(source, str | os.PathLike):
        file = read_yaml(source)
        source, error = file.data, file.error
    require(isinstance(source, Mapping), f"conditions are a mapping or a file, not {source!r:.60}")
    require(
        len(source) <= MAX_CONDITIONS,
        f"{len(source):,} conditions are past the limit of {MAX_CONDITIONS}",
    )
    return [_condition(name, given, error) for name, given in source.items()]


def _condition(name: Any, given: Any, error: Callable[..., FuzzyGymError]) -> Condition:
    keys: tuple[Any, ...] = (name,)
    settings: list[Setting] = []
    try:
        require(str(name) != AS_TRAINED.name, "the environment as trained is always included")
        example = (
            f"{{{name}: ...}} under a name" if name in KINDS else "settings such as noise: 0.05"
        )
        require(isinstance(given, Mapping) and given, f"a condition needs {example}")
        for key, written in given.items():
            keys = (name, key)
            if key not in KINDS:
                raise unknown("setting", key, KINDS)
            for target, value in KINDS[key].entries(written):
                keys = (name, key) if target is None else (name, key, target)
                settings.append(KINDS[key].of(target, value))
        require(settings, "it changes nothing")
    except FuzzyGymError as cause:
        where = "".join(f", {key}" for key in keys[1:])
        raise error(*keys, problem=f"condition {str(name)!r}{where}: {cause}") from None
    order = list(KINDS)
    settings.sort(key=lambda setting: order.index(setting.key))
    return Condition(str(name), tuple(settings), given)


def _plain_error(*_: Any, problem: str) -> FuzzyGymError:
    return FuzzyGymError(problem)
