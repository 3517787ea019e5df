"""Keyword arguments that are declared once, as the fields of a dataclass.

A field's annotation gives its type and bounds, which pydantic checks, and the docstring below it
gives its documentation. `describe` reads both for the command line and the reference page, and
`function_of` and `method_of` turn them into a signature and a docstring.
"""

import ast
import functools
import inspect
import sys
import textwrap
from collections.abc import Callable, Collection, Iterable
from dataclasses import MISSING, dataclass, fields
from itertools import pairwise
from types import UnionType
from typing import (
    Annotated,
    Any,
    Concatenate,
    Literal,
    ParamSpec,
    TypeVar,
    Union,
    get_args,
    get_origin,
)

import numpy as np

from fuzzy_gym.runtime.errors import FuzzyGymError, unknown

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_Self = TypeVar("_Self")
_Model = TypeVar("_Model", bound="Options")

# In an annotation: pydantic skips the value, because its own parser gives better messages.
PARSED_LATER = "parsed later"
# In an annotation: the option has no flag.
PYTHON_ONLY = "Python only"


@dataclass(frozen=True)
class Flag:
    """In an annotation: what the command line needs beyond the option's type.

    Attributes:
        metavar: What stands for the value in `--help`. By default it is N for a whole number.
        repeatable: Each use of the flag adds one value to a list.
        exclusive: A name. A command takes at most one of the flags that share it.
    """

    metavar: str | None = None
    repeatable: bool = False
    exclusive: str | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class Options:
    """The base of every group of options. Creating one checks its values.

    Raises:
        FuzzyGymError: For a value of the wrong type or out of bounds. It names the option.
    """

    def __post_init__(self) -> None:
        for field in fields(self):
            if (value := getattr(self, field.name)) is not field.default:
                object.__setattr__(self, field.name, _validated(field.name, value, field.type))

    def given(self, *groups: type["Options"]) -> dict[str, Any]:
        """The values that differ from their defaults, in those groups or else in all."""
        return {
            field.name: value
            for group in groups or (type(self),)
            for field in fields(group)
            if not _is_default(value := getattr(self, field.name), field.default)
        }

    def only(self, group: type[_Model]) -> _Model:
        """The options of one group, for code that should see no others."""
        return group(**self.given(group))


@dataclass(frozen=True)
class Option:
    """One field of a model, as the command line and the reference page need it.

    Attributes:
        group: The first line of the docstring of the class that declares it.
        types: The alternatives in its annotation, without None.
        default: `dataclasses.MISSING` if it is required.
        paragraphs: Its documentation. `--help` shows only the first.
        flag: None if it has none.
    """

    name: str
    group: str
    types: tuple[Any, ...]
    default: Any
    paragraphs: list[str]
    flag: Flag | None

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.types[0]) if get_origin(self.types[0]) is Literal else ()

    @property
    def item_type(self) -> Any:
        """For a sequence, the type of its items."""
        return _split(get_args(self.types[0])[0])[0]

    @property
    def shown_default(self) -> str:
        """Empty for a switch, and where the documentation says what happens without a value."""
        if self.default in (MISSING, None) or self.default is False:
            return ""
        return f"{self.default:g}" if isinstance(self.default, float) else str(self.default)


def describe(model: type[Options]) -> list[Option]:
    """A model's options, in the order of its fields."""
    options = []
    for field in fields(model):
        group = next(base for base in model.__mro__ if field.name in inspect.get_annotations(base))
        hint, *markers = _split(field.type)
        alternatives = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
        text = _field_docstrings(group.__module__).get((group.__name__, field.name), "")
        flag = next((marker for marker in markers if isinstance(marker, Flag)), Flag())
        options.append(
            Option(
                name=field.name,
                group=(group.__doc__ or "").partition("\n")[0].rstrip("."),
                types=tuple(kind for kind in alternatives if kind is not type(None)),
                default=field.default,
                paragraphs=[" ".join(paragraph.split()) for paragraph in text.split("\n\n")],
                flag=None if PYTHON_ONLY in markers else flag,
            )
        )
    return options


