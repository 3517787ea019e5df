"""A PyTorch module as a teacher: a live one, or a TorchScript file."""

import copy
import io
import pickle
import re
import warnings
import weakref
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from fuzzy_gym.compression.teachers import exported, function, torch_calls
from fuzzy_gym.compression.teachers.base import Teacher
from fuzzy_gym.compression.teachers.damage import reading
from fuzzy_gym.compression.teachers.found import Found, Setting
from fuzzy_gym.compression.teachers.graphs import Graph
from fuzzy_gym.compression.teachers.normalization import Normalizer
from fuzzy_gym.compression.teachers.probing import made_up_features
from fuzzy_gym.compression.teachers.records import Provenance
from fuzzy_gym.compression.teachers.torch_calls import Call, has_method, weights_of
from fuzzy_gym.compression.teachers.torch_running import MAX_TORCH_BYTES, OUTSIDE, TorchGraph
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.simulation.actors import ObservationBatch

# rsl_rl acts through the first. Many of CleanRL's agents have no `forward`.
_METHODS = ("act_inference", "forward", "actor_mean", "actor", "get_action")
_RESETS = ("reset", "reset_memory")
_OUTSIDE_CALL = re.compile(rf"\b(?:torch|ops\.\w+)\.({OUTSIDE})\(".encode())
_TRIAL_STEPS = 8


