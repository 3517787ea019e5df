"""The zoo's flags that `train` and `enjoy` share. Its own parsers take seconds to import."""

import argparse


def zoo_parser(command: str, description: str, epilog: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"fuzzy-gym {command}",
        description=description,
        epilog=f"Every other flag goes to RL Zoo, such as {epilog}.",
    )
    parser.add_argument(
        "--algo",
        help="afcdrl (the default), cdrl, fcdrl, gfcdrl, fast_fcdrl, or one of the zoo's",
    )
    parser.add_argument("--env", help="an id, or module:Id for your own (default: CartPole-v1)")
    parser.add_argument(
        "--env-kwargs", nargs="+", metavar="KEY:VALUE", help="options of the environment"
    )
    parser.add_argument(
        "--gym-packages",
        nargs="+",
        default=[],
        metavar="MODULE",
        help="modules to import, which register your own environments or hold your own wrappers",
    )
    parser.add_argument("--zoo-help", action="store_true", help="list all of the zoo's flags")
    return parser
