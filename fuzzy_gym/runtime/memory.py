"""A policy's optional memory: lags, differences and integrals, appended to the features."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.heads import Head
from fuzzy_gym.runtime.numbers import Component, Numbers, require_shape
from fuzzy_gym.runtime.parts import Part, require_sizes
from fuzzy_gym.runtime.spaces import FEATURE_LIMIT, Space

MAX_LAG = 64


class Slot(NamedTuple):
    """A value that a term reads: a feature or action `lag` steps ago, or an integral."""

    kind: str  # "feature", "action" or "integral"
    number: int
    lag: int = 0


@dataclass(frozen=True, eq=False)
class Term(Part):
    """One value that a `Memory` appends to the features."""

    def slots(self, integral: int) -> tuple[Slot, ...]:
        """The slots that the term reads. Its value is the first, minus the second if any.

        `integral` is the number of `Integral` terms that come before this one.
        """
        raise NotImplementedError

    def name(self, features: list[str], head: Head) -> str:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Earlier(Term):
    """A feature `lag` steps ago. Before the episode began, it had its first value."""

    feature: int
    lag: int = 1

    def slots(self, integral: int) -> tuple[Slot, ...]:
        return (Slot("feature", self.feature, _checked_lag(self.lag)),)

    def name(self, features: list[str], head: Head) -> str:
        return f"{features[self.feature]}, {_steps(self.lag)} ago"


@dataclass(frozen=True, eq=False)
class Change(Term):
    """A feature minus its value `lag` steps ago. It is 0 at an episode's first step."""

    feature: int
    lag: int = 1

    def slots(self, integral: int) -> tuple[Slot, ...]:
        return Slot("feature", self.feature), Slot("feature", self.feature, _checked_lag(self.lag))

    def name(self, features: list[str], head: Head) -> str:
        return f"change in {features[self.feature]}" + f" over {self.lag} steps" * (self.lag > 1)


@dataclass(frozen=True, eq=False)
class EarlierAction(Term):
    """One dimension of the action `lag` steps ago, as `Head.to_positions` encodes it.

    It is 0 before the episode began.
    """

    dimension: int
    lag: int = 1

    def slots(self, integral: int) -> tuple[Slot, ...]:
        return (Slot("action", self.dimension, _checked_lag(self.lag)),)

    def name(self, features: list[str], head: Head) -> str:
        return f"{head.position_name(self.dimension)}, {_steps(self.lag)} ago"


@dataclass(frozen=True, eq=False)
class Integral(Term):
    """The running sum of a feature, or of its difference from the feature `minus`."""

    feature: int
    minus: int | None = None

    @property
    def features(self) -> tuple[int, ...]:
        return (self.feature,) if self.minus is None else (self.feature, self.minus)

    def slots(self, integral: int) -> tuple[Slot, ...]:
        return (Slot("integral", integral),)

    def name(self, features: list[str], head: Head) -> str:
        summed = " - ".join(features[feature] for feature in self.features)
        return f"integral of {summed}" if self.minus is None else f"integral of ({summed})"


