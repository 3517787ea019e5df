"""What a student must show, fixed from the baseline before any student plays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fuzzy_gym.certification.baseline import Baseline
from fuzzy_gym.certification.claims import Claim
from fuzzy_gym.certification.criteria import Criteria
from fuzzy_gym.certification.endings import Habit
from fuzzy_gym.certification.limits import Limit
from fuzzy_gym.tasks.episodes import Episodes

RETURN, ENDINGS = "return", "endings"
_LEAST_ENDING_ALLOWANCE = 0.02
# The first cap is the scale, within these multiples of the tolerance. A bound needs about five
# times that many episodes, and below the lower one it would say little.
_CAP_IN_TOLERANCES = (10, 200)
_STEERING_MARGIN = 0.05  # a search is penalised from this share short of a limit on


@dataclass(frozen=True)
class Terms:
    """Returns are in the task's own units."""

    baseline: Baseline
    criteria: Criteria
    limits: Sequence[Limit] = ()

    @cached_property
    def tolerance(self) -> float:
        asked = self.criteria.return_tolerance
        return float(self.criteria.tolerance * self.baseline.scale if asked is None else asked)

    @cached_property
    def first_cap(self) -> float:
        least, most = (multiple * self.tolerance for multiple in _CAP_IN_TOLERANCES)
        return float(np.clip(self.baseline.scale, least, most)) or self.baseline.scale

    @property
    def margin(self) -> float:
        """An episode is much worse when it loses more than this."""
        return self.first_cap / 4

    @property
    def ending_allowance(self) -> float:
        return max(self.criteria.tolerance, _LEAST_ENDING_ALLOWANCE)

    @cached_property
    def habit(self) -> Habit:
        return Habit.of(self.baseline)

    def claims(
        self, teacher: Episodes, student: Episodes, seen: Mapping[str, float] | None = None
    ) -> dict[str, Claim]:
        """By name, all that a pass needs. `seen` has the student's worst losses elsewhere."""
        claims = {RETURN: Claim(student.returns - teacher.returns, self.tolerance, self.first_cap)}
        gains = 1.0 * self.habit.broken_by(teacher) - self.habit.broken_by(student)
        # Where the teacher ends both ways, a proof would take tens of thousands of episodes.
        needs_proof = self.habit.is_settled
        claims[ENDINGS] = Claim(gains, self.ending_allowance, 1, True, needs_proof=needs_proof)
        claims |= {limit.text: self.limit_claim(limit, student) for limit in self.limits}
        return {name: replace(one, seen=(seen or {}).get(name, 0)) for name, one in claims.items()}

    def kind(self, limit: Limit, played: Episodes) -> int:
        return min(self.baseline.figures.kind(limit.key), played.figures.kind(limit.key))

    def limit_claim(self, limit: Limit, played: Episodes) -> Claim:
        kind = self.kind(limit, played)
        return limit.claim(played, kind, limit.figures(self.baseline.teacher, kind))

    def merit(self, played: Episodes) -> np.ndarray:
        """Each episode's return, less what it costs towards the other claims, for a search.

        Using up any claim's allowance costs about as much as using up the return's tolerance.
        """
        merit = played.returns - self.first_cap * self.habit.broken_by(played)
        for limit in self.limits:
            kind = self.kind(limit, played)
            excess = np.nan_to_num(-limit.slack(played, kind), nan=-np.inf)
            if limit.is_share(kind):
                merit = merit - 2 * self.first_cap * (excess + limit.allowed_share).clip(0, 1)
            else:
                size = abs(limit.value) or self.limit_claim(limit, played).first_cap
                merit = merit - 4 * self.first_cap * (excess / size + _STEERING_MARGIN).clip(0, 1)
        return merit
