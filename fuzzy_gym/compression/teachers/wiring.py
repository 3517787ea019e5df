"""Working out what feeds each input of an exported network."""

import re
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fuzzy_gym.compression.teachers.found import Setting
from fuzzy_gym.compression.teachers.graphs import Port
from fuzzy_gym.compression.teachers.outputs import has_known_name
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.spaces import Space

_SIGNALS = {
    "masks": re.compile(r"(action_?)?masks?"),
    "start": re.compile(r"episode_?starts?|is_init|is_first"),
    "time": re.compile(r"time_?step"),
    "true": re.compile(r"deterministic"),
}
_STATE_WORDS = r"[hc]x?|hidden|cell|carry|memory|lstm|gru|rnn|recurrent"
_STATE = re.compile(rf"(^|_)({_STATE_WORDS})(_|\d|$)")
_ONLY_STATE = re.compile(rf"({_STATE_WORDS}|state|\d)+")
_STATE_PREFIX = re.compile(rf"{_STATE.pattern}|(^|_)(prev|previous|last|initial)_")
_DIRECTION = re.compile(r"(?<![a-z])(ins?|outs?|input|output|next|new|prev|last)(?![a-z])|[\W_]")
# TensorFlow appends ":0" to a name, PyTorch ".1" and Keras "_input".
_EXPORTERS_SUFFIX = re.compile(r"(_in|_input)?([:.]\d+)?$")


@dataclass(frozen=True)
class Wire:
    """What feeds one input: "features", "state", "zeros" or one of the `_SIGNALS`."""

    port: Port
    role: str
    columns: slice | None = None  # of the features
    output: str | None = None  # that gives the next state

    @property
    def axis(self) -> int | None:
        """Along which episodes are joined. An LSTM's state is (layers, episodes, width)."""
        shape = self.port.shape
        if None in shape:
            return shape.index(None)
        if self.role == "true":
            return None
        if self.role in ("state", "zeros") and len(shape) == 3 and shape[1] == 1:
            return 1
        return 0 if shape[:1] == (1,) else None


class Part(NamedTuple):
    """A member of a Dict observation, at any depth. `path` is its keys, joined by dots."""

    path: str
    columns: slice

    @property
    def size(self) -> int:
        return self.columns.stop - self.columns.start

    def overlaps(self, columns: slice | None) -> bool:
        return columns is not None and (
            columns.start < self.columns.stop and self.columns.start < columns.stop
        )


def parts_of(space: Space, *, nested: bool = False, start: int = 0) -> Iterator[Part]:
    """None, unless `space` is a Dict."""
    for key, member in zip(space.keys, space.parts, strict=False):
        yield Part(key, slice(start, start + member.size))
        if nested:
            for inner in parts_of(member, nested=True, start=start):
                yield inner._replace(path=f"{key}.{inner.path}")
        start += member.size


def wire_inputs(
    inputs: Sequence[Port], outputs: Sequence[Port], read: Set[str], setting: Setting
) -> list[Wire]:
    """One wire for each input, in their order. `read` names those that reach some output."""
    space = setting.observations
    wires = _wire_named_parts(inputs, outputs, space)
    for port in inputs:
        if port not in wires and len(inputs) > 1 and (role := _signal(port)):
            wires[port] = Wire(port, role if port.name in read else "zeros")
    rest = [port for port in inputs if port not in wires]
    if any(wire.columns for wire in wires.values()):
        unnamed = [port for port in rest if not _is_state(port, outputs)]
        # An input that an output could feed as well is left for `_wire_states` to refuse.
        if not any(_spare_outputs(port, outputs, outputs[0]) for port in unnamed):
            wires |= _wire_by_size(unnamed, _unused_parts(wires, space))
    else:
        wires |= _wire_observation(rest, outputs, setting)
    rest = [port for port in inputs if port not in wires]
    wires |= _wire_states(rest, outputs, read, _unused_parts(wires, space))
    return [wires[port] for port in inputs]


def _signal(port: Port) -> str | None:
    if port.name == "seq_lens" and len(port.shape) == 1:  # RLlib's: one step at a time
        return "true"
    return next(
        (role for role, name in _SIGNALS.items() if name.fullmatch(port.name.lower())), None
    )


def _wire_named_parts(
    inputs: Sequence[Port], outputs: Sequence[Port], space: Space
) -> dict[Port, Wire]:
    """Exporters put the argument's name before a key, so a name need only end in the key."""
    parts, matches = list(parts_of(space, nested=True)), []
    for port in inputs:
        for part in parts:
            prefix = _prefix(port.name, part.path)
            if port.name == part.path or prefix == "obs_":
                require(
                    port.size in (part.size, space.size),
                    f"the teacher's input {port} does not fit the {part.size} features of that "
                    "name",
                )
            elif prefix is None or _STATE_PREFIX.search(prefix) or _has_partner(port, outputs):
                continue
            if port.size == part.size:
                matches.append(((port.name != part.path, len(prefix or "")), port, part))
    wires: dict[Port, Wire] = {}
    for _, port, part in sorted(matches, key=lambda match: match[0]):
        if port not in wires and not any(part.overlaps(wire.columns) for wire in wires.values()):
            wires[port] = Wire(port, "features", part.columns)
    return wires


