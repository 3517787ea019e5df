"""Bounds that a user puts on a per-episode figure, such as `fell<=0.01`."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fuzzy_gym.certification.claims import Claim
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.tasks.episodes import RUIN, Ending, Episodes
from fuzzy_gym.tasks.figures import FLAG, NUMBER, STATISTICS, ZERO_OR_ONE, Figures

# A limit on an extreme is met by no breach at all, in enough episodes to bound their share so.
BREACH_SHARE = 0.02
_FORM = re.compile(
    r"(?P<figure>.+?)\s*(?P<sign><=?|>=?|≤|≥)\s*(?P<value>[^<>=%]+?)\s*(?P<percent>%?)"
)
_STATISTIC = re.compile(rf"({'|'.join(STATISTICS)})\s*\(\s*(.+?)\s*\)")
# A number's first cap is at most so many times the room that the teacher leaves to the limit,
# and at least so many of its deviations.
_CAP_IN_SLACKS, _CAP_IN_DEVIATIONS = 50, 4


@dataclass(frozen=True)
class Limit:
    """`key<=value` or `key>=value`, where the key may be wrapped as in `max(key)`.

    A bare flag counts 1 in an episode that ever set it, a bare number is its mean over the
    episode, and `last` is its final value. Those limit the mean over episodes. `max` and `min`
    must hold in each episode.
    """

    text: str
    key: str
    statistic: str | None
    at_most: bool
    value: float

    @classmethod
    def parse(cls, text: str) -> "Limit":
        form = _FORM.fullmatch(text.strip()) if isinstance(text, str) else None
        try:
            value = float(form["value"].replace("\N{MINUS SIGN}", "-")) if form else math.nan
        except ValueError:
            value = math.nan
        if form is None or not math.isfinite(value):
            raise FuzzyGymError(
                f'cannot read the limit {text!r}; write it as "fell<=0.01" or "max(torque)<=5", in '
                "quotes so that the shell leaves it alone"
            )
        wrapped = _STATISTIC.fullmatch(form["figure"])
        statistic, key = wrapped.groups() if wrapped else (None, form["figure"])
        value /= 100 if form["percent"] else 1
        return cls(text.strip(), key, statistic, form["sign"][0] in "<≤", value)

    def require_testable(self, seen: Figures) -> None:
        if self.key not in seen.table:
            raise FuzzyGymError(
                f"the limit {self.text!r} is on {self.key!r}, which never appeared in `info`. "
                f"The keys that did are {', '.join(sorted(seen.table))}"
            )
        extreme = f"{'max' if self.at_most else 'min'}({self.key})"
        require(
            not (seen.kind(self.key) == FLAG and self.is_share(FLAG) and self.allowed_share <= 0),
            f"no number of episodes can show {self.text!r}. Allow a share, such as 1% of episodes, "
            f"or put the limit on {extreme}, which no episode that is played may break",
        )

    @property
    def in_each_episode(self) -> bool:
        return self.statistic in ("max", "min")

    def counts_as_flag(self, kind: int) -> bool:
        """A number that is only ever 0 or 1 does, where that is the stricter reading."""
        could_be = kind == ZERO_OR_ONE and self.at_most and 0 <= self.value < 1
        return self.statistic is None and (kind == FLAG or could_be)

    def is_share(self, kind: int) -> bool:
        """Whether each episode's figure lies from 0 to 1 by its nature."""
        return not self.in_each_episode and (kind == FLAG or self.counts_as_flag(kind))

    @property
    def allowed_share(self) -> float:
        return self.value if self.at_most else 1 - self.value

    def figures(self, played: Episodes, kind: int) -> np.ndarray:
        """One for each episode; NaN if it never gave the number, and the worst if it diverged."""
        is_flag = self.counts_as_flag(kind)
        values = played.figures.values(self.key, "max" if is_flag else self.statistic or "mean")
        if kind != NUMBER:  # some environments give such a key only when it is set
            values = np.nan_to_num(values, nan=0.0)
        worst = float(self.at_most) if is_flag or kind == FLAG else self._sign * np.inf
        return np.where(played.endings == Ending.DIVERGED, worst, values)

    def slack(self, played: Episodes, kind: int) -> np.ndarray:
        """How far each episode's figure is on the right side of the limit."""
        return (self._sign * (self.value - self.figures(played, kind))).clip(RUIN, -RUIN)

    def claim(self, played: Episodes, kind: int, teachers: np.ndarray) -> Claim:
        """`teachers` are the teacher's figures, which set the cap before any student plays."""
        slack = self.slack(played, kind)
        given, doubted = slack[~np.isnan(slack)], _is_often_missing(slack, teachers)
        if self.in_each_episode:
            return Claim(-1.0 * (given < 0), BREACH_SHARE, 1, True, strict=True, doubted=doubted)
        if self.is_share(kind):
            allowed = self.allowed_share
            gains = (slack - allowed).round(12)
            return Claim(gains, allowed, 1, bounded=True, strict=allowed <= 0)
        usual = teachers[np.isfinite(teachers)]
        room = abs(self.value - usual.mean()) if len(usual) else abs(self.value)
        cap = min(abs(self.value) or math.inf, _CAP_IN_SLACKS * room)
        cap = max(cap, _CAP_IN_DEVIATIONS * float(usual.std()) if len(usual) else 0)
        return Claim(given, 0, cap or abs(self.value) or 1.0, doubted=doubted)

    def figure_at(self, claim: Claim, gain: float) -> float:
        """The mean figure, or share of breaches, that a mean gain of the claim stands for."""
        if self.in_each_episode:
            return 0.0 - gain
        return self.value - self._sign * (gain + claim.allowance)

    @property
    def _sign(self) -> int:
        return 1 if self.at_most else -1


def _is_often_missing(ours: np.ndarray, teachers: np.ndarray) -> bool:
    """A time to settle, say, is absent from the very episodes that would break a limit on it."""
    usual = float(np.isnan(teachers).mean())
    noise = 3 * math.sqrt(usual * (1 - usual) * (1 / len(ours) + 1 / len(teachers)))
    return usual < 0.5 and bool(np.isnan(ours).mean() > usual + BREACH_SHARE + noise)


def read_limits(texts: str | Sequence[str] | None) -> tuple[Limit, ...]:
    listed = [texts] if isinstance(texts, str) else texts or []
    require(
        isinstance(listed, list | tuple), f'limits are text such as "fell<=0.01", not {texts!r:.80}'
    )
    return tuple(dict.fromkeys(map(Limit.parse, listed)))
