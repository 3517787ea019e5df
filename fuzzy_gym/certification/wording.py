"""What was shown and what was not, in plain sentences."""

from collections.abc import Iterator
from dataclasses import asdict
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from fuzzy_gym.certification.acceptance import AcceptanceCriteria
from fuzzy_gym.certification.advice import advice, is_ruined
from fuzzy_gym.certification.baseline import RANDOM, Baseline
from fuzzy_gym.certification.certificate import Certificate, EndingCounts, LimitResult
from fuzzy_gym.certification.criteria import Criteria
from fuzzy_gym.certification.robustness import chattering
from fuzzy_gym.certification.spelling import beside, number, percent
from fuzzy_gym.certification.statements import (
    READINGS,
    event_counts,
    event_sentences,
    limit_sentence,
    telling_events,
)
from fuzzy_gym.simulation.episodes import RUIN
from fuzzy_gym.simulation.figures import CHATTER, SATURATION, is_action_figure

if TYPE_CHECKING:
    from fuzzy_gym.certification.findings import ConditionResult, Findings

_MOST_FIGURES = 8


def summary(findings: "Findings", criteria: Criteria) -> list[str]:
    certificate = findings.certificate
    assert certificate is not None
    lines = [_headline(findings, certificate)]
    if findings.verdict != "fail" or certificate.exact or certificate.endings.student.diverged:
        lines.append(_not_shown(findings, certificate))
    lines += [_measured(certificate), _endings(certificate), *event_sentences(asdict(certificate))]
    lines += [*_losses(certificate), *(limit_sentence(asdict(one)) for one in findings.limits)]
    lines += [_condition(name, one, certificate) for name, one in findings.conditions.items()]
    lines += [*_robustness(findings), *_figures(findings), *findings.replay, str(findings.terms)]
    return [*lines, *advice(findings, criteria)]


def baseline(measured: Baseline) -> str:
    trivial = f"a random policy {number(measured.random.returns.mean())}"
    if measured.trivial_name != RANDOM:
        trivial += f"; {measured.trivial_name} returns {number(measured.trivial.returns.mean())}"
    return f"The teacher returns {number(measured.teacher.returns.mean())} and {trivial}."


def terms(asked: AcceptanceCriteria) -> str:
    """The teacher's return is left to the certificate, which measures it on other episodes."""
    measured, tolerance = asked.baseline, asked.tolerance
    source = min(measured.scales, key=measured.scales.__getitem__)
    size = (measured.regrets if source == "regret" else np.abs(measured.teacher.returns)).mean()
    if asked.criteria.return_tolerance is not None:
        origin = "was given in the task's units"
    elif source == "lead":
        origin = (
            f"is {percent(asked.criteria.tolerance)} of the teacher's lead over "
            f"{measured.trivial_name}, which is {number(measured.unit, 4)}"
        )
    elif measured.has_no_cost:
        origin = "is a small part of what a trivial policy loses, as the teacher has no cost"
    elif source == "return":
        origin = f"is {percent(tolerance / size)} of the teacher's own return or cost"
    else:
        origin = (
            f"is {percent(tolerance / size)} of the teacher's regret: the {number(size, 4)} by "
            "which it falls short of its good steps"
        )
    return f"The tolerance of {number(tolerance, 4)} {origin}."


def _headline(findings: "Findings", certificate: Certificate) -> str:
    sure = f"with {percent(certificate.confidence)} confidence"
    tolerance = f"the tolerance is {beside(certificate.tolerance, -certificate.lower_bound)}"
    if findings.verdict == "pass":
        claim = f"{sure} the student's mean return is {_at_least(certificate)}"
        if certificate.exact:
            claim = _exactly(certificate)
        tail = f", {sure}" * certificate.exact
        also = [f"passes in {_count(len(findings.conditions), 'condition')}"] * bool(
            findings.conditions
        )
        kept = (f"{one.text} ({_limit_scope(one)})" for one in findings.limits)
        also += [f"keeps {', '.join(kept)}"] * bool(findings.limits)
        events = "It has each kind of ending and each flag about as often as the teacher"
        events += ", unless a limit takes its place" * any(
            not event.directions for event in certificate.events.values()
        )
        others = f" It also {' and '.join(also)}{tail}." * bool(also)
        return f"PASS: {claim}; {tolerance}. {events}.{others}"
    causes = [*_causes(certificate, str(findings.verdict))]
    for name, one in findings.conditions.items():
        own = [] if one.failure else _causes(one.certificate, str(findings.verdict))
        causes += [f"in the condition {name!r}, {cause}" for cause in own]
        if one.failure and findings.verdict != "fail":
            causes.append(f"in the condition {name!r} the teacher itself fails")
    more = f"; and {len(causes) - 3} more below" * (len(causes) > 3)
    lead = (
        f"FAIL: {'' if certificate.exact else sure + ', '}"
        if findings.verdict == "fail"
        else "INCONCLUSIVE: "
    )
    return f"{lead}{'; '.join(causes[:3])}{more}."


