"""A function, or any object with Stable-Baselines3's `predict`, as a teacher."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import gymnasium as gym
import numpy as np

from fuzzy_gym.compression.teachers.base import (
    EpisodeState,
    LoadOptions,
    Provenance,
    TargetEnv,
    Teacher,
    TeacherSource,
)
from fuzzy_gym.runtime.errors import FuzzyGymError
from fuzzy_gym.simulation.actors import ObservationBatch

PREDICT_KEYWORDS = frozenset({"state", "episode_start", "deterministic"})


class FunctionSource(TeacherSource):
    family = "function"

    def __init__(self, controller: Any) -> None:
        self.controller = controller
        self.provenance = Provenance(getattr(controller, "__name__", type(controller).__name__))

    def build(self, env: TargetEnv, options: LoadOptions) -> Teacher:
        return FunctionTeacher.of(self.controller, **self.teacher_fields(env))


@dataclass
class _LastCall(EpisodeState):
    """How many steps of an episode the function has been asked about, and its last answer."""

    answer: Any = None


@dataclass(frozen=True, kw_only=True, eq=False)
class FunctionTeacher(Teacher):
    """Calls `function` on one observation at a time, as a plain loop would.

    The function may keep any state. So episodes do not overlap, and it is called once a step even
    when the teacher both plays and labels. `keywords` are those of `predict` that it is passed.
    """

    function: Callable[..., Any]
    keywords: frozenset[str] = frozenset()
    is_recurrent: bool = False
    _last_call: _LastCall = field(default_factory=_LastCall)

    @classmethod
    def of(cls, controller: Any, **fields: Any) -> Self:
        function, keywords = function_and_keywords(controller)
        uses_masks = "action_masks" in keywords
        return cls(function=function, keywords=keywords, uses_masks=uses_masks, **fields)

    @property
    def batched(self) -> bool:
        return False

    @property
    def has_memory(self) -> bool:
        return self.is_recurrent or _reset_method(self.function) is not None

    def begin(self, seed: int) -> EpisodeState:
        if reset := _reset_method(self.function):
            try:
                reset()
            except TypeError as error:
                raise FuzzyGymError(
                    f"the teacher's reset() must work with no arguments: {error}"
                ) from error
        self._last_call.steps, self._last_call.state = 0, None
        return EpisodeState()

    def step(self, batch: ObservationBatch) -> np.ndarray:
        """Box actions are neither clipped nor rounded, which is left to the environment."""
        space = self.action_space
        if space.kind != "box":
            return super().step(batch)
        return self._actions(batch).reshape(-1, *space.shape)

    def _forward(self, batch: ObservationBatch) -> np.ndarray:
        actions = self._actions(batch)
        return actions if self.action_space.kind == "box" else self.one_hot(actions)

    def _stateless_batch(self, features: np.ndarray) -> ObservationBatch:
        batch = super()._stateless_batch(features)
        observations = [as_given(self.observation_space.unflatten(row)) for row in batch.features]
        return batch._replace(observations=observations)

    def _actions(self, batch: ObservationBatch) -> np.ndarray:
        actions = []
        for row, episode in enumerate(batch.memories):
            call = _LastCall() if episode is None else self._last_call
            if episode is None or episode.steps == call.steps:  # this step has no answer yet
                self._call(call, batch, row)
            if episode is not None:
                episode.steps += 1
            actions.append(self._as_action(call.answer, batch.features[row]))
        return np.array(actions)

    def _call(self, call: _LastCall, batch: ObservationBatch, row: int) -> None:
        offered = {
            "state": call.state,
            "episode_start": np.array([call.steps == 0]),
            "deterministic": True,
            "action_masks": None if batch.masks is None else batch.masks[row],
        }
        keywords = {name: offered[name] for name in self.keywords}
        answer = self.function(batch.observations[row], **keywords)
        if self._is_action_and_state(answer):
            answer, call.state = answer
        call.answer, call.steps = answer, call.steps + 1

    def _is_action_and_state(self, answer: Any) -> bool:
        """Whether it is the pair that `predict` returns, and not an action of two numbers."""
        if not (isinstance(answer, tuple) and len(answer) == 2):
            return False
        if answer[1] is None or "state" in self.keywords:
            return True
        return self.action_space.size != 2 or np.size(answer[0]) == 2

    def _as_action(self, answer: Any, features: np.ndarray) -> np.ndarray:
        space = self.action_space
        try:
            action = np.array(answer.detach() if hasattr(answer, "detach") else answer)
            action = action.astype(action.dtype if action.dtype.kind == "f" else float, copy=False)
            action = action.reshape(space.size)
        except (TypeError, ValueError) as error:
            raise FuzzyGymError(
                f"a teacher must return one action of shape {space.shape}, not {answer!r:.80}"
            ) from error
        if space.kind == "box":
            valid = np.isfinite(action)
        else:
            valid = action == np.rint(action.clip(space.low, space.high))
        if not all(valid.tolist()):  # for a few numbers, a list is quicker than NumPy
            raise FuzzyGymError(
                f"the teacher answered {answer!r:.80} to the observation {features}, "
                "which is not in the action space"
            )
        return action


def function_and_keywords(controller: Any) -> tuple[Callable[..., Any], frozenset[str]]:
    """What to call, and which keywords of Stable-Baselines3's `predict` it takes."""
    function = getattr(controller, "predict", controller)
    if function is controller and getattr(controller, "__name__", None) != "predict":
        return controller, frozenset()
    parameters = inspect.signature(function).parameters
    keywords = (PREDICT_KEYWORDS | {"action_masks"}).intersection(parameters)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return function, keywords | PREDICT_KEYWORDS if takes_any else keywords


def as_given(value: Any) -> Any:
    """An observation as an environment gives it: discrete values are scalars, so they hash."""
    if isinstance(value, dict):
        return {key: as_given(member) for key, member in value.items()}
    if isinstance(value, tuple):
        return tuple(as_given(member) for member in value)
    return value[()]


def _reset_method(function: Any) -> Callable[[], Any] | None:
    """The `reset()` of a callable, or of a method's owner unless that is an environment."""
    while isinstance(function, partial) and not hasattr(function, "reset"):
        function = function.func
    owner = function if hasattr(function, "reset") else getattr(function, "__self__", None)
    reset = None if isinstance(owner, gym.Env) else getattr(owner, "reset", None)
    return reset if callable(reset) else None
