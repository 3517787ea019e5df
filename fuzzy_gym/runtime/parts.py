"""Serialisation: the parts of a policy are frozen dataclasses that convert to and from trees."""

import hashlib
import json
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np

from fuzzy_gym.runtime.errors import FuzzyGymError, require


@dataclass(frozen=True, eq=False)
class Part:
    """A serialisable dataclass that validates itself when it is built.

    A subclass's name and field names are written to saved files, so they must never change.
    """

    _kinds: ClassVar[dict[str, type["Part"]]] = {}

    def __init_subclass__(cls) -> None:
        Part._kinds[cls.__name__] = cls

    def __getstate__(self) -> dict[str, Any]:
        """Leave cached properties out when pickling for worker processes."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def to_tree(self) -> dict[str, Any]:
        values = {field.name: _to_tree(getattr(self, field.name)) for field in fields(self)}
        return {"part": type(self).__name__, **values}

    @classmethod
    def from_tree(cls, tree: Any) -> Self:
        try:
            part = _from_tree(tree)
        except FuzzyGymError:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise FuzzyGymError(f"malformed {cls.__name__}: {error}") from error
        require(isinstance(part, cls), f"expected a {cls.__name__}, found {type(part).__name__}")
        return part


def digest(tree: Any) -> str:
    """The SHA-256 of a part's tree, which is the same before and after it is saved.

    Fields that are None or empty do not count, so a new one with such a default changes no digest.
    """

    def canonical(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            data = value.astype(value.dtype.newbyteorder("<")).tobytes()
            return [value.dtype.name, value.shape, hashlib.sha256(data).hexdigest()]
        if isinstance(value, dict):
            fields = {name: canonical(item) for name, item in value.items()}
            return {name: item for name, item in fields.items() if item not in (None, [])}
        if isinstance(value, list | tuple):
            return [canonical(item) for item in value]
        return value.item() if isinstance(value, np.generic) else value

    return hashlib.sha256(json.dumps(canonical(tree), sort_keys=True).encode()).hexdigest()


def _to_tree(value: Any) -> Any:
    if isinstance(value, Part):
        return value.to_tree()
    if isinstance(value, tuple):
        return [_to_tree(item) for item in value]
    return value


def _from_tree(value: Any) -> Any:
    if isinstance(value, dict):
        values = {name: _from_tree(item) for name, item in value.items() if name != "part"}
        require(value["part"] in Part._kinds, f"unknown part {value['part']!r}")
        return Part._kinds[value["part"]](**values)
    if isinstance(value, list):
        return tuple(_from_tree(item) for item in value)
    return value


def require_sizes(name: str, *sizes: object, least: int = 1) -> None:
    require(
        all(type(size) is int and size >= least for size in sizes),
        f"{name} must be whole numbers of at least {least}, not {sizes}",
    )
