"""Arguments that several commands share."""

import argparse
import ast
from typing import Any

from fuzzy_gym.certification.criteria import Criteria
from fuzzy_gym.simulation.arguments import PLACEHOLDER, is_withheld
from fuzzy_gym.simulation.secrets import without_secrets


def add_environment(parser: argparse.ArgumentParser, default: str) -> None:
    group = parser.add_argument_group("environment")
    group.add_argument("--env", metavar="ID", help=f"an id, or module:Id (default: {default})")
    group.add_argument(
        "--env-kwargs",
        nargs="+",
        action="extend",
        type=env_keyword,
        default=[],
        metavar="KEY:VALUE",
        help="arguments for gym.make, such as g:9.81",
    )
    group.add_argument("--feature-names", metavar="A,B,C", help="(the environment's or teacher's)")
    add = parser.add_argument_group("reading the teacher").add_argument
    add("--vec-normalize", metavar="FILE", help="its vecnormalize.pkl, if kept apart; or none")
    add("--teacher-output", metavar="NAME", help="which output of a network holds the action")
    add(
        "--action-scaling",
        choices=("none", "rescale", "tanh"),
        help="what turns a network's output into a Box action",
    )
    add(
        "--teacher-frames",
        type=int,
        metavar="N",
        help="it reads N stacked frames, and the student takes one and remembers what it needs",
    )


def teacher_options(arguments: argparse.Namespace) -> dict[str, Any]:
    names = ("vec_normalize", "teacher_output", "action_scaling", "teacher_frames")
    return {name: getattr(arguments, name) for name in names}


def add_criteria(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `Setup.of` reads."""
    usual = Criteria()
    group = parser.add_argument_group("certificate")
    tolerance = group.add_mutually_exclusive_group()
    tolerance.add_argument(
        "--tolerance",
        type=float,
        default=usual.tolerance,
        metavar="SHARE",
        help="allowed loss. The default, %(default)s, is at most 2%% of the teacher's lead over a "
        "trivial policy, 5%% of its own return or cost, and half of its regret",
    )
    tolerance.add_argument(
        "--return-tolerance", type=float, metavar="RETURN", help="allowed loss, in return units"
    )
    group.add_argument(
        "--conditions",
        metavar="FILE.yml",
        help="noise, delay and other changes to pass under. `evaluate` keeps the conditions that "
        "a saved student was certified with, and `--conditions none` drops them",
    )
    group.add_argument(
        "--limit",
        action="append",
        metavar="KEY<=VALUE",
        help='bound a figure from `info`, such as "fell<=0.01" or "max(torque)<=5"; repeatable. '
        "`evaluate` keeps the limits that a saved student was certified with, and `--limit none` "
        "drops them",
    )
    group.add_argument(
        "--confidence", type=float, default=usual.confidence, metavar="P", help="(%(default)s)"
    )
    group.add_argument(
        "--max-episodes",
        type=int,
        default=usual.max_episodes,
        metavar="N",
        help="most pairs of episodes for a verdict (%(default)s)",
    )
    group.add_argument(
        "--time-limit",
        type=float,
        default=usual.time_limit,
        metavar="SECONDS",
        help="stop, keeping the best so far (%(default).0f)",
    )
    group.add_argument("--n-jobs", type=int, metavar="N", help="processes (the cores, up to 8)")
    group.add_argument("--scheduler", metavar="ADDRESS", help="play on this Dask cluster")


def without_secret_values(word: str) -> str:
    """A word of a command line, with a placeholder for the value if it is a secret's KEY:VALUE."""
    key, colon, text = word.partition(":")
    is_secret = colon and is_withheld(without_secrets(_value(text), key))
    return f"{key}:{PLACEHOLDER}" if is_secret else word


def env_keyword(word: str) -> tuple[str, Any]:
    """RL Zoo's `key:value`, but the value is a literal or a word and is never evaluated."""
    key, colon, text = word.partition(":")
    if not (colon and key.isidentifier()):
        name, equals, _ = key.partition("=")  # what follows may be a secret
        raise argparse.ArgumentTypeError(
            f"expected KEY:VALUE, not {name + '=...' * bool(equals)!r}"
        )
    if PLACEHOLDER in text:
        raise argparse.ArgumentTypeError(
            f"reports leave out text and secrets: replace {PLACEHOLDER} with the value of {key}"
        )
    return key, _value(text)


def _value(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
        return text
