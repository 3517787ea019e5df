"""Compiling a header for this machine and comparing it with Python."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from fuzzy_gym.export.header import template_environment
from fuzzy_gym.export.reference import as_features, check_steps, smooth_trajectory
from fuzzy_gym.runtime.policy import Policy

_TIMEOUT_SECONDS = 300
# The driver resets a policy with memory this often, so that first steps are checked too.
EPISODE_STEPS = 200
# A trivial header. If it fails to build or run, the compiler is at fault and not the policy.
_PROBE_ANSWER = 42
_PROBE = f"""
#include <math.h>
#include <stdint.h>
#include <string.h>
#define POLICY_OBS_DIM 1
#define POLICY_ACTION_DIM 1
typedef float policy_action_t;
static int policy_act(const float *x, float *action) {{ *action = expf(*x); return 0; }}
static int policy_self_test(void) {{ return {_PROBE_ANSWER}; }}
"""


def find_compiler() -> list[str] | None:
    """The command in $CC, or else the first of cc, gcc and clang that is installed."""
    chosen = os.environ.get("CC", "").strip()
    commands = [[chosen], _split(chosen)] if chosen else [["cc"], ["gcc"], ["clang"]]
    return next((command for command in commands if shutil.which(command[0])), None)


def _split(command: str) -> list[str]:
    words = shlex.shlex(command, posix=True)
    words.whitespace_split, words.commenters = True, ""
    if sys.platform == "win32":
        words.escape = ""  # a backslash separates folders on Windows
    try:
        return list(words)
    except ValueError:  # an open quote
        return [command]


def build_driver(header: str, name: str, folder: Path, compiler: Sequence[str]) -> Path:
    """Compile a program that answers observations on its input: see `driver.jinja`."""
    (folder / "exported.h").write_text(header, encoding="utf-8")
    source, program = folder / "driver.c", folder / "driver.exe"
    source.write_text(
        template_environment(name).get_template("driver.jinja").render(), encoding="utf-8"
    )
    _run([*compiler, source, "-o", program, "-lm"])
    return program


def reply_type(policy: Policy, fixed: bool = False) -> np.dtype:
    """The layout of the driver's reply to one observation."""
    space = policy.action_space
    action = "i4" if space.kind != "box" else "i2" if fixed else "f4"
    fields: list[Any] = [("status", "i4"), ("action", action, (space.size,))]
    if policy.memory is not None:
        fields.append(("state", policy.memory.state_type(policy.is_integer)))
    return np.dtype(fields)


def run_driver(
    program: Path, policy: Policy, features: np.ndarray, masks: np.ndarray | None = None
) -> np.ndarray:
    """Records of `status`, `action` and, with memory, the `state` after it, for each observation.

    Features in int16 go to an integer policy's `_fixed` entry.
    """
    fixed = np.asarray(features).dtype == np.int16
    requests = np.ascontiguousarray(features, dtype=np.int16 if fixed else np.float32).view("u1")
    if masks is not None:
        requests = np.hstack([requests, masks.astype(np.uint8)])
    mode = "fixed-" * fixed + ("act" if masks is None else "masked")
    replies = _run([program, mode, str(EPISODE_STEPS)], requests.tobytes())
    return np.frombuffer(replies, reply_type(policy, fixed)).reshape(len(requests))


def compare(
    policy: Policy, features: np.ndarray, replies: np.ndarray, masks: np.ndarray | None = None
) -> dict[str, Any]:
    """Count the C's replies that differ from Python's by more than rounding can explain.

    An integer policy must match exactly.

    With memory, each step is judged from the state that the C itself had reached.
    """
    before = after = policy.initial_state(len(features))
    if policy.memory is not None:
        after = structured_to_unstructured(replies["state"], np.float64)
        starts = np.arange(len(after))[:, None] % EPISODE_STEPS == 0
        before = np.where(starts, 0, np.nan_to_num(np.roll(after, 1, axis=0)))
    correct, rounding = check_steps(policy, features, before, replies["action"], after, masks)
    mismatches = int(np.sum(~correct | (replies["status"] != 0)))
    return {"observations": len(features), "mismatches": mismatches, **rounding}


