"""The command in a report gives `compress` the same arguments again."""

import shlex
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from fuzzy_gym.cli.compress import _parser
from fuzzy_gym.compression.repeat_command import command


def through_shell(keywords):
    program, name, *words = shlex.split(command(Path("my agent.zip"), keywords))
    assert (program, name) == ("fuzzy-gym", "compress")
    return _parser().parse_args(words)


def through_python(keywords, **variables):
    package = SimpleNamespace(compress=lambda teacher, **given: given)
    return eval(command("agent.zip", keywords), {"fuzzy_gym": package, "np": np, **variables})


@pytest.mark.parametrize(
    "value",
    [[i / 7 for i in range(2000)], (3,), {"arm": [(-np.inf, 1e-9)], 2: {None}}, set(), -1, True],
    ids=lambda value: type(value).__name__,
)
def test_the_shell_repeats_a_literal(value):
    parsed = through_shell({"env_kwargs": {"goal": value}})
    assert repr(parsed.env_kwargs) == repr({"goal": value})


def test_the_shell_repeats_flags():
    limits = [f"max(torque{i})<=5" for i in range(100)]
    keywords = {"limit": limits, "feature_names": ["-x", "v"], "seed": np.int64(3), "integer": True}
    parsed = through_shell(keywords)
    assert (parsed.teacher, parsed.limit, parsed.feature_names) == ("my agent.zip", limits, "-x,v")
    assert (parsed.seed, parsed.integer) == (3, True)


@pytest.mark.parametrize(
    "keywords",
    [
        {"env_kwargs": {"path": list(range(30_000))}},
        {"env_kwargs": {"gains": np.float32([[0.1, np.nan]]), "g": np.int8(3), "at": range(4)}},
        {"env_kwargs": {"not a name": frozenset({1})}},
        {"feature_names": ["x[0,1]", "v"]},
        {"feature_names": ["x\0"]},
        {"tolerance": 0.1, "return_tolerance": 2},
        {"conditions": {"loose pin": {"set": {"mass": {"low": 1, "high": 2.5}}}}, "limit": "a<=1"},
    ],
)
def test_python_repeats_what_the_shell_cannot(keywords):
    assert repr(through_python(keywords)) == repr(keywords)


def test_a_live_object_is_a_variable():
    keywords = {"env": abs, "env_kwargs": {"reward": min}}
    assert through_python(keywords, env=abs, reward=min) == keywords


def test_what_was_left_out_must_be_filled_in(capsys):
    with pytest.raises(SystemExit):
        through_shell({"env_kwargs": {"pin": 4711}})
    assert "replace <text> with the value of pin" in capsys.readouterr().err
