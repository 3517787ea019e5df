"""`load_teacher`: from whatever the user has to a `Teacher`.

A source is a module with a function that returns a `Found`. To add one, write that module and
give it a line in `_find` or `_find_on_disk`. Modules that need PyTorch or onnxruntime are
imported only when their kind of source turns up.
"""

import os
import sys
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from fuzzy_gym.certification.criteria import require_counts
from fuzzy_gym.compression.teachers import function, own
from fuzzy_gym.compression.teachers.base import Teacher
from fuzzy_gym.compression.teachers.folding import (
    as_teacher_sees,
    folded_source,
    folded_teacher,
    takes_raw_observations,
    unfolded,
)
from fuzzy_gym.compression.teachers.found import Found, Setting, WrongWidthError
from fuzzy_gym.compression.teachers.stacking import build_stacking
from fuzzy_gym.runtime.archive import is_archive
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.locating import find_model
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.simulation.choosing import choose_env
from fuzzy_gym.simulation.recipe import EnvRecipe, unwrap_vector
from fuzzy_gym.simulation.source import EnvSource

_ONNX_START = b"\x08"  # the tag of its first field, the format's version
_PICKLE_START = b"\x80"


def load_teacher(
    source: Any,
    env: Any = None,
    *,
    env_kwargs: dict[str, Any] | None = None,
    vec_normalize: Any = None,
    teacher_output: str | int | None = None,
    action_scaling: str | None = None,
    teacher_frames: int | None = None,
) -> Teacher:
    """Load an agent to be compressed. No Python in a file is run.

    Args:
        source: A Stable-Baselines3 model or zip; an RL Zoo run folder; an ONNX, TorchScript or
            `torch.export` file; an `nn.Module`; one of our agents, files or policies; or a
            function from one raw observation to an action.
        env: An id, an Env, a VecEnv, a factory or a recipe. By default, the environment that the
            teacher was trained in. Its `NormalizeObservation` and our wrappers become part of the
            teacher, which then takes the observations from beneath them.
        env_kwargs: Arguments for `gym.make`.
        vec_normalize: A `VecNormalize` or its saved file, where the source does not bring its
            own. False or "none" says that observations were not normalised.
        teacher_output: For ONNX and PyTorch, the name or position of the output that holds the
            action, where it cannot be told.
        action_scaling: For ONNX and PyTorch, what turns that output into a Box action: "none",
            "rescale" from [-1, 1] to the action bounds, or "tanh" and then the same.
        teacher_frames: How many frames it reads, stacked as by `VecFrameStack`. It then stacks
            them itself, and its environment gives one. So it does, too, if `env` is an unstacked
            environment and the teacher records how many it was trained on.

    Raises:
        FuzzyGymError: If the source is damaged, of no known kind, or does not fit `env`.

    Examples:
        >>> teacher = load_teacher(lambda obs: int(obs[2] + obs[3] > 0), "CartPole-v1")
        >>> teacher.act([[0.0, 0.0, 0.1, 0.0]])
        array([1])
    """
    options = {
        "vec_normalize": vec_normalize,
        "teacher_output": teacher_output,
        "action_scaling": action_scaling,
    }
    if isinstance(source, Teacher):
        is_plain = env is None and not (env_kwargs or _given(options))
        require(
            is_plain and teacher_frames in (None, source.kept_frames),
            "a loaded Teacher has its environment",
        )
        return source
    return _load(_find(source), env, env_kwargs, teacher_frames, options)


def load_teacher_for(
    policy: Policy,
    report: Mapping[str, Any],
    source: Any,
    env: Any,
    *,
    env_kwargs: dict[str, Any] | None = None,
    teacher_frames: int | None = None,
    **options: Any,
) -> Teacher:
    """`load_teacher`, in an environment that gives what an existing policy takes.

    Args:
        policy: The policy, which may be from before wrappers were folded into teachers.
        report: Its report, if it has one.
    """
    if isinstance(source, Teacher):
        return load_teacher(
            source, env, env_kwargs=env_kwargs, teacher_frames=teacher_frames, **options
        )
    found, facts = _find(source), report.get("teacher") or {}
    if facts.get("sha256") and facts["sha256"] == found.provenance.sha256:
        teacher_frames = teacher_frames or facts.get("frames")
    may_fold = partial(takes_raw_observations, policy=policy, report=report)
    return _load(found, env, env_kwargs, teacher_frames, options, may_fold)


