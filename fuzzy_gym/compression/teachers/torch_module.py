"""A PyTorch module as a teacher: a live one, or a TorchScript file."""

import copy
import inspect
import io
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

from fuzzy_gym.compression.teachers import exported, function
from fuzzy_gym.compression.teachers.base import Teacher
from fuzzy_gym.compression.teachers.damage import every_value, reading
from fuzzy_gym.compression.teachers.found import Found, Setting
from fuzzy_gym.compression.teachers.graphs import Graph, Port
from fuzzy_gym.compression.teachers.normalization import Normalizer
from fuzzy_gym.compression.teachers.probing import made_up_features
from fuzzy_gym.compression.teachers.records import Provenance
from fuzzy_gym.compression.teachers.torch_running import MAX_TORCH_BYTES, OUTSIDE, TorchGraph
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.spaces import Space
from fuzzy_gym.tasks.actors import Sight

# rsl_rl acts through the first. Many of CleanRL's agents have no `forward`.
_METHODS = ("act_inference", "forward", "actor_mean", "actor", "get_action")
_RESETS = ("reset", "reset_memory")
_OUTSIDE_CALL = re.compile(rf"\b(?:torch|ops\.\w+)\.({OUTSIDE})\(".encode())
_RECURRENT_WEIGHT = re.compile(r"(.*)weight_hh(?:_l(\d+))?")
_STATE_ARGUMENT = re.compile(r"state|hidden|carry|memory|^h[cx]?$")


def find_live(module: torch.nn.Module) -> Found:
    weights = (own.cpu().float().numpy() for own in module.state_dict().values())
    provenance = Provenance.of_weights(type(module).__name__, weights)
    return Found("PyTorch", provenance, partial(_build_live, module), options=exported.OPTIONS)


def find_file(path: Path) -> Found:
    with reading(path, "TorchScript", max_bytes=MAX_TORCH_BYTES):
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
            require(
                unpacked <= MAX_TORCH_BYTES, f"{path} unpacks to over {MAX_TORCH_BYTES:,} bytes"
            )
            for name in archive.namelist():
                if name.endswith(".py") and (call := _OUTSIDE_CALL.search(archive.read(name))):
                    raise FuzzyGymError(f"{path} calls {call[1].decode()}, which no policy needs")
        module = _load_script(path.read_bytes())
    build = partial(_build, module, path)
    return Found("TorchScript", Provenance.of_file(path), build, options=exported.OPTIONS)


