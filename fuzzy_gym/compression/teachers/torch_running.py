"""What the kinds of PyTorch teacher share."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch

from fuzzy_gym.compression.teachers.graphs import Graph

MAX_TORCH_BYTES = 256 << 20
# PyTorch's operators that touch files or other machines.
OUTSIDE = r"save|from_file|rpc_\w+|dist_\w+"
_RESHAPING = ("View", "Reshape", "Squeeze", "Unsqueeze", "Clone", "Alias", "ToCopy", "Select")


class TorchGraph(Graph):
    @abstractmethod
    def compute(self, tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        """As `run`, on tensors."""

    def run(self, feeds: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            # TorchScript's optimiser would change the rounding after a few calls.
            with torch.no_grad(), torch.jit.optimized_execution(False):
                outputs = self.compute([torch.from_numpy(own) for own in feeds])
        finally:
            torch.set_num_threads(threads)
        return {name: own.detach().numpy().copy() for name, own in outputs.items()}

    def ends_in_tanh(self, output: str, feeds: Sequence[np.ndarray]) -> bool:
        tensors = [torch.tensor(own, requires_grad=own.dtype.kind == "f") for own in feeds]
        try:
            with torch.enable_grad(), torch.jit.optimized_execution(False):
                step = self.compute(tensors)[output].grad_fn
        except RuntimeError:  # it does something that autograd cannot follow
            return False
        while step is not None and step.name().startswith(_RESHAPING):
            step = step.next_functions[0][0]
        return step is not None and step.name().startswith("Tanh")
