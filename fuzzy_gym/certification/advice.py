"""After anything but a pass: what the same episodes do show, and what could show more."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fuzzy_gym.certification.certificate import Certificate
from fuzzy_gym.certification.claims import Verdict
from fuzzy_gym.certification.criteria import Criteria
from fuzzy_gym.certification.spelling import number

if TYPE_CHECKING:
    from fuzzy_gym.certification.findings import Findings


def advice(findings: "Findings", criteria: Criteria) -> Iterator[str]:
    every = findings.open_certificates
    if all(certificate.verdict == "pass" for certificate in every):
        if findings.verdict != "pass":
            yield "It passes wherever the teacher holds up. Drop or soften the other conditions."
        return
    yield from _tolerance_met(findings, criteria)
    flags = [
        event.key
        for certificate in every
        for event in certificate.events.values()
        if event.key is not None and event.directions and is_a_cause(event.verdict, findings)
    ]
    for key in flags[:1]:
        yield (
            f'If {key} has no bearing on the job, say so with --limit "any({key})<=1". A limit of '
            "that form takes the place of the comparison with the teacher."
        )
    for limit in findings.limits:
        if not limit.episodes and limit.reading != "each episode":
            yield f"If its key need not appear, put {limit.text} on the max or the min instead."
    undecided = [certificate for certificate in every if certificate.verdict == "inconclusive"]
    if findings.verdict != "inconclusive" or any(map(_is_spoiled, undecided)):
        return
    if any(certificate.episodes < criteria.max_episodes for certificate in undecided):
        yield "Time ran out before the episodes did: a longer --time-limit could decide it."
    else:
        yield f"More than {criteria.max_episodes:,} episodes (--max-episodes) could decide it."


def is_a_cause(verdict: Verdict, findings: "Findings") -> bool:
    """Whether a claim stands in the way. Beside one that fails, others were not played out."""
    return verdict == findings.verdict != "pass"


def is_ruined(certificate: Certificate) -> bool:
    """Whether one episode lost more than the tolerance allows all of them together."""
    return certificate.worst_loss > certificate.tolerance * certificate.episodes > 0


def _is_spoiled(certificate: Certificate) -> bool:
    """Whether single episodes forbid a pass, so that further ones are unlikely to bring it."""
    return is_ruined(certificate) or any(event.unmatched for event in certificate.events.values())


def tolerance_could_help(findings: "Findings") -> bool:
    """Whether a claim that the tolerance widens is among those that did not pass."""
    every = findings.open_certificates
    events = [event for certificate in every for event in certificate.events.values()]
    return not any(event.unmatched for event in events) and (
        any(is_a_cause(certificate.return_verdict, findings) for certificate in every)
        or any(event.directions and is_a_cause(event.verdict, findings) for event in events)
    )


def _tolerance_met(findings: "Findings", criteria: Criteria) -> Iterator[str]:
    every = findings.open_certificates
    shares = [-certificate.lower_bound / certificate.scale for certificate in every]
    events = (event for certificate in every for event in certificate.events.values())
    share = max(shares + [one.bound for one in events if one.directions and one.verdict != "pass"])
    is_bounded = all(certificate.lower_bound > -certificate.cap / 2 for certificate in every)
    if tolerance_could_help(findings) and is_bounded and criteria.tolerance < share < 1:
        loss = max(-certificate.lower_bound for certificate in every)
        in_units = f", a loss of {number(loss, 3)} in the task's units" * (loss > 0)
        but = ", though not its limits" * any(limit.verdict != "pass" for limit in findings.limits)
        yield f"The student does meet --tolerance {_rounded_up(share):g}{in_units}{but}."


def _rounded_up(value: float) -> float:
    step = 10 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.ceil(value / step) * step:.2g}")
