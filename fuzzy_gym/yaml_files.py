"""Reading YAML as people type it and as RL Zoo writes it. Nothing in a file is run."""

import ast
import os
import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from fuzzy_gym.runtime.errors import FuzzyGymError, require

# PyYAML is slow, and these keep the worst file to about a second.
MAX_BYTES = 1 << 18
MAX_VALUES = 20_000
MAX_DEPTH = 32
_TAG = "tag:yaml.org,2002:"
_ORDERED_DICT = f"{_TAG}python/object/apply:collections.OrderedDict"
_WORDS = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
}
_NOTHING = ("", "~", "null", "Null", "NULL", "None")
_DIGITS = r"[0-9]+(_[0-9]+)*"
_DECIMAL = re.compile(rf"[-+]?({_DIGITS}(\.({_DIGITS})?)?|\.{_DIGITS})(?P<power>[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"([-+]?)(?:\.|np\.|numpy\.|math\.)?(inf|nan)(?:inity)?", re.IGNORECASE)
_GROUPED_NUMBER = re.compile(r"[-+]?[0-9][0-9.]*([,'\s][0-9][0-9.]*)+([eE][-+]?[0-9]+)?")
_DUMPED_TEXT = re.compile(r"None|(?i:[-+]?(inf(inity)?|nan))|0[0-7]*[89][0-9]*")
_INVISIBLE = re.compile(rb"( *|[^#:]*: ?)(\t|\xc2\xa0)")  # in an indentation, or after a key
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "indented 'key: value' lines",
}


@dataclass(frozen=True)
class PythonObject:
    """Stands for a value in the zoo's files that only running code could rebuild."""

    tag: str


@dataclass(frozen=True)
class YamlFile:
    """A file's plain values, and the line of each. `keys` lead from the top to one value."""

    path: Path
    data: dict[Any, Any]
    lines: dict[tuple[Hashable, ...], int]

    def get(self, *keys: Hashable, kind: type, default: Any = None) -> Any:
        """The value as a `kind`, even if it was put in quotes; `default` if absent or empty."""
        value: Any = self.data
        for depth, key in enumerate(keys):
            if not isinstance(value, dict):
                raise self.error(*keys[:depth], problem=f"indent 'key: value' lines, not {value!r}")
            value = value.get(key)
            if value is None:
                return default
        try:
            return coerce(value, kind)
        except FuzzyGymError as error:
            raise self.error(*keys, problem=f"{keys[-1]} {error}") from None

    def error(self, *keys: Hashable, problem: str) -> FuzzyGymError:
        """An error to raise, which names the file and the line."""
        while keys and keys not in self.lines:
            keys = keys[:-1]
        line = f", line {self.lines[keys]}" if keys else ""
        return FuzzyGymError(f"{self.path}{line}: {problem}")


def read_yaml(path: str | os.PathLike[str], *, written_by_zoo: bool = False) -> YamlFile:
    """Read a file of keys and values. `parse_scalar` says how unquoted values are read.

    A repeated key, a number such as 1,000 and a tag that would run code are refused with their
    line. In a file that is `written_by_zoo`, the last two are text and a `PythonObject`.
    """
    path = Path(path).expanduser()
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    require(len(content) <= MAX_BYTES, f"{path} is larger than the {MAX_BYTES:,} bytes allowed")
    reader = _Reader(written_by_zoo)
    try:
        root = yaml.compose(content, _Composer)
        data: Any = root and reader.value(root, ())
    except yaml.MarkedYAMLError as error:
        # An unclosed quote or bracket, or a missing colon, is noticed only on a later line.
        began = error.context_mark and "block" not in str(error.context)
        mark = error.context_mark if began else error.problem_mark
        problem = ", ".join(filter(None, [error.context, error.problem]))
        line = mark.line + 1 if mark else 1
        for number, text in enumerate(content.splitlines()[:line], 1):
            if number >= line - 1 and _INVISIBLE.match(text):
                line, problem = number, "replace the tab or no-break space with plain spaces"
                break
        raise FuzzyGymError(f"{path}, line {line}: {problem}") from None
    except yaml.YAMLError as error:
        cause = str(error).splitlines()[0]
        raise FuzzyGymError(f"{path} is not UTF-8 text ({cause}); save it as that") from None
    require(isinstance(data, dict), f"{path} must hold keys and values, as 'key: value' lines")
    return YamlFile(path, data, reader.lines)


