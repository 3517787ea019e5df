"""Bringing a saved tree up to today's format, one version at a time.

A field that is new and has a default needs no step. A field whose meaning changed does.
"""

from collections.abc import Callable
from typing import Any

from fuzzy_gym.runtime.errors import require

Tree = dict[str, Any]

FORMAT_VERSION = 2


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
                "again with `fuzzy-gym evaluate FILE --against TEACHER`."
            )


# The steps from each version to the next. Each changes the tree in place, and meets every kind of
# file: agents, wrappers, replay buffers and experiments' results.
STEPS: dict[int, list[Callable[[Tree], None]]] = {
    1: [_state_the_terms],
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
