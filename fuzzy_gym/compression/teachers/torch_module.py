"""A PyTorch module as a teacher: a live one, or a TorchScript file.

A module declares neither the shapes of its inputs nor where it keeps its state, so the usual
calling conventions are tried in turn.
"""

import copy
import inspect
import io
import pickle
import re
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fuzzy_gym.compression.teachers.base import LoadOptions, Provenance, TargetEnv, Teacher
from fuzzy_gym.compression.teachers.function import FunctionTeacher
from fuzzy_gym.compression.teachers.graph import (
    Graph,
    GraphSource,
    GraphTeacher,
    explaining_failures,
)
from fuzzy_gym.compression.teachers.normalization import Normalizer
from fuzzy_gym.compression.teachers.safe_reading import reading, unzipped
from fuzzy_gym.compression.teachers.torch_graph import UNSAFE_OPERATORS, TorchGraph
from fuzzy_gym.compression.teachers.wiring import Port
from fuzzy_gym.runtime.errors import FuzzyGymError
from fuzzy_gym.runtime.model_paths import SavedModel
from fuzzy_gym.runtime.spaces import Space
from fuzzy_gym.simulation.actors import ObservationBatch

# rsl_rl acts through the first. Many of CleanRL's agents have no `forward`.
_METHODS = ("act_inference", "forward", "actor_mean", "actor", "get_action")
_RESETS = ("reset", "reset_memory")
_UNSAFE_CALL = re.compile(rf"\b(?:torch|ops\.\w+)\.({UNSAFE_OPERATORS})\(".encode())
_TRIAL_STEPS = 8
_RECURRENT_WEIGHT = re.compile(r"(.*)weight_hh(?:_l(\d+))?")
_STATE_ARGUMENT = re.compile(r"state|hidden|carry|memory|rnn|lstm|gru|^(h[cx0]?|c[x0]?)(_in)?$")
_INITIAL_STATES = ("initial_state", "get_initial_state", "init_state", "init_hidden")


class _ModuleSource(GraphSource):
    def build_from_module(self, module: Any, env: TargetEnv, options: LoadOptions) -> Teacher:
        """The teacher for the first calling convention that works, with or without a batch axis."""
        module.eval()
        method = next((name for name in _METHODS if _has_method(module, name)), None)
        if method is None:
            raise FuzzyGymError("the teacher has no forward(). Pass the part of it that acts")
        space, errors = env.observation_space, []

        def working(batch_shape: tuple[None, ...]) -> Iterator[tuple[_Call, GraphTeacher]]:
            for call in _candidate_calls(module, method, space, batch_shape):
                try:
                    graph = ModuleGraph(module, method, call, is_stateful=True)
                    graph = replace(graph, is_stateful=_keeps_state(graph, env))
                    yield call, self.build_from(graph, env, options)
                except FuzzyGymError as error:
                    errors.append(error)

        batched, unbatched = _preferred(working((None,))), _preferred(working(()))
        # Code for one vector, such as softmax(dim=0), may run on a batch and mean something else.
        if batched and unbatched and len(space.shape) == 1 and not _act_alike(batched, unbatched):
            return unbatched
        if teacher := batched or unbatched:
            return teacher
        widths = [weight.shape[1] for weight in _weights(module).values() if weight.ndim == 2]
        if widths and space.size not in widths and "shapes" in str(errors[0]):
            env.refuse_width(widths[0])
        raise errors[0]


class TorchScriptSource(_ModuleSource):
    family = "TorchScript"

    def __init__(self, saved: SavedModel) -> None:
        self.file = path = saved.file
        with reading(path, "TorchScript"):
            for name, content in unzipped(path).items():
                if name.endswith(".py") and (call := _UNSAFE_CALL.search(content)):
                    raise FuzzyGymError(f"{path} calls {call[1].decode()}, which no policy needs")
            self.module = _load_script(path.read_bytes())
        self.provenance = Provenance.of_file(path)

    def build(self, env: TargetEnv, options: LoadOptions) -> Teacher:
        return self.build_from_module(self.module, env, options)


