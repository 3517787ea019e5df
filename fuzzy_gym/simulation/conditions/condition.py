"""A condition: settings that hold together."""

import zlib
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from fuzzy_gym.runtime.errors import FuzzyGymError
from fuzzy_gym.simulation.conditions.plant import PlantEdit, SettingError
from fuzzy_gym.simulation.conditions.settings import Argument, Attribute, Rng, Setting, Site
from fuzzy_gym.simulation.conditions.values import drawn, ranges_in
from fuzzy_gym.simulation.copying import Borrowed
from fuzzy_gym.simulation.recipe import Env


@dataclass(frozen=True)
class Condition:
    """Settings that hold together. A seed decides every draw, whoever plays the episode.

    `definition` is what the user wrote, from which `read_conditions` makes it again.
    """

    name: str
    settings: tuple[Setting, ...] = ()
    definition: Mapping[str, Any] = field(default_factory=dict, compare=False)
    edit: PlantEdit | None = field(default=None, compare=False)

    def bound(self, site: Site) -> "Condition":
        settings = []
        for setting in self.settings:
            try:
                settings.append(setting.bound(site))
            except FuzzyGymError as error:
                raise self.error(setting, problem=str(error)) from None
        values = {one.target: one.value for one in settings if isinstance(one, Attribute)}
        edit = PlantEdit.of(self.name, site.env, values) if values else None
        return replace(self, settings=tuple(settings), edit=edit)

    def only(self, *settings: Setting) -> "Condition":
        """With these settings in place of its own. It must be bound again."""
        return replace(self, settings=settings, edit=None)

    def without(self, setting: Setting) -> "Condition":
        return self.only(*(one for one in self.settings if one is not setting))

    def error(self, *settings: Setting, problem: str) -> SettingError:
        keys = (one.key if one.target is None else f"{one.key} {one.target}" for one in settings)
        return SettingError(f"condition {self.name!r}, {', '.join(keys)}: {problem}")

    def arguments(self, seed: int) -> dict[str, Any]:
        """What the environment's constructor gets for this episode."""
        return {one.target: drawn(one.value, _rng(seed, one)) for one in self._arguments}

    @cached_property
    def instances(self) -> str | None:
        """Episodes with the same such text can share an environment; with None, none can."""
        values = {one.target: one.value for one in self._arguments}
        return None if ranges_in(values) else repr(values)

    @property
    def longest(self) -> int:
        """The most steps that it asks for, or 0."""
        return max((one.time_limit for one in self.settings), default=0)

    def apply(self, env: Env, seed: int, undo: ExitStack) -> Env:
        env = Borrowed(env) if self.settings else env
        if assigned := [one for one in self.settings if isinstance(one, Attribute)]:
            assert self.edit is not None
            values = {one.target: drawn(one.value, _rng(seed, one)) for one in assigned}
            env = self.edit.apply(env, values, undo)
        for setting in self.settings:
            env = setting.apply(env, _rng(seed, setting), undo)
        return env

    def __str__(self) -> str:
        return ", ".join(map(str, self.settings))

    @cached_property
    def _arguments(self) -> list[Setting]:
        return [one for one in self.settings if isinstance(one, Argument)]


AS_TRAINED = Condition("as trained")


def _rng(seed: int, setting: Setting) -> Rng:
    return np.random.default_rng([seed, zlib.crc32(f"{setting.key} {setting.target}".encode())])
