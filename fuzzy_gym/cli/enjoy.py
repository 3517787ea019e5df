"""`fuzzy-gym enjoy`."""

import argparse
from pathlib import Path

from fuzzy_gym.cli.zoo_flags import refuse_unused, zoo_parser
from fuzzy_gym.runtime.files import require_room
from fuzzy_gym.trained import shipped


def main(argv: list[str]) -> int:
    parser = zoo_parser(
        "enjoy",
        "Watch an agent: a saved file, your latest run, or else one that ships "
        f"with fuzzy-gym ({', '.join(shipped())}).",
        "-n STEPS, --no-render, --seed, --stochastic, --load-best and --load-checkpoint",
    )
    parser.usage = "%(prog)s [FILE] [options]"
    parser.add_argument(
        "-f",
        "--folder",
        type=Path,
        help="the log folder of `train` (default: logs), or an output folder of `compress`",
    )
    parser.add_argument("--exp-id", type=int, default=0, help="the run's number (default: latest)")
    parser.add_argument("--video", type=Path, metavar="DIR", help="record an .mp4 there instead")
    # Only in first place: further on it could be the value of one of the zoo's flags.
    has_file = bool(argv) and not argv[0].startswith("-")
    options, rest = parser.parse_known_args(argv[has_file:])
    other_flags_parser().parse_args(rest, options)
    if has_file:
        unused = ["--algo", "--folder", "--exp-id"]
        refuse_unused(parser, options, unused, "when the agent is named by its path")
    if options.video:
        require_room(options.video)

    from fuzzy_gym.zoo.enjoy import enjoy

    enjoy(argv[0] if has_file else None, options, rest)
    return 0


def other_flags_parser() -> argparse.ArgumentParser:
    """The rest of the flags of the zoo's `enjoy`, which `--zoo-help` describes."""
    parser = argparse.ArgumentParser(prog="fuzzy-gym enjoy", usage="%(prog)s [FILE] [options]")
    add = parser.add_argument
    add("-n", "--n-timesteps", type=int, default=1000)
    add("--n-envs", type=int, default=1)
    add("--seed", type=int, default=0)
    add("--verbose", type=int, default=1)
    add("--device", default="auto")
    add("--num-threads", type=int, default=-1)
    add("--reward-log")
    add("-P", "--progress", action="store_true")
    for switch in ("--no-render", "--norm-reward", "--custom-objects"):
        add(switch, action="store_true")
    actions = parser.add_mutually_exclusive_group()
    actions.add_argument("--deterministic", action="store_true")
    actions.add_argument("--stochastic", action="store_true")
    models = parser.add_mutually_exclusive_group()
    models.add_argument("--load-best", action="store_true")
    models.add_argument("--load-checkpoint", type=int)
    models.add_argument("--load-last-checkpoint", action="store_true")
    return parser