def parse_scalar(text: str) -> Any:
    """What a person means by an unquoted value, where YAML 1.1 often reads something else.

    0200 is 200, not octal; 1e-3 and inf are numbers, and 1e5 is a whole one; None is null;
    1:30 and dates are text.
    """
    word = text.strip().replace("\N{MINUS SIGN}", "-")
    if word in _NOTHING:
        return None
    if match := _DECIMAL.fullmatch(word):
        if "." not in word and not match["power"]:
            return int(word)
        number = float(word)
        return (
            int(number) if match["power"] and number.is_integer() and abs(number) < 1e15 else number
        )
    if match := _NOT_FINITE.fullmatch(word):
        return float(match[1] + match[2])
    if re.fullmatch(r"[-+]?0(x[0-9a-fA-F]+|o[0-7]+|b[01]+)", word):
        return int(word, 0)
    return _WORDS.get(word.lower(), text)


def coerce(value: Any, kind: type) -> Any:
    """The value as a bool, int, float, str, list or dict, where that is plainly what it means."""
    meant = parse_scalar(value) if isinstance(value, str) and kind is not str else value
    if type(meant) is kind:
        return meant
    if kind is float and type(meant) is int and abs(meant) < 1e308:
        return float(meant)
    if kind is int and type(meant) is float and meant.is_integer():
        return int(meant)
    if kind is bool and meant in (0, 1):
        return bool(meant)
    if kind is list and type(meant) is tuple:
        return list(meant)
    raise FuzzyGymError(f"must be {_KINDS[kind]}, not {value!r:.80}")


