"""`fuzzy-gym export`."""

import argparse

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.terminal import say


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="fuzzy-gym export", description="Write a saved policy as one C99 header, or as ONNX."
    )
    parser.add_argument(
        "file",
        metavar="FILE",
        help="any file that fuzzy-gym saved, or a shipped agent such as compressed/CartPole-v1",
    )
    parser.add_argument(
        "--out", default="policy.h", help="the header, or a .onnx model (default: %(default)s)"
    )
    parser.add_argument(
        "--name", default="policy", help="the prefix of its identifiers (default: %(default)s)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the file at --out")
    parser.add_argument(
        "--force", action="store_true", help="export a compressed policy whose verdict is not PASS"
    )
    parser.add_argument(
        "--firmware", action="store_true", help="also write the example firmware beside the header"
    )
    args = parser.parse_args(argv)
    is_onnx = args.out.lower().endswith(".onnx")
    require(not is_onnx or args.name == "policy", "--name is for a C header, not an ONNX model")

    from fuzzy_gym.export import export_file

    policy = export_file(args.file, args.out, args.name, args.overwrite, args.force, args.firmware)
    if is_onnx:
        say(f"Wrote {args.out}, which agrees with Python in onnxruntime.")
        return 0
    entry = f"{args.name}_{'step' if policy.memory else 'act'}{'_fixed' * policy.is_integer}()"
    state = f" and {policy.state_nbytes:,} of state" * bool(policy.memory)
    say(f"Wrote {args.out}: {entry}, with {policy.nbytes:,} bytes of constants{state}.")
    return 0
