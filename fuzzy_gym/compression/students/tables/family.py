"""Searching for the coarsest grid and the fewest components that keep the return."""

import math
from collections.abc import Iterator
from dataclasses import replace

from fuzzy_gym.compression.judging import Candidate
from fuzzy_gym.compression.selection import Selector
from fuzzy_gym.compression.students.tables.tabulation import (
    MAX_TABULATED_CELLS,
    Tabulation,
    default_bins,
    planned_counts,
    tabulate,
)
from fuzzy_gym.compression.workshop import Workshop

_AUTO_METHODS = ("table", "dct", "svd", "db4")
_MOST_AUTO_FEATURES = 4
_SIZES = tuple(round(2 ** (half / 2)) for half in range(1, 25))  # 1, 2, 3, 4, 6, ... 4096
_MOST_SEARCHED_GAUSSIANS = 128
_HALVINGS = 4
_UNPLAYED_COMPONENTS = 32


class GridSearch:
    def __init__(self, workshop: Workshop, selector: Selector) -> None:
        request = workshop.request
        self._bench, self._features = workshop, workshop.demonstrations.features.astype("float32")
        self._selector, self._request = selector, request
        self._methods = _AUTO_METHODS if request.method == "auto" else (request.method,)
        self._tabulations: dict[int, Tabulation] = {}
        self._tried: set[tuple[int, str, int | None]] = set()

    def run(self) -> None:
        for n_bins in self._bin_counts():
            for method in self._methods:
                self._search_sizes(n_bins, method)

    def unplayed(self) -> Iterator[Candidate]:
        method, components = self._methods[0], self._request.components or _UNPLAYED_COMPONENTS
        for n_bins in self._bin_counts():
            yield self._build(n_bins, method, None if method == "table" else components, "float16")

    def _bin_counts(self) -> Iterator[int]:
        """The usual grid, then coarser ones: in a small policy the edges are most of the bytes."""
        request, space = self._request, self._bench.teacher.observation_space
        if request.uses_rules and sum(~space.discrete) > _MOST_AUTO_FEATURES:
            return
        finest = request.grid.n_bins or default_bins(space)
        is_fixed = request.grid.n_bins or request.components or space.discrete.all()
        coarser = [] if is_fixed else [finest >> times for times in range(1, _HALVINGS + 1)]
        for n_bins in [finest, *(n for n in coarser if n >= 2)]:
            counts = planned_counts(space, n_bins)
            edge_bytes = 0 if is_fixed else 2 * (sum(counts) - len(counts))
            if math.prod(counts) <= MAX_TABULATED_CELLS and self._selector.wants(edge_bytes + 1):
                yield n_bins

    def _search_sizes(self, n_bins: int, method: str) -> None:
        selector, asked = self._selector, self._request.components
        most = _MOST_SEARCHED_GAUSSIANS if method.endswith("gmm") else math.inf
        sizes = [asked] if asked or method == "table" else [n for n in _SIZES if n <= most]
        previous_bytes = 0
        for components in sizes:
            if selector.must_stop():
                return
            if (n_bins, method, components) in self._tried:
                continue
            wide = self._build(n_bins, method, components, "float16")
            if wide.policy.nbytes == previous_bytes:  # the basis has nothing more to add
                return
            previous_bytes = wide.policy.nbytes
            if selector.wants(wide.policy.nbytes):
                self._tried.add((n_bins, method, components))
                if not selector.judge(wide).accepted:
                    continue
            if asked:
                return
            narrow = self._build(n_bins, method, components, "float8")
            if not selector.wants(narrow.policy.nbytes):
                return
            self._tried.add((n_bins, method, components))
            selector.judge(narrow)

    def _build(self, n_bins: int, method: str, components: int | None, format: str) -> Candidate:
        if n_bins not in self._tabulations:
            bench, options = self._bench, replace(self._request.grid, n_bins=n_bins)
            self._tabulations[n_bins] = tabulate(
                bench.teacher, self._features, options, bench.task.masked
            )
        tabulation = self._tabulations[n_bins]
        if components is None:
            policy = tabulation.pruned(format)
        else:
            policy = tabulation.projected(method, components, format, self._request.seed)
        return Candidate(method, components, format, policy, tabulation=tabulation)