def _causes(certificate: Certificate, verdict: str) -> Iterator[str]:
    """The claims that got this verdict, which is not a pass."""
    fails = verdict == "fail"
    tolerance = f"where the tolerance is {number(certificate.tolerance, 4)}"
    if certificate.return_verdict == verdict and certificate.exact:
        yield f"{_exactly(certificate)}, {tolerance}"
    elif certificate.return_verdict == verdict and fails:
        below = beside(-certificate.upper_bound, certificate.tolerance)
        yield f"the student's mean return is at least {below} below the teacher's, {tolerance}"
    elif certificate.return_verdict == verdict and is_ruined(certificate):
        loss = number(certificate.worst_loss, 4)
        yield f"the student was seen to lose {loss} in one episode, {tolerance}"
    elif certificate.return_verdict == verdict:
        yield (
            f"the student's mean return less the teacher's lies between "
            f"{number(certificate.lower_bound, 4)} and {number(certificate.upper_bound, 4)}, "
            f"{tolerance}"
        )
    for event in telling_events(asdict(certificate)).values():
        if event["verdict"] == verdict and event["directions"]:
            allowed = f"the {percent(event['allowance'])} allowed"
            if fails:
                why = f"which is further apart than {allowed}"
            elif event["unmatched"]:
                why = "and the student has had an outcome that the teacher never had"
            elif event["bound"] <= event["allowance"]:
                why = "which is further apart than chance explains"
            else:
                why = f"which is not shown to be within {allowed}"
            yield f"{event_counts(event, certificate.episodes)}, {why}"
    for limit in certificate.limits:
        if limit.verdict == verdict:
            yield f"the limit {limit.text} is {'broken' if fails else 'not shown to hold'}"
    if certificate.teacher_slumped and not fails:
        yield "the teacher did far worse than when it was first measured, so it is no standard"


def _limit_scope(limit: LimitResult) -> str:
    if limit.reading == "each episode":
        return f"in every episode played; up to {percent(limit.bound)} could breach it"
    return f"as the {READINGS[limit.reading]}"


def _at_least(certificate: Certificate) -> str:
    if certificate.lower_bound >= 0:
        return "at least the teacher's"
    return f"at most {beside(-certificate.lower_bound, certificate.tolerance)} below the teacher's"


def _exactly(certificate: Certificate) -> str:
    student, teacher = certificate.student_returns[0], certificate.teacher_returns[0]
    return f"the student returns {number(student)} and the teacher {number(teacher)}"


def _not_shown(findings: "Findings", certificate: Certificate) -> str:
    where = "these conditions" if findings.conditions else "this environment"
    unseen = percent(certificate.unseen_bound)
    if certificate.exact and not findings.conditions:
        return (
            f"The task played out the same on all {certificate.episodes} seeds, so this comparison "
            f"is exact, and it covers that one start only. Up to {unseen} of other seeds could "
            "differ."
        )
    if certificate.cap >= -RUIN / 2:
        return "With the student, numbers overflowed or the environment raised an error: a ruin."
    every, cap = findings.open_certificates, number(certificate.cap, 4)
    unseen = percent(max(one.unseen_bound for one in every))
    worst = f"{number(certificate.worst_loss, 4)}{' as trained' * (len(every) > 1)}"
    cap += ", or than the cap of their condition" * (len(every) > 1)
    return (
        f"Not shown: that it never does far worse. The most that it was seen to lose in an episode "
        f"is {worst}. Up to {unseen} of episodes could lose more than {cap}, and the bound does "
        f"not count what they would lose beyond that. Nothing is claimed outside {where}."
    )


