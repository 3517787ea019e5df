"""`fuzzy-gym evaluate --replay`: chosen episodes, in numbers and in pictures."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from fuzzy_gym.certification.measuring import Measurement
from fuzzy_gym.runtime.locating import find_model
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.simulation.episodes import Ending, Episodes
from fuzzy_gym.simulation.task import Player, Task
from fuzzy_gym.terminal import say

FOLDER = "replays"
MOST_UNASKED = 10


def play(
    views: Sequence[Task],
    player: Player,
    teacher: Player | None,
    seeds: Sequence[int],
    confidence: float,
) -> tuple[list[Measurement], list[Measurement | None]]:
    """In each view: the player's recorded episodes, and the teacher's if there is one."""

    def measured(view: Task, one: Player) -> Measurement:
        return Measurement(view.conditions[0], view.play(one, seeds, record=True), {}, confidence)

    ours = [measured(view, player) for view in views]
    theirs = [measured(view, teacher) if teacher else None for view in views]
    # Beside its teacher, a student that diverges is what the user came to see.
    (theirs[0] or ours[0]).played.whole()
    return ours, theirs


def sentences(ours: Measurement, theirs: Measurement | None) -> list[str]:
    return [
        f"Seed {seed}: {_outcome(ours.played, i)}"
        + (f"; the teacher: {_outcome(theirs.played, i)}" if theirs else "")
        for i, seed in enumerate(ours.played.seeds)
    ]


def draw(
    arguments: argparse.Namespace,
    task: Task,
    policy: Policy,
    every: Sequence[Measurement],
    teachers: Sequence[Measurement | None],
) -> None:
    """What it has to say goes to standard error, since scripts read the output."""
    from fuzzy_gym.reports.replays import Replay, write_replays

    replays = []
    for i in map(arguments.replay.index, dict.fromkeys(arguments.replay)):
        for ours, theirs in zip(every, teachers, strict=True):
            sides = {"teacher": theirs, "student": ours} if theirs else {"policy": ours}
            episodes = {side: own.played.select([i]) for side, own in sides.items()}
            replays.append(Replay(ours.condition, episodes))
    if not arguments.out and len(replays) > MOST_UNASKED:
        del replays[MOST_UNASKED:]
        say(f"Drawing the first {MOST_UNASKED} episodes; --out draws all.", file=sys.stderr)
    file, out = find_model(arguments.file).file.absolute(), Path(arguments.out or FOLDER)
    name = file.parent.name if file.stem == "policy" and file.parent.name else file.stem
    for line in write_replays(
        task, policy, replays, out.expanduser(), name, not arguments.no_video
    ):
        say(line, file=sys.stderr)


def _outcome(played: Episodes, i: int) -> str:
    if played.endings[i] == Ending.DIVERGED:
        return f"diverged after {played.lengths[i]} steps"
    return f"return {played.returns[i]:.6g} in {played.lengths[i]} steps"
