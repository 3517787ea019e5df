"""An environment's arguments: in a file with their types, and in a report without their text."""

from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from fuzzy_gym.simulation.secrets import Withheld, is_plain_dict, without_secrets

# Stands for text or a secret in whatever is passed around.
PLACEHOLDER = "<text>"
_MOST_SHOWN = 60

# JSON lacks these types, so each is saved as {tag: contents}.
_DECODERS: dict[str, Callable[[Any], Any]] = {
    "$tuple": tuple,
    "$set": set,
    "$frozenset": frozenset,
    "$dict": dict,
    "$scalar": lambda array: array[()],
    "$path": Path,
    "$bytes": bytes.fromhex,
    "$range": lambda ends: range(*ends),
    "$dtype": np.dtype,
    "$scalar_type": lambda name: np.dtype(name).type,
    "$withheld": Withheld,
}


def encode(value: Any) -> Any:
    """As a tree for `write_archive`, without passwords and keys.

    Raises:
        TypeError: If `decode` could not give the same value and type back.
    """
    return _encode(without_secrets(value))


def _encode(value: Any) -> Any:
    kind = type(value)
    if value is Withheld.SECRET:
        return {"$withheld": Withheld.SECRET.value}
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in (list, tuple, set, frozenset):
        items = [_encode(item) for item in value]
        return items if kind is list else {f"${kind.__name__}": items}
    if is_plain_dict(value):
        items = [[_encode(key), _encode(item)] for key, item in value.items()]
        plain = all(isinstance(key, str) and not key.startswith("$") for key, _ in items)
        return dict(items) if plain else {"$dict": items}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return value if isinstance(value, np.ndarray) else {"$scalar": np.asarray(value)}
    if isinstance(value, np.dtype) and value.kind in "biuf":
        return {"$dtype": value.name}
    if kind is type and issubclass(value, np.number | np.bool):
        return {"$scalar_type": np.dtype(value).name}
    if isinstance(value, Path):
        return {"$path": str(value)}
    if kind is bytes:
        return {"$bytes": value.hex()}
    if kind is range:
        return {"$range": [value.start, value.stop, value.step]}
    raise TypeError(f"a file cannot hold a {kind.__name__}")


def decode(tree: Any) -> Any:
    if isinstance(tree, list):
        return [decode(item) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if len(tree) == 1 and (tag := next(iter(tree))) in _DECODERS:
        return _DECODERS[tag](decode(tree[tag]))
    return {key: decode(item) for key, item in tree.items()}


def is_withheld(value: Any) -> bool:
    """Whether a secret is missing anywhere inside it."""
    if isinstance(value, dict | list | tuple | set | frozenset):
        return any(map(is_withheld, value.items() if isinstance(value, dict) else value))
    return value is Withheld.SECRET


def shown(value: Any, name: str = "") -> str:
    """A short `repr` of the value called `name`, without secrets or text, which may hide one."""
    text = _shown(without_secrets(value, name))
    return text if len(text) <= _MOST_SHOWN else text[: _MOST_SHOWN - 3] + "..."


def listed(kwargs: dict[str, Any]) -> str:
    return ", ".join(f"{name}={shown(value, name)}" for name, value in kwargs.items())


def _shown(value: Any) -> str:
    if isinstance(value, str | bytes | PurePath | Withheld):
        return PLACEHOLDER
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return _shown(value.tolist())
    if is_plain_dict(value):
        keys = (repr(key) if isinstance(key, str) else _shown(key) for key in value)
        return "{" + ", ".join(map("{}: {}".format, keys, map(_shown, value.values()))) + "}"
    if type(value) in (list, tuple):
        items = ", ".join(map(_shown, value[:_MOST_SHOWN]))
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    if value is None or isinstance(value, int | float):
        return repr(value)
    return f"<{type(value).__name__}>"
