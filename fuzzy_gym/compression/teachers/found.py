"""The two halves of loading: what a source holds, and the environment that it is to act in."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import load_env_creator

from fuzzy_gym.compression.teachers.base import Teacher
from fuzzy_gym.compression.teachers.records import Provenance
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.spaces import Space
from fuzzy_gym.simulation.describing import input_wrappers
from fuzzy_gym.simulation.recipe import frames_in
from fuzzy_gym.simulation.source import EnvSource
from fuzzy_gym.simulation.spaces import from_gymnasium, require_same_layout


class WrongWidthError(FuzzyGymError):
    """The teacher reads `width` features, and the environment gives another number."""

    width = 0


@dataclass(frozen=True)
class Found:
    """A source, read as far as it can be without its environment.

    `trained_in` gives what `choose_env` takes as `saved`, when that is needed. `options`
    are the keywords of `load_teacher` that apply to it.
    """

    family: str
    provenance: Provenance
    build: Callable[["Setting"], Teacher]
    trained_in: Callable[[], Any] = lambda: None
    options: tuple[str, ...] = ()


@dataclass
class Setting:
    """What a teacher is built for. Building adds to `notes` what it applied or assumed."""

    found: Found
    env: EnvSource
    observations: Space
    actions: Space
    wrappers: list[str]  # `input_wrappers`, less the stacking of `frames`
    frames: int
    has_masks: bool
    asked: Any = None  # the caller's `env`
    vec_normalize: Any = None
    teacher_output: str | int | None = None
    action_scaling: str | None = None
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, found: Found, env: EnvSource, **given: Any) -> "Setting":
        with env.make() as example:
            observations = from_gymnasium(example.observation_space)
            actions = from_gymnasium(example.action_space)
            has_masks = example.has_wrapper_attr("action_masks")
            frames, wrappers = frames_in(example), [*input_wrappers(example)]
            if frames > 1:
                wrappers.pop()
        return cls(found, env, observations, actions, wrappers, frames, has_masks, **given)

    def moved(self, env: EnvSource) -> "Setting":
        """The same request, in another environment."""
        options = {name: getattr(self, name) for name in ("asked", *self.found.options)}
        return self.of(self.found, env, notes=[*self.notes], **options)

    def fields(self) -> dict[str, Any]:
        """The arguments that every kind of `Teacher` takes."""
        return {
            "env": self.env,
            "observation_space": self.observations,
            "action_space": self.actions,
            "family": self.found.family,
            "provenance": self.found.provenance,
            "frames": self.frames,
            "notes": (*self.notes, self._input_note()),
        }

    def require_spaces(self, observations: Space, actions: Space) -> None:
        """Refuse a teacher that was made for other spaces than the environment's."""
        if observations.size != self.observations.size:
            self.refuse_width(observations.size)
        require_same_layout("observations", observations, self.observations)
        require_same_layout("actions", actions, self.actions)
        ours = self.actions
        require(
            np.allclose([actions.low, actions.high], [ours.low, ours.high]),
            f"the teacher's actions run from {actions.low} to {actions.high} and the "
            f"environment's from {ours.low} to {ours.high}; check the environment's wrappers",
        )

    def refuse_width(self, width: int) -> None:
        given = self.observations.size
        fix = "Check the environment, its arguments and its wrappers"
        if setting := self._setting_that_gives(width):
            fix = f"It gives {width} with --env-kwargs {setting}"
        elif width > given and width % given == 0:
            fix = (
                f"If it was trained on {width // given} stacked frames, stack them in `env` too; "
                f"or pass --teacher-frames {width // given} for a student that takes one"
            )
        error = WrongWidthError(
            f"the teacher's observations are {width} wide, and {self.env.name} gives {given} "
            f"features. {fix}"
        )
        error.width = width
        raise error

    def _setting_that_gives(self, width: int) -> str | None:
        """Only Gymnasium's environments are tried: in another, a flag might start a machine."""
        recipe = self.env.recipe
        creator = recipe and gym.registry.get(recipe.id) and recipe.spec().entry_point
        if not (recipe and isinstance(creator, str) and creator.startswith("gymnasium.envs.")):
            return None
        parameters = inspect.signature(load_env_creator(creator)).parameters.values()
        for name, usual in ((own.name, own.default) for own in parameters):
            if isinstance(usual, bool):
                other = not recipe.kwargs.get(name, usual)
                with recipe.make(None, **{name: other}) as env:
                    if gym.spaces.flatdim(env.observation_space) == width:
                        return f"{name}:{other}"
        return None

    def _input_note(self) -> str:
        what, count = f"the raw observation of {self.env.name}", self.observations.size
        if self.wrappers:
            what = f"the observation of {self.env.name} under {' and then '.join(self.wrappers)}"
        if self.frames > 1:
            what += f", the last {self.frames} frames, oldest first and zero before the start"
        return f"The student's input is {what} ({count} feature{'s' * (count != 1)})."