def check_header(
    header: str, policy: Policy, observations: np.ndarray, name: str = "policy"
) -> dict[str, Any]:
    """Compile the header, run its self-test, and compare it with Python.

    Args:
        header: The text that `render_header` gave.
        policy: The policy that it should compute.
        observations: Flat features (n, d). A policy with memory is run along them, and then
            along a smooth trajectory of the same length between them.
        name: The prefix that the header was given.

    Returns:
        JSON values. `status` is "match", "mismatch" (which includes a header that does not
        compile, or crashes) or "not checked", where no compiler builds programs that run on this
        machine. `summary` says why.

    Examples:
        >>> from fuzzy_gym import load_policy
        >>> from fuzzy_gym.export import render_header
        >>> policy = load_policy("compressed/CartPole-v1")
        >>> check_header(render_header(policy), policy, np.eye(4))["status"]
        'match'
    """
    features = as_features(policy, observations)
    if policy.memory is not None:
        features = np.concatenate([features, smooth_trajectory(features, len(features))])
    compiler = find_compiler()
    if compiler is None:
        chosen = os.environ.get("CC", "").strip()
        hint = f"CC is {chosen}, which names no program" if chosen else "set CC to name one"
        return _not_checked(f"no C compiler was found ({hint})")
    try:
        with _driver(_PROBE, "policy", compiler) as program:
            if _run([program, "self-test"]).strip() != b"%d" % _PROBE_ANSWER:
                raise _DriverError("gave a wrong answer")
    except _DriverError as error:
        return _not_checked(
            f"{Path(compiler[0]).name} cannot build programs for this machine. A trial program "
            f"{error}. Set CC to a compiler that can"
        )
    try:
        with _driver(header, name, compiler) as program:
            failures = int(_run([program, "self-test"]))
            replies = run_driver(program, policy, features)
    except _DriverError as error:
        return {"status": "mismatch", "summary": f"The C {error}: do not deploy it."}
    counts = compare(policy, features, replies)
    return {
        "status": "mismatch" if failures or counts["mismatches"] else "match",
        "summary": _summary(counts, failures),
        "compiler": Path(compiler[0]).name,
        "self_test_failures": failures,
        **counts,
    }


def _summary(counts: dict[str, Any], failures: int) -> str:
    total = f"{counts['observations']:,} observations"
    if failures or counts["mismatches"]:
        return (
            f"The compiled C disagrees with Python on {counts['mismatches']:,} of {total} and "
            f"fails {failures} of its own tests: do not deploy it."
        )
    if "exact" in counts:
        rounding = ", bit for bit"
    elif "largest_difference" in counts:
        rounding = f", to within {counts['largest_difference']:.1g}"
    else:
        ties = counts["near_ties"]
        rounding = f", but for {ties:,} where actions tie within float32 rounding" if ties else ""
    return f"The compiled C agrees with Python on {total}{rounding}."


def _not_checked(reason: str) -> dict[str, Any]:
    return {"status": "not checked", "summary": f"The C was not checked: {reason}."}


class _DriverError(Exception):
    """The message says what the program did, such as "did not compile"."""


@contextmanager
def _driver(header: str, name: str, compiler: Sequence[str]) -> Iterator[Path]:
    """A temporary driver. Any failure to build or to run it becomes a `_DriverError`."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            yield build_driver(header, name, Path(folder), [*compiler, "-std=c99", "-O2"])
        except subprocess.CalledProcessError as error:
            what = "crashed" if isinstance(error.cmd[0], Path) else "did not compile"
            complaint = error.stderr.decode(errors="replace").replace(folder + os.sep, "")
            complaint = " ".join(complaint.split())[:500] or f"exit status {error.returncode}"
            raise _DriverError(f"{what} ({complaint})") from error
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise _DriverError(f"did not run to its end ({cause})") from error


def _run(command: Sequence[str | Path], stdin: bytes = b"") -> bytes:
    return subprocess.run(
        command, input=stdin, capture_output=True, check=True, timeout=_TIMEOUT_SECONDS
    ).stdout
