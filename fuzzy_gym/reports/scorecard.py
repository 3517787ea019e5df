"""Conditions by limits: the one table that a verdict can be read from."""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from fuzzy_gym.certification.wording import percent
from fuzzy_gym.reports.phrases import apart, number

Tree = dict[str, Any]


@dataclass(frozen=True)
class Cell:
    """Both sides' figures, and what was shown of them. Without a verdict, nothing was claimed."""

    student: str
    teacher: str
    unit: str = ""
    remark: str = ""
    verdict: str | None = None


@dataclass(frozen=True)
class Row:
    """`cells` are for the return, the endings and each limit, as far as they were measured."""

    name: str
    description: str
    episodes: int
    verdict: str
    cells: list[Cell]
    remark: str = ""


def certified_rows(report: Tree) -> list[Row]:
    """As trained, and then each condition."""
    if not (usual := report["certificate"]):
        return []
    rows = [_row("As trained", "", usual)]
    for name, one in report["conditions"].items():
        row = _row(name, one["description"], one["certificate"])
        rows.append(_unjudged(row, one, usual["endings"]["usual"]) if one["failure"] else row)
    return rows


def probe_rows(report: Tree) -> list[Row]:
    """The small disturbances, which decide no verdict."""
    rows = []
    for name, probe in report["robustness"].items():
        sides = probe["student_endings"], probe["teacher_endings"]
        endings = _counted(*sides, report["certificate"]["endings"]["usual"])
        cells = [Cell(*apart(probe["student"], probe["teacher"])), endings]
        verdict = "worse" if probe["worse"] else "no clear gap"
        rows.append(Row(name.capitalize(), probe["description"], probe["episodes"], verdict, cells))
    return rows


def _row(name: str, description: str, certificate: Tree) -> Row:
    cells = [_returns(certificate)]
    if "endings" in certificate:  # format 1 compared returns alone
        cells += [_endings(certificate), *map(_limit, certificate["limits"])]
    slump = "The teacher did far worse than when it was first measured."
    remark = slump * certificate.get("teacher_slumped", False)
    return Row(name, description, certificate["episodes"], certificate["verdict"], cells, remark)


def _unjudged(row: Row, condition: Tree, usual: str) -> Row:
    """Matching a teacher that fails shows nothing, so no cell is marked.

    Endings are counted by what is `usual` as trained, since here the usual one may be a fall.
    """
    cells = [replace(cell, remark="", verdict=None) for cell in row.cells]
    sides = [condition["certificate"]["endings"][side] for side in ("student", "teacher")]
    plain = "truncated" if usual == "terminated" else "terminated"
    student, teacher = (own | {"otherwise": own[plain] + own["diverged"]} for own in sides)
    cells[1] = _counted(student, teacher, usual)
    remark = f"The teacher itself fails here, as {condition['failure']}."
    return replace(row, verdict="teacher fails", cells=cells, remark=remark)


def _returns(certificate: Tree) -> Cell:
    verdict = certificate.get("return_verdict", certificate["verdict"])
    least, most = -certificate["upper_bound"], -certificate["lower_bound"]
    if most <= 0:
        loss = "no loss"
    elif certificate["exact"]:
        loss = f"loses {number(most)}"
    elif verdict == "fail":
        loss = f"loses at least {number(least)}"
    else:
        loss = f"{'loses at most' if verdict == 'pass' else 'could lose'} {number(most)}"
    means = apart(fmean(certificate["student_returns"]), fmean(certificate["teacher_returns"]))
    return Cell(*means, "", f"{loss}\n{number(certificate['tolerance'])} allowed", verdict)


def _endings(certificate: Tree) -> Cell:
    own = certificate["endings"]
    cell = _counted(own["student"], own["teacher"], own["usual"])
    if own["bound"] is None:
        verdict = None if own["verdict"] == "pass" else own["verdict"]
        return replace(cell, remark="no bound: the teacher ends both ways", verdict=verdict)
    excess = (
        f"up to {percent(max(own['bound'], 0))} more often\n{percent(own['allowance'])} allowed"
    )
    return replace(cell, remark=excess, verdict=own["verdict"])


def _counted(student: Tree, teacher: Tree, usual: str) -> Cell:
    """The episodes that did not end as the teacher's usually do."""
    what = "did not finish" if usual == "terminated" else "ended early"
    what += f", {student['diverged']:,} by overflow" * bool(student["diverged"])
    return Cell(f"{student['otherwise']:,}", f"{teacher['otherwise']:,}", what)


def _limit(limit: Tree) -> Cell:
    sides, bound = apart(limit["student"], limit["teacher"], 3), limit["bound"]
    if not limit["episodes"]:
        unit, remark = "", "the student's episodes never gave it"
    elif limit["reading"] == "each episode":
        unit, remark = "at worst", f"up to {percent(bound)} of episodes could breach it"
    elif limit["reading"] == "flag" and None not in (limit["student"], limit["teacher"]):
        sides = percent(limit["student"]), percent(limit["teacher"])
        unit, remark = "of episodes", f"could be {percent(bound)}"
    else:
        unit, remark = "mean", f"could be {number(bound)}"
    if 0 < limit["episodes"] < limit["played"]:
        remark += f"\nonly {limit['episodes']:,} episodes gave it"
    remark += "\nthe teacher breaks it" * (not limit["teacher_keeps_it"])
    return Cell(*sides, unit, remark, limit["verdict"])
