"""Builds the parts of the site that come from `fuzzy_gym.options`. `mkdocs.yml` loads it."""

import inspect
import pkgutil
import re
from dataclasses import MISSING
from typing import Any

import griffe

from fuzzy_gym import options
from fuzzy_gym.keywords import Option, describe, flag_name

COMMANDS = {
    "compress": options.CompressOptions,
    "certify": options.CertifyOptions,
    "evaluate": options.EvaluateOptions,
}
DECORATORS = {"fuzzy_gym.keywords.function_of", "fuzzy_gym.keywords.method_of"}


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Replace the comment `<!-- options -->` with a section for each group of options."""
    return re.sub(r"^<!-- options -->$", lambda _: reference(), markdown, flags=re.MULTILINE)


def reference() -> str:
    groups: dict[str, dict[str, Option]] = {}
    users: dict[str, dict[str, None]] = {}
    for command, model in COMMANDS.items():
        for option in describe(model):
            groups.setdefault(option.group, {})[option.name] = option
            users.setdefault(option.group, {})[f"`{command}`"] = None
    lines = []
    for title, group in groups.items():
        lines += [f"## {title}", "", f"For {', '.join(users[title])}.", ""]
        lines += ["| Option | Default | Meaning |", "|---|---|---|", *map(_row, group.values()), ""]
    return "\n".join(lines)


def _row(option: Option) -> str:
    name = option.name
    if option.flag:
        name = name.upper() if option.default is MISSING else flag_name(name)
    meaning = " ".join(option.paragraphs)
    if option.choices:
        meaning += f" One of {', '.join(f'`{choice}`' for choice in option.choices)}."
    return (
        f'| <code style="white-space: nowrap">{name}</code> | {option.shown_default} | {meaning} |'
    )


class ModelParameters(griffe.Extension):
    """Shows a function that takes a model of options as its callers see it, and not as written."""

    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        if not DECORATORS & {decorator.callable_path for decorator in func.decorators}:
            return
        function = pkgutil.resolve_name(func.path)
        func.parameters = griffe.Parameters(
            *map(_parameter, inspect.signature(function).parameters.values())
        )
        if func.docstring:
            func.docstring.value = function.__doc__


def _parameter(parameter: inspect.Parameter) -> griffe.Parameter:
    annotation = inspect.formatannotation(parameter.annotation)
    return griffe.Parameter(
        parameter.name,
        annotation=re.sub(r"\b(collections\.abc|typing)\.", "", annotation),
        kind=griffe.ParameterKind[parameter.kind.name.lower()],
        default=None if parameter.default is parameter.empty else repr(parameter.default),
    )
