"""From a saved file to a header on disk."""

from os import PathLike
from pathlib import Path

from fuzzy_gym.export.header import render_header
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.files import write_text
from fuzzy_gym.runtime.locating import find_model
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.tasks.recipe import EnvRecipe
from fuzzy_gym.tasks.saved import open_saved


def environment_notes(recipe: EnvRecipe | None) -> list[str]:
    """Lines for a header's opening comment: what it was made for, and what its caller must do."""
    if recipe is None:
        return ["Environment: not recorded. Give it what the agent was given, wrappers included."]
    options = ", ".join(f"{name}={value!r:.60}" for name, value in recipe.kwargs.items())
    notes = [f"Environment: {recipe.id}" + (f" with {options}" if options else "")]
    for path, _ in recipe.wrappers:
        notes.append(f"Not in this file, so yours to apply: the wrapper {path}")
    if recipe.frame_stack > 1:
        notes += [
            f"The input stacks the last {recipe.frame_stack} observations along their last axis:",
            "oldest first, with zeros before the episode began.",
        ]
    return notes


def export_file(
    file: str | PathLike[str],
    out: str | PathLike[str],
    name: str = "policy",
    overwrite: bool = False,
) -> Policy:
    """Write the policy in any saved file as a C header, and return that policy.

    A file at `out` with other contents is replaced only with `overwrite`.
    """
    source, target = find_model(file).file, Path(out)
    require(not target.is_dir(), f"{out} is a folder; name a file, such as {target / 'policy.h'}")
    require(
        not (target.exists() and target.samefile(source)),
        f"{out} is the saved policy itself; name another file, such as policy.h",
    )
    require(target.is_file() or not target.exists(), f"{out} is not a regular file")
    policy, recipe = open_saved(source)
    header = render_header(policy, name, notes=environment_notes(recipe))
    require(
        overwrite or not target.exists() or target.read_bytes() == header.encode(),
        f"{out} already exists; choose another --out, or replace it with --overwrite",
    )
    write_text(target, header)
    return policy