def _prefix(name: str, key: str) -> str | None:
    """What stands before `key` at the end of `name`, whatever their case and punctuation."""
    ending = _words(key)
    for words in (_words(name), _words(_EXPORTERS_SUFFIX.sub("", name))):
        if ending and f"_{words}".endswith(f"_{ending}"):
            return words.removesuffix(ending)
    return None


def _words(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def _unused_parts(wires: dict[Port, Wire], space: Space) -> list[Part]:
    return [
        part
        for part in parts_of(space)
        if not any(part.overlaps(wire.columns) for wire in wires.values())
    ]


def _wire_by_size(ports: Sequence[Port], parts: Sequence[Part]) -> dict[Port, Wire]:
    """Nothing, unless their sizes pair all `ports` with all `parts` in just one way."""
    by_size = {part.size: part for part in parts}
    if len(by_size) < len(parts) or sorted(by_size) != sorted(port.size for port in ports):
        return {}
    return {port: Wire(port, "features", by_size[port.size].columns) for port in ports}


def _wire_observation(
    inputs: list[Port], outputs: Sequence[Port], setting: Setting
) -> dict[Port, Wire]:
    """Where no input is named after a part of it."""
    space, parts = setting.observations, list(parts_of(setting.observations))
    ports = [port for port in inputs if not _STATE.search(port.name.lower())] or inputs
    require(ports, "the teacher has no input for an observation")
    whole = [port for port in ports if port.size == space.size]
    if whole and (whole[0] == ports[0] or "obs" in whole[0].name.lower()):
        return {whole[0]: Wire(whole[0], "features", slice(0, space.size))}
    ports = [ports[0], *(port for port in ports[1:] if not _has_partner(port, outputs))]
    ends = np.cumsum([port.size for port in ports]).tolist()
    if space.size in ends:
        ports = ports[: ends.index(space.size) + 1]
        listed = ", ".join(map(str, ports))
        if parts:
            wires = _wire_by_size(ports, parts)
            require(
                wires,
                f"the teacher's inputs are {listed}, and the observation's keys are "
                f"{', '.join(space.keys)}. Export it with those keys as its input names",
            )
            return wires
        setting.notes.append(f"The observation is split, in order, over {listed}.")
        pieces = zip(ports, map(slice, [0, *ends], ends), strict=False)
        return {port: Wire(port, "features", columns) for port, columns in pieces}
    fitting = [part for part in parts if part.size == ports[0].size]
    if len(fitting) != 1:
        require(
            not fitting,
            f"the teacher's input {ports[0]} could be any of the observation's "
            f"{', '.join(part.path for part in fitting)}. Export it with the key as its name",
        )
        setting.refuse_width(ports[0].size)
    return {ports[0]: Wire(ports[0], "features", fitting[0].columns)}


def _wire_states(
    ports: Sequence[Port], outputs: Sequence[Port], read: Set[str], unused: Sequence[Part]
) -> dict[Port, Wire]:
    wires, free = {}, list(outputs)
    for index, port in enumerate(ports):
        partners = [output for output in free if _has_partner(port, [output])]
        spare = _spare_outputs(port, free, outputs[0])
        fitting = [part.path for part in unused if part.size == port.size]
        if port.name not in read and not (partners or spare):
            wires[port] = Wire(port, "zeros")
            continue
        require(
            not fitting or _is_state(port, outputs),
            f"the teacher's input {port} could be the observation's {' or '.join(fitting)}. "
            "Export it with the key as its name or, for a state, with names such as h_in and h_out",
        )
        require(
            partners or spare,
            f"the teacher's input {port} is neither part of the observation nor a state that an "
            "output hands back. Export it without that input, or pass a function that supplies it",
        )
        waiting = sum(later.single == port.single for later in ports[index:])
        free.remove(output := (partners or spare[-waiting:])[0])
        wires[port] = Wire(port, "state", output=output.name)
    return wires


def _spare_outputs(port: Port, outputs: Sequence[Port], first: Port) -> list[Port]:
    """Those that could hand `port` back. An action may be as wide as a state, but comes first."""
    return [
        output
        for output in outputs
        if output.single == port.single and output != first and not has_known_name(output.name)
    ]


def _is_state(port: Port, outputs: Sequence[Port]) -> bool:
    """By the name of an output, or by a name that says nothing else, as `cell_voltage` does."""
    is_named = _STATE.search(port.name.lower()) and _ONLY_STATE.fullmatch(_stem(port.name))
    return bool(is_named) or _has_partner(port, outputs)


def _has_partner(port: Port, outputs: Sequence[Port]) -> bool:
    """As `h_in` has in `h_out`, or `last_action` in `actions`."""
    return any(
        output.single == port.single and _stem(output.name) == _stem(port.name)
        for output in outputs
    )


def _stem(name: str) -> str:
    return _DIRECTION.sub("", name.lower()).removesuffix("s")