class TorchModuleSource(_ModuleSource):
    family = "PyTorch"

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.provenance = Provenance.of_weights(type(module).__name__, _saved_arrays(module))

    def build(self, env: TargetEnv, options: LoadOptions) -> Teacher:
        try:
            return self.build_from_module(_copied(self.module).cpu(), env, options)
        except (FuzzyGymError, RuntimeError, TypeError) as error:
            # A module that takes no tensors may still be a function of one raw observation.
            teacher = FunctionTeacher.of(self.module, **self.teacher_fields(env))
            if options.vec_normalize or options.action_scaling or not _can_step(teacher):
                raise FuzzyGymError(str(error)) from error
            return teacher


def _preferred(candidates: Iterator[tuple["_Call", GraphTeacher]]) -> GraphTeacher | None:
    """The first teacher or, if it carries a state, the second if that does the same faster."""
    call, teacher = next(candidates, (None, None))
    if not (call and teacher and call.carried):
        return teacher
    # The same state may also be wired as tensors that start at zero, and then run in batches.
    _, wired = next(candidates, (None, None))
    if not (wired and wired.has_memory):
        return teacher
    is_faster = wired.runner.takes_batches and _act_alike(teacher, wired)
    return wired if is_faster or not teacher.has_memory else teacher


def _can_step(teacher: Teacher) -> bool:
    features = Normalizer(teacher.observation_space).probe_features(1)
    observation = teacher.observation_space.unflatten(features[0])
    try:
        teacher.step(ObservationBatch([observation], features, None, [teacher.begin(0)]))
    except Exception:  # it is the user's code
        return False
    return True


def _act_alike(first: Teacher, second: Teacher) -> bool:
    features = Normalizer(first.observation_space).probe_features(4 * _TRIAL_STEPS)

    def labels(teacher: Teacher) -> list[np.ndarray]:
        memories = [teacher.begin(0) for _ in range(4)]
        steps = np.split(features, _TRIAL_STEPS)
        return [teacher.label(ObservationBatch((), rows, None, memories)) for rows in steps]

    return np.allclose(labels(first), labels(second), rtol=1e-3, atol=1e-5)


class _Parameter(NamedTuple):
    name: str
    default: Any = inspect.Parameter.empty
    is_positional: bool = True

    @property
    def is_required(self) -> bool:
        return self.default is inspect.Parameter.empty


@dataclass(frozen=True)
class _Call:
    """One way to call a module.

    Attributes:
        arguments: By name. Each is a constant, or `Port`s in tuples and dicts in place of tensors.
        carried: The arguments that hold a state of any type, which the module returns and is given
            back at the next step.
    """

    parameters: Sequence[_Parameter]
    arguments: dict[str, Any]
    carried: tuple[str, ...] = ()

    @property
    def inputs(self) -> list[Port]:
        given = [value for name, value in self.arguments.items() if name not in self.carried]
        return list(_ports(given))

    @property
    def may_omit_state(self) -> bool:
        """Whether an argument that could be a state is left at None."""
        return any(self.arguments.get(p.name, p.default) is None for p in self.parameters)

    def __call__(
        self, method: Any, tensors: Mapping[str, torch.Tensor], state: dict[str, Any]
    ) -> Any:
        keywords = {name: _filled(nest, tensors) for name, nest in self.arguments.items()} | state
        leading = []  # forward hooks see only the arguments that are passed by position
        for parameter in self.parameters:
            if not (parameter.is_positional and parameter.name in keywords):
                break
            leading.append(keywords.pop(parameter.name))
        return method(*leading, **keywords)

    def split(self, result: Any) -> tuple[Any, dict[str, Any]]:
        """Split what the module returned into its outputs, and its state by argument name."""
        names, count = self.carried, len(self.carried)
        if hasattr(result, "_asdict"):
            result = result._asdict()
        if names and isinstance(result, Mapping):
            keys = [*names] if set(names) <= set(result) else [*filter(_is_state_name, result)]
            rest = {key: value for key, value in result.items() if key not in keys}
            return rest, dict(zip(names, (result[key] for key in keys), strict=False))
        if not (names and isinstance(result, tuple | list) and len(result) > 1):
            return result, {}
        if 1 < count < len(result):
            return result[:-count], dict(zip(names, result[-count:], strict=True))
        # A value or a deviation may stand beside the state, which is a container or else larger.
        index = max(range(len(result) - 1, 0, -1), key=lambda i: _size_rank(result[i]))
        states = result[index] if count > 1 else [result[index]]
        return [*result[:index], None, *result[index + 1 :]], dict(zip(names, states, strict=True))