def find_live(module: torch.nn.Module) -> Found:
    provenance = Provenance.of_weights(type(module).__name__, _saved_arrays(module))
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
    """Makes `call` to `method`. `state` is the value of the arguments that it carries.

    A module that keeps a state `inside`, or carries one, is copied for each episode.
    """

    module: Any
    method: str
    call: Call
    inside: bool = False
    state: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        module, call = self.module, self.call
        self.inputs, self.weight_names = call.inputs, list(module.state_dict())
        self.state = _copied({name: call.arguments[name] for name in call.carried})
        is_export = isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule)
        self.is_original = not is_export and (self.inside or not call.may_omit_state)
        acting = getattr(module, self.method)
        acting = acting if isinstance(acting, torch.nn.Module) else module
        weights = weights_of(acting).values() or torch_calls.saved_tensors(acting)  # if quantised
        self.n_parameters = sum(weight.numel() for weight in weights)

    def __getstate__(self) -> dict[str, Any]:
        is_script = isinstance(self.module, torch.jit.ScriptModule)
        return vars(self) | ({"module": self.module.save_to_buffer()} if is_script else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(self.module, bytes):
            self.module = _load_script(self.module)

    def compute(self, tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        is_forward = self.method == "forward"  # calling the module runs its hooks too
        method = self.module if is_forward else getattr(self.module, self.method)
        named = {port.name: tensor for port, tensor in zip(self.inputs, tensors, strict=True)}
        result, state = self.call.split(self.call(method, named, self.state))
        if self.inside:
            self.state |= state
        return dict(_leaves(result, "output"))

    def named_weights(self) -> Iterable[tuple[str, torch.Tensor]]:
        return weights_of(self.module).items()

    def fresh(self) -> Graph:
        return self.restarted() if self.inside else self

    def restarted(self) -> "ModuleGraph":
        module = _copied(self.module)
        with torch.no_grad():
            for reset in _resets(module):
                reset()
        return replace(self, module=module)


def _build_live(module: torch.nn.Module, setting: Setting) -> Teacher:
    """A module that takes no tensors may still be a function of one raw observation."""
    try:
        return _build(_copied(module).cpu(), None, setting)
    except (FuzzyGymError, RuntimeError, TypeError) as error:
        plain = function.build(module, setting)
        features = made_up_features(Normalizer(setting.observations), 1)
        observation = setting.observations.unflatten(features[0])
        try:
            require(not (setting.vec_normalize or setting.action_scaling), "not for a function")
            plain.step(ObservationBatch([observation], features, None, [plain.begin(0)]))
        except Exception:
            raise FuzzyGymError(str(error)) from error
        return plain


class _Detaching(TorchFunctionMode):
    """`deepcopy` alone refuses a tensor that was computed with gradients."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _copied(value: Any) -> Any:
    try:
        with _Detaching():
            return copy.deepcopy(value)
    except Exception as error:  # its attributes may be of any kind
        raise FuzzyGymError(
            f"the teacher cannot be copied ({error}). Pass a function that calls it on one "
            "observation and returns the action"
        ) from error


def _build(module: Any, path: Path | None, setting: Setting) -> Teacher:
    module.eval()
    method = next((name for name in _METHODS if has_method(module, name)), None)
    if method is None:
        raise FuzzyGymError("the teacher has no forward(). Pass the part of it that acts")
    space, errors = setting.observations, []

    def working(calls: Iterable[Call]) -> Iterator[tuple[Call, exported.GraphTeacher]]:
        for call in calls:
            trial = replace(setting, notes=list(setting.notes))
            try:
                graph = ModuleGraph(module, method, call, inside=True)
                graph = replace(graph, inside=_keeps_state(graph, trial))
                yield call, exported.build(graph, trial, path)
            except FuzzyGymError as error:
                errors.append(error)

    def attempt(batch: tuple[None, ...]) -> Teacher | None:
        found = working(torch_calls.ways_to_call(module, method, space, batch))
        call, teacher = next(found, (None, None))
        if not (call and teacher and call.carried):
            return teacher
        # The same state may also be wired as tensors that start at zero, and then run in batches.
        _, wired = next(found, (None, None))
        if not (wired and wired.has_memory):
            return teacher
        is_quicker = wired.runner.at_once and _act_alike(teacher, wired)
        return wired if is_quicker or not teacher.has_memory else teacher

    in_rows, alone = attempt((None,)), attempt(())
    # Code for one vector, such as softmax(dim=0), may run on a batch and mean something else.
    if in_rows and alone and len(space.shape) == 1 and not _act_alike(in_rows, alone):
        return alone
    if teacher := in_rows or alone:
        return teacher
    widths = [weight.shape[1] for weight in weights_of(module).values() if weight.ndim == 2]
    if widths and setting.observations.size not in widths and "shapes" in str(errors[0]):
        setting.refuse_width(widths[0])
    raise errors[0]


def _act_alike(first: Teacher, second: Teacher) -> bool:
    features = made_up_features(Normalizer(first.observation_space), 4 * _TRIAL_STEPS)

    def labels(teacher: Teacher) -> list[np.ndarray]:
        memories = [teacher.begin(0) for _ in range(4)]
        steps = np.split(features, _TRIAL_STEPS)
        return [teacher.label(ObservationBatch((), rows, None, memories)) for rows in steps]

    return np.allclose(labels(first), labels(second), rtol=1e-3, atol=1e-5)


def _keeps_state(graph: ModuleGraph, setting: Setting) -> bool:
    """Whether earlier steps change its answer or its attributes, or any step needs its reset."""
    rng = np.random.default_rng(0)
    *earlier, last = (
        [rng.random(port.single).astype(port.dtype) for port in graph.inputs]
        for _ in range(_TRIAL_STEPS)
    )

    def answer(trial: ModuleGraph, feeds: list[np.ndarray]) -> list[bytes]:
        torch.default_generator.manual_seed(0)  # sampling is not memory
        return [values.tobytes() for values in trial.run([x.copy() for x in feeds]).values()]

    with exported.naming_failures(setting), torch.random.fork_rng(devices=[]):
        new, used = graph.restarted(), graph.restarted()
        at_start = _fingerprint(new)
        for feeds in earlier:
            answer(used, feeds)
        if answer(new, last) != answer(used, last) or _fingerprint(new) != _fingerprint(used):
            return True
        return bool(_resets(new.module)) and _fingerprint(new) != at_start


class _ValuePickler(pickle.Pickler):
    """PyTorch's pickles hold addresses, which differ between equal tensors."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return b"" if is_lazy(value) else _to_array(value).tobytes()
        if isinstance(value, torch.jit.ScriptModule):
            return value.save_to_buffer()
        return "code" if isinstance(value, type | FunctionType | weakref.ref) else None

    def reducer_override(self, value: Any) -> Any:
        """A module with a parametrisation refuses to be pickled."""
        return (dict, (), vars(value)) if isinstance(value, torch.nn.Module) else NotImplemented


def _fingerprint(graph: ModuleGraph) -> bytes:
    """Equal for modules that hold equal values, as far as those can be pickled."""
    buffer = io.BytesIO()
    with suppress(TypeError, RuntimeError, pickle.PicklingError):
        _ValuePickler(buffer).dump([graph.module, graph.state])
    return buffer.getvalue()


def _saved_arrays(module: torch.nn.Module) -> Iterator[np.ndarray]:
    for value in torch_calls.saved_values(module):
        if isinstance(value, torch.Tensor):
            yield _to_array(value)
        elif isinstance(value, np.ndarray | np.generic | float | int | str):
            yield np.asarray(value)


def _to_array(tensor: torch.Tensor) -> np.ndarray:
    dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    return dense.cpu().float().numpy()


def _resets(module: Any) -> list[Any]:
    return [getattr(module, name) for name in _RESETS if has_method(module, name)]


def _leaves(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor in what a module returned. A distribution stands for its likeliest action."""
    if isinstance(value, torch.distributions.Categorical):
        value = value.logits
    elif isinstance(value, torch.distributions.Distribution):
        value = value.mode
    if isinstance(value, torch.Tensor | np.ndarray | np.generic | int | float):
        yield name, torch.as_tensor(value)
    elif isinstance(value, Mapping) or hasattr(value, "_asdict"):
        for key, member in (value if isinstance(value, Mapping) else value._asdict()).items():
            yield from _leaves(member, str(key) if name == "output" else f"{name}_{key}")
    elif isinstance(value, list | tuple):
        for index, member in enumerate(value):
            yield from _leaves(member, f"{name}_{index}")


def _load_script(content: bytes) -> Any:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return torch.jit.load(io.BytesIO(content), map_location="cpu")
