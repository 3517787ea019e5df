"""What was shown and what was not, in plain sentences."""

import math
from collections.abc import Iterator
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from fuzzy_gym.certification.baseline import RANDOM, Baseline
from fuzzy_gym.certification.certificate import Certificate, EndingCounts, LimitResult
from fuzzy_gym.certification.criteria import Criteria
from fuzzy_gym.certification.robustness import chatters
from fuzzy_gym.certification.terms import Terms
from fuzzy_gym.tasks.episodes import RUIN
from fuzzy_gym.tasks.figures import CHATTER, SATURATION

if TYPE_CHECKING:
    from fuzzy_gym.certification.findings import ConditionResult, Findings

_MOST_FIGURES = 8


def summary(findings: "Findings", criteria: Criteria) -> list[str]:
    certificate = findings.certificate
    assert certificate is not None
    lines = [_headline(findings, certificate)]
    if findings.verdict != "fail" or certificate.exact or certificate.endings.student.diverged:
        lines.append(_not_shown(findings, certificate))
    lines += [_measured(certificate), _endings(certificate), *_losses(certificate)]
    lines += [_limit(one) for one in findings.limits]
    lines += [_condition(name, one, certificate) for name, one in findings.conditions.items()]
    lines += [*_robustness(findings), *_figures(findings), *findings.replay, str(findings.terms)]
    return [*lines, *_advice(findings, criteria)]


def baseline(measured: Baseline) -> str:
    trivial = f"a random policy {number(measured.random.returns.mean())}"
    if measured.trivial_name != RANDOM:
        trivial += f"; {measured.trivial_name} returns {number(measured.trivial.returns.mean())}"
    return f"The teacher returns {number(measured.teacher.returns.mean())} and {trivial}."


def terms(own: Terms) -> str:
    measured, share = own.baseline, own.criteria.tolerance
    if own.criteria.return_tolerance is not None:
        origin = "was given in the task's units"
    elif measured.scale == measured.unit:
        origin = f"is {percent(share)} of the teacher's lead over {measured.trivial_name}"
    elif (size := np.abs(measured.teacher.returns).mean()) >= 0.3 * measured.scale:
        origin = f"is {percent(own.tolerance / size)} of the teacher's own return or cost"
    else:
        origin = "is a small part of what a trivial policy loses, as the teacher has no cost"
    return f"{baseline(measured)} The tolerance of {number(own.tolerance, 4)} {origin}."


def number(value: float | None, digits: int = 5) -> str:
    if value is None:
        return "none"
    if abs(value) > -RUIN * 1e-8:  # even averaged over many episodes
        return "-inf" if value < 0 else "inf"
    return (
        f"{value + 0.0:.{digits}g}"
        if abs(value) < 10**digits or abs(value) > 1e9
        else f"{value:.0f}"
    )


def percent(share: float) -> str:
    return f"{float(f'{100 * share:.3g}') + 0:g}%"


def _headline(findings: "Findings", certificate: Certificate) -> str:
    sure = f"with {percent(certificate.confidence)} confidence"
    tolerance = f"the tolerance is {number(certificate.tolerance, 4)}"
    if findings.verdict == "pass":
        claim = f"{sure} the student's mean return is {_at_least(certificate.lower_bound)}"
        if certificate.exact:
            claim = _exactly(certificate)
        tail = f", {sure}" * certificate.exact
        also = [f"passes in {_count(len(findings.conditions), 'condition')}"] * bool(
            findings.conditions
        )
        also += [f"keeps {', '.join(one.text for one in findings.limits)}"] * bool(findings.limits)
        return f"PASS: {claim}; {tolerance}." + f" It also {' and '.join(also)}{tail}." * bool(also)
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
    fails, endings = verdict == "fail", certificate.endings
    tolerance = f"where the tolerance is {number(certificate.tolerance, 4)}"
    if certificate.return_verdict == verdict and certificate.exact:
        yield f"{_exactly(certificate)}, {tolerance}"
    elif certificate.return_verdict == verdict and fails:
        below = number(-certificate.upper_bound, 4)
        yield f"the student's mean return is at least {below} below the teacher's, {tolerance}"
    elif certificate.return_verdict == verdict:
        yield (
            f"the student's mean return less the teacher's lies between "
            f"{number(certificate.lower_bound, 4)} and {number(certificate.upper_bound, 4)}, "
            f"{tolerance}"
        )
    if endings.verdict == verdict:
        yield (
            f"the student {_other_way(certificate)} in {endings.student.otherwise} of "
            f"{certificate.episodes} episodes and the teacher in {endings.teacher.otherwise}, "
            f"which is {'more than' if fails else 'not shown to be within'} the "
            f"{percent(endings.allowance)} allowed"
        )
    for limit in certificate.limits:
        if limit.verdict == verdict:
            yield f"the limit {limit.text} is {'broken' if fails else 'not shown to hold'}"
    if certificate.teacher_slumped and not fails:
        yield "the teacher did far worse than when it was first measured, so it is no standard"


def _at_least(bound: float) -> str:
    if bound >= 0:
        return "at least the teacher's"
    return f"at most {number(-bound, 4)} below the teacher's"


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
    every = [
        certificate,
        *(one.certificate for one in findings.conditions.values() if not one.failure),
    ]
    cap, unseen = certificate.cap, percent(max(one.unseen_bound for one in every))
    return (
        f"Not shown: that it never does far worse. No episode lost more than {number(cap, 4)}"
        f"{' as trained, or than its own cap in a condition' * (len(every) > 1)}, but "
        f"up to {unseen} of episodes could, and the bound does not count what they would lose "
        f"beyond that. Nothing is claimed outside {where}."
    )


