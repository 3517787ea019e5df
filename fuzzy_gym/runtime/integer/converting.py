"""Choosing the scales that turn a policy into an integer one."""

from dataclasses import replace
from typing import Any

import numpy as np

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.heads import Continuous, Head
from fuzzy_gym.runtime.integer.arithmetic import (
    INT16_MAX,
    MOST_BIAS,
    Scales,
    Signals,
    fold,
    sum_exponents,
)
from fuzzy_gym.runtime.integer.program import Lookup, Rules, reader_for, remembered_signals
from fuzzy_gym.runtime.layers import Layers
from fuzzy_gym.runtime.memory import Memory
from fuzzy_gym.runtime.numbers import EXPONENT_LIMIT, Numbers, fitting_exponents
from fuzzy_gym.runtime.partitions import Lattice, Memberships
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.tables import Dense, Sloped, Sparse

HEADROOM = 4  # a signal saturates at no less than this many times the largest value seen
# A signal with small weights may give up bits, so that its products need no shift: this many, or
# more where nothing else reads it.
_SLACK, _SOLE_SLACK = 3, 7
_WIDEST_BOUNDS = (
    32  # an input never saturates within declared bounds of up to this many half-ranges
)
_FAR_FROM_ZERO = 16  # an input gets an offset if its middle is this many half-ranges from 0
_SILENT = -EXPONENT_LIMIT  # the exponent of a signal that was always 0, and so can take any


def to_integer(policy: Policy, states: np.ndarray, bits: int = 8) -> Policy:
    """The policy in integers: int16 inputs and units, narrow weights, int32 sums and shifts.

    Args:
        policy: Rules, a network or a plain table.
        states: Features (n, d) from every condition that it will meet. For a policy with memory
            they are what the memory hands on, as from `Memory.replay`.
        bits: For weights that are in floating point: 2 to 8, or 12, which takes two bytes.
            Weights in a whole format stay as they are.

    Raises:
        FuzzyGymError: The policy is of another kind, or the states do not fit it.

    Examples:
        >>> from fuzzy_gym import load_policy
        >>> states = np.random.default_rng(0).uniform(-1, 1, (500, 3))
        >>> fixed = to_integer(load_policy("nac/Pendulum-v1"), states)
        >>> fixed.saturated(np.array([0.0, 1.0, 50.0])).tolist()
        [False, False, True]
    """
    require(2 <= bits <= 8 or bits == 12, f"weights can have 2 to 8 bits, or 12, not {bits}")
    width, states = policy.core.observation_space.size, np.asarray(states, dtype=np.float64)
    require(
        states.shape[1:] == (width,) and len(states) and np.isfinite(states).all(),
        f"the states must be finite features of shape (n, {width}), not {states.shape}",
    )
    return _Conversion(policy.in_floats(), states, f"int{bits}").policy()


