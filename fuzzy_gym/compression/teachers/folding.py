"""Folding observation wrappers into the teacher, so that its student takes raw observations."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from fuzzy_gym.compression.teachers.base import Teacher, TeacherWrapper
from fuzzy_gym.compression.teachers.found import Found, Setting
from fuzzy_gym.compression.teachers.function import as_given
from fuzzy_gym.compression.teachers.stacking import restacked
from fuzzy_gym.runtime.errors import FuzzyGymError
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.simulation.actors import ObservationBatch, at_random
from fuzzy_gym.simulation.choosing import choose_env
from fuzzy_gym.simulation.describing import input_wrappers
from fuzzy_gym.simulation.preprocessing import (
    OUR_WRAPPERS,
    Preprocessing,
    PreprocessingError,
    foldable_wrappers,
    visible_env,
    with_raw_observations,
)
from fuzzy_gym.simulation.recipe import Env, EnvRecipe, unwrap_vector
from fuzzy_gym.simulation.remote import call_on, slot_envs
from fuzzy_gym.simulation.source import EnvSource
from fuzzy_gym.simulation.spaces import features_of, from_gymnasium, to_gymnasium
from fuzzy_gym.simulation.task import Task

_TRIAL_EPISODES, _TRIAL_STEPS = 4, 25


@dataclass(frozen=True, kw_only=True, eq=False)
class FoldedTeacher(TeacherWrapper):
    """Hands `reader` each raw observation as the wrappers of the episode's slot would give it.

    Outside an episode, those of the first slot serve.
    """

    preprocessing: tuple[Preprocessing, ...]  # for each slot

    @property
    def has_memory(self) -> bool:
        return self.reader.has_memory

    @property
    def kept_frames(self) -> int:
        return self.reader.kept_frames

    def doubt(self, returns: np.ndarray) -> str | None:
        if any(one.is_untrained for one in self.preprocessing):
            return (
                "The environment's NormalizeObservation has seen no observations, so the teacher "
                "is not given the inputs that it was trained on. Pass the environment that it was "
                "trained in, or set the wrapper's obs_rms to the statistics from training."
            )
        return self.reader.doubt(returns)

    def begin(self, seed: int) -> Any:
        return self.reader.begin(seed)

    def act(self, features: np.ndarray) -> np.ndarray:
        return self.reader.act(self._features(features))

    def scores(self, features: np.ndarray) -> np.ndarray:
        return self.reader.scores(self._features(features))

    def actor_probabilities(
        self, features: np.ndarray, edges: np.ndarray | None = None
    ) -> np.ndarray:
        return self.reader.actor_probabilities(self._features(features), edges)

    def critic_values(self, features: np.ndarray, actions: np.ndarray | None = None) -> np.ndarray:
        return self.reader.critic_values(self._features(features), actions)

    def _features(self, features: np.ndarray) -> np.ndarray:
        return self._for_reader(self._glance(features)).features

    def _for_reader(self, batch: ObservationBatch) -> ObservationBatch:
        unflatten = self.observation_space.unflatten
        slots = batch.slots or [0] * len(batch.features)
        raw = batch.observations or [as_given(unflatten(row)) for row in batch.features]
        seen = [self.preprocessing[slot](one) for slot, one in zip(slots, raw, strict=True)]
        features = features_of(self.reader.observation_space, seen)
        return batch._replace(observations=seen, features=features)


def folded_teacher(reader: Teacher, setting: Setting) -> FoldedTeacher:
    """`reader` was built for `as_teacher_sees(setting.env)`."""
    preprocessing = tuple(slot.preprocessing for slot in setting.env.slots if slot.preprocessing)
    names = " and then ".join(next(one.names for one in preprocessing if one.wrappers))
    setting.notes = [
        *reader.notes[:-1],
        f"The teacher applies {names} itself, so the student need not.",
    ]
    labels = reader.feature_names if preprocessing[0].keeps_features else None
    changed = {**setting.fields(), "feature_names": labels}
    return FoldedTeacher.around(reader, preprocessing=preprocessing, **changed)


def folded_source(found: Found, source: EnvSource) -> EnvSource | None:
    """`source` with raw observations and the teacher's `preprocessing`, or None if it has none.

    That comes from the wrappers of `source`, or else from those that the teacher was trained
    under. For a teacher that does not record them, `source` may, if it is its student's.
    """
    raw = _raw_source(source)
    if raw and raw.preprocessing and not raw.preprocessing.is_untrained:
        return raw
    saved = None
    with suppress(FuzzyGymError):
        saved = found.trained_in()
    if saved is None:
        return raw or _as_recorded(source)
    if (trained := _raw_training_source(saved)) and trained.preprocessing:
        single = raw or restacked(source, 1)
        if _gives_the_same(single, trained):
            return _with_preprocessing(single, trained.preprocessing)
    return raw


def unfolded(source: EnvSource) -> EnvSource:
    """`source` without what it records of another teacher's preprocessing."""
    recipe = source.recipe and replace(source.recipe, teacher_wrappers=())
    return replace(source, recipe=recipe, preprocessing=None)


