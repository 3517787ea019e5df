"""Working out what each input and output of an exported network is for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuzzy_gym.compression.teachers.found import Setting
from fuzzy_gym.compression.teachers.graphs import Port
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.spaces import Space

_SIGNALS = {
    "masks": re.compile(r"(action_?)?masks?"),
    "start": re.compile(r"episode_?starts?|is_init|is_first"),
    "time": re.compile(r"time_?step"),
    "true": re.compile(r"deterministic"),
}
_STATE = re.compile(r"(^|_)([hc][x0]?|hidden|cell|carry|memory|lstm|gru|rnn|recurrent)(_|\d|$)")
_DIRECTION = re.compile(r"(?<![a-z])(in|out|input|output|next|new|prev|last)(?![a-z])|[\W_]")
_ACTION = re.compile(r"action|logits|q_?val|(^|_)(mus?|mean|loc)(_|$)")
_NO_ACTION = re.compile(r"(?<!q_)(?<!q)value|critic|log_?p|std|sigma|variance|entropy|shape")


@dataclass(frozen=True)
class Wire:
    """What feeds one input: "features", "state" or one of the `_SIGNALS`."""

    port: Port
    role: str
    columns: slice | None = None  # of the features
    output: str | None = None  # that gives the next state

    @property
    def axis(self) -> int | None:
        """Along which episodes are joined. An LSTM's state is (layers, episodes, width)."""
        shape = self.port.shape
        if self.role == "true":
            return None
        if None in shape:
            return shape.index(None)
        if self.role == "state" and len(shape) == 3 and shape[1] == 1:
            return 1
        return 0 if shape[:1] == (1,) else None


def wire_inputs(inputs: Sequence[Port], outputs: Sequence[Port], setting: Setting) -> list[Wire]:
    """One wire for each input, in their order."""
    space, wires = setting.observations, {}
    ends = np.cumsum([part.size for part in space.parts]).tolist()
    columns = list(map(slice, [0, *ends], ends))
    for port in inputs:
        keys = [key for key in space.keys if port.name in (key, f"obs_{key}", f"obs.{key}")]
        roles = [role for role, names in _SIGNALS.items() if names.fullmatch(port.name.lower())]
        if keys:
            wires[port] = Wire(port, "features", columns[space.keys.index(keys[0])])
        elif roles and len(inputs) > 1:
            wires[port] = Wire(port, roles[0])
    rest = [port for port in inputs if port not in wires]
    if not any(wire.role == "features" for wire in wires.values()):
        wires |= _wire_observation(rest, columns, setting)
    free = list(outputs)
    for port in (port for port in inputs if port not in wires):
        # An action may be as wide as the state, but it comes first.
        alike = [own for own in free if own.single == port.single]
        named = [own for own in alike if _stem(own.name) == _stem(port.name)]
        later = [own for own in alike if own != outputs[0] and not _is_named(own.name)]
        require(
            named or later,
            f"the teacher's input {port} is neither part of the observation nor a state that an "
            "output hands back. Export it without that input, or pass a function that supplies it",
        )
        waiting = sum(own not in wires and own.single == port.single for own in inputs)
        free.remove(output := (named or later[-waiting:])[0])
        wires[port] = Wire(port, "state", output=output.name)
        setting.notes.append(f"The teacher's {port.name} is its last {output.name}, zero at first.")
    for wire in wires.values():
        if wire.columns:
            given = wire.columns.stop - wire.columns.start
            require(
                given == wire.port.size,
                f"the teacher's input {wire.port} does not fit the {given} features of that name",
            )
    return [wires[port] for port in inputs]


def _wire_observation(
    inputs: list[Port], columns: list[slice], setting: Setting
) -> dict[Port, Wire]:
    """Where no input is named after a part of it."""
    space = setting.observations
    ports = [port for port in inputs if not _STATE.search(port.name.lower())] or inputs
    require(ports, "the teacher has no input for an observation")
    whole = [port for port in ports if port.size == space.size]
    if whole and (whole[0] == ports[0] or "obs" in whole[0].name.lower()):
        return {whole[0]: Wire(whole[0], "features", slice(0, space.size))}
    ends = np.cumsum([port.size for port in ports]).tolist()
    if space.size in ends:
        ports = ports[: ends.index(space.size) + 1]
        pieces = list(map(slice, [0, *ends], ends))[: len(ports)]
        sizes = [part.size for part in space.parts]
        require(
            not space.keys or (len(set(sizes)) == len(sizes) and len(ports) == len(sizes)),
            f"the teacher's inputs are {_listed(ports)}, and the observation's keys are "
            f"{', '.join(space.keys)}. Export it with those keys as its input names",
        )
        if space.keys and sorted(sizes) == sorted(port.size for port in ports):
            pieces = [columns[sizes.index(port.size)] for port in ports]
        else:
            setting.notes.append(f"The observation is split, in order, over {_listed(ports)}.")
        return {port: Wire(port, "features", own) for port, own in zip(ports, pieces, strict=True)}
    fitting = [i for i, part in enumerate(space.parts) if part.size == ports[0].size]
    if not (space.keys and len(fitting) == 1):
        setting.refuse_width(ports[0].size)
    setting.notes.append(
        f"The teacher reads only the observation's {space.keys[fitting[0]]!r}. The student may "
        "read all of it: leave out with a wrapper what your device cannot measure."
    )
    return {ports[0]: Wire(ports[0], "features", columns[fitting[0]])}