class _Conversion:
    """Walks through the stages. `signals` and `values` describe what the next one is handed."""

    def __init__(self, policy: Policy, states: np.ndarray, format: str) -> None:
        self.source, self.values, self.format = policy, states, format
        self.kind = reader_for(policy.partition, policy.table)
        self.positions = policy.positions
        self.scales: dict[str, Any] = {}
        self.signals, self.slack = self._inputs()
        if policy.memory is not None:
            self._remember(policy.memory)
        self.handed = self.signals  # keeps the exponents that the first weights settle on
        self.signals, self.slack = self.signals.at(self.positions), self.slack[self.positions]
        self.values, self.unsettled = self.values[:, self.positions], True

    def policy(self) -> Policy:
        source = self.source
        layers = source.layers and self._layers(source.layers)
        partition, table = source.partition, source.table
        if isinstance(table, Sloped):
            partition, table = self._sloped(partition, table)
        else:
            assert isinstance(table, Dense | Sparse)
            table = self._plain(table)
        size = source.observation_space.size
        inputs, origins = self.handed.exponents[:size], self.handed.origins[:size]
        scales = Scales(
            inputs=_stored(np.where(inputs == _SILENT, -14, inputs)),
            offsets=origins.astype(np.float32) if origins.any() else None,
            **self.scales,
        )
        return replace(source, layers=layers, partition=partition, table=table, scales=scales)

    def _inputs(self) -> tuple[Signals, np.ndarray]:
        space, partition = self.source.observation_space, self.source.partition
        low, high = self.values.min(axis=0), self.values.max(axis=0)
        if self.kind is Lookup:
            for position, edges in zip(self.positions, partition.landmarks, strict=True):
                low[position] = edges.min(initial=low[position])
                high[position] = edges.max(initial=high[position])
        low, high = low[: space.size], high[: space.size]
        middle, radius = (high + low) / 2, (high - low) / 2
        far = (np.abs(middle) > _FAR_FROM_ZERO * radius) & (radius > 0)
        origins = np.where(far, middle, 0).astype(np.float32).astype(np.float64)
        seen = np.maximum(high - origins, origins - low)
        declared = np.maximum(space.high - origins, origins - space.low)
        widest = np.maximum(HEADROOM * seen, _WIDEST_BOUNDS * radius)
        if (memory := self.source.memory) is not None:  # a change is a small share of the range
            widest[memory.features] = HEADROOM * seen[memory.features]
        respected = (seen <= declared) & (declared <= np.where(seen > 0, widest, 0))
        exponents = _holding(np.where(respected, declared, HEADROOM * seen))
        if isinstance(partition, Lattice):
            require(self.source.memory is None, "a table of discrete states cannot have memory")
            starts, counts = np.array(partition.starts), np.array(partition.counts)
            fits = np.maximum(-starts, starts + counts) <= INT16_MAX
            origins[self.positions] = np.where(fits, 0, starts + counts // 2)
            exponents[self.positions] = 0
        most = _SLACK if self.kind is Rules else _SOLE_SLACK
        slack = np.where(radius > 0, (_holding(HEADROOM * radius) + most - exponents).clip(0), most)
        if (layers := self.source.layers) and layers.weights and layers.bypass:
            slack[:] = 0  # one coarse input in the bypass would coarsen every unit beside it
        return Signals(exponents, origins), slack

    def _remember(self, memory: Memory) -> None:
        """What the memory reads keeps its finest scale."""
        exponents, head, size = self.signals.exponents, self.source.head, memory.n_features
        kept = memory.features
        exponents[kept] = np.where(exponents[kept] == _SILENT, -14, exponents[kept])
        for term in memory.integrals * len(memory.integrals):  # integrals may share a feature
            exponents[list(term.features)] = exponents.take(term.features).max()
        largest = np.abs(self.values[:, size:]).max(axis=0)
        if memory.integrals:
            seen = largest[[term in memory.integrals for term in memory.terms]]
            own = _holding(np.minimum(HEADROOM * np.where(seen > 0, seen, np.inf), memory.rates[0]))
            summed = exponents[[term.feature for term in memory.integrals]]
            self.scales["integrals"] = _stored(np.maximum(own, summed))
        if memory.depths("action"):
            self.scales["actions"] = _stored(
                _action_exponents(head, self.source.core.outputs(self.values))
            )
        self.signals = remembered_signals(
            memory, self.signals, self.scales.get("integrals"), self.scales.get("actions")
        )
        self.slack = np.append(self.slack, np.zeros(len(memory.terms), int))
        self.slack[kept] = 0

    def _layers(self, layers: Layers) -> Layers:
        features, rounded, constants, units = self.values, [], [], []
        for weights, biases in zip(layers.weights, layers.biases, strict=True):
            rounded.append(self._rounded(weights))
            lost = (weights.values - rounded[-1].values) @ self.values.mean(axis=0)
            biases = Numbers.of(biases.values + lost) if lost.any() else biases
            constants.append(biases)
            self.values = np.maximum(self.values @ rounded[-1].values.T + biases.values, 0)
            folded = np.abs(fold(rounded[-1], biases.values, self.signals.origins))
            # A bias far above its unit's range would cost the other biases their precision.
            finest = _holding(np.maximum(HEADROOM * self.values.max(axis=0), folded / 8))
            units.append(np.maximum(finest, sum_exponents(rounded[-1], self.signals.exponents)[1]))
            self.signals, self.slack = (
                Signals.from_zero(units[-1]),
                np.full(len(finest), _SOLE_SLACK),
            )
        if layers.bypass and units:
            self.signals = self.signals.then(self.handed.at(self.positions))
            units[-1] = self.signals.exponents[: len(units[-1])]
            self.slack = np.append(self.slack, np.zeros(len(self.positions), int))
            self.values = np.hstack([self.values, features])
        self.units = units
        return replace(layers, weights=tuple(rounded), biases=tuple(constants))

    def _sloped(self, partition: Any, table: Sloped) -> tuple[Any, Sloped]:
        head, outputs = self.source.head, table.read(partition.locate(self._some_values()))
        slopes, values = self._rounded(table.slopes), table.values
        if self.source.is_network:
            self.scales["units"] = tuple(map(_stored, self.units))
        if self.kind is Rules:
            before, partition = partition.origins, self._memberships(partition)
            moved = np.matvec(table.slopes.values, partition.origins - before)
            values = Numbers.of(values.values + moved) if moved.any() else values
        if slopes is not table.slopes:
            values = self._compensated(values, table.slopes.values - slopes.values, partition)
        folded = fold(slopes, values.values, self.signals.origins - partition.origins[:, None])
        sums = sum_exponents(slopes, self.signals.exponents)[1]
        finest = np.maximum(sums, _holding(np.abs(folded) / MOST_BIAS * INT16_MAX / 2)).max(axis=0)
        if head.chooses:
            exponents = np.full(head.n_outputs, finest.max(initial=_SILENT))
        else:
            exponents = np.maximum(finest, _action_exponents(head, outputs))
        self.scales["outputs"] = _stored(exponents)
        return partition, Sloped(values, slopes)

    def _compensated(self, values: Numbers, lost: np.ndarray, partition: Any) -> Numbers:
        """Constants that make up for what the rounded slopes lose, at each rule's usual state."""
        _, weights, offsets, _ = partition.locate(self._some_values())
        usual = np.einsum("nr,nrd->rd", weights, offsets) / (weights.sum(axis=0)[:, None] + 1e-12)
        return Numbers.of(values.values + np.matvec(lost, usual)) if lost.any() else values

    def _memberships(self, partition: Memberships) -> Memberships:
        inputs, centers = self.signals.exponents, partition.centers
        narrow = Numbers.of(centers.values, "int8")
        close = np.abs(narrow.values - centers.values) <= np.ptp(self.values, axis=0) / 100
        if centers.bits <= 8 or (self.format != "int12" and close.all()):
            centers = narrow
        weights = np.abs(partition.scale.values)
        exponents = np.where(weights > 0, fitting_exponents(weights, "int8"), _SILENT)
        offsets = np.maximum(
            self.values.max(axis=0) - centers.values, centers.values - self.values.min(axis=0)
        )
        farthest = 2 * (offsets * weights).max() * INT16_MAX / Rules.reach_for(len(inputs))
        distance = max(_holding(farthest), (inputs + exponents).max())
        self.scales["distance"] = _stored([distance])
        scale = Numbers.on_grid(weights, "int8", exponents)
        return replace(partition, centers=centers, scale=scale)

    def _plain(self, table: Dense | Sparse) -> Dense | Sparse:
        head, values = self.source.head, table.values.values
        format = table.values.format if table.values.is_whole else self.format
        if isinstance(head, Continuous):
            values = values.clip(*head.limits)
        largest = np.abs(values).max(axis=None if head.chooses else 0, initial=0)
        rounded = Numbers.on_grid(values, format, np.atleast_1d(fitting_exponents(largest, format)))
        if head.chooses:  # rounding must not make a tie of a row's best
            best = values == values.max(axis=1, keepdims=True, initial=-np.inf)
            tied = rounded.codes == rounded.codes.max(axis=1, keepdims=True, initial=-128)
            rounded = replace(rounded, codes=rounded.codes - (tied & ~best))
        outputs = np.broadcast_to(rounded.powers, head.n_outputs)
        if not head.chooses:
            outputs = _action_exponents(head, values).clip(outputs - 15, outputs)
        self.scales["outputs"] = _stored(outputs)
        self._settle(np.where(self.signals.exponents == _SILENT, -14, self.signals.exponents))
        return replace(table, values=rounded)

    def _rounded(self, weights: Numbers) -> Numbers:
        """Settles the exponents of the signals, and puts the weights in a whole format."""
        values, finest = weights.values, self.signals.exponents
        largest = np.abs(values).reshape(-1, len(finest)).max(axis=0, initial=0)
        shared = weights.is_whole and not weights.has_column_exponents
        if weights.is_whole:
            columns = np.zeros_like(finest) + (
                0 if weights.exponents is None else weights.exponents
            )
        else:
            columns = fitting_exponents(largest, self.format)
        used, silent = shared | (largest > 0), finest == _SILENT
        products = (columns + finest)[used & ~silent]
        top = products.max() if len(products) else -20
        coarsest = np.where(silent, EXPONENT_LIMIT, finest + self.slack * (self.format != "int12"))
        aligned = np.where(used, (top - columns).clip(finest, coarsest), finest)
        self._settle(np.where(silent & ~used, -14, aligned))
        tied = top - self.signals.exponents
        if shared:
            return weights
        columns = np.where(used, columns, tied)
        if weights.is_whole:
            return Numbers.on_grid(values, weights.format, columns, weights.row_exponents)
        if not self.source.is_network:  # too small for an array of shifts to pay
            return Numbers.on_grid(values, self.format, tied)
        rows = fitting_exponents(np.abs(np.ldexp(values, -columns)).max(axis=-1), self.format)
        return Numbers.on_grid(values, self.format, columns, rows.clip(-8, 0))

    def _settle(self, exponents: np.ndarray) -> None:
        self.signals.exponents[:] = exponents
        if self.unsettled:
            self.handed.exponents[self.positions], self.unsettled = exponents, False

    def _some_values(self) -> np.ndarray:
        return self.values[:: 1 + len(self.values) // 5000]


def _holding(magnitudes: Any) -> np.ndarray:
    """The finest exponents at which these fit an int16."""
    return np.where(magnitudes > 0, fitting_exponents(magnitudes, "int16"), _SILENT)


def _action_exponents(head: Head, outputs: np.ndarray) -> np.ndarray:
    """For each dimension's position: all of its range or, if that is far wider, what was used."""
    if not isinstance(head, Continuous):
        return _holding(np.maximum(head.space.high - head.space.low, 1))
    widest = np.abs(head.limits).max(axis=0)
    used = HEADROOM * np.abs(outputs.clip(*head.limits)).max(axis=0)
    reach = np.where(widest <= 16 * used, widest, np.where(used > 0, used, np.minimum(widest, 1)))
    return np.where(reach > 0, _holding(widest if head.rescales else reach), -14)


def _stored(exponents: Any) -> np.ndarray:
    return np.clip(exponents, -EXPONENT_LIMIT, EXPONENT_LIMIT).astype(np.int32)
