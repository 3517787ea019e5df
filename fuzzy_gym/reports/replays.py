"""The pictures and videos of `evaluate --replay`. A failure here never fails the command."""

import io
import itertools
import os
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from loky import BrokenProcessPool, ProcessPoolExecutor

from fuzzy_gym.reports.charts import outcomes, trace_figure
from fuzzy_gym.reports.drawing import FORMATS
from fuzzy_gym.reports.influence import Influence
from fuzzy_gym.reports.video import RENDER_MODE, record_video
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.simulation.actors import PolicyActor
from fuzzy_gym.simulation.conditions import Condition
from fuzzy_gym.simulation.episodes import Episodes
from fuzzy_gym.simulation.task import Task
from fuzzy_gym.simulation.traces import Trace, track

_MAX_FEATURES, _MAX_ACTIONS = 48, 24
_VIDEO = "mp4"
_DEFAULT_FPS = 30


@dataclass(frozen=True)
class Replay:
    """One recorded episode for each side, with the evaluated policy's last, in one condition."""

    condition: Condition
    sides: Mapping[str, Episodes]

    @property
    def policy_episode(self) -> Episodes:
        return [*self.sides.values()][-1]

    @property
    def seed(self) -> int:
        return int(self.policy_episode.seeds[0])


def write_replays(
    task: Task, policy: Policy, replays: Sequence[Replay], out: Path, name: str, video: bool
) -> Iterator[str]:
    """Write a picture and a video for each, and yield a line on what was or was not written.

    Args:
        out: A folder, in which files begin with `name`, or else a picture's or a video's path.
            Nothing is replaced: a name that is taken gets a number.
    """
    paths = []
    try:
        period, _ = task.control_period(replays[0].policy_episode.actions[0])
        for replay in replays:
            paths.append(_free_path(out, name, replay, is_single=len(replays) == 1))
            _create(paths[-1], _picture(task, policy, replay, period, paths[-1].suffix[1:]))
            yield f"Wrote {paths[-1]}"
    except Exception as error:
        yield f"No picture: {_describe_error(error)}." + " Try another --out." * isinstance(
            error, OSError
        )
        return
    if not video:
        return
    try:
        for contents, path in zip(_videos(task, replays, period), paths, strict=True):
            _create(path.with_suffix(f".{_VIDEO}"), contents)
            yield f"Wrote {path.with_suffix(f'.{_VIDEO}')}"
    except Exception as error:
        yield f"No video: {_describe_error(error)}."


def _videos(task: Task, replays: Sequence[Replay], period: float | None) -> Iterator[bytes]:
    """Record in a separate process, since OpenGL without a display may abort its process."""
    env = task.env
    require(
        RENDER_MODE in env.metadata.get("render_modes", ()),
        f"{task.source.name} does not render to {RENDER_MODE}",
    )
    require(find_spec("moviepy"), "it needs moviepy, which is fuzzy-gym's `video` extra")
    rate = 1 / period if period else env.metadata.get("render_fps") or _DEFAULT_FPS
    quiet = {"PYGAME_HIDE_SUPPORT_PROMPT": "1"}
    # What else the renderer prints goes to standard error, and not into the command's output.
    executor = ProcessPoolExecutor(1, initializer=os.dup2, initargs=(2, 1), env=quiet)
    try:
        for replay in replays:
            arguments = task.source, replay.condition, replay.sides, period, rate
            yield executor.submit(record_video, *arguments).result()
    except Exception as error:
        cause = (
            "its renderer crashed"
            if isinstance(error, BrokenProcessPool)
            else _describe_error(error)
        )
        if hasattr(env.unwrapped, "mujoco_renderer"):
            cause += ". Without a display, MuJoCo needs MUJOCO_GL=egl or MUJOCO_GL=osmesa"
        raise FuzzyGymError(cause) from error
    finally:
        executor.shutdown(kill_workers=True)


def _picture(task: Task, policy: Policy, replay: Replay, period: float | None, kind: str) -> bytes:
    policy = policy.named(task.observation_space.labels or None, task.action_space.labels or None)
    tracks = {side: track(episode, task.action_space) for side, episode in replay.sides.items()}
    trace = Trace(title="", seed=replay.seed, condition=replay.condition.name, tracks=tracks)
    features: Sequence[int] = range(policy.observation_space.size)
    recipe, condition = task.source.recipe, replay.condition
    title = f"Seed {replay.seed} in {recipe.describe() if recipe else task.source.name}"
    title += f", {condition.name} ({condition})" * bool(condition.settings)
    heading = [title, *outcomes(trace, period)]
    if len(features) > _MAX_FEATURES:
        heading.append(f"The {_MAX_FEATURES} of {len(features)} inputs that matter most.")
        states = PolicyActor(policy).inputs(replay.policy_episode)
        features = Influence.of(policy, states).top_features(_MAX_FEATURES)
    actions, buffer = range(min(policy.action_space.size, _MAX_ACTIONS)), io.BytesIO()
    with trace_figure(trace, policy, period, features, actions, heading) as figure:
        figure.savefig(buffer, format=kind.lower())
    return buffer.getvalue()


def _free_path(out: Path, name: str, replay: Replay, is_single: bool) -> Path:
    """A path for the picture at which neither it nor its video would replace a file."""
    kind, parts = out.suffix[1:], [str(replay.seed)]
    parts += [re.sub(r"\W+", "-", replay.condition.name)[:40].strip("-")] * bool(
        replay.condition.settings
    )
    if kind.lower() in (*FORMATS, _VIDEO) and not out.is_dir():
        out, parts = out.parent, [out.stem, *parts * (not is_single)]
    else:
        kind, parts = "", [name, *parts]
    stem, kind = "-".join(parts), kind if kind.lower() in FORMATS else "png"
    out.mkdir(parents=True, exist_ok=True)
    stems = itertools.chain([stem], (f"{stem}.{count}" for count in itertools.count(2)))
    return next(
        out / f"{candidate}.{kind}"
        for candidate in stems
        if not any(os.path.lexists(out / f"{candidate}.{suffix}") for suffix in (kind, _VIDEO))
    )


def _create(path: Path, contents: bytes) -> None:
    """Write a new file. It fails if the path exists, and leaves no partial file after an error."""
    file = path.open("xb")
    try:
        with file:
            file.write(contents)
    except BaseException:
        path.unlink()
        raise


def _describe_error(error: Exception) -> str:
    is_clear = isinstance(error, FuzzyGymError | OSError)
    text = str(error) if is_clear else f"{type(error).__name__}: {error}"
    return textwrap.shorten(text, 400).rstrip(".")
