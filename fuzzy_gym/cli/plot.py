"""`fuzzy-gym plot`."""

import argparse
from pathlib import Path

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.files import require_writable
from fuzzy_gym.runtime.model_paths import find_model
from fuzzy_gym.terminal import say


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="fuzzy-gym plot",
        description="Draw a saved policy: its partition, values, actions and returns.",
    )
    parser.add_argument(
        "file",
        metavar="FILE",
        help="any file or run folder that fuzzy-gym saved, or a shipped agent such as "
        "afcdrl/CartPole-v1",
    )
    parser.add_argument(
        "--out", type=Path, help="a .png, .svg or .pdf (default: the file's name with .png, here)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the picture at --out")
    parser.add_argument("--env", help="the environment's id (default: the one in the file)")
    parser.add_argument(
        "--features",
        type=int,
        nargs="+",
        metavar="I",
        help="the one or two features to show, counted from 0 (default: those that matter most)",
    )
    parser.add_argument(
        "--at",
        type=float,
        nargs="+",
        metavar="X",
        help="a flat observation at which to hold the other features and show distributions",
    )
    parser.add_argument("--episodes", type=int, default=20, help="to play (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="the first episode's (default: 0)")
    args = parser.parse_args(argv)

    from fuzzy_gym.agents import load_agent
    from fuzzy_gym.reports.overview import plot

    file = find_model(args.file).file
    out = args.out or Path(f"{file.stem}.png")
    require(args.overwrite or not out.exists(), f"{out} exists; pass --overwrite or another --out")
    require_writable(out)
    options = {name: getattr(args, name) for name in ("features", "at", "episodes", "seed")}
    notes = plot(load_agent(file), out, args.env, **options)
    say(" ".join([f"Wrote {out}.", *notes]))
    return 0
