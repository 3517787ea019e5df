"""Reading from a class's source what its constructor computes from what. Nothing is run."""

import ast
import dis
import inspect
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from functools import cached_property
from itertools import takewhile
from types import FunctionType
from typing import Any

from fuzzy_gym.simulation.environment.object_graph import is_library

# `self.gains["p"]` is ("self", "gains", "p"). Any other first step is a local or a global name.
Path = tuple[Any, ...]

_CONSTRUCTORS = ("__init__", "__post_init__")
_LOCAL = "__local"  # with a number, it keeps apart the variables of different methods


@dataclass(frozen=True)
class Assignment:
    """A statement that gives `target` a value, or modifies it.

    Attributes:
        value: None where no single expression gives the target, as in `x += y` or `x.add(y)`.
        sources: The paths on which the target depends.
        guards: Those of the sources that decide whether the statement runs at all.
    """

    target: Path
    value: ast.expr | None
    sources: frozenset[Path]
    guards: frozenset[Path] = frozenset()


class ClassSource:
    """What the source of a class and its bases says about their attributes.

    Attributes:
        assignments: Those that run once: in the class body, in the constructor and the methods
            that it calls, and on first use.
        renewed: The attributes that `reset` or `step` assigns anew.
        used: The names of the attributes that a method reads, other than to build or draw.
        unexplained: The names that a constructor with no source computes with.
        namespace: The global names that the methods see.
    """

    def __init__(self, kind: type) -> None:
        self.assignments: list[Assignment] = []
        self.namespace: dict[str, Any] = {}
        self.unexplained: set[str] = set()
        self._methods: dict[str, list[ast.FunctionDef]] = defaultdict(list)
        self._class_names: dict[ast.FunctionDef, str] = {}
        bases = [base for base in reversed(kind.__mro__) if not is_library(base)]
        for base in bases:
            self._parse_methods(base)
        for base in bases:
            self._parse_class_body(base)
        for method in self._called_from(_CONSTRUCTORS):
            self._add(method.body, frozenset())
        self.renewed: set[str] = set()
        for method in self._called_from(("reset", "step")):
            self._add_renewed(method)
        self.used = {
            node.attr
            for name, methods in self._methods.items()
            if name not in (*_CONSTRUCTORS, "close") and "render" not in name
            for method in methods
            for node in ast.walk(method)
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)
        }

    def sources_of(self, node: ast.AST) -> frozenset[Path]:
        """What the code reads, itself or in the methods and properties that it uses."""
        paths = set(_paths_in(node))
        for method in self._called_from(path[1] for path in paths if path[0] == "self"):
            paths.update(path for path in _paths_in(method) if path[0] == "self")
        return frozenset(paths)

    def _parse_methods(self, base: type) -> None:
        for name, member in vars(base).items():
            function = member.func if isinstance(member, cached_property) else member
            function = function.fget if isinstance(function, property) else function
            if not isinstance(function, FunctionType):
                continue
            function = inspect.unwrap(function)
            if not isinstance(tree := _parsed(function, base), ast.FunctionDef):
                if name in _CONSTRUCTORS and not is_dataclass(base):
                    self.unexplained |= _computed_with(function)
                continue
            code, suffix = function.__code__, f"{_LOCAL}{len(self._class_names)}"
            local_names = {*code.co_varnames, *code.co_cellvars} - {"self"}
            for node in ast.walk(tree):
                field = {ast.Name: "id", ast.arg: "arg", ast.FunctionDef: "name"}.get(type(node))
                if field and getattr(node, field) in local_names:
                    setattr(node, field, getattr(node, field) + suffix)
            self._methods[name].append(tree)
            self._class_names[tree] = base.__name__
            self.namespace |= function.__globals__
            with suppress(ValueError):  # a variable of an enclosing function is not bound yet
                self.namespace |= inspect.getclosurevars(function).nonlocals
            if isinstance(member, cached_property):
                call = ast.parse(f"type(self).{name}.func(self)", mode="eval").body
                sources = frozenset(path for path in _paths_in(tree) if path[0] == "self")
                self.assignments.append(Assignment(("self", name), call, sources))

    def _parse_class_body(self, base: type) -> None:
        if not isinstance(tree := _parsed(base, base), ast.ClassDef):
            return
        self.namespace = getattr(sys.modules.get(base.__module__), "__dict__", {}) | self.namespace

        class AsAttributes(ast.NodeTransformer):
            def visit_Name(self, node: ast.Name) -> ast.expr:
                is_attribute = node.id in vars(base)
                return ast.Attribute(ast.Name("self"), node.id) if is_attribute else node

        body = [line for line in tree.body if isinstance(line, ast.Assign | ast.AnnAssign)]
        self._add([AsAttributes().visit(line) for line in body], frozenset())

    def _called_from(self, names: Iterable[str]) -> list[ast.FunctionDef]:
        """The methods of these names, and all that they call on `self`."""
        reached = list(dict.fromkeys(names))
        for name in reached:
            for method in self._methods.get(name, ()):
                called = (path[1] for path in _paths_in(method) if path[0] == "self")
                reached += [callee for callee in dict.fromkeys(called) if callee not in reached]
        return [method for name in reached for method in self._methods.get(name, ())]

    def _add(self, lines: Iterable[ast.AST], guards: frozenset[Path]) -> None:
        """Record the assignments in these statements, which run depending on `guards`."""
        for line in lines:
            match line:
                case ast.Assign(targets, value):
                    for target in targets:
                        self._assign(target, value, guards)
                case ast.AnnAssign(target, _, value) if value:
                    self._assign(target, value, guards)
                case ast.AugAssign(target, _, value):
                    self._modify(target, value, guards)
                case ast.FunctionDef(name):
                    self._modify(ast.Name(name), line, guards)
                case ast.Expr(ast.Call(ast.Attribute(receiver)) as call):
                    path = path_of(receiver)
                    if path and (path[0] == "self" or is_local(path)) and path != ("self",):
                        self._modify(receiver, call, guards)
                case ast.For(target, values):
                    for variable in ast.walk(target):
                        self._modify(variable, values, guards)
                    self._add(line.body, guards | self.sources_of(values))
                case ast.If(test) | ast.While(test):
                    self._add([*line.body, *line.orelse], guards | self.sources_of(test))
                case _:
                    self._add(ast.iter_child_nodes(line), guards)
            if isinstance(line, ast.Expr | ast.Assign) and isinstance(line.value, ast.Call):
                self._pass_arguments(line.value)

    def _assign(self, target: ast.expr, value: ast.expr, guards: frozenset[Path]) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            members = getattr(value, "elts", [])
            for index, member in enumerate(target.elts):
                is_paired = len(members) == len(target.elts)
                part = members[index] if is_paired else ast.Subscript(value, ast.Constant(index))
                self._assign(member, part, guards)
        elif (path := path_of(target)) is None:
            self._modify(target, value, guards)
        elif isinstance(value, ast.Dict) and all(isinstance(k, ast.Constant) for k in value.keys):
            for key, member in zip(value.keys, value.values, strict=True):
                assert key is not None
                self._assign(ast.Subscript(target, key), member, guards)
        else:
            sources = self.sources_of(value) | guards
            self.assignments.append(Assignment(path, value, sources, guards))

    def _modify(self, target: ast.AST, cause: ast.AST, guards: frozenset[Path]) -> None:
        while (path := path_of(target)) is None and hasattr(target, "value"):
            target = target.value
        if path:
            self.assignments.append(Assignment(path, None, self.sources_of(cause) | guards))

    def _pass_arguments(self, call: ast.Call) -> None:
        """Handing a value to another method assigns it to that method's parameter."""
        if (method := self._method_called(call)) is None:
            return
        parameters = (*method.args.args, *method.args.kwonlyargs)
        names = [parameter.arg for parameter in parameters if parameter.arg != "self"]
        positional = [value for value in call.args if path_of(value) != ("self",)]
        by_keyword = {keyword.arg: keyword.value for keyword in call.keywords}
        pairs = list(zip(names, positional, strict=False))
        for name in names:
            if argument := by_keyword.get(name.partition(_LOCAL)[0]):
                pairs.append((name, argument))
        for name, value in pairs:
            self._assign(ast.Name(name), value, frozenset())

    def _method_called(self, call: ast.Call) -> ast.FunctionDef | None:
        if not isinstance(call.func, ast.Attribute):
            return None
        methods = self._methods.get(call.func.attr, [])  # from the first base on
        match call.func.value:
            case ast.Name("self"):
                pass
            case ast.Call(ast.Name("super")):
                methods = list(takewhile(lambda method: call not in ast.walk(method), methods))
            case receiver:
                name = (path_of(receiver) or [None])[-1]
                methods = [method for method in methods if self._class_names[method] == name]
        return methods[-1] if methods else None

    def _add_renewed(self, node: ast.AST) -> None:
        """What is assigned only `if self.x is None` or `if not hasattr(...)` is computed once."""
        match node:
            case ast.If(ast.Compare(ast.Attribute(), [ast.Is()], [ast.Constant(None)])) | ast.If(
                ast.UnaryOp(ast.Not(), ast.Call(ast.Name("hasattr")))
            ):
                self._add(node.body, frozenset())
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                self.renewed.add(name)
            case _:
                for child in ast.iter_child_nodes(node):
                    self._add_renewed(child)


