"""Copies of a live environment that keep what was changed after it was made."""

import copy
from typing import Any

import gymnasium as gym

from fuzzy_gym.simulation.recipe import LEARNING_WRAPPERS, WATCHERS, Env


class Template:
    """An environment at one moment. Raises whatever copying it raises.

    Copying or pickling an `EzPickle` environment rebuilds it from its arguments, so it is taken
    apart here: its attributes are copied, and only those that cannot be are rebuilt.
    """

    def __init__(self, env: Env) -> None:
        base = env.unwrapped
        self._kind, self._stand_in = type(base), _StandIn()
        self._attributes: dict[str, Any] = {}
        self._arguments: Any = None
        memo: dict[int, Any] = {}
        if isinstance(base, gym.utils.EzPickle):
            memo[id(base)] = self._stand_in
            for name, value in vars(base).items():
                whole = set(memo)
                try:
                    self._attributes[name] = copy.deepcopy(value, memo)
                except Exception:  # a Box2D world, or a window
                    for half_copied in set(memo) - whole - {id(memo)}:
                        del memo[half_copied]
            if len(self._attributes) < len(vars(base)):
                self._arguments = base.__getstate__()
        self._env = copy.deepcopy(env, memo)

    def __call__(self) -> Env:
        if self._attributes:
            base: Any = self._kind.__new__(self._kind)
            if self._arguments:
                base.__setstate__(self._arguments)
            memo = {id(self._stand_in): base}
            env, attributes = copy.deepcopy((self._env, self._attributes), memo)
            vars(base).update(attributes)
        else:
            env = copy.deepcopy(self._env)
        env.unwrapped.render_mode = None
        return env


class _StandIn:
    """Takes the place of the bare environment in whatever refers to it."""


def unwatched(env: Any) -> Any:
    """The same bare environment, under wrappers that neither record nor learn.

    The original keeps its own wrappers, which see nothing of what is played through these.
    """
    if not isinstance(env, gym.Wrapper):
        return env
    if type(env).__name__ in WATCHERS:
        return unwatched(env.env)
    layer: Any = copy.copy(env)
    layer.env = unwatched(env.env)
    # Some wrappers declare their space by overwriting that of the watcher inside them.
    layer.observation_space, layer.action_space = env.observation_space, env.action_space
    if any(kind.__name__ in LEARNING_WRAPPERS for kind in type(env).__mro__):
        layer.update_running_mean = False
    return layer


class Borrowed(gym.Wrapper[Any, Any, Any, Any]):
    """An environment that someone else closes, such as a copy that may share a user's simulator."""

    def close(self) -> None:
        pass

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Many environments take no `options`, which Gymnasium's wrappers always pass on."""
        return self.env.reset(seed=seed, **({} if options is None else {"options": options}))
