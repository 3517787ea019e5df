"""Bringing a saved tree up to today's format, one version at a time.

A field that is new and has a default needs no step. A field whose meaning changed does.
"""

from collections.abc import Callable
from typing import Any

from fuzzy_gym.runtime.errors import require

Tree = dict[str, Any]

FORMAT_VERSION = 2

# The steps from each version to the next. Each changes the tree in place, and meets every kind of
# file: agents, wrappers, replay buffers and experiments' results.
STEPS: dict[int, list[Callable[[Tree], None]]] = {
    1: [],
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