@dataclass(eq=False)
class ModuleGraph(TorchGraph):
    """Calls `method` with `arguments`, a nest in which each number stands for one of `inputs`.

    A module that keeps a state `inside` is copied for each episode.
    """

    module: Any
    method: str
    inputs: Sequence[Port]
    arguments: tuple[Any, ...]
    inside: bool = False

    def __post_init__(self) -> None:
        self.weight_names = list(self.module.state_dict())
        acting = getattr(self.module, self.method)
        acting = acting if isinstance(acting, torch.nn.Module) else self.module
        self.n_parameters = sum(own.numel() for own in acting.parameters())

    def __getstate__(self) -> dict[str, Any]:
        is_script = isinstance(self.module, torch.jit.ScriptModule)
        return vars(self) | ({"module": _serialized(self.module)} if is_script else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(self.module, bytes):
            self.module = _load_script(self.module)

    def compute(self, tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        is_forward = self.method == "forward"  # calling the module runs its hooks too
        method = self.module if is_forward else getattr(self.module, self.method)
        return dict(_leaves(method(*_filled(self.arguments, tensors)), "output"))

    def fresh(self) -> Graph:
        return self.restarted() if self.inside else self

    def restarted(self) -> "ModuleGraph":
        module = copy.deepcopy(self.module)
        with torch.no_grad():
            for reset in _resets(module):
                reset()
        return replace(self, module=module)


def _build_live(module: torch.nn.Module, setting: Setting) -> Teacher:
    """A module that takes no tensors may still be a function of one raw observation."""
    try:
        return _build(_snapshot(module), None, setting)
    except (FuzzyGymError, RuntimeError, TypeError) as error:  # the last two: it cannot be copied
        plain = function.build(module, setting)
        features = made_up_features(Normalizer(setting.observations), 1)
        observation = setting.observations.unflatten(features[0])
        try:
            require(not (setting.vec_normalize or setting.action_scaling), "not for a function")
            plain.step(Sight([observation], features, None, [plain.begin(0)]))
        except Exception:
            raise FuzzyGymError(str(error)) from error
        return plain


def _snapshot(module: torch.nn.Module) -> torch.nn.Module:
    """A copy on the CPU. `deepcopy` alone refuses a state that was computed with gradients."""
    held = [own for part in module.modules() for own in every_value(vars(part))]
    computed = [own for own in held if isinstance(own, torch.Tensor) and not own.is_leaf]
    return copy.deepcopy(module, {id(own): own.detach().clone() for own in computed}).cpu()


def _build(module: Any, path: Path | None, setting: Setting) -> Teacher:
    """Nothing declares the shapes of its inputs, so the usual ones are tried in turn."""
    module.eval()
    method = next((name for name in _METHODS if _has(module, name)), None)
    if method is None:
        raise FuzzyGymError("the teacher has no forward(). Pass the part of it that acts")
    space, errors = setting.observations, []

    def attempt(batch: tuple[None, ...]) -> Teacher | None:
        for inputs, arguments in _ways_to_call(module, method, space, batch):
            trial = replace(setting, notes=list(setting.notes))
            try:
                graph = ModuleGraph(module, method, inputs, arguments)
                graph = replace(graph, inside=_keeps_state(graph, trial))
                return exported.build(graph, trial, path)
            except FuzzyGymError as error:
                errors.append(error)
        return None

    in_rows, alone = attempt((None,)), attempt(())
    # Code for one vector, such as softmax(dim=0), may run on a batch and mean something else.
    if in_rows and alone and len(space.shape) == 1 and not _act_alike(in_rows, alone):
        return alone
    if teacher := in_rows or alone:
        return teacher
    widths = [own.shape[1] for own in module.parameters() if own.ndim == 2]
    if widths and setting.observations.size not in widths and "shapes" in str(errors[0]):
        setting.refuse_width(widths[0])
    raise errors[0]


def _act_alike(first: Teacher, second: Teacher) -> bool:
    features = made_up_features(Normalizer(first.observation_space), 8)
    ours, theirs = (
        own.advise(Sight((), features, None, [own.begin(0) for _ in features]))
        for own in (first, second)
    )
    return np.allclose(ours, theirs, rtol=1e-3, atol=1e-5)


def _keeps_state(graph: ModuleGraph, setting: Setting) -> bool:
    """Whether running it changes its answers, or else changes a module that has a reset."""
    trial = graph.restarted()
    before = _serialized(trial.module) if _resets(trial.module) else None
    feeds = [np.full(port.single, 0.1, port.dtype) for port in graph.inputs]
    answers = []
    with exported.naming_failures(setting), torch.random.fork_rng(devices=[]):
        for _ in range(8):
            torch.default_generator.manual_seed(0)  # sampling is not memory
            answers.append(b"".join(own.tobytes() for own in trial.run(feeds).values()))
    return len(set(answers)) > 1 or (before is not None and before != _serialized(trial.module))


def _ways_to_call(
    module: Any, method: str, space: Space, batch: tuple[None, ...]
) -> Iterator[tuple[list[Port], tuple[Any, ...]]]:
    """The observation with or without a `batch` axis, and each shape that a state may have."""
    names = _argument_names(getattr(module, method))
    doubles = any(own.dtype == torch.float64 for own in module.parameters())
    dtype = "float64" if doubles else "float32"
    parts = dict(zip(space.keys, space.parts, strict=False))
    if parts:
        ports = [Port(key, (*batch, *part.shape), dtype) for key, part in parts.items()]
        if set(names) <= set(parts):
            yield [ports[space.keys.index(own)] for own in names], tuple(range(len(names)))
        elif len(names) == 1:
            yield ports, ({key: index for index, key in enumerate(parts)},)
    kinds = [dtype, "int64"] if space.discrete.all() else [dtype]
    for first in (Port("obs", (*batch, *space.shape), own) for own in kinds):
        if len(names) <= 1:
            yield [first], (0,)
        for shape in _state_shapes(module, space) if len(names) > 1 else ():
            states = [Port(name, shape, dtype) for name in names[1:]]
            yield [first, *states], tuple(range(len(names)))
            if len(names) == 2:  # an LSTM's pair
                yield [first, Port("h", shape, dtype), Port("c", shape, dtype)], (0, (1, 2))


def _argument_names(method: Any) -> list[str]:
    """Those without a default, and a state even if it has one: to leave it out would lose it."""
    method = method.forward if isinstance(method, torch.nn.Module) else method
    if hasattr(method, "schema"):
        known = [(own.name, own.has_default_value()) for own in method.schema.arguments[1:]]
    else:
        known = [
            (own.name, own.default is not own.empty)
            for own in inspect.signature(method).parameters.values()
            if own.kind in (own.POSITIONAL_ONLY, own.POSITIONAL_OR_KEYWORD)
        ]
    return [name for name, optional in known if not optional or _STATE_ARGUMENT.search(name)]


def _state_shapes(module: Any, space: Space) -> list[tuple[int, ...]]:
    shapes: list[tuple[int, ...]] = []
    for name, weight in module.named_parameters():
        if match := _RECURRENT_WEIGHT.fullmatch(name):
            layers = () if match[2] is None else (int(match[2]) + 1,)
            shapes.insert(0, (*layers, 1, weight.shape[1]))
    widths = {length for own in module.state_dict().values() for length in own.shape}
    return [*shapes, *((1, width) for width in sorted({1, space.size, *widths}))]


def _has(module: Any, name: str) -> bool:
    method = getattr(module, name, None)
    return callable(method) and getattr(method, "__name__", "") != "_forward_unimplemented"


def _resets(module: Any) -> list[Any]:
    return [getattr(module, name) for name in _RESETS if _has(module, name)]


def _filled(nest: Any, tensors: Sequence[torch.Tensor]) -> Any:
    if isinstance(nest, dict):
        return {key: _filled(own, tensors) for key, own in nest.items()}
    return (
        tuple(_filled(own, tensors) for own in nest) if isinstance(nest, tuple) else tensors[nest]
    )


def _leaves(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor in what a module returned. A distribution stands for its likeliest action."""
    if isinstance(value, torch.distributions.Categorical):
        value = value.logits
    elif isinstance(value, torch.distributions.Distribution):
        value = value.mode
    if isinstance(value, torch.Tensor | np.ndarray | np.generic | int | float):
        yield name, torch.as_tensor(value)
    elif isinstance(value, Mapping) or hasattr(value, "_asdict"):
        for key, own in (value if isinstance(value, Mapping) else value._asdict()).items():
            yield from _leaves(own, str(key) if name == "output" else f"{name}_{key}")
    elif isinstance(value, list | tuple):
        for index, own in enumerate(value):
            yield from _leaves(own, f"{name}_{index}")


def _serialized(module: Any) -> bytes:
    if not isinstance(module, torch.jit.ScriptModule):
        return cloudpickle.dumps(module)
    return module.save_to_buffer()


def _load_script(content: bytes) -> Any:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return torch.jit.load(io.BytesIO(content), map_location="cpu")
