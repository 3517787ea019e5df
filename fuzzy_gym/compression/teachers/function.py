"""A function, or any object with Stable-Baselines3's `predict`, as a teacher."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from fuzzy_gym.compression.teachers.base import Teacher
from fuzzy_gym.compression.teachers.found import Found, Setting
from fuzzy_gym.compression.teachers.records import Provenance
from fuzzy_gym.runtime.errors import FuzzyGymError
from fuzzy_gym.simulation.actors import ObservationBatch


@dataclass
class _Episode:
    """How far an episode has come, and what the function last answered in it."""

    steps: int = 0
    answer: Any = None
    state: Any = None


@dataclass(frozen=True, kw_only=True, eq=False)
class FunctionTeacher(Teacher):
    """Asks `function` about one observation at a time, as a plain loop would.

    It may keep any state, so episodes do not overlap, and it is asked once a step even when the
    teacher both plays and advises. Those of `keywords` that `predict` takes are passed to it.
    """

    function: Callable[..., Any]
    keywords: frozenset[str] = frozenset()
    remembers: bool = False
    _latest: _Episode = field(default_factory=_Episode)

    @property
    def n_parameters(self) -> None:
        return None

    @property
    def batched(self) -> bool:
        return False

    @property
    def has_memory(self) -> bool:
        return self.remembers or reset_of(self.function) is not None

    def begin(self, seed: int) -> _Episode:
        if reset := reset_of(self.function):
            try:
                reset()
            except TypeError as error:
                raise FuzzyGymError(
                    f"the teacher's reset() must work with no arguments: {error}"
                ) from error
        self._latest.steps, self._latest.state = 0, None
        return _Episode()

    def step(self, batch: ObservationBatch) -> np.ndarray:
        """Box actions are neither clipped nor rounded: that is the environment's business."""
        space = self.action_space
        if space.kind != "box":
            return super().step(batch)
        return self._actions(batch).reshape(-1, *space.shape)

    def _rows(self, batch: ObservationBatch) -> np.ndarray:
        actions = self._actions(batch)
        return actions if self.action_space.kind == "box" else self._one_hot(actions)

    def _glance(self, features: np.ndarray) -> ObservationBatch:
        batch = super()._glance(features)
        observations = [as_given(self.observation_space.unflatten(x)) for x in batch.features]
        return batch._replace(observations=observations)

    def _actions(self, batch: ObservationBatch) -> np.ndarray:
        actions = []
        for row, own in enumerate(batch.memories):
            episode = _Episode() if own is None else self._latest
            if own is None or own.steps == episode.steps:
                self._ask(episode, batch, row)
            if own is not None:
                own.steps += 1
            actions.append(self._as_action(episode.answer, batch.features[row]))
        return np.array(actions)

    def _ask(self, episode: _Episode, batch: ObservationBatch, row: int) -> None:
        offered = {
            "state": episode.state,
            "episode_start": np.array([episode.steps == 0]),
            "deterministic": True,
            "action_masks": None if batch.masks is None else batch.masks[row],
        }
        keywords = {name: offered[name] for name in self.keywords}
        answer = self.function(batch.observations[row], **keywords)
        if self._has_state(answer):
            answer, episode.state = answer
        episode.answer, episode.steps = answer, episode.steps + 1

    def _has_state(self, answer: Any) -> bool:
        """Whether it is `predict`'s pair. A tuple of two numbers is an action."""
        if not (isinstance(answer, tuple) and len(answer) == 2):
            return False
        return (
            answer[1] is None
            or "state" in self.keywords
            or self.action_space.size != 2
            or (np.size(answer[0]) == 2)
        )

    def _as_action(self, answer: Any, features: np.ndarray) -> np.ndarray:
        space = self.action_space
        try:
            action = np.array(answer.detach() if hasattr(answer, "detach") else answer)
            action = action.astype(action.dtype if action.dtype.kind == "f" else float)
            action = action.reshape(space.size)
        except (TypeError, ValueError) as error:
            raise FuzzyGymError(
                f"a teacher must return one action of shape {space.shape}, not {answer!r:.80}"
            ) from error
        if space.kind == "box":
            valid = np.isfinite(action)
        else:
            valid = action == np.rint(action.clip(space.low, space.high))
        if not valid.all():
            raise FuzzyGymError(
                f"the teacher answered {answer!r:.80} to the observation {features}, "
                "which is not in the action space"
            )
        return action


def find(source: Any) -> Found:
    name = getattr(source, "__name__", type(source).__name__)
    return Found("function", Provenance(name), partial(build, source))


def build(source: Any, setting: Setting, **fields: Any) -> FunctionTeacher:
    function, keywords = function_in(source)
    masks = "action_masks" in keywords
    return FunctionTeacher(
        function=function, keywords=keywords, uses_masks=masks, **setting.fields(), **fields
    )


def function_in(source: Any) -> tuple[Callable[..., Any], frozenset[str]]:
    """What to call, and which of `predict`'s keywords it takes."""
    function = getattr(source, "predict", source)
    if function is source and getattr(source, "__name__", None) != "predict":
        return source, frozenset()
    taken = inspect.signature(function).parameters
    offered = {"state", "episode_start", "deterministic"}
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values()):
        offered &= set(taken)
    return function, frozenset(offered | ({"action_masks"} & set(taken)))


def reset_of(function: Any) -> Callable[[], Any] | None:
    """The `reset()` of a callable or, unless it is an environment, of the method's owner."""
    while isinstance(function, partial) and not hasattr(function, "reset"):
        function = function.func
    owner = function if hasattr(function, "reset") else getattr(function, "__self__", None)
    reset = None if isinstance(owner, gym.Env) else getattr(owner, "reset", None)
    return reset if callable(reset) else None


def as_given(value: Any) -> Any:
    """Discrete values as scalars, which can key a dict, as an environment would give them."""
    if isinstance(value, dict):
        return {key: as_given(member) for key, member in value.items()}
    if isinstance(value, tuple):
        return tuple(as_given(member) for member in value)
    return value[()]
