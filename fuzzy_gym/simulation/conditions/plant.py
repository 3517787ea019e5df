"""Writing a condition's attributes into an environment, with all that follows from them."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym

from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.simulation.conditions import attributes
from fuzzy_gym.simulation.conditions.attributes import Steps
from fuzzy_gym.simulation.conditions.derived import Formula, derived_from
from fuzzy_gym.simulation.conditions.mujoco_models import (
    ModelEdit,
    entries_at,
    model_on,
    require_no_way_round,
)
from fuzzy_gym.simulation.conditions.values import ends_of, same_value
from fuzzy_gym.simulation.recipe import Env


class SettingError(FuzzyGymError):
    """Its message already names the condition and the key."""


class OverwrittenError(SettingError):
    """An attribute did not keep the value that a condition gave it."""


@dataclass(frozen=True, eq=False)
class PlantEdit:
    """All the attributes that one condition sets, by their paths as the user wrote them.

    Attributes:
        recomputed: The derived values that change with them.
    """

    condition: str
    paths: dict[str, Steps]
    models: list[ModelEdit]
    formulas: list[Formula]
    recomputed: tuple[str, ...] = ()

    @classmethod
    def of(cls, condition: str, env: Env, values: Mapping[str, Any]) -> "PlantEdit":
        """Refuses what would give no plant, or not the one named. `values` may hold ranges."""
        base, paths = env.unwrapped, {text: attributes.steps_of(text) for text in values}
        entries: dict[Steps, dict[str, Any]] = {}
        assigned = list(paths.values())
        for text, steps in paths.items():
            with _naming(condition, text):
                if (start := model_on(base, steps)) is None:
                    require_no_way_round(env, steps)
                    continue
                found = entries_at(base, steps, attributes.read(base, start))
            masks = entries.setdefault(start, {})
            masks |= {name: mask | masks.get(name, False) for name, mask in found.items()}
            assigned += [(*start, *name.split(".")) for name in found]
        models = [ModelEdit.of(at, attributes.read(base, at), entries[at]) for at in entries]
        with _naming(condition, ", ".join(paths)):
            derived = derived_from(base, assigned)
            stale = ", ".join(attributes.text_of(base, steps) for steps in derived.stale)
            require(
                not stale,
                f"the environment computes {stale} from it when it is built, which would be left "
                "stale. Use env_kwargs, or set each of those too",
            )
        targets = [formula.target for formula in derived.formulas]
        usual = [(steps, copy.copy(attributes.read(base, steps))) for steps in targets]
        edit = cls(condition, paths, models, derived.formulas)
        recomputed: dict[str, None] = {}
        for end in ends_of(dict(values)):
            with ExitStack() as undo:
                edit.apply(env, end, undo)
                recomputed |= {
                    attributes.text_of(base, steps): None
                    for steps, value in usual
                    if not same_value(attributes.read(base, steps), value)
                }
        return replace(edit, recomputed=tuple(recomputed))

    def apply(self, env: Env, values: Mapping[str, Any], undo: ExitStack) -> Env:
        """The environment for one episode, before its reset."""
        base = env.unwrapped
        compiled = [model.begin(base, undo) for model in self.models]
        for text, steps in self.paths.items():
            with _naming(self.condition, text):
                self._write(base, steps, values[text], undo)
                require(
                    same_value(values[text], attributes.read(base, steps)),
                    "the attribute does not take that value, but changes it",
                )
        with _naming(self.condition, ", ".join(self.paths)):
            for model, before in zip(self.models, compiled, strict=True):
                model.recompile(base, before)
            for formula in self.formulas:
                self._write(base, formula.target, formula.evaluate(base), undo)
        return _Held(env, self)

    @staticmethod
    def _write(base: Any, steps: Steps, value: Any, undo: ExitStack) -> None:
        if not model_on(base, steps):  # a model is put back as a whole
            attributes.restore_later(base, steps, undo)
        attributes.write(base, steps, copy.copy(value))


class _Held(gym.Wrapper[Any, Any, Any, Any]):
    """Checks that the attributes keep their values: after reset, one step and the last step."""

    def __init__(self, env: Env, edit: PlantEdit) -> None:
        super().__init__(env)
        self._edit, self._has_stepped = edit, False
        self._values = {
            text: copy.copy(attributes.read(env.unwrapped, steps))
            for text, steps in edit.paths.items()
        }

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        result = self.env.reset(seed=seed, options=options)
        self._check("reset")
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if result[2] or result[3] or not self._has_stepped:
            self._has_stepped = True
            self._check("step")
        return result

    def _check(self, method: str) -> None:
        for text, steps in self._edit.paths.items():
            if not same_value(self._values[text], attributes.read(self.unwrapped, steps)):
                raise OverwrittenError(
                    f"condition {self._edit.condition!r}, set {text}: it has no effect that lasts, "
                    f"since the environment's {method} overwrites it. Set what {method} takes the "
                    "value from, or use env_kwargs"
                )


@contextmanager
def _naming(condition: str, target: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a setter or a formula is the environment's code
        cause = error if isinstance(error, FuzzyGymError) else f"it raises {error!r:.200}"
        raise SettingError(f"condition {condition!r}, set {target}: {cause}") from error