def as_teacher_sees(raw: EnvSource) -> EnvSource:
    """The inverse of `folded_source`."""
    slots = [slot.wrapped(slot.preprocessing.around) for slot in raw.slots if slot.preprocessing]
    return replace(slots[0], other_slots=tuple(slots[1:]))


def as_student_sees(source: EnvSource, policy: Policy, report: Mapping[str, Any]) -> EnvSource:
    """`source` as a policy that already exists takes it, with or without its wrappers."""
    raw = _raw_source(source) if takes_raw_observations(source, policy, report) else None
    return raw or source


def takes_raw_observations(source: EnvSource, policy: Policy, report: Mapping[str, Any]) -> bool:
    """False for a policy that was itself made under the foldable wrappers of `source`."""
    if not (names := source.inspected(_foldable_names)):
        return True
    if "environment" in report:  # one that lists no wrappers is from before they were folded
        return names[0] not in report["environment"].get("input_wrappers", names)
    return to_gymnasium(policy.observation_space) != _observation_space(source)


def _raw_source(source: EnvSource) -> EnvSource | None:
    """With the wrappers of each slot folded, from the innermost that can be."""
    if not any(slot.inspected(_foldable_names) for slot in source.slots):
        return None
    slots = [_raw_slot(slot) for slot in restacked(source, 1).slots]
    raw = [slot for slot in slots if slot]
    if len(raw) < len(slots) or len({_observation_space(slot).shape for slot in raw}) > 1:
        return None
    return _recording(EnvSource.of_slots(raw))


def _raw_slot(source: EnvSource) -> EnvSource | None:
    count = len(source.inspected(_foldable_names))
    if not count:
        return replace(source, preprocessing=Preprocessing(_observation_space(source)))
    for start in range(count):
        try:
            preprocessing = source.inspected(partial(Preprocessing.of, start=start))
        except Exception:  # a wrapper holds something that cannot be copied
            continue
        raw = source.wrapped(
            partial(with_raw_observations, start=start, preprocessing=preprocessing)
        )
        if _decides_observations(raw):
            recipe = raw.inspected(_visible_recipe)
            if recipe and source.recipe:  # which may name the module that registers the id
                recipe = replace(source.recipe, wrappers=recipe.wrappers)
            return replace(raw, recipe=recipe, from_recipe=False, preprocessing=preprocessing)
    return None


def _decides_observations(raw: EnvSource) -> bool:
    """False if a wrapper further out adds noise, keeps a state or looks into the environment."""
    space = from_gymnasium(raw.inspected(attrgetter("action_space")))
    actor = at_random(space, np.outer([-0.1, 0.1], np.ones(space.size)))
    with Task(raw, actor) as task:  # as the teacher, so that errors are raised and not counted
        try:
            task.cut_at(_TRIAL_STEPS).play(actor, range(_TRIAL_EPISODES))
        except Exception as error:  # any other is the environment's answer to random actions
            return not isinstance(error, PreprocessingError)
    return True


def _raw_training_source(saved: Any) -> EnvSource | None:
    """`_raw_source` of a teacher's own recipe or VecEnv, which is made only if need be."""
    with suppress(FuzzyGymError):
        if isinstance(saved, EnvRecipe):
            has_wrappers = any(path.startswith(OUR_WRAPPERS) for path, _ in saved.wrappers)
        else:
            has_wrappers = bool(call_on(slot_envs(unwrap_vector(saved)[0])[0], _foldable_names))
        if has_wrappers:
            return _raw_source(choose_env(None, None, saved)[0])
    return None


def _as_recorded(source: EnvSource) -> EnvSource | None:
    if source.preprocessing:
        return source
    if not (source.recipe and source.recipe.teacher_wrappers):
        return None
    layers, space = source.recipe.teacher_wrappers, _observation_space(source)
    return _with_preprocessing(source, Preprocessing.from_layers(layers, space))


def _with_preprocessing(source: EnvSource, preprocessing: Preprocessing) -> EnvSource:
    slots = [replace(slot, preprocessing=preprocessing) for slot in source.slots]
    return _recording(EnvSource.of_slots(slots))


def _recording(raw: EnvSource) -> EnvSource:
    """So that a saved student can be certified against the same teacher again."""
    if raw.recipe is None or raw.preprocessing is None:
        return raw
    return replace(raw, recipe=replace(raw.recipe, teacher_wrappers=raw.preprocessing.layers()))


def _gives_the_same(source: EnvSource, trained: EnvSource) -> bool:
    """A wrapper that was not there in training may already do the preprocessing."""
    given, taken = (from_gymnasium(_observation_space(one)) for one in (source, trained))
    added = set(source.inspected(input_wrappers)) - set(trained.inspected(input_wrappers))
    return (given.kind, given.shape) == (taken.kind, taken.shape) and not added


def _observation_space(source: EnvSource) -> Any:
    return source.inspected(attrgetter("observation_space"))


def _foldable_names(env: Env) -> list[str]:
    return [type(wrapper).__name__ for wrapper in foldable_wrappers(env)]


def _visible_recipe(env: Env) -> EnvRecipe | None:
    return EnvRecipe.from_env(visible_env(env))
