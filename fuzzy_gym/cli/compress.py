"""`fuzzy-gym compress`"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fuzzy_gym.cli.arguments import add_criteria, add_environment
from fuzzy_gym.compression.options import MEMORIES, METHODS, RECIPES, TARGETS, GridOptions, Request
from fuzzy_gym.runtime.interrupts import deferred_interrupt
from fuzzy_gym.terminal import say

if TYPE_CHECKING:
    from fuzzy_gym.agents import CompressedAgent


def main(argv: list[str]) -> int:
    options = vars(_parser().parse_args(argv))
    out, overwrite = options.pop("out"), options.pop("overwrite")
    options["env_kwargs"] = dict(options["env_kwargs"]) or None
    _refuse_bad_options(options)

    from fuzzy_gym.agents.bundle import FILES, write_bundle
    from fuzzy_gym.compressing import Interrupted, compress
    from fuzzy_gym.folders import claim_folder

    with claim_folder(out, FILES, overwrite=overwrite) as folder:
        try:
            small = compress(verbose=1, **options)
        except Interrupted as interruption:
            small = interruption.student
        with deferred_interrupt():
            try:
                write_bundle(small, folder)
            except Exception:
                _rescue(small)
                raise
            finally:
                _print_result(small)
    say(f"Wrote {', '.join(FILES)} in {out}")
    if small.report["interrupted"]:
        raise KeyboardInterrupt
    matches = small.report["c_check"]["status"] != "mismatch"
    return 0 if small.report["verdict"] == "pass" and matches else 1


def _refuse_bad_options(options: dict[str, Any]) -> None:
    """Before the slow imports."""
    from fuzzy_gym.certification.setup import Setup, picked

    Request(grid=GridOptions(**picked(GridOptions, options)), **picked(Request, options))
    Setup.of(options)


def _rescue(small: "CompressedAgent") -> None:
    """Keep the search's result in the temporary folder, which is often on another disk."""
    try:
        file = Path(tempfile.mkdtemp(prefix="fuzzy-gym-"), "policy.zip")
        small.save(file)
    except OSError:
        return
    say(f"Saving failed, so the student and its certificate are in {file}", file=sys.stderr)


def _print_result(small: "CompressedAgent") -> None:
    if small.report["rules"] and not small.policy.is_network:  # nobody reads a network's weights
        say("", *small.rules().split("\n"))
    say("", *_result(small.report))


def _result(report: dict[str, Any]) -> list[str]:
    size = "" if report["components"] is None else f" ({report['components']})"
    teacher_bytes = report["teacher"]["bytes"]
    state = f" and {report['state_bytes']:,} of state" * bool(report["state_bytes"])
    stages = (f"{name} {mean:.5g}" for name, mean in report["returns"].items() if mean is not None)
    return [
        *report["teacher"]["notes"],
        f"Method: {report['method']}{size} in {report['format']}, {report['bytes']:,} bytes{state}"
        + (f" against the teacher's {teacher_bytes:,}." if teacher_bytes else "."),
        *[f"Returns: {', '.join(stages)}."] * bool(report["errors"]),
        *["The time limit cut the search short."] * report["stopped_early"],
        *([report["c_check"]["summary"]] if report.get("c_check") else []),
        "",
        *report["summary"],
    ]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fuzzy-gym compress",
        description="Turn a trained agent into a small policy, with a certificate.",
        epilog="Exits 0 on a pass, 1 on any other verdict or none, and 2 on bad input.",
    )
    add = parser.add_argument
    add("teacher", metavar="TEACHER", help="a zoo run folder, or a .zip, .onnx, .pt or .pt2 file")
    add("--out", required=True, metavar="DIR", help="where to write the policy and its reports")
    add("--overwrite", action="store_true", help="replace an earlier result in DIR")
    add("--method", choices=METHODS, default="auto", help="(%(default)s)")
    add(
        "--components",
        type=int,
        metavar="N",
        help="rules, hidden units, coefficients, rank or Gaussians (the fewest that pass)",
    )
    add("--max-bytes", type=int, metavar="N", help="find the best policy of at most this size")
    add("--integer", action="store_true", help="compute in integers, with the same bits in C")
    add("--memory", choices=MEMORIES, default="auto", help="auto adds it where it pays (auto)")
    add("--rollouts", type=int, metavar="N", help="the teacher's episodes (64; 200 for a grid)")
    add("--seed", type=int, default=0, help="(%(default)s)")
    add_environment(parser, "the teacher's")
    add_criteria(parser)
    add = parser.add_argument_group("grid methods").add_argument
    add(
        "--recipe",
        choices=RECIPES,
        default="repaired",
        help="paper is Mazoure et al. to the letter",
    )
    add("--target", choices=TARGETS, help="what to tabulate (action; actor for the paper's recipe)")
    add("--n-bins", type=int, metavar="N", help="bins for each feature (about 20,000 cells in all)")
    add("--action-bins", type=int, metavar="N", help="bins for each Box action dimension")
    add("--temperature", type=float, default=1.0, help="of the critic's Boltzmann policy (1)")
    add("--min-visits", type=int, metavar="N", help="prune cells visited less (0; 1 for paper)")
    return parser