def _load(
    found: Found,
    env: Any,
    env_kwargs: dict[str, Any] | None,
    frames: int | None,
    options: dict[str, Any],
    may_fold: Callable[[EnvSource], bool] = lambda _: True,
) -> Teacher:
    require_counts(1, teacher_frames=frames)
    for name in _given(options):
        require(
            name in found.options,
            f"a {found.family} teacher turns raw observations into actions itself, so {name} "
            "does not apply",
        )
    if options.get("vec_normalize") == "none":
        options = options | {"vec_normalize": False}
    saved = found.trained_in() if env is None or isinstance(env, str) else None
    environment, notes = choose_env(env, env_kwargs, saved)
    setting = Setting.of(found, unfolded(environment), asked=env, notes=notes, **options)
    raw = folded_source(found, environment) if may_fold(environment) else None
    if raw is None:
        return _build(setting, frames or 1)
    # The wrappers come before the stacking, so the teacher takes that over too.
    reader = _build(setting.moved(as_teacher_sees(raw)), max(frames or 1, setting.frames))
    return folded_teacher(reader, setting.moved(raw))


def _build(setting: Setting, frames: int) -> Teacher:
    if frames > 1:
        return build_stacking(setting, int(frames))
    notes = [*setting.notes]
    try:
        return setting.found.build(setting)
    except WrongWidthError as error:
        # A width that is a multiple proves nothing: histories are laid out in many ways.
        frames = _trained_frames(setting.found)
        if setting.frames > 1 or error.width != frames * setting.observations.size:
            raise
    setting.notes = notes
    return build_stacking(setting, frames)


def _given(options: dict[str, Any]) -> list[str]:
    """The names of those that ask for something."""
    return [
        name
        for name, value in options.items()
        if not (value is None or value is False or (name, value) == ("vec_normalize", "none"))
    ]


def _trained_frames(found: Found) -> int:
    with suppress(FuzzyGymError):
        if saved := found.trained_in():
            return saved.frame_stack if isinstance(saved, EnvRecipe) else unwrap_vector(saved)[1]
    return 1


def _find(source: Any) -> Found:
    if isinstance(source, str | os.PathLike):
        return _find_on_disk(source)
    if isinstance(source, Policy) or hasattr(source, "to_policy"):
        return own.find_live(source)
    if hasattr(source, "get_vec_normalize_env"):
        from fuzzy_gym.compression.teachers import sb3

        return sb3.find_live(source)
    torch = sys.modules.get("torch")
    if torch and isinstance(source, torch.nn.Module) and not hasattr(source, "predict"):
        from fuzzy_gym.compression.teachers import torch_module

        return torch_module.find_live(source)
    require(
        callable(source) or hasattr(source, "predict"),
        "a teacher is a path, a Stable-Baselines3 model, a PyTorch module, a fuzzy-gym agent or a "
        f"function from an observation to an action, not a {type(source).__name__}",
    )
    return function.find(source)


def _find_on_disk(path: str | os.PathLike[str]) -> Found:
    model = find_model(path, prefer_trained=True)
    file = model.file
    if is_archive(file):
        return own.find_file(model)
    members = set()
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        # PyTorch puts everything in one folder, named after the file.
        members = {name.split("/", 1)[-1] for name in archive.namelist()}
    with file.open("rb") as stream:
        start = stream.read(64)
    require(
        not start.startswith(b"version https://git-lfs"),
        f"{file} is a Git LFS pointer, not the model. Fetch it with `git lfs pull`",
    )
    if file.suffix.lower() == ".onnx" or start.startswith(_ONNX_START):
        from fuzzy_gym.compression.teachers import onnx_file

        return onnx_file.find(file)
    if "constants.pkl" in members:
        from fuzzy_gym.compression.teachers import torch_module

        return torch_module.find_file(file)
    if members & {"models/model.json", "serialized_exported_program.json"}:
        from fuzzy_gym.compression.teachers import torch_export

        return torch_export.find(file)
    require(
        "data.pkl" not in members and not start.startswith(_PICKLE_START),
        f"{file} is a checkpoint or a pickle, which needs the Python code that made it. Export "
        "the policy to ONNX or TorchScript, or build the module in Python and pass that",
    )
    from fuzzy_gym.compression.teachers import sb3

    return sb3.find_file(model, asked_for_folder=Path(path).expanduser().is_dir())
