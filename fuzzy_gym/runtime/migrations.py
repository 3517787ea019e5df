"""Bringing a saved tree up to today's format, one version at a time.

A field that is new and has a default needs no step. A field whose meaning changed does.
"""

import re
from collections.abc import Callable
from typing import Any

from fuzzy_gym.runtime.errors import require

Tree = dict[str, Any]

FORMAT_VERSION = 2

_NOT_TEXT = re.compile(r"True|False|None|inf|nan|array|np\.\w+|\de[-+]|[-\d.,\s()\[\]]")
_ARGUMENTS_IN_NOTE = re.compile(
    r"^(The environment is made with |The teacher was trained in \S+ with )"
    r"(.*?)(?=( and acts here in \S+)?\.\Z)",
    re.DOTALL,
)


def _state_the_terms(tree: Tree) -> None:
    """A certificate of format 1 was earned under looser terms, and must not pass for a new one."""
    match tree.get("agent"):
        case {"class": "CompressedAgent", "report": dict(report)}:
            tree["agent"]["traces"] = []
        case _:
            return
    if report:
        report |= {"conditions": {}, "limits": [], "figures": {}, "robustness": {}, "replay": []}
        report["terms"] = None
    match report.get("certificate"):
        case {"tolerance": float(tolerance) | int(tolerance), "cap": float(cap) | int(cap)}:
            report["terms"] = (
                f"Earned under the terms of release 0.1: a tolerance of {tolerance:.4g}, with each "
                f"loss capped at {cap:.4g}, the teacher's lead over a random policy. Endings were "
                "not compared, and the episodes were not checked against a plain loop. Certify it "
                "again with `fuzzy-gym evaluate FILE --against TEACHER --save`."
            )


def _withhold_text(tree: Tree) -> None:
    """A report of format 1 quoted the environment's arguments, and any text may be a password.

    The saved recipe keeps them, so that the environment can still be made.
    """
    match tree.get("agent"):
        case {
            "report": {"environment": {"kwargs": dict(kwargs)}, "teacher": {"notes": list(notes)}}
        }:
            for name, value in kwargs.items():
                kwargs[name] = "<text>" if _has_text(str(value)) else value
            notes[:] = [_ARGUMENTS_IN_NOTE.sub(_unless_text, str(note)) for note in notes]


def _has_text(spelt: str) -> bool:
    return bool(_NOT_TEXT.sub("", spelt))


def _unless_text(found: re.Match[str]) -> str:
    """The values were cut at 60 characters, so it cannot be told where a text ends."""
    start, listed = found[1], found[2]
    values = re.sub(r"(^|, (except that )?)\w+=|, as in the teacher's training", " ", listed)
    return start + ("arguments that hold text" if _has_text(values) else listed)


# The steps from each version to the next. Each changes the tree in place, and meets every kind of
# file: agents, wrappers, replay buffers and experiments' results.
STEPS: dict[int, list[Callable[[Tree], None]]] = {
    1: [_state_the_terms, _withhold_text],
}


def require_readable(version: object) -> None:
    require(
        type(version) is int and 1 <= version <= FORMAT_VERSION,
        f"its format version is {version!r:.20} and this release reads 1 to {FORMAT_VERSION}; "
        "upgrade fuzzy-gym",
    )


def migrate(tree: Tree, version: int) -> Tree:
    for older in range(version, FORMAT_VERSION):
        for step in STEPS[older]:
            step(tree)
    return tree
