"""Resolving a path or a name to a saved model. Every loader of files and folders uses this."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from fuzzy_gym.runtime.errors import FuzzyGymError
from fuzzy_gym.trained import locate

COMPRESSED = "policy.zip"
BEST = "best_model.zip"
_CHECKPOINT = re.compile(r"rl_model_(\d+)_steps\.zip")
_HUB_METRICS = "train_eval_metrics.zip"


class NoModelError(FuzzyGymError, FileNotFoundError):
    """The path refers to no saved model, or to more than one."""


@dataclass(frozen=True)
class SavedModel:
    """A model's file and, if it belongs to an RL Zoo run, the folder with that run's `args.yml`."""

    file: Path
    settings: Path | None = None

    @property
    def statistics(self) -> Path | None:
        """The `VecNormalize` file that the run saved for this model, if any."""
        if self.settings is None:
            return None
        files = [self.settings / "vecnormalize.pkl", self.settings / "vec_normalize.pkl"]
        if steps := _CHECKPOINT.fullmatch(self.file.name):
            files.insert(0, self.file.with_name(f"rl_model_vecnormalize_{steps[1]}_steps.pkl"))
        return _first_file(files)


def find_model(path: str | os.PathLike[str], *, prefer_trained: bool = False) -> SavedModel:
    """Resolve a file (`.zip` may be left out), a shipped name, or a folder.

    A folder is an output of `compress`, an RL Zoo run, or a run as uploaded to a model hub.
    After `compress agent.zip --out agent`, the name `agent` means the folder's policy. With
    `prefer_trained`, which is for teachers and learners, it means `agent.zip`; `agent/` never does.
    """
    given = locate(Path(path).expanduser())
    zipped = [] if os.fspath(path).endswith(("/", os.sep)) else [Path(f"{given}.zip")]
    if not given.is_dir():
        file = _first_file([given, *zipped])
        if file is None:
            raise NoModelError(f"there is no run folder or zip at {path}")
    else:
        student, trained = [given / COMPRESSED], _models_in(given)
        if prefer_trained:
            file = _first_file([*trained, *zipped, *student])
        else:
            file = _first_file(
                [*student, *trained, *([] if _is_unfinished_output(given) else zipped)]
            )
        if file is None:
            raise NoModelError(_no_model_message(given))
    for settings in _settings_folders(file.parent):
        if file in _models_of(settings) or _CHECKPOINT.fullmatch(file.name):
            return SavedModel(file, settings)
    return SavedModel(file)


def numbered_runs(folder: Path, env_name: str) -> dict[int, Path]:
    """The runs in a folder such as `logs/ppo` that have saved a model, by run number."""
    return {
        int(match[1]): model.parent
        for model in folder.glob("*/*.zip")
        if (match := re.fullmatch(rf"{re.escape(env_name)}_(\d+)", model.parent.name))
    }


def checkpoints(run: Path) -> dict[int, Path]:
    """A run's checkpoint files, by their number of steps."""
    matches = (_CHECKPOINT.fullmatch(file.name) for file in run.glob("*.zip"))
    return {int(match[1]): run / match[0] for match in matches if match}


def _first_file(paths: list[Path]) -> Path | None:
    return next((path for path in paths if path.is_file()), None)


def _settings_folders(folder: Path) -> list[Path]:
    """The zoo keeps settings in a subfolder; its uploads to a model hub keep them by the zip."""
    found = list(folder.glob("args.yml")) or folder.glob("*/args.yml")
    return [file.parent for file in found]


def _models_in(folder: Path) -> list[Path]:
    settings = _settings_folders(folder)
    if len(settings) == 1:
        return _models_of(settings[0])
    return [folder / f"{folder.resolve().name.rpartition('_')[0]}.zip"]  # a run without settings


def _models_of(settings: Path) -> list[Path]:
    """The candidate paths of a run's models, with the final model first."""
    uploaded = [
        file for file in settings.glob("*.zip") if file.name not in (_HUB_METRICS, COMPRESSED)
    ]
    if uploaded:
        return uploaded if len(uploaded) == 1 else []
    run = settings.parent if settings.name not in ("", "..") else settings / ".."
    return [run / f"{settings.resolve().name}.zip", run / BEST]


def _is_unfinished_output(folder: Path) -> bool:
    """Whether a failed `compress` may have left this folder, whose zip is then the teacher."""
    return all(file.name.startswith((".", "report.", "policy.")) for file in folder.iterdir())


def _no_model_message(folder: Path) -> str:
    runs = [*folder.glob("*/*/args.yml"), *folder.glob("*/*/*/args.yml")]
    zips = [*folder.glob("*.zip"), *filter(Path.is_file, [Path(f"{folder}.zip")])]
    choices = sorted([*zips, *(file.parents[1] for file in runs)])
    fix = f"Give one of: {', '.join(map(str, choices[:5]))}" if choices else "Give a run or a zip."
    settings = _settings_folders(folder)
    if len(settings) == 1 and (expected := _models_of(settings[0])):
        return (
            f"the run in {folder} has neither {expected[0].name} nor {BEST}. "
            f"Let its training finish. {fix}"
        )
    return (
        f"{folder} is neither an output of `compress` (with {COMPRESSED}) nor one RL Zoo run "
        f"(ENV.zip beside ENV/args.yml). {fix}"
    )
