"""Tables as a family: on each grid and in each basis, more and more components."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from fuzzy_gym.compression.candidates import Candidate
from fuzzy_gym.compression.students.family import Bench, Offer
from fuzzy_gym.compression.students.tables.tabulation import (
    MAX_TABULATED_CELLS,
    Tabulation,
    default_bins,
    planned_counts,
    tabulate,
)
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.integer.converting import to_integer

_AUTO_METHODS = ("table", "dct", "svd", "db4")
_MOST_AUTO_FEATURES = 4
_SIZES = tuple(round(2 ** (half / 2)) for half in range(1, 25))  # 1, 2, 3, 4, 6, ... 4096
_MOST_SEARCHED_GAUSSIANS = 128
_HALVINGS = 4
# Beside trained students, tables come first for discrete states, and late for continuous ones.
_DISCRETE_HANDICAP, _CONTINUOUS_HANDICAP = 0.01, 2.0


@dataclass
class _Series:
    """One method on one grid. Nothing that is left of it takes fewer than `least_bytes`."""

    n_bins: int
    method: str
    sizes: list[int | None]
    least_bytes: int
    wide: list[Candidate] = field(default_factory=list)
    narrowed: int = 0


class Tables:
    def __init__(self, bench: Bench) -> None:
        self._bench, self._standings = bench, bench.standings
        self._request = request = bench.workshop.request
        teacher, plan = bench.workshop.teacher, bench.workshop.task.plan
        self._space = teacher.observation_space
        self._tabulations: dict[int, Tabulation] = {}
        self._series: list[_Series] = []
        has_state = teacher.has_memory or plan.teacher_keeps_state
        require(
            not (has_state and request.needs_table),
            "a table needs a teacher whose action depends on the observation alone, and this one "
            "keeps a state. Use --method auto",
        )
        is_small = sum(~self._space.discrete) <= _MOST_AUTO_FEATURES
        if request.needs_table or (is_small and not has_state):
            self._series = list(self._every_series())

    def offer(self) -> Offer | None:
        wanted = [
            series
            for series in self._series
            if (series.sizes or self._may_narrow(series))
            and self._standings.wants(series.least_bytes)
        ]
        if not wanted or self._standings.is_matched:
            return None
        series = min(wanted, key=lambda own: own.least_bytes)
        handicap = _DISCRETE_HANDICAP if self._space.discrete.all() else _CONTINUOUS_HANDICAP
        title = f"{series.method} on {series.n_bins} bins"
        return Offer(title, series.least_bytes, partial(self._make, series), handicap)

    def _every_series(self) -> Iterator[_Series]:
        """The usual grid and coarser ones: in a small policy the edges are most of the bytes."""
        request, space = self._request, self._space
        methods: tuple[str, ...] = (request.method,)
        if request.method == "auto":
            methods = ("table",) if request.integer else _AUTO_METHODS
        finest = request.grid.n_bins or default_bins(space)
        is_fixed = request.grid.n_bins or request.components or space.discrete.all()
        coarser = [] if is_fixed else [finest >> times for times in range(1, _HALVINGS + 1)]
        for n_bins in [finest, *(n for n in coarser if n >= 2)]:
            counts = planned_counts(space, n_bins)
            edge_bytes = 0 if is_fixed else 2 * (sum(counts) - len(counts))
            for method in methods if math.prod(counts) <= MAX_TABULATED_CELLS else ():
                most = _MOST_SEARCHED_GAUSSIANS if method.endswith("gmm") else math.inf
                sizes: list[int | None] = [size for size in _SIZES if size <= most]
                if request.components or method == "table":
                    sizes = [request.components]
                yield _Series(n_bins, method, sizes, edge_bytes + 1)

    def _may_narrow(self, series: _Series) -> bool:
        """The last size gets a try in float8 if it passed in float16, or was too large for it."""
        if series.narrowed == len(series.wide) or self._request.components or self._request.integer:
            return False
        wide = series.wide[-1]
        trial = self._standings.trial_of(wide)
        return trial.accepted if trial else not self._standings.wants(wide.policy.nbytes)

    def _make(self, series: _Series) -> Iterator[Candidate]:
        if self._may_narrow(series):
            candidate = self._build(series, series.wide[-1].components, "float8")
            series.narrowed = len(series.wide)
            series.least_bytes = max(series.least_bytes, candidate.policy.nbytes)
        else:
            try:
                candidate = self._build(series, series.sizes.pop(0), "float16")
            except FuzzyGymError:  # too many actions or entries for a table
                if self._request.needs_table:
                    raise
                series.sizes.clear()
                return
            if series.wide and candidate.policy.nbytes == series.wide[-1].policy.nbytes:
                series.sizes.clear()  # the basis has nothing more to add
                return
            series.wide.append(candidate)
            series.least_bytes = max(series.least_bytes, candidate.policy.nbytes // 2)
        if not self._is_outdone(candidate):
            yield candidate

    def _is_outdone(self, candidate: Candidate) -> bool:
        """Whether a smaller trained student is nearer to the teacher, so that it need not play."""
        error = self._bench.store.error
        return any(
            trial.candidate.tabulation is None
            and trial.nbytes <= candidate.policy.nbytes
            and error(trial.candidate.policy) < error(candidate.policy)
            for trial in self._standings.trials
        )

    def _build(self, series: _Series, components: int | None, format: str) -> Candidate:
        workshop, n_bins = self._bench.workshop, series.n_bins
        if n_bins not in self._tabulations:
            features = workshop.demonstrations.features.astype("float32")
            options = replace(self._request.grid, n_bins=n_bins)
            masked = workshop.task.masked
            self._tabulations[n_bins] = tabulate(workshop.teacher, features, options, masked)
        tabulation = self._tabulations[n_bins]
        if components is None:
            policy = tabulation.pruned(format)
        else:
            policy = tabulation.projected(series.method, components, format, self._request.seed)
        if self._request.integer:
            policy, format = to_integer(policy, workshop.demonstrations.features), "int8"
        return Candidate(series.method, components, format, policy, tabulation=tabulation)
