"""Bringing a saved tree up to today's format, one version at a time.

A new field whose default is None or empty needs no step. Any other change to a policy's fields
does, and must keep the hash that its verdict is bound to in line.
"""

import math
import re
from collections.abc import Callable
from typing import Any

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.parts import digest

Tree = dict[str, Any]

FORMAT_VERSION = 3

_NOT_TEXT = re.compile(r"True|False|None|inf|nan|array|np\.\w+|\de[-+]|[-\d.,\s()\[\]]")
_EXTREME = re.compile(r"(max|min)\s*\(\s*(.+?)\s*\)\s*([<>≤≥])")
_LIMITS_VALUE = re.compile(r"[<>=≤≥]([^<>=%]+?)(%?)$")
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


def _state_the_heads_defaults(tree: Tree) -> None:
    """So that the policy has the same hash in the file as when it is loaded."""
    match tree.get("policy"):
        case {"head": {"part": "Continuous"} as head}:
            head.setdefault("scaled", True)
        case {"head": {"part": "Scores"} as head}:
            head.setdefault("first_is_zero", False)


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


def _state_the_events(tree: Tree) -> None:
    """A certificate of format 2 bounded one event at most, and must not pass for a new one."""
    match tree.get("agent"):
        case {"report": {"certificate": {"endings": dict(endings)}} as report}:
            pass
        case _:
            return
    report["terms"] = (
        f"{report['terms']} Earned under earlier terms: no flag in `info` was compared with the "
        "teacher's, one kind of ending at most was bounded, and a constant in the reward could "
        "widen the tolerance. Certify it again with `fuzzy-gym evaluate FILE --against TEACHER "
        "--save`."
    )
    certificates = [certificate for _, certificate in _certificates(report)]
    for certificate in certificates:
        own = certificate["endings"]
        counts = _ended_otherwise(own["usual"], own["teacher"], own["student"])
        claim = {"key": None, "directions": ["more"], "unmatched": False}
        claim |= {key: own[key] for key in ("bound", "allowance", "verdict")}
        certificate["events"] = {"ended otherwise": counts | claim}
    for limit in (*report["limits"], *(one for own in certificates for one in own["limits"])):
        value, percent = _LIMITS_VALUE.findall(limit["text"].replace("\N{MINUS SIGN}", "-"))[0]
        limit |= {"value": float(value) / (100 if percent else 1), "breaches": None}
        if re.match(r"last\s*\(", limit["text"]):
            limit["reading"] = "last"
    for probe in report["robustness"].values():
        sides = probe["teacher_endings"], probe["student_endings"]
        probe["event"] = _ended_otherwise(endings["usual"], *sides)


def _ended_otherwise(usual: str, teacher: Tree, student: Tree) -> Tree:
    description = "does not finish" if usual == "terminated" else "ends early"
    return {
        "description": description,
        "teacher": teacher["otherwise"],
        "student": student["otherwise"],
    }


def _bind_the_verdict(tree: Tree) -> None:
    """Earlier files hold all of a verdict's grounds but its conditions' definitions."""
    match tree.get("agent"):
        case {"class": "CompressedAgent", "report": dict(report)}:
            tree["agent"]["conditions"] = {}
        case _:
            return
    if not report:
        return
    report["grounds"] = {
        "policy": digest(tree["policy"]),
        "limits": [limit["text"] for limit in report["limits"]],
        "conditions": list(report["conditions"]),
        "options": _options(report["certificate"]),
        "worst": [
            {
                "environment": report["environment"]["name"],
                "env_class": None,
                "kwargs": report["environment"]["kwargs"],
                "condition": condition,
                "losses": _worst_losses(certificate),
            }
            for condition, certificate in _certificates(report)
        ],
    }


def _certificates(report: Tree) -> list[tuple[str, Tree]]:
    """Each after the description of its condition, which is empty as trained."""
    others = [(one["description"], one["certificate"]) for one in report["conditions"].values()]
    return [("", report["certificate"]), *others] if report["certificate"] else []


def _options(certificate: Tree | None) -> list[str]:
    """The flags that ask for its terms again, where they were not the defaults."""
    if not certificate or "scale" not in certificate:  # format 1's default is no longer asked for
        return []
    is_default = math.isclose(certificate["tolerance"], 0.02 * certificate["scale"])
    flags = [f"--return-tolerance {certificate['tolerance']:.4g}"] * (not is_default)
    return flags + [f"--confidence {certificate['confidence']}"] * (
        certificate["confidence"] != 0.95
    )


def _worst_losses(certificate: Tree) -> dict[str, float]:
    pairs = zip(certificate["teacher_returns"], certificate["student_returns"], strict=True)
    loss = max(0, *(teacher - student for teacher, student in pairs))
    if "scale" in certificate and certificate["cap"] > 6 * certificate["margin"]:
        loss = max(loss, certificate["cap"] / 2)  # a loss in selection had doubled the cap
    losses = {"return": loss}
    for limit in certificate.get("limits", ()):
        if (form := _EXTREME.match(limit["text"])) and limit["student"] is not None:
            sign, side = (1, "<") if form[3] in "<≤" else (-1, ">")
            losses[f"{form[1]}({form[2]}) {side}"] = sign * limit["student"]
    return losses


# The steps from each version to the next. Each changes the tree in place, and meets every kind of
# file: agents, wrappers, replay buffers and experiments' results.
STEPS: dict[int, list[Callable[[Tree], None]]] = {
    1: [_state_the_terms, _state_the_heads_defaults, _withhold_text],
    2: [_state_the_events, _bind_the_verdict],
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