@dataclass(eq=False)
class ModuleGraph(TorchGraph):
    """Makes `call` to a module's `method`. `state` holds the arguments that the call carries.

    A module that `is_stateful`, by its attributes or those arguments, is copied for each episode.
    """

    module: Any
    method: str
    call: _Call
    is_stateful: bool = False
    state: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        module, call = self.module, self.call
        self.inputs, self.weight_names = call.inputs, list(module.state_dict())
        self.state = _copied({name: call.arguments[name] for name in call.carried})
        is_export = isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule)
        self.is_original = not is_export and (self.is_stateful or not call.may_omit_state)
        acting = getattr(module, self.method)
        acting = acting if isinstance(acting, torch.nn.Module) else module
        weights = _weights(acting).values() or _saved_tensors(acting)  # if quantised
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
        if self.is_stateful:
            self.state |= state
        return dict(_named_tensors(result, "output"))

    def named_weights(self) -> Iterable[tuple[str, torch.Tensor]]:
        return _weights(self.module).items()

    def fresh(self) -> Graph:
        return self.restarted() if self.is_stateful else self

    def restarted(self) -> "ModuleGraph":
        module = _copied(self.module)
        with torch.no_grad():
            for reset in _resets(module):
                reset()
        return replace(self, module=module)


# Calling conventions.


def _candidate_calls(
    module: Any, method: str, space: Space, batch: tuple[None, ...]
) -> Iterator[_Call]:
    """Each way to pass the observation, with each form that a state may have, likeliest first."""
    parameters = _parameters(getattr(module, method)) or [_Parameter("obs")]
    doubles = any(weight.dtype == torch.float64 for weight in module.parameters())
    dtype = "float64" if doubles else "float32"
    for arguments in _observation_arguments(module, parameters, space, batch, dtype):
        for flag in (parameter for parameter in parameters if parameter.name == "deterministic"):
            # A trace takes nothing but tensors, and has no defaults.
            arguments[flag.name] = Port(flag.name, (), "bool") if flag.is_required else True
        states = [
            parameter
            for parameter in parameters
            if parameter.name not in arguments
            and (parameter.is_required or _is_optional_state(parameter))
        ]
        names = tuple(parameter.name for parameter in states)
        initial = {state.name: None if state.is_required else state.default for state in states}
        if len(names) == 1 and (declared := _initial_state(module)) is not None:
            initial[names[0]] = declared
        is_known = all(initial[p.name] is not None or not p.is_required for p in states)
        carrying = _Call(parameters, arguments | initial, names)
        if is_known:
            yield carrying
        for shape in _state_shapes(module, space) if names else ():
            yield _Call(parameters, arguments | {name: Port(name, shape, dtype) for name in names})
            if len(names) == 1:  # an LSTM's pair
                pair = (Port("h", shape, dtype), Port("c", shape, dtype))
                yield _Call(parameters, arguments | {names[0]: pair})
        if not is_known:
            yield carrying


