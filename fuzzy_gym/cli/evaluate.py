"""`fuzzy-gym evaluate`"""

import argparse
import json
from dataclasses import fields
from typing import Any

from fuzzy_gym.cli.arguments import add_criteria, add_environment
from fuzzy_gym.compression.options import Criteria
from fuzzy_gym.runtime.errors import require


def main(argv: list[str]) -> int:
    arguments = _parser().parse_args(argv)
    criteria = Criteria(**{one.name: getattr(arguments, one.name) for one in fields(Criteria)})
    require(min([arguments.seed, *(arguments.replay or [])]) >= 0, "a seed cannot be negative")
    result = _certify(arguments, criteria) if arguments.against else _measure(arguments)
    print(json.dumps(result, indent=2) if arguments.json else "\n".join(result["summary"]))
    return 0 if result.get("verdict", "pass") == "pass" else 1


def _certify(arguments: argparse.Namespace, criteria: Criteria) -> dict[str, Any]:
    from fuzzy_gym.compression.pipeline import certify_again
    from fuzzy_gym.compression.teachers import load_teacher
    from fuzzy_gym.tasks.saved import open_saved

    require(not arguments.stochastic, "a certificate covers the deterministic action only")
    policy, recipe = open_saved(arguments.file, arguments.env)
    teacher = load_teacher(
        arguments.against,
        recipe,
        env_kwargs=dict(arguments.env_kwargs),
        vec_normalize=arguments.vec_normalize,
    )
    return certify_again(policy, teacher, criteria, arguments.seed, arguments.n_jobs)


def _measure(arguments: argparse.Namespace) -> dict[str, Any]:
    import numpy as np

    from fuzzy_gym.tasks.saved import mean_interval, open_saved, play_policy
    from fuzzy_gym.tasks.seeds import Seeds

    policy, recipe = open_saved(arguments.file, arguments.env)
    seeds = arguments.replay or Seeds("evaluation", arguments.seed).take(arguments.episodes)
    rng = np.random.default_rng(arguments.seed) if arguments.stochastic else None
    played = play_policy(policy, recipe, seeds, dict(arguments.env_kwargs), rng)
    returns, worst = played.returns, played.returns.argmin()
    low, high = mean_interval(returns, arguments.confidence)
    if arguments.replay:
        rows = zip(played.seeds, returns, played.lengths, strict=True)
        summary = [
            f"Seed {seed}: return {total:.6g} in {steps} steps" for seed, total, steps in rows
        ]
    else:
        summary = [
            f"Mean return {returns.mean():.5g} over {len(returns)} episodes "
            f"({100 * arguments.confidence:g}% interval {low:.5g} to {high:.5g}).",
            f"Standard deviation {returns.std():.4g}; worst {returns[worst]:.5g} "
            f"(seed {played.seeds[worst]}); mean length {played.lengths.mean():.1f} steps.",
        ]
    return {
        "summary": summary,
        "mean_return": float(returns.mean()),
        "interval": [low, high],
        "bytes": policy.nbytes,
        "seeds": played.seeds.tolist(),
        "returns": returns.tolist(),
    }


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fuzzy-gym evaluate",
        description="Measure a saved policy's return, or certify it against a teacher.",
        epilog="With --against, exits 0 on a pass and 1 on any other verdict or none.",
    )
    add = parser.add_argument
    add("file", metavar="FILE", help="any file that fuzzy-gym saved, or its folder")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--episodes", type=int, default=100, metavar="N", help="(%(default)s)")
    mode("--replay", type=int, nargs="+", metavar="SEED", help="play just these episodes")
    mode("--against", metavar="TEACHER", help="certify against this teacher")
    add("--seed", type=int, default=0, help="chooses the episodes (%(default)s)")
    add("--stochastic", action="store_true", help="sample from a table of probabilities")
    add("--json", action="store_true", help="print the result as JSON")
    add_environment(parser, "the file's")
    add_criteria(parser)
    return parser
