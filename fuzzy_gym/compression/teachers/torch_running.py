"""What the kinds of PyTorch teacher share."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from fuzzy_gym.compression.teachers import torch_dataflow
from fuzzy_gym.compression.teachers.dataflow import CONTROL, Dataflow, Source
from fuzzy_gym.compression.teachers.graphs import Graph

MAX_TORCH_BYTES = 256 << 20
# PyTorch's operators that touch files or other machines.
OUTSIDE = r"save|from_file|rpc_\w+|dist_\w+"
_RESHAPING = ("View", "Reshape", "Squeeze", "Unsqueeze", "Clone", "Alias", "ToCopy", "Select")


@contextmanager
def _plain_execution() -> Iterator[None]:
    threads, uses_onednn = torch.get_num_threads(), torch.backends.mkldnn.enabled
    torch.set_num_threads(1)
    # Exports drop the checks of an LSTM's shapes, and oneDNN's kernel crashes on a wrong one.
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        # TorchScript's optimiser would change the rounding after a few calls.
        with torch.jit.optimized_execution(False):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.mkldnn.enabled = uses_onednn


class TorchGraph(Graph):
    @abstractmethod
    def compute(self, tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        """As `run`, on tensors."""

    @abstractmethod
    def named_weights(self) -> Iterable[tuple[str, torch.Tensor]]: ...

    @abstractmethod
    def restarted(self) -> "TorchGraph":
        """A copy at the start of an episode, which can be run without changing this one."""

    def run(self, feeds: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        with torch.no_grad(), _plain_execution():
            outputs = self.compute([torch.from_numpy(feed) for feed in feeds])
        return {name: tensor.detach().numpy().copy() for name, tensor in outputs.items()}

    def trace(self, feeds: Sequence[np.ndarray]) -> Dataflow:
        graph, named = self.restarted(), zip(self.inputs, feeds, strict=True)
        inputs = {port.name: torch.tensor(feed) for port, feed in named}
        try:
            with _plain_execution():
                return torch_dataflow.trace(graph.compute, inputs, graph.named_weights())
        except RuntimeError:  # it needs autograd to act, so any input may reach any output
            flow = Dataflow()
            flow.connect((), [CONTROL], *(Source("input", name) for name in inputs))
            return flow

    def ends_in_tanh(self, output: str, feeds: Sequence[np.ndarray]) -> bool:
        tensors = [torch.tensor(feed, requires_grad=feed.dtype.kind == "f") for feed in feeds]
        try:
            with torch.enable_grad(), _plain_execution():
                step = self.compute(tensors)[output].grad_fn
        except RuntimeError:  # it does something that autograd cannot follow
            return False
        while step is not None and step.name().startswith(_RESHAPING):
            step = step.next_functions[0][0]
        return step is not None and step.name().startswith("Tanh")
