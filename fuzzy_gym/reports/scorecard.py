"""Conditions by limits: the one table that a verdict can be read from."""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from fuzzy_gym.certification.spelling import beside, percent, share_beside
from fuzzy_gym.certification.statements import READINGS, event_bound, limit_figure
from fuzzy_gym.reports.phrases import apart, number

Tree = dict[str, Any]

_SEVERITY = ("pass", "inconclusive", "fail")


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
    """`cells` are for the return, the events and each limit, as far as they were measured."""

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
        rows.append(_unjudged(row, one) if one["failure"] else row)
    return rows


def probe_rows(report: Tree) -> list[Row]:
    """The small disturbances, which decide no verdict."""
    rows = []
    for name, probe in report["robustness"].items():
        cells = [Cell(*apart(probe["student"], probe["teacher"])), _counted(probe["event"])]
        verdict = "worse" if probe["worse"] else "no clear gap"
        rows.append(Row(name.capitalize(), probe["description"], probe["episodes"], verdict, cells))
    return rows


def event_rows(certificate: Tree) -> list[tuple[str, Cell]]:
    """Each event by name."""
    return [(name, _event(event)) for name, event in certificate.get("events", {}).items()]


def _row(name: str, description: str, certificate: Tree) -> Row:
    cells = [_returns(certificate)]
    if "events" in certificate:  # format 1 compared returns alone
        cells += [_worst_event(certificate), *map(_limit, certificate["limits"])]
    slump = "The teacher did far worse than when it was first measured."
    remark = slump * certificate.get("teacher_slumped", False)
    return Row(name, description, certificate["episodes"], certificate["verdict"], cells, remark)


def _unjudged(row: Row, condition: Tree) -> Row:
    """Matching a teacher that fails shows nothing, so no cell is marked."""
    cells = [replace(cell, remark="", verdict=None) for cell in row.cells]
    endings = condition["certificate"]["endings"]
    counts = {side: endings[side]["terminated"] for side in ("student", "teacher")}
    cells[1] = _counted(counts | {"description": "terminates"})
    remark = f"The teacher itself fails here, as {condition['failure']}."
    return replace(row, verdict="teacher fails", cells=cells, remark=remark)


def _returns(certificate: Tree) -> Cell:
    verdict = certificate.get("return_verdict", certificate["verdict"])
    tolerance = certificate["tolerance"]
    least, most = -certificate["upper_bound"], -certificate["lower_bound"]
    if most <= 0:
        loss = "no loss"
    elif certificate["exact"]:
        loss = f"loses {beside(most, tolerance, number)}"
    elif verdict == "fail":
        loss = f"loses at least {beside(least, tolerance, number)}"
    else:
        loss = "loses at most " if verdict == "pass" else "could lose "
        loss += beside(most, tolerance, number)
    means = apart(fmean(certificate["student_returns"]), fmean(certificate["teacher_returns"]))
    return Cell(*means, "", f"{loss}\n{beside(tolerance, most, number)} allowed", verdict)


def _worst_event(certificate: Tree) -> Cell:
    """The one that decided the verdict, or came nearest to. Of equals, the first."""
    claimed = [event for event in certificate["events"].values() if event["directions"]]
    return _event(
        max(
            claimed,
            key=lambda event: (
                _SEVERITY.index(event["verdict"]),
                round((event["bound"] or 0) / event["allowance"], 9),
            ),
        )
    )


def _event(event: Tree) -> Cell:
    is_marked = event["directions"] and (event["bound"] is not None or event["verdict"] != "pass")
    remark = event_bound(event).replace("; ", "\n")
    return replace(_counted(event), remark=remark, verdict=event["verdict"] if is_marked else None)


def _counted(event: Tree) -> Cell:
    return Cell(
        f"{event['student']:,}",
        f"{event['teacher']:,}",
        f"episodes where it {event['description']}",
    )


def _limit(limit: Tree) -> Cell:
    sides = limit_figure(limit, "student"), limit_figure(limit, "teacher")
    remarks = [READINGS[limit["reading"]]]
    if limit["reading"] == "each episode":
        if limit["breaches"]:
            remarks.append(f"breached in {limit['breaches']:,} episodes")
        elif limit["breaches"] == 0 and limit["verdict"] == "fail":
            remarks.append("breached in an earlier test")
        remarks.append(f"up to {percent(limit['bound'])} of episodes could breach it")
    elif limit["reading"] == "flag":
        student, teacher, bound = (
            share_beside(limit[figure], limit["value"])
            for figure in ("student", "teacher", "bound")
        )
        sides = student, teacher
        remarks.append(f"could be {bound}")
    elif limit["episodes"]:
        remarks.append(f"could be {limit_figure(limit, 'bound')}")
    if limit["episodes"] < limit["played"]:
        remarks.append(f"{limit['episodes']:,} episodes gave it")
    if not limit["teacher_keeps_it"]:
        remarks.append("the teacher breaks it")
    return Cell(*sides, "", "\n".join(remarks), limit["verdict"])
