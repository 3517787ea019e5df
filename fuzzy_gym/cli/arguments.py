"""Flags from a model of options, and the grammar of `--env-kwargs`."""

import argparse
import ast
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import MISSING
from typing import Any, get_origin

from fuzzy_gym.keywords import Flag, Option, Options, describe, flag_name
from fuzzy_gym.simulation.environment.arguments import PLACEHOLDER, is_withheld, without_secrets


def add_options(parser: argparse.ArgumentParser, model: type[Options]) -> None:
    """Add a flag for each of the model's fields, or a positional argument for a required one.

    A flag that is not given is left out of the parsed arguments, so the model's default applies.
    """
    options = describe(model)
    names = {option.name for option in options}
    sections: dict[str, Any] = {}
    exclusive: dict[str, Any] = {}
    for option in options:
        if not (flag := option.flag):
            continue
        text = _help(option, names)
        if option.default is MISSING:
            parser.add_argument(option.name, metavar=option.name.upper(), help=text)
            continue
        if option.group not in sections:
            sections[option.group] = parser.add_argument_group(option.group.lower())
        group = sections[option.group]
        if flag.exclusive:
            if flag.exclusive not in exclusive:
                exclusive[flag.exclusive] = group.add_mutually_exclusive_group()
            group = exclusive[flag.exclusive]
        group.add_argument(
            flag_name(option.name), default=argparse.SUPPRESS, help=text, **_parsing(option, flag)
        )


def _parsing(option: Option, flag: Flag) -> dict[str, Any]:
    """The keywords of `add_argument` that read a value of the option's type."""
    kind = option.types[0] if len(option.types) == 1 else str
    if kind is bool:
        return {"action": "store_true"}
    if option.choices:
        return {"choices": option.choices}
    if get_origin(kind) is Mapping:
        return {"type": env_keyword, "nargs": "+", "action": _Update, "metavar": flag.metavar}
    parsing: dict[str, Any] = {"action": "append" if flag.repeatable else "store"}
    if get_origin(kind) is Sequence:
        kind, parsing["nargs"] = option.item_type, "+"
    return parsing | {
        "type": kind if kind in (int, float) else str,
        "metavar": flag.metavar or ("N" if kind is int else None),
    }


def _help(option: Option, names: Collection[str]) -> str:
    """The first paragraph of its documentation, with other options spelt as flags."""
    text = re.sub(
        r"`(\w+)`",
        lambda word: flag_name(word[1]) if word[1] in names else word[0],
        option.paragraphs[0],
    )
    if option.shown_default:
        text += f" Default: {option.shown_default}."
    return text.replace("%", "%%")


class _Update(argparse.Action):
    """Collects the (key, value) pairs of every use of a flag in one dictionary."""

    def __call__(
        self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None
    ) -> None:
        setattr(namespace, self.dest, getattr(namespace, self.dest, {}) | dict(values))


def without_secret_values(word: str) -> str:
    """A word of a command line, with a placeholder for the value if it is a secret's KEY:VALUE."""
    key, colon, text = word.partition(":")
    is_secret = colon and is_withheld(without_secrets(_value(text), key))
    return f"{key}:{PLACEHOLDER}" if is_secret else word


def env_keyword(word: str) -> tuple[str, Any]:
    """RL Zoo's `key:value`, but the value is a literal or a word and is never evaluated."""
    key, colon, text = word.partition(":")
    if not (colon and key.isidentifier()):
        name, equals, _ = key.partition("=")  # what follows may be a secret
        raise argparse.ArgumentTypeError(
            f"expected KEY:VALUE, not {name + '=...' * bool(equals)!r}"
        )
    if PLACEHOLDER in text:
        raise argparse.ArgumentTypeError(
            f"reports leave out text and secrets: replace {PLACEHOLDER} with the value of {key}"
        )
    return key, _value(text)


def _value(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
        return text
