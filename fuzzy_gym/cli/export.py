"""`fuzzy-gym export`."""

import argparse


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="fuzzy-gym export", description="Write a saved policy as one C99 header."
    )
    parser.add_argument(
        "file",
        metavar="FILE",
        help="any file that fuzzy-gym saved, or a shipped agent such as afcdrl/CartPole-v1",
    )
    parser.add_argument("--out", default="policy.h", help="the header (default: %(default)s)")
    parser.add_argument(
        "--name", default="policy", help="the prefix of its identifiers (default: %(default)s)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the file at --out")
    args = parser.parse_args(argv)

    from fuzzy_gym.export import export_file

    policy = export_file(args.file, args.out, args.name, args.overwrite)
    print(f"Wrote {args.out}: {args.name}_act(), with {policy.nbytes:,} bytes of constants.")
    return 0
