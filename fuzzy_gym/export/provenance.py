"""What an export says about where its policy came from, and what was shown of it."""

from collections.abc import Mapping
from typing import Any

from fuzzy_gym.tasks.recipe import EnvRecipe


def verdict_of(report: Mapping[str, Any] | None) -> str:
    return str((report or {}).get("verdict") or "none").upper()


def evidence_notes(report: Mapping[str, Any] | None) -> list[str]:
    """The verdict, and what it covers."""
    if not report:
        return ["Verdict: NONE. No certificate came with this policy."]
    notes = [f"Verdict: {verdict_of(report)}"]
    sentences = [*report.get("summary", [])[:2], report.get("terms")]  # shown, and not shown
    if (check := report.get("c_check")) and check["status"] == "mismatch":
        sentences.append(check["summary"])
    notes += [f"    {sentence}" for sentence in sentences if sentence]
    for limit in report.get("limits") or []:
        notes.append(f"Limit {limit['text']}: {verdict_of(limit)}")
    for name, condition in (report.get("conditions") or {}).items():
        notes.append(f"Condition {name}: {verdict_of(condition)}")
    environment, timing = report.get("environment") or {}, "one step of the environment"
    if period := environment.get("control_period"):
        timing = f"{period:g} s ({1 / period:g} Hz)"
        timing += f", from {source}" if (source := environment.get("control_period_from")) else ""
    return [*notes, f"Control period: {timing}"]


def environment_notes(recipe: EnvRecipe | None) -> list[str]:
    """What it was made for, and what its caller must do."""
    if recipe is None:
        return ["Environment: not recorded. Give it what the agent was given, wrappers included."]
    notes = [f"Environment: {recipe.shown()}"]
    for path, _ in recipe.wrappers:
        notes.append(f"Not in this file, so yours to apply: the wrapper {path}")
    if recipe.frame_stack > 1:
        notes.append(
            f"The input stacks the last {recipe.frame_stack} observations along their last axis: "
            "oldest first, with zeros before the episode began."
        )
    return notes
