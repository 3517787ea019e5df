"""What `train` and `enjoy` share.

Both declare RL Zoo's flags themselves, with its spellings and defaults. The zoo builds its parsers
inside its scripts, where nothing can reach them, and takes seconds to import.
"""

import argparse
from collections.abc import Iterable

from fuzzy_gym.cli.arguments import env_keyword
from fuzzy_gym.runtime.errors import require


def zoo_parser(command: str, description: str, examples: str) -> argparse.ArgumentParser:
    """The parser of the flags that `--help` lists. `examples` names some of the others."""
    parser = argparse.ArgumentParser(
        prog=f"fuzzy-gym {command}",
        description=description,
        epilog=f"It also takes RL Zoo's other flags, such as {examples}.",
    )
    parser.add_argument(
        "--algo",
        help="afcdrl (the default), nac, cdrl, fcdrl, gfcdrl, fast_fcdrl, or one of the zoo's",
    )
    parser.add_argument("--env", help="an id, or module:Id for your own (default: CartPole-v1)")
    add_env_kwargs(parser, "--env-kwargs")
    parser.add_argument(
        "--gym-packages",
        nargs="+",
        default=[],
        metavar="MODULE",
        help="modules to import, which register your own environments or hold your own wrappers",
    )
    parser.add_argument("--zoo-help", action="store_true", help="list all of the zoo's flags")
    return parser


def add_env_kwargs(parser: argparse.ArgumentParser, flag: str) -> None:
    parser.add_argument(
        flag,
        nargs="+",
        action="extend",
        type=env_keyword,
        default=[],
        metavar="KEY:VALUE",
        help="arguments for gym.make, such as g:9.81",
    )


def refuse_unused(
    parser: argparse.ArgumentParser, options: argparse.Namespace, flags: Iterable[str], when: str
) -> None:
    """Refuse any of `flags` that differs from its default, since it would be ignored."""
    for flag in flags:
        name = flag.removeprefix("--").replace("-", "_")
        require(getattr(options, name) == parser.get_default(name), f"{flag} does nothing {when}")