@dataclass(frozen=True, eq=False)
class Memory(Component):
    """Outputs the features followed by its `terms`, computed in float32.

    Each step, before it is read, an integral becomes
    `clip(integral - leak * integral + feature - minus - setpoint, -limit, limit)`.
    `limits`, `leaks` and `setpoints` have one number for each `Integral`; the last two default
    to 0. A state is a row of numbers in the order of `slots`, and then, if it has earlier
    features, a flag that the episode has started. An episode starts from zeros.

    Examples:
        A PI controller's: `Memory(1, (Integral(0),), limits=Numbers.of([20.0]))`.
    """

    n_features: int
    terms: tuple[Term, ...]
    limits: Numbers | None = None
    leaks: Numbers | None = None
    setpoints: Numbers | None = None

    tuned = ("limits", "leaks", "setpoints")

    def __post_init__(self) -> None:
        require(
            isinstance(self.terms, tuple)
            and self.terms
            and all(isinstance(term, Term) for term in self.terms),
            "a memory needs a tuple of terms",
        )
        require_sizes("the feature count", self.n_features)
        require_sizes("remembered positions", *(slot.number for slot in self._all_sources), least=0)
        require_sizes("remembered positions", *self.features, least=0)
        require(
            max(self.features, default=0) < self.n_features,
            f"a memory's terms must read features below {self.n_features}",
        )
        require((self.limits is None) != bool(self.integrals), "each integral needs a limit")
        for name, numbers in self.tunable().items():
            require_shape(name, numbers, len(self.integrals))

    def require_fit(self, space: Space, head: Head) -> None:
        """Check that the memory suits these observations and this head."""
        require(self.n_features == space.size, "the memory does not fit the observations")
        require(not head.samples, "a table of probabilities cannot have memory")
        actions = self.depths("action")
        require(max(actions, default=0) < head.space.size, "the memory does not fit the actions")
        require(
            not (actions and head.chooses and head.space.kind == "box"),
            "earlier actions cannot be remembered where Box actions are chosen from levels",
        )

    @property
    def n_outputs(self) -> int:
        return self.n_features + len(self.terms)

    @cached_property
    def integrals(self) -> list[Integral]:
        return [term for term in self.terms if isinstance(term, Integral)]

    @cached_property
    def features(self) -> list[int]:
        """The indices of the features that are stored or integrated."""
        summed = (feature for term in self.integrals for feature in term.features)
        return sorted({*self.depths("feature"), *summed})

    @cached_property
    def sources(self) -> list[tuple[Slot, ...]]:
        """Each term's `slots`."""
        before = np.cumsum([0, *(term in self.integrals for term in self.terms)]).tolist()
        return [term.slots(count) for term, count in zip(self.terms, before, strict=False)]

    def depths(self, kind: str) -> dict[int, int]:
        """For each stored feature or action dimension, the number of past steps stored."""
        return {slot.number: slot.lag for slot in sorted(self._all_sources) if slot.kind == kind}

    @cached_property
    def slots(self) -> list[Slot]:
        """The slots of a state, in order."""
        return [Slot("integral", number) for number in range(len(self.integrals))] + [
            Slot(kind, number, lag)
            for kind in ("feature", "action")
            for number, depth in self.depths(kind).items()
            for lag in range(1, depth + 1)
        ]

    @cached_property
    def state_size(self) -> int:
        return len(self.slots) + bool(self.depths("feature"))

    def state_type(self, integer: bool) -> np.dtype:
        """The layout of the state's struct in C."""
        wide, narrow = ("i4", "i2") if integer else ("f4", "f4")
        count = len(self.integrals)
        types = [wide] * count + [narrow] * (len(self.slots) - count)
        types += ["i2" if integer else "i4"] * (self.state_size - len(self.slots))
        return np.dtype([("", dtype) for dtype in types], align=True)

    @cached_property
    def rates(self) -> np.ndarray:
        """The limits, leaks and setpoints after defaults and clipping, (3, integrals)."""
        limits, leaks, setpoints = (
            np.zeros(len(self.integrals)) if numbers is None else numbers.values
            for numbers in (self.limits, self.leaks, self.setpoints)
        )
        bounded = limits.clip(0), leaks.clip(0, 1), setpoints
        return np.clip(bounded, -FEATURE_LIMIT, FEATURE_LIMIT).astype(np.float32)

    def extended(self, space: Space, head: Head) -> Space:
        """The space of the memory's outputs, with a name for each term."""
        names, unbounded = space.names(), np.full(len(self.terms), np.inf)
        labels = (*names, *(term.name(names, head) for term in self.terms))
        low, high = np.append(space.low, -unbounded), np.append(space.high, unbounded)
        return Space("box", (self.n_outputs,), "float32", low, high, labels=labels)

    def advance(self, features: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Take one step's features, and return the outputs (n, n_outputs) and the new state.

        Pass that state to `record` once the actions are known.
        """
        features, state = features.astype(np.float32), state.astype(np.float32)
        limits, leaks, setpoints = self.rates
        sums = state[:, : len(limits)]
        sums[:] = (sums - leaks * sums + (self.errors(features) - setpoints)).clip(-limits, limits)
        return self.shift(features, state)

    def errors(self, features: np.ndarray) -> np.ndarray:
        """Each integral's input: its feature minus its `minus` feature, (n, integrals)."""
        errors = features[:, [term.feature for term in self.integrals]]
        for number, term in enumerate(self.integrals):
            if term.minus is not None:
                errors[:, number] -= features[:, term.minus]
        return errors

    def shift(self, features: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The second half of `advance`, for a state whose integrals are already updated."""
        columns = np.concatenate([state, features, np.zeros_like(features[:, :1])], axis=1)
        stored, present, newer = self.moves["feature"]
        state = state.astype(np.float64)
        if stored:
            started = columns[:, self.state_size - 1, None] != 0
            columns[:, stored] = np.where(started, columns[:, stored], columns[:, present])
            state[:, stored], state[:, -1] = columns[:, newer], 1
        plus, minus = self.differences
        terms = columns[:, plus] - columns[:, minus]
        return np.concatenate([features, terms], axis=1, dtype=np.float64), state

    def record(self, state: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """The state after storing actions (n, dimensions), encoded by `Head.to_positions`."""
        stored, _, newer = self.moves["action"]
        if not stored:
            return state
        bounded = positions.clip(-FEATURE_LIMIT, FEATURE_LIMIT).astype(np.float32)
        columns = np.concatenate([state, bounded], axis=1)
        columns[:, stored] = columns[:, newer]
        return columns[:, : self.state_size]

    def replay(
        self, features: np.ndarray, actions: np.ndarray, times: np.ndarray, head: Head
    ) -> np.ndarray:
        """The memory's outputs along recorded episodes, (n, n_outputs).

        The rows run episode after episode, and `times` counts each episode's steps from 0.
        """
        positions, extended = head.to_positions(actions), np.empty((len(times), self.n_outputs))
        states = np.zeros((len(times), self.state_size))
        by_time = np.split(np.argsort(times, kind="stable"), np.bincount(times).cumsum()[:-1])
        for time, rows in enumerate(by_time):
            extended[rows], state = self.advance(features[rows], states[rows - bool(time)])
            states[rows] = self.record(state, positions[rows])
        return extended

    @cached_property
    def _all_sources(self) -> list[Slot]:
        return [slot for slots in self.sources for slot in slots]

    def _column(self, slot: Slot) -> int:
        """A slot's column in a state that is followed by the present features or actions."""
        return self.slots.index(slot) if slot in self.slots else self.state_size + slot.number

    @cached_property
    def differences(self) -> tuple[list[int], list[int]]:
        """For each term, the column to add and the column to subtract. Column -1 is zero."""
        columns = [[*map(self._column, slots), -1] for slots in self.sources]
        return [pair[0] for pair in columns], [pair[1] for pair in columns]

    @cached_property
    def moves(self) -> dict[str, tuple[list[int], list[int], list[int]]]:
        """For each kind: the columns of its slots, their present values and their successors.

        A slot's successor is one step newer, and is copied into it when time advances.
        """
        moves: dict[str, tuple[list[int], list[int], list[int]]] = {}
        for kind in ("feature", "action"):
            slots = [slot for slot in self.slots if slot.kind == kind]
            moves[kind] = (
                [self._column(slot) for slot in slots],
                [self._column(slot._replace(lag=0)) for slot in slots],
                [self._column(slot._replace(lag=slot.lag - 1)) for slot in slots],
            )
        return moves


def _checked_lag(lag: int) -> int:
    require(type(lag) is int and 1 <= lag <= MAX_LAG, f"a lag must be 1 to {MAX_LAG}, not {lag!r}")
    return lag


def _steps(count: int) -> str:
    return f"{count} step{'s' * (count > 1)}"
