"""`fuzzy-gym evaluate`"""

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from fuzzy_gym.cli.arguments import add_criteria, add_environment, teacher_options
from fuzzy_gym.runtime.errors import require

if TYPE_CHECKING:
    from fuzzy_gym.certification.setup import Setup
    from fuzzy_gym.tasks.task import Player, Task


def main(argv: list[str]) -> int:
    arguments = _parser().parse_args(argv)
    require(min([arguments.seed, *(arguments.replay or [])]) >= 0, "a seed cannot be negative")
    result = _evaluate(arguments)
    print(json.dumps(result, indent=2) if arguments.json else "\n".join(result["summary"]))
    return 0 if result.get("verdict", "pass") == "pass" else 1


def _evaluate(arguments: argparse.Namespace) -> dict[str, Any]:
    from fuzzy_gym.certification.measuring import checked_views
    from fuzzy_gym.certification.setup import Setup
    from fuzzy_gym.runtime.archive import read_archive
    from fuzzy_gym.runtime.policy import policy_in
    from fuzzy_gym.tasks.actors import Sampler
    from fuzzy_gym.tasks.choosing import choose_env
    from fuzzy_gym.tasks.recipe import recipe_in
    from fuzzy_gym.tasks.task import Task

    setup, tree = Setup.of(vars(arguments)), read_archive(arguments.file)
    policy = policy_in(tree, arguments.file)
    source, _ = choose_env(arguments.env, dict(arguments.env_kwargs), recipe_in(tree))
    if arguments.against:
        from fuzzy_gym.compression.pipeline import certify
        from fuzzy_gym.compression.teachers import load_teacher

        require(not arguments.stochastic, "a certificate covers the deterministic action only")
        teacher = load_teacher(arguments.against, source, **teacher_options(arguments))
        return asdict(certify(policy, teacher, setup, arguments.seed))

    samples = arguments.stochastic and not (policy.memory or policy.is_integer)
    player = Sampler(policy) if samples else policy
    with Task(
        source,
        feature_names=setup.feature_names or policy.observation_space.labels or None,
        n_jobs=1 if arguments.replay else setup.n_jobs,
        scheduler=setup.scheduler,
    ) as task:
        task.require_fit(policy)
        # The certificate's own spread, so that its episodes under noise can be replayed.
        spread = tree.get("agent", {}).get("report", {}).get("environment", {}).get("spread")
        views = checked_views(task, player, setup, arguments.seed, spread)
        result = _measure(arguments, setup, views, player)
    result["summary"] += task.route.notes
    return result | {"bytes": policy.nbytes}


def _measure(
    arguments: argparse.Namespace, setup: "Setup", views: list["Task"], player: "Player"
) -> dict[str, Any]:
    from fuzzy_gym.certification.claims import worst_of
    from fuzzy_gym.certification.measuring import Measurement, measure

    if arguments.replay:
        require(not setup.limits, "a limit is on many episodes; leave out --replay")
        played = [view.play(player, arguments.replay) for view in views]
        played[0].whole()
        pairs = zip(views, played, strict=True)
        every = [
            Measurement(view.conditions[0], own, {}, arguments.confidence) for view, own in pairs
        ]
    else:
        every = measure(views, player, setup, arguments.seed, arguments.episodes)
    summary = []
    for own in every:
        rows = zip(own.played.seeds, own.played.returns, own.played.lengths, strict=True)
        lines = [f"Seed {seed}: return {total:.6g} in {steps} steps" for seed, total, steps in rows]
        lines = lines if arguments.replay else own.sentences()
        heading = f"Condition {own.condition.name!r} ({own.condition}):"
        summary += lines if own is every[0] else [heading, *(f"  {line}" for line in lines)]
    result = {"summary": summary, **every[0].as_json()}
    result["conditions"] = {own.condition.name: own.as_json() for own in every[1:]}
    if setup.limits:
        result["verdict"] = worst_of([one for own in every for one in own.verdicts.values()])
    return result


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fuzzy-gym evaluate",
        description="Measure a saved policy's return, or certify it against a teacher.",
        epilog="With --against or --limit, exits 0 on a pass and 1 on any other verdict or none.",
    )
    add = parser.add_argument
    add("file", metavar="FILE", help="any file that fuzzy-gym saved, or its folder")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--episodes", type=int, metavar="N", help="(100, and more while a limit is undecided)")
    mode("--replay", type=int, nargs="+", metavar="SEED", help="play just these episodes")
    mode("--against", metavar="TEACHER", help="certify against this teacher")
    add("--seed", type=int, default=0, help="chooses the episodes (%(default)s)")
    add("--stochastic", action="store_true", help="sample from a table of probabilities")
    add("--json", action="store_true", help="print the result as JSON")
    add_environment(parser, "the file's")
    add_criteria(parser)
    return parser
