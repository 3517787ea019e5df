"""`report.html`: one self-contained page for whoever must sign off a compressed policy."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import jinja2
import numpy as np

from fuzzy_gym.certification.criteria import Criteria
from fuzzy_gym.certification.robustness import chatters
from fuzzy_gym.certification.spelling import percent
from fuzzy_gym.compression.readable import description
from fuzzy_gym.reports import evidence, phrases, scorecard
from fuzzy_gym.reports.influence import Influence
from fuzzy_gym.reports.style import data_url
from fuzzy_gym.reports.traces import drawn, outcomes
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.simulation.figures import CHATTER, SATURATION, is_action_figure
from fuzzy_gym.simulation.traces import Trace

Tree = dict[str, Any]

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("fuzzy_gym.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"number": phrases.number, "percent": percent, "capital": phrases.capital}
_TEMPLATES.globals |= {"apart": phrases.apart, "chatters": chatters}
_TEMPLATES.globals |= {"CHATTER": CHATTER, "SATURATION": SATURATION}
_TEMPLATES.tests["action_figure"] = is_action_figure

_TRACE_PANELS, _TRACED_ACTIONS = 11, 3
# How the summary's sentences begin where the page says the same. Any other stays at the top.
_IN_SCORECARD = ("Over ", "Endings ", "Event", "Limit ", "Condition ", "Small disturbances ")
_SAID_OTHERWISE = ("Worst seeds", "Means for ", "The student lost more ")
_NOT_SHOWN = ("Not shown: ", "The task played out ")


def render_report(
    report: Tree, policy: Policy, states: dict[str, np.ndarray], traces: Sequence[Trace] = ()
) -> str:
    """The page for a `CompressedAgent`'s `report`, `policy`, `states` and `traces`."""
    certificate, period = report["certificate"], report["environment"].get("control_period")
    influence = Influence.of(policy, states["remembered" if policy.memory else "student"])
    candidates = _with_losses(report)
    is_as_compressed = report["w1"] is not None and not report.get("since")
    return _TEMPLATES.get_template("report.html.jinja").render(
        report=report,
        certificate=certificate,
        period=period,
        sentences=_sorted_summary(report),
        events=scorecard.event_rows(certificate) if certificate else [],
        rows=scorecard.certified_rows(report),
        probes=scorecard.probe_rows(report),
        episodes=[_episode(trace, policy, period, influence) for trace in traces],
        spread=certificate and evidence.spread_of_returns(certificate),
        worst=_worst(report),
        candidates=candidates,
        sizes=evidence.size_against_loss(candidates),
        inputs=_inputs(influence, states),
        policy=policy,
        description=description(policy),
        likeness=_likeness(policy, states) if is_as_compressed else None,
        version=version("fuzzy-gym"),
    )


def _sorted_summary(report: Tree) -> Tree:
    headline, *others = report["summary"]
    lead, colon, claim = headline.partition(": ")
    is_labelled = colon and lead.lower() == (report["verdict"] or "no verdict")
    placed = (*_IN_SCORECARD, *_SAID_OTHERWISE, *_NOT_SHOWN)
    return {
        "headline": phrases.capital(claim) if is_labelled else headline,
        "not_shown": [
            phrases.capital(one.removeprefix(_NOT_SHOWN[0]))
            for one in others
            if one.startswith(_NOT_SHOWN)
        ],
        "tabled": [one for one in others if one.startswith(_IN_SCORECARD)],
        "notes": [one for one in others if not one.startswith(placed) and one != report["terms"]],
    }


def _episode(trace: Trace, policy: Policy, period: float | None, influence: Influence) -> Tree:
    """Where not all fit: the features that matter most, and the actions that differ most."""
    n_features, n_actions = policy.observation_space.size, policy.action_space.size
    shown = min(n_actions, max(_TRACED_ACTIONS, _TRACE_PANELS - n_features))
    features = influence.leading(_TRACE_PANELS - shown)
    actions = sorted(np.argsort(-_action_gaps(trace), kind="stable")[:shown].tolist())
    with drawn(trace, policy, period, features, actions) as figure:
        picture = data_url(figure)
    counts = {"features": len(features), "actions": len(actions)}
    return {**trace, **counts, "picture": picture, "outcomes": outcomes(trace, period)}


def _action_gaps(trace: Trace) -> np.ndarray:
    """For each dimension, the sides' mean difference as a share of the teacher's range."""
    teacher, student = trace["tracks"]["teacher"], trace["tracks"]["student"]
    _, theirs, ours = np.intersect1d(teacher["steps"], student["steps"], return_indices=True)
    usual = teacher["actions"].astype(np.float64)
    gaps = np.abs(usual[theirs] - student["actions"][ours]).mean(axis=0)
    return gaps / np.maximum(np.ptp(usual, axis=0), 1e-9)


def _worst(report: Tree) -> list[Tree]:
    """The episodes, in any condition, that lost more than the mean may: the worst first."""
    usual = report["certificate"]
    if not usual or usual["exact"] or not usual.get("paired", True):
        return []
    cases = [("as trained", usual)]
    cases += [
        (n, own["certificate"]) for n, own in report["conditions"].items() if not own["failure"]
    ]
    lost = [
        (loss / own.get("scale", 1), one | {"condition": name, "loss": loss})
        for name, own in cases
        for one in own["worst"]
        if (loss := one["teacher"] - one["student"]) > own["tolerance"]
    ]
    return [one for _, one in sorted(lost, key=lambda pair: -pair[0])][: len(usual["worst"])]


def _with_losses(report: Tree) -> list[Tree]:
    """Format 1 kept scores alone, which were shares of the teacher's lead over random play."""
    candidates = report["candidates"]
    if all("loss" in one for one in candidates):
        return list(candidates)
    lead = abs(report["returns"]["teacher"] - report["returns"]["random"]) or 1
    share = (report["certificate"] or {}).get("tolerance", 0) / lead or Criteria.tolerance
    return [one | {"loss": (1 - one["score"]) / share} for one in candidates]


def _inputs(influence: Influence, states: dict[str, np.ndarray]) -> list[Tree]:
    """The greatest effect first. The teacher has no range for what the student remembers."""
    theirs, ours = states["teacher"], states.get("remembered", states["student"])
    rows = [
        {
            "name": name,
            "effect": float(influence.effects[i]),
            "read": bool(influence.read[i]),
            "varied": bool(influence.varied[i]),
            "student": _span(ours[:, i]),
            "teacher": _span(theirs[:, i]) if i < theirs.shape[1] else "",
        }
        for i, name in enumerate(influence.policy.core.observation_space.names())
    ]
    return sorted(rows, key=lambda row: -row["effect"])


def _span(values: np.ndarray) -> str:
    ends = (phrases.number(float(end), 3) for end in (values.min(), values.max()))
    return " to ".join(dict.fromkeys(ends))


def _likeness(policy: Policy, states: dict[str, np.ndarray]) -> str:
    space = policy.action_space
    theirs, ours = (space.flatten(states[f"{side}_actions"]) for side in ("teacher", "student"))
    if space.kind != "box":
        return f"it takes the same action in {percent((theirs == ours).all(axis=1).mean())} of them"
    gap = phrases.number(float(np.abs(theirs - ours).mean()), 3)
    return f"its action differs from the teacher's by {gap} on average, in the action's units"