def _observation_arguments(
    module: Any, parameters: Sequence[_Parameter], space: Space, batch: tuple[None, ...], dtype: str
) -> Iterator[dict[str, Any]]:
    """Each way to pass the observation: an argument for each key, a dict, or one tensor."""
    first = parameters[0].name
    if space.keys:
        parts = _nested_ports(space, "", batch, dtype)
        named = {p.name: parts[p.name] for p in parameters if p.name in parts}
        others = [p.name for p in parameters if p.is_required and p.name not in parts]
        others = [name for name in others if name == first or not _is_state_name(name)]
        unused = [nest for key, nest in parts.items() if key not in named]
        if named and len(others) == len(unused) == 1:
            named[others[0]] = unused[0]
        if first in named:
            yield named
        yield {first: parts}
    for kind in [dtype, "int64"] if space.discrete.all() else [dtype]:
        yield {first: Port("obs", (*batch, *space.shape), kind)}
    # rsl_rl's models take a dict of observation groups, and list those that they read.
    groups = getattr(module, "obs_groups", None)
    groups = groups.get("policy") if isinstance(groups, Mapping) else groups
    if isinstance(groups, list | tuple) and len(groups) == 1 and not space.keys:
        yield {first: {groups[0]: Port("obs", (*batch, *space.shape), dtype)}}


def _nested_ports(space: Space, path: str, batch: tuple[None, ...], dtype: str) -> Any:
    if not space.keys:
        return Port(path, (*batch, *space.shape), dtype)
    return {
        key: _nested_ports(part, f"{path}.{key}" if path else key, batch, dtype)
        for key, part in zip(space.keys, space.parts, strict=True)
    }


