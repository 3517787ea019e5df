"""The command that repeats a compression, for its report."""

import os
import shlex
from collections.abc import Mapping
from typing import Any

from fuzzy_gym.tasks.arguments import listed, shown

_PLAIN = (str, os.PathLike, int, float)


def command(teacher: Any, keywords: Mapping[str, Any]) -> str:
    """For a shell where one can say it all, and otherwise for Python.

    `keywords` are those that differ from their defaults. Text in `env_kwargs` is left out.
    """
    keywords = dict(keywords)
    env_kwargs, limits = keywords.pop("env_kwargs", None) or {}, keywords.pop("limit", ())
    limits = [limits] if isinstance(limits, str) else list(limits)
    if not isinstance(keywords.get("feature_names", ""), str):
        keywords["feature_names"] = ",".join(keywords["feature_names"])
    if not all(isinstance(value, _PLAIN) for value in (teacher, *keywords.values())):
        parts = [_python("teacher", teacher)]
        parts += [f"{name}={_python(name, value)}" for name, value in keywords.items()]
        parts += [f"env_kwargs=dict({listed(env_kwargs)})"] * bool(env_kwargs)
        return f"fuzzy_gym.compress({', '.join(parts + [f'limit={limits}'] * bool(limits))})"
    words = ["fuzzy-gym", "compress", str(teacher), "--out", "repeated"]
    for name, value in keywords.items():
        flag = f"--{name.replace('_', '-')}"
        words += [flag] if value is True else [flag, "none" if value is False else str(value)]
    words += [word for limit in limits for word in ("--limit", limit)]
    words += ["--env-kwargs"] * bool(env_kwargs)
    return shlex.join([*words, *(f"{name}:{shown(value)}" for name, value in env_kwargs.items())])


def _python(name: str, value: Any) -> str:
    """A live object appears as the name of a variable."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    return repr(value) if isinstance(value, _PLAIN) else name
