"""Reading other people's pickles as data, so that a downloaded file cannot run code.

No name in a pickle is ever imported or called. Each becomes a `Record` of what the pickle asked
for, and the few kinds that we need (arrays, spaces) are rebuilt from those records. That is also
why files made with the retired `gym` need no `gym`.
"""

import io
import pickle
import pickletools
from typing import Any

import numpy as np
from gymnasium import spaces

from fuzzy_gym.compression.teachers.damage import every_value

MAX_OPCODES = 200_000


class Record:
    """An object that a pickle described: its class's name, its arguments and its state."""

    module = ""
    name = ""
    args: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *args: Any, **kwargs: Any) -> "Record":
        record = super().__new__(cls)
        record.args = args
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *args: Any) -> "Record":
        return Record(*args)

    def __setitem__(self, key: Any, value: Any) -> None:
        """Containers of other types are never needed, so their items are dropped."""

    def append(self, item: Any) -> None:
        """As `__setitem__`."""


class _Queue(list[Any]):
    def __init__(self, items: Any = (), maxlen: Any = None) -> None:
        super().__init__(items)


class _RecordingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        if (module, name) == ("collections", "deque"):
            return _Queue
        return type("Record", (Record,), {"module": module, "name": name})


def read_pickle(content: bytes) -> Any:
    """Plain containers, numbers and text as they are; a class as a subclass of `Record`."""
    # The unpickler allocates whatever length or memo index it reads, so those are checked first.
    for count, (opcode, argument, _) in enumerate(pickletools.genops(content)):
        if count > MAX_OPCODES:
            raise ValueError(f"a pickle has more than {MAX_OPCODES:,} instructions")
        if opcode.name.endswith("PUT") and int(argument or 0) > MAX_OPCODES:
            raise ValueError("a pickle refers to an object that it cannot hold")
    value = _RecordingUnpickler(io.BytesIO(content)).load()
    every_value(value)
    return value


def class_name(value: Any) -> str | None:
    """The dotted name of a pickled class, or None if `value` is not a reference to one."""
    if isinstance(value, type) and issubclass(value, Record):
        return f"{value.module}.{value.name}"
    return None


def to_array(value: Any) -> np.ndarray:
    """A pickled NumPy array or scalar, or a plain number."""
    if isinstance(value, bool | int | float):
        return np.asarray(value)
    if value.name == "scalar":
        (dtype, content), shape, fortran = value.args, (), False
    elif value.name == "_frombuffer":
        content, dtype, shape, order = value.args[:4]
        fortran = order == "F"
    else:
        _, shape, dtype, fortran, content = value.state
    return np.frombuffer(content, _to_dtype(dtype)).reshape(shape, order="F" if fortran else "C")


def to_flat(value: Any) -> np.ndarray | None:
    """A pickled observation or batch of them as one flat array, or None if there is none."""
    if value is None:
        return None
    parts = [value[key] for key in sorted(value)] if isinstance(value, dict) else [value]
    return np.concatenate([to_array(part).ravel() for part in parts])


def to_plain(value: Any) -> Any:
    """Nested lists and dicts with NumPy's scalars turned into Python's."""
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, Record) and value.name == "scalar":
        return to_array(value).item()
    return value


def to_space(record: Record) -> spaces.Space:
    """A pickled space of `gym` or Gymnasium, as Gymnasium's."""
    state = record.state
    match record.name:
        case "Box":
            low, high = to_array(state["low"]), to_array(state["high"])
            return spaces.Box(low, high, dtype=low.dtype.type)
        case "Discrete":
            start = int(to_array(state.get("start", 0)))
            return spaces.Discrete(int(to_array(state["n"])), start=start)
        case "MultiDiscrete":
            starts = to_array(state["start"]) if "start" in state else None
            return spaces.MultiDiscrete(to_array(state["nvec"]), start=starts)
        case "MultiBinary":
            return spaces.MultiBinary(to_plain(state["n"]))
        case "Dict":
            # Pairs keep the saved order, which is the order of the network's inputs.
            return spaces.Dict([(key, to_space(part)) for key, part in state["spaces"].items()])
    raise ValueError(f"Stable-Baselines3 has no policy for a {record.name} space")


def _to_dtype(record: Record) -> np.dtype:
    dtype = np.dtype(record.state[1] + record.args[0])
    if dtype.kind not in "biuf":
        raise ValueError(f"an array holds {dtype} where numbers belong")
    return dtype
