"""`fuzzy-gym enjoy`."""

from pathlib import Path

from fuzzy_gym.cli.zoo_flags import zoo_parser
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
    options, zoo_flags = parser.parse_known_args(argv[has_file:])
    if options.video:
        require_room(options.video)

    from fuzzy_gym.zoo.watching import enjoy

    enjoy(argv[0] if has_file else None, options, zoo_flags)
    return 0
