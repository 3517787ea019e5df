"""A Stable-Baselines3 model, zip or RL Zoo run as a teacher."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fuzzy_gym.compression.teachers import families, function
from fuzzy_gym.compression.teachers.base import Teacher
from fuzzy_gym.compression.teachers.found import Found, Setting
from fuzzy_gym.compression.teachers.networks import NetworkTeacher, Preprocessor
from fuzzy_gym.compression.teachers.normalization import Normalizer, find_normalizer
from fuzzy_gym.compression.teachers.records import Provenance, RecordedReturn
from fuzzy_gym.compression.teachers.sb3_check import acts_as_predict
from fuzzy_gym.compression.teachers.sb3_zip import Sb3Model, read_sb3_zip
from fuzzy_gym.compression.teachers.zoo import read_run
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.locating import SavedModel
from fuzzy_gym.simulation.spaces import from_gymnasium

_OPTIONS = ("vec_normalize",)


def find_live(model: Any) -> Found:
    family = type(model).__name__.replace("QRDQN", "QR-DQN")
    # A loaded model has lost its VecNormalize, but an on-policy one still shows that it had one.
    normalized: bool | None = model._last_original_obs is not None
    if hasattr(model, "replay_buffer"):
        normalized = False if model.replay_buffer and model.replay_buffer.size() else None
    record = RecordedReturn.of(info["r"] for info in model.ep_info_buffer or ())
    read = Sb3Model(model.policy, family, getattr(model, "gamma", None), normalized, record)
    weights = (tensor.cpu().numpy() for tensor in model.policy.state_dict().values())
    is_open = model.env is not None and not getattr(model.env.unwrapped, "closed", False)
    return Found(
        family,
        Provenance.of_weights(family, weights),
        partial(_build, read, model, model.env, None, []),
        lambda: model.env if is_open else None,
        _OPTIONS,
    )


def find_file(saved: SavedModel, asked_for_folder: bool) -> Found:
    run, model, notes = read_run(saved), read_sb3_zip(saved.file), []
    if run:
        normalized = bool(model.normalized) if run.normalized is None else run.normalized
        model = replace(model, normalized=normalized)
    if asked_for_folder and saved.file.name == "best_model.zip":
        notes.append("The run has no final model, so best_model.zip is the teacher.")
    return Found(
        model.family,
        Provenance.of_file(saved.file),
        partial(_build, model, model.policy, saved.statistics, saved.file, notes),
        lambda: run and run.recipe(),
        _OPTIONS,
    )


def _build(
    model: Sb3Model,
    predictor: Any,
    statistics: Any,
    file: Path | None,
    notes: list[str],
    setting: Setting,
) -> Teacher:
    """Its layers in NumPy if they act as `predictor.predict` does, and else `predict` itself."""
    policy = model.policy
    setting.notes[:0] = notes
    families.require_usable(policy)
    masked = families.is_maskable(policy)
    require(
        setting.has_masks or not masked,
        "a MaskablePPO teacher needs an environment with action_masks(), and this one has none. "
        "Wrap it as in training and pass it as `env` in Python",
    )
    spaces = from_gymnasium(policy.observation_space), from_gymnasium(policy.action_space)
    require(
        not any(space.low[space.discrete].any() for space in spaces),
        "Stable-Baselines3 ignores the `start` of a discrete space, so this teacher misreads its "
        "environment. Shift the space to start at 0 with a wrapper, and train again",
    )
    setting.require_spaces(*spaces)
    beside = None if model.normalized is False else file
    normalizer = find_normalizer(setting, statistics, beside, model.last_seen)
    fields: dict[str, Any] = {"gamma": model.gamma}
    if normalizer is None:
        require(
            not model.normalized,
            "the teacher was trained on normalised observations and its statistics are missing. "
            "Give the RL Zoo run folder that holds its vecnormalize.pkl, or that file with "
            "--vec-normalize (`vec_normalize` in Python). If only rewards were normalised, pass "
            "--vec-normalize none",
        )
        normalizer = Normalizer(setting.observations)
        if model.normalized is None:
            fields["recorded_return"] = model.recorded_return
            setting.notes.append(
                f"A saved {model.family} model cannot show whether it was trained under "
                "VecNormalize. Raw observations are assumed"
                + ("." if model.recorded_return else ": check the teacher's return.")
            )
    if networks := families.extract_networks(policy, predictor):
        teacher = NetworkTeacher(
            networks=networks,
            preprocess=Preprocessor(normalizer),
            uses_masks=masked,
            **setting.fields(),
            **fields,
        )
        if acts_as_predict(teacher, predictor, normalizer):
            return teacher
    setting.notes.append("The teacher acts in its own way, so its predict is called at each step.")
    own = _MaskedPredictor if masked else _Predictor
    recurrent = families.is_recurrent(policy)
    return function.build(own(predictor, normalizer), setting, remembers=recurrent, **fields)


@dataclass
class _Predictor:
    """A model's own `predict`, on raw observations."""

    model: Any
    normalizer: Normalizer
    steps: int = 0

    def predict(self, observation: Any, **keywords: Any) -> Any:
        self.steps = 0 if keywords["episode_start"][0] else self.steps + 1
        steps = np.array([self.steps]) if self.steps else None  # it may belong to no episode
        parts = self.normalizer.parts
        raw = [np.ravel(observation if key is None else observation[key]) for key in parts]
        seen = self.normalizer(np.concatenate(raw)[None], steps)[0]
        pieces = np.split(seen, np.cumsum([len(own) for own in raw])[:-1])
        shaped = {
            key: own.reshape(parts[key].shape) for key, own in zip(parts, pieces, strict=True)
        }
        predict, taken = function.function_in(self.model)
        return predict(shaped.get(None, shaped), **{k: keywords[k] for k in taken & set(keywords)})


class _MaskedPredictor(_Predictor):
    def predict(self, observation: Any, action_masks: Any = None, **keywords: Any) -> Any:
        return super().predict(observation, action_masks=action_masks, **keywords)
