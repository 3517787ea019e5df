"""Values that a constructor derives from a setting, and that go stale when the setting changes.

CartPole computes `total_mass` from `masspole` once. Such a value is computed again from the
constructor's own expression, provided that this gives the value that is there now. Any other makes
the condition an error.
"""

import ast
import copy
import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from itertools import takewhile
from operator import eq
from types import CodeType, ModuleType
from typing import Any

import gymnasium as gym

from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.simulation.conditions import attributes
from fuzzy_gym.simulation.conditions.attributes import is_numeric, same_value
from fuzzy_gym.simulation.conditions.constructors import (
    Assignment,
    ClassSource,
    Path,
    is_local,
    path_of,
)
from fuzzy_gym.simulation.conditions.mujoco_models import is_model, path_to_model

_CONVERSIONS = ("float", "int", "array", "asarray", "float32", "float64", "list", "tuple")
# A space is the policy's interface, which a condition leaves as it was trained.
_NOT_PLANT_TYPES = (gym.Space, logging.Logger)
_MISSING = object()


@dataclass(frozen=True, eq=False)
class Formula:
    """The constructor of the object at `owner` computes the value at `target` as `text`.

    Attributes:
        constants: The global variables that `text` reads, other than modules.
        modules: The full name of each module that it reads, since modules cannot be pickled.
    """

    owner: Path
    target: Path
    text: str
    constants: Mapping[str, Any]
    modules: Mapping[str, str]

    @classmethod
    def of(
        cls, owner: Path, target: Path, expression: ast.expr, namespace: Mapping[str, Any]
    ) -> "Formula":
        names = {node.id for node in ast.walk(expression) if isinstance(node, ast.Name)}
        constants = {name: namespace[name] for name in names if name in namespace}
        modules = {name: constants.pop(name).__name__ for name in _module_names(constants)}
        return cls(owner, target, ast.unparse(expression), constants, modules)

    def evaluate(self, env: Any) -> Any:
        modules = {alias: import_module(name) for alias, name in self.modules.items()}
        names = {**self.constants, **modules, "self": attributes.read(env, self.owner)}
        return eval(_compiled(self.text), names)  # from the environment's class, never from a file


def formulas_for(env: Any, assigned: Collection[Path]) -> list[Formula]:
    """The formulas to evaluate, in order, after the attributes at these paths have been set.

    Each object that a path leads through is searched, from the innermost outwards.

    Raises:
        FuzzyGymError: If a derived value would be left stale.
    """
    formulas: list[Formula] = []
    stale: list[Path] = []
    assigned = [tuple(takewhile(lambda step: type(step) is not tuple, path)) for path in assigned]
    owners = {path[:end] for path in assigned for end in range(len(path))}
    sources = {owner: _source_of(type(attributes.read(env, owner))) for owner in owners}
    used = set().union(*(source.used for source in sources.values()))
    for owner in sorted(owners, key=lambda path: (-len(path), str(path))):
        members = {path[len(owner)] for path in assigned if path[:-1] == owner}
        require(
            members.isdisjoint(sources[owner].unexplained),
            "the constructor computes with it, and Python cannot show its source, so other values "
            "may be left stale. Use env_kwargs, or define the class in a file",
        )
        changed = [*assigned, *(formula.target for formula in formulas)]
        inside = [path[len(owner) :] for path in changed if path[: len(owner)] == owner]
        _Dependents(env, owner, inside, used).collect(formulas, stale)
    names = ", ".join(attributes.format_path(env, path) for path in stale)
    require(
        not stale,
        f"the environment computes {names} from it when it is built, which would be left stale. "
        "Use env_kwargs, or set each of those too",
    )
    return formulas