def flag_name(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def function_of(
    model: Callable[_Parameters, _Model],
) -> Callable[[Callable[[_Model], _Result]], Callable[_Parameters, _Result]]:
    """Decorate `function(options)`, so that callers pass the model's fields in its place.

    Type checkers and editors take the parameters from the model's constructor. For `help` they
    are written into the signature, and into the docstring ahead of its `Returns:` section.
    """
    return lambda function: _with_parameters(function, model)


def method_of(
    model: Callable[_Parameters, _Model],
) -> Callable[
    [Callable[[_Self, _Model], _Result]], Callable[Concatenate[_Self, _Parameters], _Result]
]:
    """`function_of`, for `method(self, options)`."""
    return lambda method: _with_parameters(method, model)


def checked(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Refuse an unknown keyword with the closest known one, where Python only names it."""
    known = [name for name in inspect.signature(function).parameters if name != "self"]

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        require_known(kwargs, known)
        return function(*args, **kwargs)

    return call


def require_known(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise unknown("setting", name, (key for key in known if not key.startswith("_")))


def arguments(local_names: dict[str, Any]) -> dict[str, Any]:
    """A constructor's arguments, from the `locals()` of its first statement."""
    return {name: value for name, value in local_names.items() if name not in ("self", "__class__")}


def _with_parameters(function: Callable[..., Any], model: Any) -> Any:
    signature = inspect.signature(function)
    *leading, _ = signature.parameters.values()  # `self`, if it is a method

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args[: len(leading)], model(*args[len(leading) :], **kwargs))

    parameters = [
        parameter.replace(annotation=_split(parameter.annotation)[0])
        for parameter in inspect.signature(model).parameters.values()
    ]
    entries = [
        textwrap.fill(
            f"{option.name}: {' '.join(option.paragraphs)}",
            width=92,
            initial_indent=" " * 4,
            subsequent_indent=" " * 8,
            break_on_hyphens=False,
        )
        for option in describe(model)
    ]
    section = "\n".join(["Args:", *entries, "", "Returns:"])
    vars(call)["__signature__"] = signature.replace(parameters=[*leading, *parameters])
    call.__doc__ = (inspect.getdoc(function) or "").replace("Returns:", section, 1)
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    call.__annotations__["return"] = signature.return_annotation
    return checked(call)


def _split(annotation: Any) -> tuple[Any, ...]:
    """The type, followed by whatever `Annotated` adds to it."""
    return get_args(annotation) if get_origin(annotation) is Annotated else (annotation,)


@functools.cache
def _field_docstrings(module: str) -> dict[tuple[str, str], str]:
    """By class and field. Python discards these strings, so they are read from the source."""
    try:
        tree = ast.parse(inspect.getsource(sys.modules[module]))
    except OSError:  # a frozen application has no source
        return {}
    docstrings = {}
    for group in (node for node in tree.body if isinstance(node, ast.ClassDef)):
        for statements in pairwise(group.body):
            match statements:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    docstrings[group.name, name] = text
    return docstrings


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (isinstance(value, int | float | str) and value == default)


def _validated(name: str, value: Any, annotation: Any) -> Any:
    hint, *markers = _split(annotation)
    if hint is Any or PARSED_LATER in markers:
        return value
    # Imported late, because it would double the time that `--help` takes.
    from pydantic import TypeAdapter, ValidationError

    if isinstance(value, np.generic):
        value = value.item()
    try:
        converted = TypeAdapter(annotation).validate_python(value)
    except ValidationError as error:
        raise FuzzyGymError(f"{name} {_complaint(error.errors()[0])}") from None
    # A whole number stays one, so that a report repeats it as it was written.
    return value if type(value) is int and type(converted) is float else converted


def _complaint(error: Any) -> str:
    """One of pydantic's errors, as the rest of a sentence that starts with the option's name."""
    value, expected = error["input"], error["msg"].removeprefix("Input should be ")
    if error["type"] == "dict_type":  # what was given in place of `env_kwargs` may hold a secret
        return f"must be a dictionary, not a {type(value).__name__}"
    if error["type"] == "literal_error":
        return f"must be one of {expected}, not {value!r:.60}"
    expected = expected.partition(",")[0].replace("greater than or equal to", "at least")
    return f"must be {expected.replace('less than or equal to', 'at most')}, not {value!r:.60}"
