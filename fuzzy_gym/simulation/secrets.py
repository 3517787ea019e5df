"""The one rule for which of an environment's arguments are passwords or keys."""

import re
from enum import Enum
from typing import Any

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