def python_value(source: str) -> Any:
    """The value of Python source such as `dict(clip_obs=np.inf)`, which the zoo would `eval`.

    Any part that is neither a literal nor a `dict` of such becomes a `PythonObject`.
    """

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Call(func=ast.Name("dict"), args=[]) if all(k.arg for k in node.keywords):
                return {keyword.arg: value(keyword.value) for keyword in node.keywords}
            case ast.Dict(keys, values) if all(keys):
                return {value(k): value(v) for k, v in zip(keys, values, strict=True) if k}
            case ast.List(items):
                return [value(item) for item in items]
            case ast.Tuple(items):
                return tuple(value(item) for item in items)
            case ast.Call(func=ast.Name("float"), args=[ast.Constant(text)]):
                return float(str(text))
            case ast.UnaryOp(ast.USub(), ast.Call(func=ast.Name("float")) as number):
                return -value(number)
        try:
            return ast.literal_eval(node)
        except ValueError:
            meant = parse_scalar(ast.unparse(node))
            return PythonObject(meant) if isinstance(meant, str) else meant

    try:
        return value(ast.parse(source.strip(), mode="eval").body)
    except (SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
        raise FuzzyGymError(f"cannot read {source!r:.80} as Python") from None


def is_plain(value: Any) -> bool:
    """Whether no part of the value is a `PythonObject`."""
    if isinstance(value, dict):
        return is_plain(list(value.items()))
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return not isinstance(value, PythonObject)


class _Budget:
    """Refuses a file as soon as it is too large or too deep: as written, or through its aliases."""

    def __init__(self) -> None:
        self._values = self._characters = self._depth = 0

    @contextmanager
    def counting(self, node: Any) -> Iterator[None]:
        """Count a node or a parser's event, whose contents are read within the block."""
        text = getattr(node, "value", None)
        self._values += 1
        self._characters += len(text) if isinstance(text, str) else 0
        if self._values > MAX_VALUES:
            raise _problem(node, f"the file expands to more than {MAX_VALUES:,} values")
        if self._characters > 4 * MAX_BYTES:
            raise _problem(node, f"the file expands to more than {4 * MAX_BYTES:,} characters")
        if self._depth > MAX_DEPTH:
            raise _problem(node, f"it is nested more than {MAX_DEPTH} deep, or expands without end")
        self._depth += 1
        yield
        self._depth -= 1


class _Composer(yaml.BaseLoader):
    """PyYAML's parser, which tags unquoted values as "plain" and leaves their type open."""

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._budget = _Budget()

    def compose_node(self, parent: Any, index: Any) -> Any:
        with self._budget.counting(self.peek_event()):
            return super().compose_node(parent, index)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        is_plain = kind is yaml.ScalarNode and implicit[0]
        return "plain" if is_plain else super().resolve(kind, value, implicit)


class _Reader:
    """Turns PyYAML's nodes into plain values, noting the line of each.

    PyYAML's own constructor accepts repeated keys, and expands merged aliases without a limit.
    """

    def __init__(self, written_by_zoo: bool) -> None:
        self.written_by_zoo = written_by_zoo
        self.lines: dict[tuple[Hashable, ...], int] = {}
        self._budget = _Budget()

    def value(self, node: yaml.Node, keys: tuple[Hashable, ...]) -> Any:
        with self._budget.counting(node):
            return self._value(node, keys)

    def _value(self, node: yaml.Node, keys: tuple[Hashable, ...]) -> Any:
        tag = node.tag.removeprefix(_TAG)
        if tag == "map" and isinstance(node, yaml.MappingNode):
            return self._mapping(node.value, keys)
        if node.tag == _ORDERED_DICT:
            return self._mapping(_ordered_pairs(node), keys)
        if tag in ("seq", "python/tuple") and isinstance(node, yaml.SequenceNode):
            items = [self._item(item, item, (*keys, i)) for i, item in enumerate(node.value)]
            return items if tag == "seq" else tuple(items)
        if tag.startswith("python/name:"):
            return tag.removeprefix("python/name:")
        if tag in ("plain", "str", "int", "float", "bool", "null") and isinstance(node.value, str):
            return self._scalar(node, tag)
        if self.written_by_zoo:
            return PythonObject(tag.removeprefix("python/"))
        raise _problem(node, f"the tag {tag} is not read; write plain values")

    def _item(self, start: yaml.Node, node: yaml.Node, keys: tuple[Hashable, ...]) -> Any:
        self.lines[keys] = start.start_mark.line + 1
        return self.value(node, keys)

    def _scalar(self, node: yaml.Node, tag: str) -> Any:
        text = node.value
        if tag == "plain" and not self.written_by_zoo and "\N{NO-BREAK SPACE}" in text:
            raise _problem(node, "replace the no-break space with a plain one")
        # PyYAML leaves text such as None or 0900 unquoted, since it reads them back as text.
        is_dumped_text = self.written_by_zoo and tag == "plain" and _DUMPED_TEXT.fullmatch(text)
        if tag == "str" or is_dumped_text:
            return text
        if not self.written_by_zoo and _GROUPED_NUMBER.fullmatch(text):
            raise _problem(node, f"write {text} as 1000 or 0.5 are written, or quote it as text")
        try:
            kind = {"int": int, "float": float, "bool": bool}.get(tag)
            return coerce(text, kind) if kind else parse_scalar(text)
        except ValueError as error:
            raise _problem(node, f"the value {error}") from None

    def _mapping(self, pairs: list[Any], keys: tuple[Hashable, ...]) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        for key, node in pairs:
            if key.tag == "plain" and key.value == "<<":
                for source in node.value if isinstance(node, yaml.SequenceNode) else [node]:
                    inherited = self.value(source, keys)
                    if not isinstance(inherited, dict):
                        raise _problem(key, "<< takes the alias of a block of keys and values")
                    merged = inherited | merged
        explicit: dict[Any, Any] = {}
        for key, node in pairs:
            name = self._key(key, keys)
            if name in explicit:
                raise _problem(key, f"{name!r} is given twice")
            if name != "<<":
                explicit[name] = self._item(key, node, (*keys, name))
        return merged | explicit

    def _key(self, node: yaml.Node, keys: tuple[Hashable, ...]) -> Any:
        name = self.value(node, keys)
        try:
            hash(name)
        except TypeError:
            raise _problem(node, "a key must be a name or a number") from None
        # A setting or a condition may be called `off` or `no`.
        is_word = isinstance(name, bool) and node.value.lower() not in ("true", "false")
        return node.value if is_word else name


def _ordered_pairs(node: yaml.Node) -> list[Any]:
    match node.value:
        case []:
            return []
        case [yaml.SequenceNode(value=pairs)] if all(
            isinstance(pair, yaml.SequenceNode) and len(pair.value) == 2 for pair in pairs
        ):
            return [pair.value for pair in pairs]
    raise _problem(node, "an OrderedDict holds pairs of a key and a value; check the indentation")


def _problem(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
