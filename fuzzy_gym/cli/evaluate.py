"""`fuzzy-gym evaluate`"""

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from fuzzy_gym.cli.arguments import add_criteria, add_environment, teacher_options
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.terminal import say

if TYPE_CHECKING:
    from fuzzy_gym.certification.measuring import Measurement
    from fuzzy_gym.compression.reporting import Certified


def main(argv: list[str]) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.against and arguments.episodes is not None:
        parser.error("argument --against: not allowed with argument --episodes")
    require(min([arguments.seed, *(arguments.replay or [])]) >= 0, "a seed cannot be negative")
    require(arguments.replay or not arguments.out, "--out is for the pictures of --replay")
    require(
        not (arguments.replay and arguments.limit),
        "a limit is on many episodes; leave out --replay",
    )
    require(
        not arguments.save or (arguments.against and not arguments.replay),
        "--save keeps a new certificate, so it needs --against and no --replay",
    )
    return 0 if _evaluate(arguments).get("verdict", "pass") == "pass" else 1


def _evaluate(arguments: argparse.Namespace) -> dict[str, Any]:
    from fuzzy_gym.certification.grounds import Grounds, keeping_grounds, standing
    from fuzzy_gym.certification.measuring import checked_views, measure
    from fuzzy_gym.certification.setup import Setup
    from fuzzy_gym.cli import replay
    from fuzzy_gym.compression.teachers.folding import as_student_sees
    from fuzzy_gym.runtime.archive import read_archive
    from fuzzy_gym.runtime.policy import policy_in
    from fuzzy_gym.simulation.actors import Sampler
    from fuzzy_gym.simulation.choosing import choose_env
    from fuzzy_gym.simulation.recipe import recipe_in
    from fuzzy_gym.simulation.task import Task

    setup, tree = Setup.of(vars(arguments)), read_archive(arguments.file)
    policy, teacher = policy_in(tree, arguments.file), None
    require(
        not arguments.save or tree.get("agent", {}).get("class") == "CompressedAgent",
        f"{arguments.file} did not come from `compress`, so it cannot hold a certificate",
    )
    if arguments.save:
        from fuzzy_gym.agents.bundle import require_rewritable

        require_rewritable(arguments.file)
    source, _ = choose_env(arguments.env, dict(arguments.env_kwargs), recipe_in(tree))
    report = standing(tree.get("agent", {}).get("report", {}), policy)
    if arguments.against:
        from fuzzy_gym.compression.pipeline import certify
        from fuzzy_gym.compression.teachers.loading import load_teacher_for

        require(
            arguments.replay or not arguments.stochastic,
            "a certificate covers the deterministic action only",
        )
        grounds, options = Grounds.of(report), teacher_options(arguments)
        if not arguments.replay:
            setup = keeping_grounds(setup, grounds, tree.get("agent", {}).get("conditions", {}))
        teacher = load_teacher_for(policy, report, arguments.against, source, **options)
        if not arguments.replay:
            certified = certify(policy, teacher, setup, grounds, arguments.seed)
            result = _printed(arguments, asdict(certified.findings))
            if arguments.save:
                _save(arguments.file, certified)
            return result

    samples = arguments.stochastic and not (policy.memory or policy.is_integer)
    player = Sampler(policy) if samples else policy
    with Task(
        teacher.env if teacher else as_student_sees(source, policy, report),
        teacher,
        masked=teacher.uses_masks if teacher else True,
        feature_names=setup.feature_names or policy.observation_space.labels or None,
        n_jobs=1 if arguments.replay else setup.n_jobs,
        scheduler=setup.scheduler,
    ) as task:
        task.require_fit(policy)
        # The certificate's own spread, so that its episodes under noise can be replayed.
        spread = report.get("environment", {}).get("spread")
        views = checked_views(task, player, setup, arguments.seed, spread)
        if arguments.replay:
            every, teachers = replay.play(
                views, player, teacher, arguments.replay, arguments.confidence
            )
            sentences = [*map(replay.sentences, every, teachers)]
        else:
            every, teachers = measure(views, player, setup, arguments.seed, arguments.episodes), []
            sentences = [own.sentences() for own in every]
        result = _result(every, teachers, sentences)
        result["bytes"] = policy.nbytes
        result["summary"] += task.notes
        _printed(arguments, result)
        if arguments.replay:
            replay.draw(arguments, task, policy, every, teachers)
    return result


def _save(path: str, certified: "Certified") -> None:
    """In the folder that `compress` wrote, the header and the reports are written again too."""
    from fuzzy_gym.agents import CompressedAgent
    from fuzzy_gym.agents.bundle import FILES
    from fuzzy_gym.runtime.locating import find_model

    file = find_model(path).file
    agent = CompressedAgent.load(file)
    agent.adopt(certified)
    if agent.states and file.name == FILES[0] and (file.parent / "report.json").exists():
        agent.save_folder(file.parent, overwrite=True)
    else:
        agent.save(file)


def _result(
    every: list["Measurement"], teachers: list["Measurement | None"], sentences: list[list[str]]
) -> dict[str, Any]:
    """From what was measured as trained, and then in each condition."""
    from fuzzy_gym.certification.claims import worst_of

    summary, trees = [*sentences[0]], [own.as_json() for own in every]
    for own, lines in zip(every[1:], sentences[1:], strict=True):
        summary.append(f"Condition {own.condition.name!r} ({own.condition}):")
        summary += [f"  {line}" for line in lines]
    for tree, teacher in zip(trees, teachers, strict=False):
        tree |= {"teacher": teacher.as_json()} if teacher else {}
    names = (own.condition.name for own in every[1:])
    result = {
        "summary": summary,
        **trees[0],
        "conditions": dict(zip(names, trees[1:], strict=True)),
    }
    if verdicts := [one for own in every for one in own.verdicts.values()]:
        result["verdict"] = worst_of(verdicts)
    return result


def _printed(arguments: argparse.Namespace, result: dict[str, Any]) -> dict[str, Any]:
    text = json.dumps(result, indent=2) if arguments.json else "\n".join(result["summary"])
    say(*text.split("\n"))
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
    mode("--replay", type=int, nargs="+", metavar="SEED", help="play and draw just these episodes")
    add("--against", metavar="TEACHER", help="certify against this teacher, or replay beside it")
    add("--save", action="store_true", help="with --against, keep the new certificate in FILE")
    add("--out", metavar="PATH", help="a folder or a file's name for what --replay draws (replays)")
    add("--no-video", action="store_true", help="with --replay, draw the traces alone")
    add("--seed", type=int, default=0, help="chooses the episodes (%(default)s)")
    add("--stochastic", action="store_true", help="sample from a table of probabilities")
    add("--json", action="store_true", help="print the result as JSON")
    add_environment(parser, "the file's")
    add_criteria(parser)
    return parser