def choose_output(
    samples: dict[str, np.ndarray], steady: set[str], states: set[Any], setting: Setting
) -> tuple[str, str]:
    """The output that holds the action, and what `_meaning` makes of it.

    `samples` has each output's values (n, k) for some observations. Those that are not `steady`
    change from call to call, and `states` are spoken for.
    """
    space, asked = setting.actions, setting.teacher_output
    listed = ", ".join(f"{name} ({values.shape[1]} wide)" for name, values in samples.items())
    names = [name for name in samples if name not in states or _ACTION.search(name.lower())]
    if asked is not None:
        by_position = {str(position): name for position, name in enumerate(samples)}
        names = [str(asked) if asked in samples else by_position.get(str(asked), "")]
        require(names[0], f"the teacher has no output {asked!r}; it has {listed}")
    meanings = {name: own for name in names if (own := _meaning(samples[name], space))}
    if asked is None and len(names) > 1:
        meanings = {n: own for n, own in meanings.items() if not _NO_ACTION.search(n.lower())}
    require(
        meanings,
        f"the teacher gives {listed}, and {setting.env.name} takes {_wanted(space)}. "
        "Check that it was trained in this environment",
    )
    fitting = [name for name in meanings if name in steady]
    named = [name for name in meanings if _ACTION.search(name.lower())]
    # Beside a sampled action there is often a value of the same width.
    if len(fitting) < len(meanings) and space.size == 1 and asked is None:
        fitting = [name for name in fitting if name in named or samples[name].shape[1] > 1]
    require(
        fitting,
        f"the teacher samples its action, and a certificate needs a deterministic one. Export the "
        f"mean or the logits or, if it is among {listed}, name it with --teacher-output",
    )
    preferred = [name for name in fitting if name in named] or fitting
    if len(preferred) > 1 and preferred[0] not in (*named, names[0]):
        raise FuzzyGymError(
            f"any of the teacher's outputs {', '.join(preferred)} could be the action. Name one "
            "with --teacher-output (`teacher_output` in Python)"
        )
    if len(names) > 1:
        setting.notes.append(f"Of the teacher's outputs, {preferred[0]} is taken for its action.")
    return preferred[0], meanings[preferred[0]]


def _meaning(values: np.ndarray, space: Space) -> str | None:
    """How values (n, k) can be read: as "actions", "scores", or a bit's "chances" or "logits"."""
    width, is_float = values.shape[1], values.dtype.kind == "f"
    if space.kind == "box":
        whole = np.dtype(space.dtype).kind != "f"
        return "actions" if width == space.size and (is_float or whole) else None
    if is_float and width == _n_scores(space) > space.size:
        return "scores"
    if width != space.size:
        return None
    if np.array_equal(values, np.rint(values.astype(float)).clip(space.low, space.high)):
        return "actions"
    if space.kind == "multi_binary" and is_float:
        return "chances" if np.all((values >= 0) & (values <= 1)) else "logits"
    return None


def _wanted(space: Space) -> str:
    if space.kind == "box":
        return f"{space.size} continuous action{'s' * (space.size > 1)}"
    return f"{space.size} whole number{'s' * (space.size > 1)} or {_n_scores(space)} scores"


def _n_scores(space: Space) -> int:
    return int((space.high - space.low + 1).sum())


def _is_named(output: str) -> bool:
    """As an action, a value or the like, and so not as a state."""
    return bool(_ACTION.search(output.lower()) or _NO_ACTION.search(output.lower()))


def _stem(name: str) -> str:
    """What `h_in` and `h_out` share, or `last_action` and `actions`."""
    return _DIRECTION.sub("", name.lower()).removesuffix("s")


def _listed(ports: Sequence[Port]) -> str:
    return ", ".join(map(str, ports))
