"""Choosing the few terms that explain the teacher's labels, and their rates."""

import math
from collections.abc import Sequence
from itertools import combinations, product

import numpy as np

from fuzzy_gym.compression.students.memory.history import History, Kept, Sum
from fuzzy_gym.compression.students.memory.regression import Regression
from fuzzy_gym.runtime.memory import Change, Earlier, EarlierAction

_LAGS, _ACTION_LAGS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16), (1, 2, 3)
_LEAKS = (0.01, 0.03, 0.1, 0.25, 0.5)
_LIMITS = 2.0 ** -np.arange(1, 9)  # as shares of the largest sum
_MOST_CANDIDATES, _MOST_TERMS = 1500, 32
_EXPLAINED = 1e-5  # of the variance: what is left is rounding
# A term must leave this much less than a change over one step would, for the state that it takes.
_DEARER = 1.1
_CHANGES_TRIED, _TUNING_ROUNDS = 3, 10
# As multiples of the least error: a sum that is tuned, and rates that are given fewer digits.
_WORTH_TUNING, _ROUNDING_SLACK = 1.15, 1.03
_HEADROOM = 2.0  # of a limit that the teacher has not shown, over the largest sum


class Chooser:
    """Forward selection among all plain terms, each step followed by a look at the earlier ones.

    If only a `window` of the latest observations decides the labels, no term reaches further.
    """

    def __init__(self, history: History, seed: int, window: float = math.inf) -> None:
        self._history, self._seed, self._window = history, seed, window
        self._varying = np.flatnonzero(np.ptp(history.present, axis=0)).tolist()
        self._candidates = self._every_term()
        self._columns = history.columns(self._candidates)
        self._prices = np.array([_price(term) for term in self._candidates])

    def error(self, terms: Sequence[Kept]) -> float:
        """The share of the labels' variance that the features and these terms leave."""
        return self._beside(terms).error + _EXPLAINED

    def choose(self, least_gain: float) -> list[Kept]:
        """Terms that each remove `least_gain` of the error, the most telling first.

        With many features each can matter less, and the bar is lower in proportion.
        """
        bar = 1 - least_gain * min(1, 4 / max(len(self._varying), 1))
        terms: list[Kept] = []
        while len(terms) < _MOST_TERMS and (term := self._best(terms, bar)):
            terms.append(term)
        for term in terms[:] * (len(terms) > 1):
            # It may have stood in for terms that came after it.
            others = [own for own in terms if own is not term]
            better = self._best(others, bar, term)
            terms = [better if own is term else own for own in terms] if better else others
        return [self._plainest(term) for term in terms]

    def _best(self, terms: list[Kept], bar: float, holder: Kept | None = None) -> Kept | None:
        """The term to add to these, if any is good enough. It may be `holder` as it is."""
        fit = self._beside(terms)
        if not self._varying or fit.error < _EXPLAINED:
            return None
        # A slope in each cell is quick to try, but only new cells show all that a term tells.
        costs = (fit.errors_with(self._columns) + _EXPLAINED) * self._prices
        finalists = [holder, *_leaders(self._candidates, costs)]
        errors = {own: self.error([*terms, own]) for own in finalists if own and own not in terms}
        sums = [own for own in errors if isinstance(own, Sum)]
        start = min(sums, key=errors.__getitem__, default=None)
        is_near = start and errors[start] <= _WORTH_TUNING * min(errors.values())
        errors = {own: errors[own] for own in errors if own not in sums or own is holder}
        if start and is_near:
            tuned = self._tuned(start, fit)
            errors[tuned] = self.error([*terms, tuned])
        best = min(errors, key=lambda own: errors[own] * _price(own), default=None)
        return best if best and errors[best] < bar * (fit.error + _EXPLAINED) else None

    def _beside(self, terms: Sequence[Kept]) -> Regression:
        return Regression(self._history, self._history.columns(terms), self._seed)

    def _every_term(self) -> list[Kept]:
        history = self._history
        most = max(_MOST_CANDIDATES // 2, len(self._varying))
        lags = range(1, int(self._window)) if self._window < math.inf else _LAGS
        changes: list[Kept] = [Change(own, lag) for lag in lags for own in self._varying]
        if self._window < math.inf:
            return changes[: 2 * most]
        errors = self._errors()
        reaches = np.abs(history.columns(errors)).max(axis=0, initial=0)
        sums = [own._replace(leak=leak) for leak in (0.0, *_LEAKS) for own in errors] + [
            own._replace(limit=reach * share)
            for share in _LIMITS
            for own, reach in zip(errors, reaches, strict=True)
        ]
        actions = [
            EarlierAction(*own[::-1]) for own in product(_ACTION_LAGS, range(history.n_actions))
        ]
        return [*changes[:most], *actions, *sums[:most]]

    def _errors(self) -> list[Sum]:
        """What a controller might sum: a feature, or a difference that the teacher drives to 0."""
        settled, spreads = self._history.settled, self._history.present.std(axis=0)
        settled = settled[:: 1 + len(settled) // 1000]
        levels = np.median(settled, axis=0)
        errors = [Sum(own) for own in self._varying]
        errors += [
            Sum(own, setpoint=float(levels[own]))
            for own in self._varying
            if abs(levels[own]) > 0.1 * spreads[own]
        ]
        pairs = combinations(self._varying, 2)
        gaps = {
            (one, other): np.median(np.abs(settled[:, one] - settled[:, other]))
            / max(spreads[one], spreads[other])
            for one, other in pairs
        }
        nearest = sorted(gaps, key=gaps.__getitem__)[: len(self._varying)]
        return errors + [Sum(*pair) for pair in nearest if gaps[pair] < 0.5]

    def _tuned(self, start: Sum, fit: Regression) -> Sum:
        """By a pattern search on its three rates, and then with as few digits as will do."""
        history = self._history
        summed = history.present[:, start.feature] - (
            0 if start.minus is None else history.present[:, start.minus]
        )
        best = start._replace(limit=min(start.limit, self._reach(start)))
        stride, shift, least_leak = 1.0, 0.2 * float(summed.std()), 0.5 / history.length
        for _ in range(_TUNING_ROUNDS):
            factors = [2**-stride, 2**stride]
            leaks = [0.0, *(min((best.leak or least_leak) * own, 0.9) for own in factors)]
            shifts = [0.0, -shift * stride**2, shift * stride**2]
            near = [
                best._replace(limit=best.limit * factor, leak=leak, setpoint=best.setpoint + step)
                for factor, leak, step in product([1, *factors], [best.leak, *leaks], shifts)
            ]
            best, stride = near[np.argmin(fit.errors_with(history.columns(near)))], 0.6 * stride
        allowed = _ROUNDING_SLACK * fit.errors_with(history.columns([best]))[0] + _EXPLAINED / 10
        for name, plainest in (("leak", 0.0), ("setpoint", 0.0), ("limit", None)):
            value = getattr(best, name)
            first = _rounded(_HEADROOM * self._reach(best), 1) if plainest is None else plainest
            values = [first, *(_rounded(value, digits) for digits in range(1, 7))]
            near = [best._replace(**{name: own}) for own in values]  # type: ignore[arg-type]
            good = np.flatnonzero(fit.errors_with(history.columns(near)) <= allowed)
            best = near[good[0]] if len(good) else best
        return best

    def _reach(self, term: Sum) -> float:
        return float(np.abs(self._history.columns([term._replace(limit=np.inf)])).max()) or 1.0

    def _plainest(self, term: Kept) -> Kept:
        """Beside the feature itself, its change and its earlier value tell the same."""
        if not isinstance(term, Change):
            return term
        earlier = Earlier(term.feature, term.lag)
        change_spread, spread = self._history.columns([term, earlier]).std(axis=0)
        return earlier if spread < change_spread else term


def _leaders(terms: list[Kept], costs: np.ndarray) -> list[Kept]:
    """The cheapest of each kind, and the cheapest few changes over one step."""
    order = [terms[i] for i in np.argsort(costs, kind="stable")]
    firsts = {type(own): own for own in reversed(order)}
    steps = [own for own in order if isinstance(own, Change) and own.lag == 1]
    return list(dict.fromkeys([*steps[:_CHANGES_TRIED], *firsts.values()]))


def _price(term: Kept) -> float:
    if isinstance(term, Sum):
        return _DEARER
    return (_DEARER if isinstance(term, EarlierAction) else 1) * _DEARER ** math.log2(term.lag)


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")