def _parameters(method: Any) -> list[_Parameter]:
    method = method.forward if isinstance(method, torch.nn.Module) else method
    if hasattr(method, "schema"):  # TorchScript
        return [
            _Parameter(p.name, p.default_value) if p.has_default_value() else _Parameter(p.name)
            for p in method.schema.arguments[1:]
        ]
    declared = inspect.signature(method).parameters.values()
    parameters = [
        _Parameter(p.name, p.default, p.kind is not p.KEYWORD_ONLY)
        for p in declared
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    is_variadic = any(p.kind is p.VAR_POSITIONAL for p in list(declared)[:1])
    return [_Parameter("obs"), *parameters] if is_variadic else parameters


def _is_state_name(name: Any) -> bool:
    return bool(_STATE_ARGUMENT.search(str(name)))


def _is_optional_state(parameter: _Parameter) -> bool:
    return _is_state_name(parameter.name) and not isinstance(parameter.default, bool | str)


def _initial_state(module: Any) -> Any:
    """The initial state for one episode, if the module has a method that gives it."""
    for method in (getattr(module, name) for name in _INITIAL_STATES if _has_method(module, name)):
        required = [parameter for parameter in _parameters(method) if parameter.is_required]
        if len(required) <= 1:  # the size of the batch
            with torch.no_grad(), suppress(TypeError, AttributeError):  # it wants another argument
                return method(*[1] * len(required))
    return None


def _state_shapes(module: Any, space: Space) -> list[tuple[int, ...]]:
    """Shapes that a state might have: those of recurrent layers, then any width in the module."""
    shapes: list[tuple[int, ...]] = []
    for name, weight in _weights(module).items():
        if match := _RECURRENT_WEIGHT.fullmatch(name):
            layers = () if match[2] is None else (int(match[2]) + 1,)
            shapes.insert(0, (*layers, 1, weight.shape[1]))
    widths = {length for tensor in _saved_tensors(module) for length in tensor.shape}
    return [*shapes, *((1, width) for width in sorted({1, space.size, *widths}))]


def _size_rank(value: Any) -> float:
    if isinstance(value, torch.Tensor):
        return value.numel()
    return 0 if isinstance(value, torch.distributions.Distribution) else float("inf")


def _ports(nest: Any) -> Iterator[Port]:
    if isinstance(nest, Port):
        yield nest
    elif isinstance(nest, dict | tuple | list):
        for member in nest.values() if isinstance(nest, dict) else nest:
            yield from _ports(member)


def _filled(nest: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    if isinstance(nest, Port):
        return tensors[nest.name]
    if isinstance(nest, dict):
        return {key: _filled(member, tensors) for key, member in nest.items()}
    return tuple(_filled(member, tensors) for member in nest) if isinstance(nest, tuple) else nest


def _named_tensors(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor in what a module returned. A distribution stands for its likeliest action."""
    if isinstance(value, torch.distributions.Categorical):
        value = value.logits
    elif isinstance(value, torch.distributions.Distribution):
        value = value.mode
    if isinstance(value, torch.Tensor | np.ndarray | np.generic | int | float):
        yield name, torch.as_tensor(value)
    elif isinstance(value, Mapping) or hasattr(value, "_asdict"):
        for key, member in (value if isinstance(value, Mapping) else value._asdict()).items():
            yield from _named_tensors(member, str(key) if name == "output" else f"{name}_{key}")
    elif isinstance(value, list | tuple):
        for index, member in enumerate(value):
            yield from _named_tensors(member, f"{name}_{index}")


# Copying a module, and finding out whether it keeps a state.


def _keeps_state(graph: ModuleGraph, env: TargetEnv) -> bool:
    """Whether earlier steps change its answer or its attributes, or any step needs its reset."""
    rng = np.random.default_rng(0)
    *earlier, last = (
        [rng.random(port.unit_shape).astype(port.dtype) for port in graph.inputs]
        for _ in range(_TRIAL_STEPS)
    )

    def answer(trial: ModuleGraph, feeds: list[np.ndarray]) -> list[bytes]:
        torch.default_generator.manual_seed(0)  # sampling is not memory
        return [values.tobytes() for values in trial.run([x.copy() for x in feeds]).values()]

    with explaining_failures(env), torch.random.fork_rng(devices=[]):
        new, used = graph.restarted(), graph.restarted()
        at_start = _fingerprint(new)
        for feeds in earlier:
            answer(used, feeds)
        if answer(new, last) != answer(used, last) or _fingerprint(new) != _fingerprint(used):
            return True
        return bool(_resets(new.module)) and _fingerprint(new) != at_start


class _ValuePickler(pickle.Pickler):
    """Pickles tensors by value. PyTorch's own pickles hold addresses, which always differ."""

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


class _Detaching(TorchFunctionMode):
    """Lets `deepcopy` take a tensor that was computed with gradients, which it would refuse."""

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


def _saved_values(module: Any) -> list[Any]:
    """The leaves of its `state_dict`, which may hold quantised weights and any extra state."""
    return [value for value in tree_leaves(module.state_dict()) if not is_lazy(value)]


def _saved_tensors(module: Any) -> list[torch.Tensor]:
    return [value for value in _saved_values(module) if isinstance(value, torch.Tensor)]


def _weights(module: Any) -> dict[str, torch.Tensor]:
    """Its parameters, less those of lazy layers that have never run."""
    return {name: weight for name, weight in module.named_parameters() if not is_lazy(weight)}


def _has_method(module: Any, name: str) -> bool:
    method = getattr(module, name, None)
    return callable(method) and getattr(method, "__name__", "") != "_forward_unimplemented"


def _saved_arrays(module: torch.nn.Module) -> Iterator[np.ndarray]:
    for value in _saved_values(module):
        if isinstance(value, torch.Tensor):
            yield _to_array(value)
        elif isinstance(value, np.ndarray | np.generic | float | int | str):
            yield np.asarray(value)


def _to_array(tensor: torch.Tensor) -> np.ndarray:
    dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    return dense.cpu().float().numpy()


def _resets(module: Any) -> list[Any]:
    return [getattr(module, name) for name in _RESETS if _has_method(module, name)]


def _load_script(content: bytes) -> Any:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return torch.jit.load(io.BytesIO(content), map_location="cpu")