class _Dependents:
    """All that the constructor of the object at `owner` computes from its `changed` paths.

    `used` names the attributes that an episode may read. A stale value matters only among those.
    """

    def __init__(self, env: Any, owner: Path, changed: Collection[Path], used: set[str]) -> None:
        self._env, self._owner, self._object = env, owner, attributes.read(env, owner)
        self._source = _source_of(type(self._object))
        self._used = used | self._source.used
        self._changed = {("self", *path) for path in changed}
        self._aliases = self._find_aliases()
        self._affected = self._downstream(self._changed, through_models=False)
        # An object may give out a changed member in other ways, as `model.body("arm").mass` does.
        # What reads that object is computed again if it can be, and is no error if it cannot.
        holders = {path[:2] for path in self._changed}
        self._suspected = self._downstream(holders, through_models=True)

    def collect(self, formulas: list[Formula], stale: list[Path]) -> None:
        """Append the formulas in the order of evaluation, and the values that have none."""
        pending: dict[Path, tuple[Formula, Collection[Path]]] = {}
        unsolved = set()
        for target in dict.fromkeys(line.target for line in self._source.assignments):
            if target not in self._suspected or _overlaps(target, self._changed):
                continue
            if (value := self._value_at(target)) is _MISSING:
                continue
            is_affected = target in self._affected
            if solution := self._formula(target, value):
                pending[target] = solution
            elif is_affected and isinstance(value, _NOT_PLANT_TYPES):
                continue
            elif is_affected and (shared := self._shared_with(value)):
                member = _Dependents(self._env, self._owner + target[1:], shared, self._used)
                member.collect(formulas, stale)
            else:
                unsolved.add(target)
        while ready := [
            target
            for target, (_, inputs) in pending.items()
            if not _any_overlap(inputs, {*pending, *unsolved})
        ]:
            formulas += [pending.pop(target)[0] for target in ready]
        stale += [
            self._owner + target[1:]
            for target in sorted({*unsolved, *pending} & self._affected, key=str)
            if target[1] in self._used - self._source.renewed
        ]

    def _find_aliases(self) -> dict[Path, Path]:
        """After `self.mass = m`, the variable `m` is another name for that attribute."""
        modules = _module_names(self._source.namespace)
        copies = [
            (target, name)
            for line in self._source.assignments
            for target, name in _copies(line)
            if name[0] not in ("self", *modules)  # np.pi is no variable
        ]
        aliases: dict[Path, Path] = {}
        for target, name in copies:
            is_preferred = name not in aliases or _overlaps(target, self._changed)
            if is_preferred and self._value_at(target) is not _MISSING:
                aliases[name] = target
        for target, name in copies:  # a variable that is handed on to another method
            if target in aliases:
                aliases.setdefault(name, aliases[target])
        return aliases

    def _downstream(self, start: set[Path], through_models: bool) -> set[Path]:
        """The paths in `start`, their aliases, and all that is computed from any of those."""
        reached = start | {
            name + path[len(stored) :]
            for name, stored in self._aliases.items()
            for path in start
            if _overlaps(stored, [path])
        }
        while more := {
            line.target
            for line in self._source.assignments
            if line.target not in reached and not _overlaps(line.target, self._changed)
            for source in line.sources
            if _overlaps(source, reached)
            and (through_models or not is_model(self._value_at(self._aliases.get(source, source))))
        }:
            reached |= more
        return reached

    def _shared_with(self, value: Any) -> list[Path]:
        """The changed paths as seen from `value`, if it refers to an object that holds them."""
        return [
            (name, *path[end:])
            for name, member in getattr(value, "__dict__", {}).items()
            for path in self._changed
            for end in range(2, len(path))
            if member is self._value_at(path[:end])
        ]

    def _formula(self, target: Path, value: Any) -> tuple[Formula, Collection[Path]] | None:
        """The only expression that gives the present value, if there is one, and its inputs."""
        is_renewed = target[1] in self._source.renewed
        if is_renewed or not is_numeric(value) or path_to_model(self._object, target[1:]):
            return None
        found = {}
        for line in self._source.assignments:
            if line.target != target or not _any_overlap(line.sources, self._suspected):
                continue
            if line.value is None or _any_overlap(line.guards, self._affected):
                return None
            originals = (name for path, name in _copies(line) if path == target)
            if any(self._aliases.get(name) in self._changed for name in originals):
                return None  # of two copies of one argument, the user may mean one or both
            expression = self._in_attributes(copy.deepcopy(line.value), ())
            path = self._owner + target[1:]
            formula = Formula.of(self._owner, path, expression, self._source.namespace)
            with suppress(Exception):  # it reads an argument that was not kept, for example
                if same_value(formula.evaluate(self._env), value):
                    inputs = line.sources | self._source.sources_of(expression)
                    found[formula.text] = formula, inputs - {target}
        return found.popitem()[1] if len(found) == 1 else None

    def _in_attributes(self, node: Any, inlined: tuple[Path, ...]) -> Any:
        """Replace the constructor's variables with attributes or their own expressions."""
        path = path_of(node)
        stored = self._aliases.get(path or ())
        if stored and (_overlaps(stored, self._changed) or path not in self._suspected):
            text = attributes.format_path(self._object, stored[1:], "self")
            return ast.parse(text, mode="eval").body
        if path and is_local(path) and path not in inlined:
            lines = [line for line in self._source.assignments if _overlaps(line.target, [path])]
            match lines:
                case [Assignment(target, value, _, guards)] if target == path and value:
                    if not _any_overlap(guards, self._affected):
                        return self._in_attributes(copy.deepcopy(value), (*inlined, path))
        for name, member in ast.iter_fields(node):
            if isinstance(member, ast.AST):
                setattr(node, name, self._in_attributes(member, inlined))
            elif isinstance(member, list):
                member[:] = [item and self._in_attributes(item, inlined) for item in member]
        return node

    def _value_at(self, path: Path) -> Any:
        with suppress(FuzzyGymError):
            return attributes.read(self._object, path[1:]) if path[0] == "self" else _MISSING
        return _MISSING


def _module_names(namespace: Mapping[str, Any]) -> list[str]:
    return [name for name, value in namespace.items() if isinstance(value, ModuleType)]


def _copies(line: Assignment) -> list[tuple[Path, Path]]:
    """Each path that gets a variable as it is: `x = m`, `x = float(m)`, `x = Motor(mass=m)`."""
    value = line.value
    match value:
        case ast.Call(ast.Name(kind) | ast.Attribute(_, kind), [first, *_]) if kind in _CONVERSIONS:
            value = first
    parts: list[tuple[Path, Any]] = [(line.target, value)]
    if isinstance(value, ast.Call):
        parts = [((*line.target, keyword.arg), keyword.value) for keyword in value.keywords]
    return [
        (target, name)
        for target, part in parts
        if (name := path_of(part)) and target[-1] is not None
    ]


def _overlaps(path: Path, others: Collection[Path]) -> bool:
    """Whether it lies within one of them or holds one. An array counts as a whole."""
    names = _names(path)
    return any(all(map(eq, names, _names(other))) for other in others)


def _any_overlap(paths: Collection[Path], others: Collection[Path]) -> bool:
    return any(_overlaps(path, others) for path in paths)


def _names(path: Path) -> Path:
    return tuple(takewhile(lambda step: isinstance(step, str), path))


_source_of: Callable[[type], ClassSource] = lru_cache(maxsize=64)(ClassSource)


@lru_cache(maxsize=256)
def _compiled(text: str) -> CodeType:
    return compile(text, "<derived value>", "eval")