def _measured(certificate: Certificate) -> str:
    student, teacher = fmean(certificate.student_returns), fmean(certificate.teacher_returns)
    episodes = "paired episodes on fresh seeds" if certificate.paired else "fresh episodes each"
    return (
        f"Over {certificate.episodes} {episodes} the student averaged {number(student)} and the "
        f"teacher {number(teacher)}."
    )


def _ended(counts: EndingCounts) -> str:
    diverged = f", {counts.diverged} diverged" * bool(counts.diverged)
    return f"{counts.terminated} terminated, {counts.truncated} truncated{diverged}"


def _endings(certificate: Certificate) -> str:
    endings = certificate.endings
    return (
        f"Endings for the student: {_ended(endings.student)}; for the teacher: "
        f"{_ended(endings.teacher)}."
    )


def _losses(certificate: Certificate) -> Iterator[str]:
    if certificate.much_worse and not certificate.exact:
        yield (
            f"The student lost more than {number(certificate.margin, 4)} in "
            f"{certificate.much_worse} of them; the true share of such episodes is at most "
            f"{percent(certificate.much_worse_bound)}."
        )
    worst = [
        f"{one['seed']} ({number(one['student'], 4)} against {number(one['teacher'], 4)})"
        for one in certificate.worst
        if one["teacher"] - one["student"] > certificate.tolerance
    ]
    if worst and certificate.paired and not certificate.exact:
        yield f"Worst seeds: {', '.join(worst)}."


def _condition(name: str, result: "ConditionResult", usual: Certificate) -> str:
    own, before = result.certificate, float(np.mean(usual.teacher_returns))
    sides = f"student {number(result.student)}, teacher {number(result.teacher)}"
    start = f"Condition {name!r} ({result.description})"
    if result.failure:
        return f"{start}: the teacher itself fails, as {result.failure} ({sides})."
    line = f"{start}: {own.verdict} ({sides}; tolerance {number(own.tolerance, 4)}"
    events = telling_events(asdict(own)).values()
    if differing := [event for event in events if event["student"] != event["teacher"]]:
        line += f"; {event_counts(differing[0], own.episodes)}"
    lost = [
        f" The teacher {event.description} in {there.teacher} of {own.episodes} episodes here, "
        f"and in {event.teacher} of {usual.episodes} as trained."
        for name, event in usual.events.items()
        if (there := own.events.get(name))
        and abs(there.teacher / own.episodes - event.teacher / usual.episodes) > 0.5
    ]
    is_weaker = before - result.teacher > usual.margin
    return (
        f"{line})."
        + f" The teacher is weaker here: as trained it returns {number(before)}." * is_weaker
        + "".join(lost[:1])
    )


def _robustness(findings: "Findings") -> Iterator[str]:
    probes = findings.robustness
    figures = "; ".join(
        f"with {name}, student {number(one.student)} and teacher {number(one.teacher)}"
        for name, one in probes.items()
    )
    if worse := [name for name, one in probes.items() if one.worse]:
        yield (
            f"The student holds up worse than its teacher under {' and '.join(worse)} ({figures}). "
            "That is not part of the verdict; to make it so, use --conditions."
        )
    elif probes:
        yield f"Small disturbances showed no clear gap: {figures}."


def _figures(findings: "Findings") -> Iterator[str]:
    figures = findings.figures
    shown = [
        f"{key} {number(one.student['mean'], 3)} and {number(one.teacher['mean'], 3)}"
        for key, one in sorted(figures.items(), key=lambda item: is_action_figure(item[0]))
        if not (one.is_flag or is_action_figure(key)) or key in (CHATTER, SATURATION)
    ]
    if shown:
        if len(shown) > _MOST_FIGURES:
            shown[_MOST_FIGURES - 2 : -2] = [f"{len(shown) - _MOST_FIGURES} more in the report"]
        yield f"Means for the student and the teacher: {'; '.join(shown)}."
    if rough := chattering(figures):
        yield (
            "The student's actions chatter much more than its teacher's. To forbid that, add a "
            f"limit on {rough[0]}."
        )


def _count(count: int, noun: str) -> str:
    return f"the one {noun}" if count == 1 else f"all {count} {noun}s"
