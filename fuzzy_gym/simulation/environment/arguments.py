"""How an environment's arguments are saved in files and described in reports.

A file keeps their types, and a report leaves out their text. Neither gets a password or a key:
`without_secrets` is the only rule for which arguments those are.
"""

import re
from collections.abc import Callable
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

import numpy as np

# Stands for text or a secret in reports and commands.
PLACEHOLDER = "<text>"
_MAX_CHARACTERS = 60

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# Matched against a name's words, in lower case and joined by underscores. A short word counts
# only as the name's noun: `door_pin` and `pin_code` are secrets, and `pin_radius` is a length.
_SECRET_NAME = re.compile(
    r"""
    pass_?(wd|wor[dt]|phrase|code|key) | pwd | secret(?!ion|ory|e) | credential
    | (api|access|auth|private|licen[cs]e|client|ssh|encryption|signing|session|master|account)
      _?(key|token|code)s?(_|$)
    | ( ^key | token | (^|_)(pin|pincode|pw|psk|otp|jwt|bearer|cookies?|creds|auth(ori[sz]ation)?)
      | (^|_)(?<!low_)(?<!high_)(?<!band_)(?<!all_)pass
      ) (_(code|number|num|no|value|hash|hex|str|string|bytes))?$
    """,
    re.VERBOSE,
)
_LOGIN_IN_ADDRESS = re.compile(r"://[^/\s]+@")
# As in a query, a connection string or JSON.
_NAME_IN_TEXT = re.compile(r"""(?<![\w-])([\w-]+)(?:\s*=|["']\s*:)""")


class Withheld(Enum):
    """Stands for a secret that was left out."""

    SECRET = "secret"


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


def is_secret_name(name: object) -> bool:
    """Whether an argument, attribute or key of this name holds a secret."""
    text = name.decode("latin-1") if isinstance(name, bytes) else str(name)
    spellings = ("_".join(_WORD.findall(part)).lower() for part in {text, text.split(".")[-1]})
    return any(map(_SECRET_NAME.search, spellings))


def without_secrets(value: Any, name: object = "") -> Any:
    """The value, which is called `name`, with `Withheld.SECRET` for each secret in it.

    Whatever has a secret's name is withheld whole, unless it is None, a flag or empty text. Only
    plain containers are looked into, so the contents of any other must not be saved or shown.
    """
    is_text = isinstance(value, str | bytes)
    if value is None or isinstance(value, bool) or (is_text and not value):
        return value
    if is_secret_name(name) or (is_text and _holds_secret(str(value))):
        return Withheld.SECRET
    if is_plain_dict(value):
        return {without_secrets(key): without_secrets(item, key) for key, item in value.items()}
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(map(_item_without_secrets, value))
    return value


def is_plain_dict(value: Any) -> bool:
    return isinstance(value, dict) and not hasattr(value, "default_factory")


def _item_without_secrets(item: Any) -> Any:
    """A list of pairs, such as HTTP headers, names its values as a mapping does."""
    if type(item) in (list, tuple) and len(item) == 2 and isinstance(item[0], str | bytes):
        return type(item)([without_secrets(item[0]), without_secrets(item[1], item[0])])
    return without_secrets(item)


def _holds_secret(text: str) -> bool:
    names = set(_NAME_IN_TEXT.findall(text))
    return bool(_LOGIN_IN_ADDRESS.search(text)) or any(map(is_secret_name, names))


def encode(value: Any) -> Any:
    """The value as a tree for `write_archive`, without passwords and keys.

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
    """The inverse of `encode`."""
    if isinstance(tree, list):
        return [decode(item) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if len(tree) == 1 and (tag := next(iter(tree))) in _DECODERS:
        return _DECODERS[tag](decode(tree[tag]))
    return {key: decode(item) for key, item in tree.items()}


def is_withheld(value: Any) -> bool:
    """Whether a secret was left out anywhere inside the value."""
    if isinstance(value, dict | list | tuple | set | frozenset):
        return any(map(is_withheld, value.items() if isinstance(value, dict) else value))
    return value is Withheld.SECRET


def describe(value: Any, name: str = "") -> str:
    """A short `repr` of the value called `name`, without secrets or text, which may hide one."""
    text = _safe_repr(without_secrets(value, name))
    return text if len(text) <= _MAX_CHARACTERS else text[: _MAX_CHARACTERS - 3] + "..."


def describe_all(kwargs: dict[str, Any]) -> str:
    """The arguments as `name=value, ...`, without secrets or text."""
    return ", ".join(f"{name}={describe(value, name)}" for name, value in kwargs.items())


def _safe_repr(value: Any) -> str:
    if isinstance(value, str | bytes | PurePath | Withheld):
        return PLACEHOLDER
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return _safe_repr(value.tolist())
    if is_plain_dict(value):
        keys = (repr(key) if isinstance(key, str) else _safe_repr(key) for key in value)
        return "{" + ", ".join(map("{}: {}".format, keys, map(_safe_repr, value.values()))) + "}"
    if type(value) in (list, tuple):
        items = ", ".join(map(_safe_repr, value[:_MAX_CHARACTERS]))
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    if value is None or isinstance(value, int | float):
        return repr(value)
    return f"<{type(value).__name__}>"
