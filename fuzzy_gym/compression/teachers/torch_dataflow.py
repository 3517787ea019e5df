"""The `Dataflow` of anything that PyTorch runs, recorded from the operators that it calls."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fuzzy_gym.compression.teachers.dataflow import CONTROL, RANDOM, Dataflow, Source

_RECURRENT = re.compile(r"(lstm|gru|rnn_tanh|rnn_relu)(_cell)?")
_SHAPE_ONLY = re.compile(r"\w+_like|new_\w+|(sym_)?(size|numel|stride)")
# Where each matrix product takes the first of its two factors.
_FACTOR_POSITIONS = {"linear": 0, "matmul": 0, "mm": 0, "bmm": 0, "addmm": 1}
_CONVERSIONS = (torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__)


def trace(
    compute: Callable[[list[torch.Tensor]], dict[str, torch.Tensor]],
    inputs: Mapping[str, torch.Tensor],
    weights: Iterable[tuple[str, torch.Tensor]],
) -> Dataflow:
    """Calls `compute` twice, so that a state that it keeps shows as coming from the inputs."""
    recorder = _Recorder()
    flow = recorder.flow
    for name, tensor in inputs.items():
        flow.connect((), recorder.keys(tensor), Source("input", name))
    for name, tensor in weights:
        flow.add_weight(recorder.keys(tensor)[0], name)
    # In inference mode an LSTM arrives as one operator, and not as its parts.
    with torch.random.fork_rng(devices=[]), torch.inference_mode():
        for _ in range(2):
            with recorder, _Conversions(recorder):
                outputs = compute(list(inputs.values()))
            for name, tensor in outputs.items():
                flow.connect(recorder.keys(tensor), [name])
    return flow


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.flow = Dataflow()
        self._seen: list[torch.Tensor] = []  # kept alive, so that no address is used twice

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and importing the compiler takes seconds."""
        return False

    def keys(self, nested: Any) -> list[Hashable]:
        """Tensors are known by their memory, so that a write through a view reaches them all."""
        tensors = [value for value in tree_leaves(nested) if isinstance(value, torch.Tensor)]
        self._seen += tensors
        return [
            tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)
            for tensor in tensors
        ]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, before = func.overloadpacket.__name__, kwargs or {}, torch.get_rng_state()
        result = func(*args, **kwargs)
        operands, results, added = self.keys([args, kwargs]), self.keys(result), []
        if not func._schema.is_mutable and results:
            results = [key for key in results if key not in operands]  # views change nothing
        elif not results:
            results = [CONTROL]
        if kwargs.get("generator") or not torch.equal(before, torch.get_rng_state()):
            added.append(RANDOM)
        if name in _FACTOR_POSITIONS:
            position = _FACTOR_POSITIONS[name]
            self.flow.add_product(*self.keys(args[position : position + 2]))
        elif _RECURRENT.fullmatch(name) and func._overloadname != "data":  # not packed sequences
            weights = self.keys(args[2:])
            steps = 1 if name.endswith("_cell") else args[0].shape[int(args[8])]  # batch_first
            self.flow.add_recurrence(str(weights[0]), weights, self.keys(args[1]), steps)
            added.append(Source("layer", str(weights[0])))
        self.flow.connect([] if _SHAPE_ONLY.fullmatch(name) else operands, results, *added)
        return result


class _Conversions(TorchFunctionMode):
    """What leaves PyTorch for NumPy or a list cannot be followed, so it may decide anything."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CONVERSIONS:
            self._recorder.flow.connect(self._recorder.keys(args[0]), [CONTROL])
        return func(*args, **(kwargs or {}))
