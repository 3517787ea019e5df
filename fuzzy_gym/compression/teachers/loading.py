"""`load_teacher`: from whatever the user has to a `Teacher`.

A source is a module with a function that returns a `Found`. To add one, write that module and
give it a line in `_find` or `_find_on_disk`. Modules that need PyTorch or onnxruntime are
imported only when their kind of source turns up.
"""

import os
from pathlib import Path
from typing import Any

from fuzzy_gym.compression.teachers import function, own
from fuzzy_gym.compression.teachers.base import Teacher
from fuzzy_gym.compression.teachers.found import Found, Setting
from fuzzy_gym.runtime.archive import is_archive
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.locating import find_model
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.tasks.choosing import choose_env

_TORCH_SUFFIXES = (".pt", ".pth", ".pt2", ".jit", ".ts", ".ckpt", ".cleanrl_model")
_ONNX_START = b"\x08"  # the tag of its first field, the format's version


def load_teacher(
    source: Any,
    env: Any = None,
    *,
    env_kwargs: dict[str, Any] | None = None,
    vec_normalize: Any = None,
    teacher_output: str | int | None = None,
    action_scaling: str | None = None,
) -> Teacher:
    """Load an agent to be compressed. No Python in a file is run.

    Args:
        source: A Stable-Baselines3 model or zip; an RL Zoo run folder; an ONNX, TorchScript or
            `torch.export` file; an `nn.Module`; one of our agents, files or policies; or a
            function from one raw observation to an action.
        env: An id, an Env, a VecEnv, a factory or a recipe. By default, the environment that the
            teacher was trained in.
        env_kwargs: Arguments for `gym.make`.
        vec_normalize: A `VecNormalize` or its saved file, where the source does not bring its
            own. False or "none" says that observations were not normalised.
        teacher_output: For ONNX and PyTorch, the name or position of the output that holds the
            action, where it cannot be told.
        action_scaling: For ONNX and PyTorch, what turns that output into a Box action: "none",
            "rescale" from [-1, 1] to the action bounds, or "tanh" and then the same.

    Raises:
        FuzzyGymError: If the source is damaged, of no known kind, or does not fit `env`.

    Example:
        >>> teacher = load_teacher(lambda obs: int(obs[2] + obs[3] > 0), "CartPole-v1")
        >>> teacher.act([[0.0, 0.0, 0.1, 0.0]])
        array([1])
    """
    options = {
        "vec_normalize": False if vec_normalize == "none" else vec_normalize,
        "teacher_output": teacher_output,
        "action_scaling": action_scaling,
    }
    given = [name for name, value in options.items() if value is not None and value is not False]
    if isinstance(source, Teacher):
        require(
            env is None and not env_kwargs and not given, "a loaded Teacher has its environment"
        )
        return source
    found = _find(source)
    for name in given:
        require(
            name in found.options,
            f"a {found.family} teacher turns raw observations into actions itself, so {name} "
            "does not apply",
        )
    saved = found.trained_in() if env is None or isinstance(env, str) else None
    environment, notes = choose_env(env, env_kwargs, saved)
    return found.build(Setting.of(found, environment, asked=env, notes=notes, **options))


def _find(source: Any) -> Found:
    if isinstance(source, str | os.PathLike):
        return _find_on_disk(source)
    if isinstance(source, Policy) or hasattr(source, "to_policy"):
        return own.find_live(source)
    if hasattr(source, "get_vec_normalize_env"):
        from fuzzy_gym.compression.teachers import sb3

        return sb3.find_live(source)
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
    with file.open("rb") as stream:
        is_onnx = file.suffix.lower() == ".onnx" or stream.read(1) == _ONNX_START
    if is_onnx:
        from fuzzy_gym.compression.teachers import onnx_file

        return onnx_file.find(file)
    from fuzzy_gym.compression.teachers import sb3

    return sb3.find_file(model, asked_for_folder=Path(path).expanduser().is_dir())
