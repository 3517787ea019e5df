"""One kind of statement about episodes, which returns, endings and limits all reduce to."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fuzzy_gym.certification.betting import lower_confidence_bound, rejects, unseen_share_bound

Verdict = Literal["pass", "fail", "inconclusive"]

# A bound lies about this many standard errors below the mean, and with no spread at all, this
# many caps divided by the episodes.
_BOUND_ERRORS, _BOUND_CAPS = 3.6, 5.5


@dataclass(frozen=True)
class Claim:
    """That the mean of `gains`, of which there is one an episode, is at least -`allowance`.

    No bound on a mean exists without a cap on losses. There is a ladder of them, `first_cap` times
    1, 2, 4, ..., with shares 1/2, 1/4, 1/8, ... of the error probability. All rungs hold at once,
    so the lowest that holds every loss seen may be chosen afterwards, and no bound then lies above
    the measured mean.

    Attributes:
        bounded: No loss can exceed `first_cap`, so there is one rung.
        strict: Any loss at all refutes the claim.
        needs_proof: Without this it passes on the measured mean alone, and can still fail.
        doubted: Something apart from these numbers forbids a pass.
        seen: The largest loss that this student made in other episodes.
    """

    gains: np.ndarray
    allowance: float
    first_cap: float
    bounded: bool = False
    strict: bool = False
    needs_proof: bool = True
    doubted: bool = False
    seen: float = 0.0

    @property
    def worst_loss(self) -> float:
        return max(self.seen, -float(self.gains.min(initial=0)))

    @property
    def cap(self) -> float:
        return self.first_cap * 2.0**self._rung

    @property
    def mean(self) -> float:
        return float(self.gains.mean()) if len(self.gains) else 0.0

    def verdict(self, pass_delta: float, fail_delta: float) -> Verdict:
        """Each is wrong with at most its probability, however often this is asked."""
        opposite = self._opposite
        is_refuted = self.strict and self.worst_loss > 0
        if is_refuted or rejects(
            -self.gains, self.allowance, opposite.cap, opposite._at(fail_delta)
        ):
            return "fail"
        is_shown = rejects(self._capped, -self.allowance, self.cap, self._at(pass_delta))
        is_shown = (is_shown or not self.needs_proof) and not self.doubted
        return "pass" if is_shown and self.mean >= -self.allowance else "inconclusive"

    def exact_verdict(self) -> Verdict:
        """For episodes that are all alike."""
        is_refuted = self.strict and self.worst_loss > 0
        if is_refuted or self.mean < -self.allowance:
            return "fail"
        return "inconclusive" if self.doubted else "pass"

    def lower_bound(self, delta: float) -> float:
        return lower_confidence_bound(self._capped, self.cap, self._at(delta))

    def upper_bound(self, delta: float) -> float:
        opposite = self._opposite
        return -lower_confidence_bound(-self.gains, opposite.cap, opposite._at(delta))

    def unseen_bound(self, delta: float) -> float:
        """At most this share of episodes loses more than `cap`."""
        return unseen_share_bound(max(len(self.gains), 1), self._at(delta))

    def outlook(self, episodes: int) -> tuple[float, float]:
        """How far a bound from that many episodes would clear the claim, and the error of that."""
        if self.doubted or not len(self.gains) or (self.strict and self.worst_loss > 0):
            return -math.inf, 0.0
        capped = self._capped
        spread, least = float(capped.std()), (_BOUND_CAPS + self._rung) * self.cap / episodes
        if self._rung == 0 and self.allowance > 0:
            least = min(least, self.allowance / 2)  # no student could do anything about the rest
        width = math.hypot(_BOUND_ERRORS * spread / math.sqrt(episodes), least)
        error = max(spread / math.sqrt(len(capped)), self.bounded * 0.5 / len(capped))
        width = width if self.needs_proof else -3 * error  # only a clear excess counts against it
        return float(capped.mean()) + self.allowance - width, error

    @property
    def _rung(self) -> int:
        if self.bounded or self.worst_loss <= self.first_cap:
            return 0
        return math.ceil(math.log2(self.worst_loss / self.first_cap))

    def _at(self, delta: float) -> float:
        return delta if self.bounded else delta / 2.0 ** (self._rung + 1)

    @property
    def _capped(self) -> np.ndarray:
        """Gains are capped too, which is only cautious: one lucky episode must not carry a pass."""
        return np.minimum(self.gains, self.cap)

    @property
    def _opposite(self) -> "Claim":
        return replace(self, gains=-self.gains, seen=0.0)


def worst_of(verdicts: list[Verdict]) -> Verdict:
    """A pass needs every claim, so each may be tested at the full level."""
    return "fail" if "fail" in verdicts else "pass" if set(verdicts) <= {"pass"} else "inconclusive"
