"""`fuzzy-gym train`."""

from pathlib import Path

from fuzzy_gym.cli.zoo_flags import zoo_parser
from fuzzy_gym.runtime.files import require_room


def main(argv: list[str]) -> int:
    parser = zoo_parser(
        "train",
        "Train an agent with RL Zoo. Ctrl-C or SIGTERM stops early and keeps the model.",
        "--seed, --eval-freq, --save-freq, --tensorboard-log, --progress and --optimize",
    )
    parser.add_argument(
        "-f", "--log-folder", type=Path, default="logs", help="where runs go (default: logs)"
    )
    parser.add_argument("-conf", "--conf-file", help="your own hyperparameter file")
    parser.add_argument(
        "-params", "--hyperparams", nargs="+", metavar="KEY:VALUE", help="hyperparameters to change"
    )
    parser.add_argument("-i", "--trained-agent", help="a saved agent or run to go on training")
    parser.add_argument("-n", "--n-timesteps", type=float, help="steps to train for")
    options, zoo_flags = parser.parse_known_args(argv)
    if not options.zoo_help:
        require_room(options.log_folder)

    from fuzzy_gym.zoo.training import train

    train(options, zoo_flags)
    return 0