def is_local(path: Path) -> bool:
    return _LOCAL in path[0]


def path_of(node: ast.AST) -> Path | None:
    """The path of a name with attributes and constant subscripts; None for anything else."""
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(holder, step) if start := path_of(holder):
            return (*start, step)
        case ast.Subscript(holder, index) if start := path_of(holder):
            with suppress(ValueError):
                return (*start, ast.literal_eval(index))
    return None


def _paths_in(node: ast.AST) -> Iterator[Path]:
    """The paths whose values the code reads."""
    match node:
        case ast.Call(ast.Name("len")) | ast.Attribute(_, "shape" | "size" | "dtype"):
            return  # a setting changes values, and not how many there are
        case ast.Call(ast.Attribute(receiver)) if path_of(receiver) not in (None, ("self",)):
            for part in (receiver, *node.args, *node.keywords):  # a method may read all its object
                yield from _paths_in(part)
            return
        case ast.Lambda():  # it reads `self` when it is called, and not when it is made
            yield from (path for path in _paths_in(node.body) if path[0] != "self")
            return
    if (path := path_of(node)) is None:
        for child in ast.iter_child_nodes(node):
            yield from _paths_in(child)
    elif path != ("self",) and not isinstance(getattr(node, "ctx", None), ast.Store):
        yield path


def _computed_with(function: FunctionType) -> set[str]:
    """From its bytecode: the attributes that it reads, and the variables that it reads twice."""
    attributes, variables = set(), Counter[str]()
    for instruction in dis.get_instructions(function):
        operand = instruction.argval
        if instruction.opname == "LOAD_ATTR":
            attributes.add(operand)
        elif instruction.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
            variables.update(operand if isinstance(operand, tuple) else [operand])
    return attributes | {name for name, count in variables.items() if count > 1}


def _parsed(code: Any, owner: type) -> ast.stmt | None:
    try:
        text = inspect.getsource(code)
        # Under an `if`, indented source parses as it is.
        tree: Any = ast.parse(f"if 1:\n{text}" if text[0].isspace() else text).body[0]
    except (OSError, SyntaxError, TypeError):
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr[:2] == "__" != node.attr[-2:]:
            node.attr = f"_{owner.__name__.lstrip('_')}{node.attr}"  # as Python mangles it
    return tree.body[0] if isinstance(tree, ast.If) else tree
