"""The family of tables: more and more components, on each grid and in each basis."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from fuzzy_gym.compression.candidates import Candidate
from fuzzy_gym.compression.students.family import Proposal, SearchContext
from fuzzy_gym.compression.tabulation import (
    MAX_TABULATED_CELLS,
    Tabulation,
    default_bins,
    planned_counts,
    tabulate,
)
from fuzzy_gym.compression.teachers import Teacher
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.integer.converting import to_integer

_AUTO_METHODS = ("table", "dct", "svd", "db4")
_MAX_AUTO_FEATURES = 4
_SIZES = tuple(round(2 ** (half / 2)) for half in range(1, 25))  # 1, 2, 3, 4, 6, ... 4096
_MAX_SEARCHED_GAUSSIANS = 128
_HALVINGS = 4
# Beside trained students, tables come first for discrete states, and late for continuous ones.
_DISCRETE_PENALTY, _CONTINUOUS_PENALTY = 0.01, 2.0


@dataclass
class _Series:
    """The sizes of one method on one grid.

    Attributes:
        sizes: The numbers of components that are still to be tried.
        min_bytes: A lower bound on the size of those.
        wide: The candidates so far in float16.
        narrowed: How many of those there were at the last try in float8.
    """

    n_bins: int
    method: str
    sizes: list[int | None]
    min_bytes: int
    wide: list[Candidate] = field(default_factory=list)
    narrowed: int = 0


class TableSearch:
    """Proposes tables. It needs the teacher itself, to query it in cells that no episode visits."""

    def __init__(self, context: SearchContext, teacher: Teacher) -> None:
        self._context, self._leaderboard, self._teacher = context, context.leaderboard, teacher
        self._options = options = context.options
        self._space = teacher.observation_space
        self._tabulations: dict[int, Tabulation] = {}
        self._series: list[_Series] = []
        has_state = teacher.has_memory or context.task.execution.teacher_keeps_state
        require(
            not (has_state and options.needs_table),
            "a table needs a teacher whose action depends on the observation alone, and this one "
            "keeps a state. Use --method auto",
        )
        is_small = sum(~self._space.discrete) <= _MAX_AUTO_FEATURES
        if options.needs_table or (is_small and not has_state):
            self._series = list(self._all_series())

    def propose(self) -> Proposal | None:
        wanted = [
            series
            for series in self._series
            if (series.sizes or self._may_narrow(series))
            and self._leaderboard.could_win(series.min_bytes)
        ]
        if not wanted or self._leaderboard.matches_teacher:
            return None
        series = min(wanted, key=lambda series: series.min_bytes)
        penalty = _DISCRETE_PENALTY if self._space.discrete.all() else _CONTINUOUS_PENALTY
        description = f"{series.method} on {series.n_bins} bins"
        return Proposal(description, series.min_bytes, partial(self._build_next, series), penalty)

    def _all_series(self) -> Iterator[_Series]:
        """The usual grid and coarser ones: in a small policy the edges are most of the bytes."""
        options, space = self._options, self._space
        methods: tuple[str, ...] = (options.method,)
        if options.method == "auto":
            methods = ("table",) if options.integer else _AUTO_METHODS
        finest = options.grid.n_bins or default_bins(space)
        is_fixed = options.grid.n_bins or options.components or space.discrete.all()
        coarser = [] if is_fixed else [finest >> times for times in range(1, _HALVINGS + 1)]
        for n_bins in [finest, *(n for n in coarser if n >= 2)]:
            counts = planned_counts(space, n_bins)
            edge_bytes = 0 if is_fixed else 2 * (sum(counts) - len(counts))
            for method in methods if math.prod(counts) <= MAX_TABULATED_CELLS else ():
                max_size = _MAX_SEARCHED_GAUSSIANS if method.endswith("gmm") else math.inf
                sizes: list[int | None] = [size for size in _SIZES if size <= max_size]
                if options.components or method == "table":
                    sizes = [options.components]
                yield _Series(n_bins, method, sizes, edge_bytes + 1)

    def _may_narrow(self, series: _Series) -> bool:
        """The last size gets a try in float8 if it passed in float16, or was too large for it."""
        if series.narrowed == len(series.wide) or self._options.components or self._options.integer:
            return False
        wide = series.wide[-1]
        trial = self._leaderboard.trial_of(wide)
        return trial.accepted if trial else not self._leaderboard.could_win(wide.policy.nbytes)

    def _build_next(self, series: _Series) -> Iterator[Candidate]:
        if self._may_narrow(series):
            candidate = self._build(series, series.wide[-1].components, "float8")
            series.narrowed = len(series.wide)
            series.min_bytes = max(series.min_bytes, candidate.policy.nbytes)
        else:
            try:
                candidate = self._build(series, series.sizes.pop(0), "float16")
            except FuzzyGymError:  # too many actions or entries for a table
                if self._options.needs_table:
                    raise
                series.sizes.clear()
                return
            if series.wide and candidate.policy.nbytes == series.wide[-1].policy.nbytes:
                series.sizes.clear()  # the basis has nothing more to add
                return
            series.wide.append(candidate)
            series.min_bytes = max(series.min_bytes, candidate.policy.nbytes // 2)
        if not self._is_dominated(candidate):
            yield candidate

    def _is_dominated(self, candidate: Candidate) -> bool:
        """Whether a smaller trained student imitates better, so that evaluation is pointless."""
        error = self._context.dataset.imitation_error
        return any(
            trial.candidate.tabulation is None
            and trial.nbytes <= candidate.policy.nbytes
            and error(trial.candidate.policy) < error(candidate.policy)
            for trial in self._leaderboard.trials
        )

    def _build(self, series: _Series, components: int | None, format: str) -> Candidate:
        context, n_bins = self._context, series.n_bins
        if n_bins not in self._tabulations:
            features = context.demonstrations.features.astype("float32")
            grid = replace(self._options.grid, n_bins=n_bins)
            masked = context.task.masked
            self._tabulations[n_bins] = tabulate(self._teacher, features, grid, masked)
        tabulation = self._tabulations[n_bins]
        if components is None:
            policy = tabulation.pruned(format)
        else:
            policy = tabulation.projected(series.method, components, format, self._options.seed)
        if self._options.integer:
            policy, format = to_integer(policy, context.demonstrations.features), "int8"
        return Candidate(series.method, components, format, policy, tabulation=tabulation)
