"""A policy's memory in integers: int16 for what it keeps, int32 for what it sums."""

from collections.abc import Iterator

import numpy as np

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.integer.arithmetic import (
    MOST_BIAS,
    MOST_SUM,
    ONE,
    Bound,
    Shifts,
    Signals,
    clamp,
    share,
)
from fuzzy_gym.runtime.integer.scales import INT16_MAX, exponents_of
from fuzzy_gym.runtime.memory import Memory
from fuzzy_gym.runtime.numbers import Numbers


def remembered_signals(
    memory: Memory, inputs: Signals, integrals: np.ndarray | None, actions: np.ndarray | None
) -> Signals:
    """What the memory's outputs stand for, given the exponents of its integrals and actions."""
    exponents = {"feature": inputs.exponents, "integral": integrals, "action": actions}
    terms = Signals.from_zero(np.zeros(len(memory.terms), np.int32))
    for term, (slot, *subtracted) in enumerate(memory.sources):
        own = exponents[slot.kind]
        require(own is not None and slot.number < len(own), "the scales do not fit the memory")
        assert own is not None
        terms.exponents[term] = own[slot.number]
        if slot.kind == "feature" and not subtracted:
            terms.origins[term] = inputs.origins[slot.number]
    return inputs.then(terms)


class IntegerMemory:
    """An integral counts in the units of its feature, and is handed on shifted to fit an int16."""

    def __init__(
        self,
        memory: Memory,
        inputs: Signals,
        integrals: np.ndarray | None,
        actions: np.ndarray | None,
    ) -> None:
        self.memory, self.action_exponents = memory, actions
        self.signals = remembered_signals(memory, inputs, integrals, actions)
        summed = memory.integrals
        require(
            all(np.ptp(inputs.exponents.take(term.features)) == 0 for term in summed),
            "the two features of an integral need the same scale",
        )
        units = inputs.exponents[[term.feature for term in summed]]
        limits, leaks, setpoints = memory.rates.astype(np.float64)
        setpoints -= memory.errors(inputs.origins[None].astype(np.float64))[0]
        self.limits = np.rint(np.ldexp(limits, -units)).clip(0, MOST_SUM)
        self.leaks = np.rint(leaks * ONE)
        self.setpoints = np.rint(np.ldexp(setpoints, -units)).clip(-MOST_BIAS, MOST_BIAS)
        handed = exponents_of("integrals", integrals, len(summed)) if summed else units
        self.shifts = Shifts.of(handed - units)
        first = memory.n_features
        self.handed = [first + i for i, term in enumerate(memory.terms) if term in summed]

    def advance(self, inputs: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        state = state.astype(np.float64)
        sums = state[:, : len(self.limits)]
        grown = sums - share(sums, self.leaks) + self.memory.errors(inputs) - self.setpoints
        sums[:] = clamp(grown, -self.limits, self.limits)
        extended, state = self.memory.shift(inputs, state)
        extended[:, self.handed] = self.shifts.apply(sums)
        return clamp(extended, -ONE, INT16_MAX), state

    def record(self, state: np.ndarray, positions: np.ndarray) -> np.ndarray:
        if self.action_exponents is None:
            return state
        counts = np.floor(np.ldexp(positions, -self.action_exponents))
        return self.memory.record(state, clamp(counts, -ONE, INT16_MAX))

    def constants(self) -> dict[str, Numbers]:
        constants = {"limits": Numbers.on_grid(self.limits, "int32")}
        if self.memory.leaks is not None:
            constants["leaks"] = Numbers("uint16", self.leaks.astype(np.uint16))
        if self.memory.setpoints is not None or self.setpoints.any():
            constants["setpoints"] = Numbers.on_grid(self.setpoints, "int32")
        if self.action_exponents is not None:
            kept = self.action_exponents[list(self.memory.depths("action"))]
            constants["kept_action_exponents"] = Numbers.on_grid(kept, "int8")
        return constants | {"integral_shifts": self.shifts.stored}

    def bounds(self) -> Iterator[Bound]:
        yield "an integral", (self.limits + np.abs(self.setpoints)).max(initial=0) + 3 * ONE
