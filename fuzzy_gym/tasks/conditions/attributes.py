"""Reading and writing an environment's attributes by paths such as `model.body_mass[2]`."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from fuzzy_gym.runtime.errors import FuzzyGymError, require, unknown

Step = str | int | tuple[int | slice, ...]

_STEP = re.compile(r"\.\s*([\w-]+)\s*|[\[(]\s*([^\])]+?)\s*[\])]\s*")


def steps_of(path: str) -> tuple[Step, ...]:
    matches = list(_STEP.finditer(f".{path}"))
    require(
        "".join(match[0] for match in matches) == f".{path}",
        f"cannot read the path {path!r}; write it as in model.body_mass[2]",
    )
    steps = tuple(_step(match[1] or match[2]) for match in matches)
    require(not any(str(step).startswith("__") for step in steps), f"{path} is not a setting")
    return steps


def read(holder: Any, steps: tuple[Step, ...]) -> Any:
    for step in steps:
        holder = _member(holder, step)
    return holder


def write(holder: Any, steps: tuple[Step, ...], value: Any) -> None:
    """An array is filled in place, since a simulator may hold a pointer to it."""
    owner, last = read(holder, steps[:-1]), steps[-1]
    usual = _member(owner, last)
    try:
        if isinstance(usual, np.ndarray):
            np.copyto(usual, value)
        elif isinstance(last, str) and not isinstance(owner, Mapping):
            setattr(owner, last, value)
        elif isinstance(owner, np.ndarray):
            owner[last] = np.array(value).astype(owner.dtype, casting="same_kind")
        else:
            owner[last] = value
    except (AttributeError, TypeError, ValueError) as error:
        raise FuzzyGymError(f"cannot be set: {error}") from error


def _step(text: str) -> Step:
    if not re.fullmatch(r"[-\d\s:,]+", text):
        return text.strip("'\"")
    try:
        axes = tuple(
            slice(*(int(end) if end.strip() else None for end in axis.split(":")))
            if ":" in axis
            else int(axis)
            for axis in text.split(",")
        )
    except (TypeError, ValueError):
        raise FuzzyGymError(f"cannot read the index [{text}]") from None
    return axes[0] if len(axes) == 1 and isinstance(axes[0], int) else axes


def _member(owner: Any, step: Step) -> Any:
    if isinstance(owner, Mapping):
        if step not in owner:
            raise unknown("key", step, owner)
        return owner[step]
    try:
        if type(getattr(owner, "__self__", None)).__name__ == "MjModel":  # model.body('torso')
            return owner(step)
        return getattr(owner, step) if isinstance(step, str) else owner[step]
    except AttributeError:
        public = [name for name in dir(owner) if not name.startswith("_")]
        raise unknown("attribute", step, public) from None
    except (LookupError, TypeError) as error:
        raise FuzzyGymError(f"there is no entry {step!r}: {error}") from None