def _measured(certificate: Certificate) -> str:
    student, teacher = fmean(certificate.student_returns), fmean(certificate.teacher_returns)
    episodes = "paired episodes on fresh seeds" if certificate.paired else "fresh episodes each"
    return (
        f"Over {certificate.episodes} {episodes} the student averaged {number(student)} and the "
        f"teacher {number(teacher)}."
    )


def _other_way(certificate: Certificate) -> str:
    if certificate.endings.usual == "truncated":
        return "falls or otherwise ends early"
    endings = certificate.endings.student
    return "times out" if 0 < endings.otherwise <= endings.truncated else "ends otherwise"


def _ended(counts: EndingCounts) -> str:
    diverged = f", {counts.diverged} diverged" * bool(counts.diverged)
    return f"{counts.terminated} terminated, {counts.truncated} truncated{diverged}"


def _endings(certificate: Certificate) -> str:
    endings = certificate.endings
    counted = f"Endings for the student: {_ended(endings.student)}; for the teacher: "
    counted += f"{_ended(endings.teacher)}."
    other_way = f"The student {_other_way(certificate)}"
    if endings.bound is None:
        return (
            f"{counted} {other_way} in {endings.student.otherwise} and the teacher in "
            f"{endings.teacher.otherwise}. As the teacher ends both ways, no bound is claimed."
        )
    return (
        f"{counted} {other_way} in at most {percent(max(endings.bound, 0))} more of its episodes; "
        f"{percent(endings.allowance)} is allowed."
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


def _limit(limit: LimitResult) -> str:
    sides = f"student {number(limit.student, 4)}, teacher {number(limit.teacher, 4)}"
    if not limit.episodes:
        shown = "the student's episodes never gave this key"
    elif limit.reading == "each episode":
        shown = f"worst of any episode: {sides}; breached in at most {percent(limit.bound)}"
    else:
        reading = "share of episodes that ever set it" if limit.reading == "flag" else "mean"
        shown = f"{reading}: {sides}; the student's bound is {number(limit.bound, 4)}"
    if 0 < limit.episodes < limit.played:
        shown += f", counting only the {limit.episodes} of {limit.played} episodes that gave it"
    if limit.unseen_bound is not None and limit.verdict == "pass":
        shown += (
            f", but up to {percent(limit.unseen_bound)} of episodes could be more than "
            f"{number(limit.cap, 3)} past the limit"
        )
    broken = " The teacher itself breaks it." * (not limit.teacher_keeps_it)
    return f"Limit {limit.text}: {limit.verdict} ({shown}).{broken}"


def _condition(name: str, result: "ConditionResult", usual: Certificate) -> str:
    own, before = result.certificate, float(np.mean(usual.teacher_returns))
    sides = f"student {number(result.student)}, teacher {number(result.teacher)}"
    start = f"Condition {name!r} ({result.description})"
    if result.failure:
        return f"{start}: the teacher itself fails, as {result.failure} ({sides})."
    line = f"{start}: {own.verdict} ({sides}; tolerance {number(own.tolerance, 4)}"
    if (endings := own.endings).student.otherwise or endings.teacher.otherwise:
        line += f"; the student {_other_way(own)} in {endings.student.otherwise} of {own.episodes}"
        line += f" episodes and the teacher in {endings.teacher.otherwise}"
    is_weaker = before - result.teacher > usual.margin
    return (
        f"{line})."
        + f" The teacher is weaker here: as trained it returns {number(before)}." * is_weaker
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
        for key, one in sorted(figures.items(), key=lambda item: item[0] in (CHATTER, SATURATION))
    ]
    if shown:
        if len(shown) > _MOST_FIGURES:
            shown[_MOST_FIGURES - 2 : -2] = [f"{len(shown) - _MOST_FIGURES} more in the report"]
        yield f"Means for the student and the teacher: {'; '.join(shown)}."
    if CHATTER in figures and chatters(
        figures[CHATTER].teacher["mean"], figures[CHATTER].student["mean"]
    ):
        yield (
            "The student's actions chatter much more than its teacher's. To forbid that, add a "
            f"limit on {CHATTER}."
        )


def _advice(findings: "Findings", criteria: Criteria) -> Iterator[str]:
    """After anything but a pass: what the same episodes do show, and what could show more."""
    assert findings.certificate is not None
    every = [findings.certificate]
    every += [one.certificate for one in findings.conditions.values() if not one.failure]
    if all(one.verdict == "pass" for one in every):
        if findings.verdict != "pass":
            yield "It passes wherever the teacher holds up. Drop or soften the other conditions."
        return
    shares = [-one.lower_bound / one.scale for one in every]
    share = max(*shares, *(one.endings.bound or 0 for one in every))
    loss = max(-one.lower_bound for one in every)
    if criteria.tolerance < share < 1 and all(one.lower_bound > -one.cap / 2 for one in every):
        in_units = f", a loss of {number(loss, 3)} in the task's units" * (loss > 0)
        but = ", though not its limits" * any(one.verdict != "pass" for one in findings.limits)
        yield f"The student does meet --tolerance {_rounded_up(share):g}{in_units}{but}."
    if findings.verdict != "inconclusive":
        return
    undecided = [one for one in every if one.verdict == "inconclusive"]
    if any(one.episodes < criteria.max_episodes for one in undecided):
        yield "Time ran out before the episodes did: a longer --time-limit could decide it."
    else:
        yield f"More than {criteria.max_episodes:,} episodes (--max-episodes) could decide it."


def _rounded_up(value: float) -> float:
    step = 10 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.ceil(value / step) * step:.2g}")


def _count(count: int, noun: str) -> str:
    return f"the one {noun}" if count == 1 else f"all {count} {noun}s"
