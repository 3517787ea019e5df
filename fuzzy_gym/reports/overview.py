"""One picture of a policy: its partition, values, actions and returns."""

import math
import os
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from fuzzy_gym.compression.readable import description
from fuzzy_gym.compression.teachers.preprocessing import as_student_sees
from fuzzy_gym.envs.surface import SurfaceEnv
from fuzzy_gym.envs.terrain import Terrain
from fuzzy_gym.reports import drawing, maps
from fuzzy_gym.reports.maps import Plane
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.heads import Choice, Probabilities
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.simulation.actors import PolicyActor
from fuzzy_gym.simulation.environment.source import choose_env
from fuzzy_gym.simulation.episodes import Episodes
from fuzzy_gym.simulation.task import Task

MAX_ACTION_PANELS = 4
MAX_RIDGES = 9
_PATHS = 5
_ARROW_SPACING = 12


@dataclass
class _Rollouts:
    """The policy's episodes and where they were played. Empty if the environment cannot be made."""

    name: str = ""
    episodes: Episodes | None = None
    terrain: Terrain | None = None
    notes: list[str] = field(default_factory=list)


def plot(
    agent: Any,
    path: str | os.PathLike[str],
    env: Any = None,
    *,
    features: Sequence[int] | None = None,
    at: Sequence[float] | None = None,
    episodes: int = 20,
    seed: int = 0,
) -> list[str]:
    """Draw a policy's partition, values, actions and returns.

    Args:
        agent: One of our agents, or a runtime policy.
        path: A .png, .svg or .pdf file.
        env: Where to play it. By default, in its own environment.
        features: The positions of the one or two to show. By default, the most influential.
        at: A flat observation (d,). The other features are held there, and the distributions are
            shown there.
        episodes: How many to play; 0 for none.
        seed: That of the first episode.

    Returns:
        The notes under the picture's title.

    Raises:
        FuzzyGymError: The format is unknown, or `features`, `at` or `env` does not fit.

    Examples:
        >>> from fuzzy_gym import load_policy
        >>> notes = plot(load_policy("afcdrl/MountainCar-v0"), "car.png", episodes=0)
    """
    drawing.picture_format(path)
    require(episodes >= 0 and seed >= 0, "episodes and seed cannot be negative")
    policy = agent if isinstance(agent, Policy) else agent.to_policy()
    size = policy.observation_space.size
    state = None if at is None else np.asarray(at, dtype=np.float32)
    require(
        state is None or (state.shape == (size,) and np.isfinite(state).all()),
        f"the state to draw at must be {size} finite numbers, not {at}",
    )
    rollouts = _play(agent, policy, env, range(seed, seed + episodes))
    visited = rollouts.episodes.features if rollouts.episodes else None
    if policy.memory and state is not None:
        state = policy.memory.advance(state[None], policy.initial_state(1))[0][0]
    if rollouts.terrain and features is None:
        features = (0, 1)
    plane = Plane.of(policy.core, visited, features, state)
    if state is None:
        state = plane.reference if visited is None else visited[0]
    panels = list(_Overview(agent, policy.core, plane, rollouts, state).panels())
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    notes = [note for note in (plane.slice_note(), *rollouts.notes) if note]
    where = f" in {rollouts.name}" if rollouts.name else ""
    heading = [f"{type(agent).__name__}{where}: {description(policy)}, {policy.nbytes:,} bytes"]
    if rollouts.episodes:
        heading.append(
            f"Mean return {rollouts.episodes.returns.mean():.4g} over {episodes} episodes"
        )
    heading += textwrap.wrap(" ".join(notes), 60 * columns)
    rows, width = math.ceil(len(panels) / columns), 4.6 if columns > 1 else 7.5
    with drawing.panels(rows, columns, (width, 3.8), squeeze=False) as (figure, grid):
        for axes, draw in zip(grid.flat, panels, strict=False):
            draw(axes)
        for axes in grid.flat[len(panels) :]:
            axes.remove()
        figure.suptitle("\n".join(heading), parse_math=False)
        drawing.save(figure, path)
    return notes


def _play(agent: Any, policy: Policy, env: Any, seeds: range) -> _Rollouts:
    if not seeds:
        return _Rollouts()
    known = getattr(agent, "env", None) or getattr(agent, "recipe", None)
    try:
        source = choose_env(env, None, known)[0]
        source = as_student_sees(source, policy, getattr(agent, "report", {}))
        with Task(source) as task:
            task.require_fit(policy)
            episodes = task.play(policy, seeds, record=True).require_complete()
    except (FuzzyGymError, gym.error.Error) as error:
        if env is not None:
            raise
        cause = error if known else "the file does not name its environment (give --env)"
        return _Rollouts(notes=[f"No episodes were played: {cause}."])
    with source.make() as example:
        bare = example.unwrapped
        unchanged = example.observation_space is bare.observation_space
        terrain = bare.terrain if isinstance(bare, SurfaceEnv) and unchanged else None
    # What a policy remembers is drawn as further features.
    return _Rollouts(
        source.name, replace(episodes, features=PolicyActor(policy).inputs(episodes)), terrain
    )


@dataclass
class _Overview:
    """Chooses the panels that suit a policy, and draws each. Distributions are at `state`."""

    agent: Any
    policy: Policy
    plane: Plane
    rollouts: _Rollouts
    state: np.ndarray

    def panels(self) -> Iterator[Callable[[Axes], None]]:
        head, learned = self.policy.head, hasattr(self.agent, "raw_return_distribution")
        has_distribution = learned or isinstance(head, Probabilities)
        if len(self.plane.features) > 1 or not has_distribution:  # a bandit has nothing to map
            yield from self._maps(learned)
        if learned:
            yield self._return_distributions
        elif isinstance(head, Probabilities):
            yield partial(self._action_distribution, head=head)
        if self.rollouts.episodes and np.ptp(self.rollouts.episodes.returns) > 0:
            yield partial(self._returns, returns=self.rollouts.episodes.returns)

    def _maps(self, learned: bool) -> Iterator[Callable[[Axes], None]]:
        head = self.policy.head
        if self.policy.partition.n_cells > 1:
            yield self._partition
        if isinstance(head, Choice) and head.n_actions > 1:
            yield partial(self._values, head=head, learned=learned)
        actions = self.plane.field(self.policy.act)
        for dimension in range(min(head.space.size, MAX_ACTION_PANELS)):
            yield partial(self._actions, actions=actions, dimension=dimension)
        if self.rollouts.episodes and self.plane.is_slice:
            yield partial(self._taken_actions, states=self.rollouts.episodes.features)

    @property
    def _terrain(self) -> Terrain | None:
        return self.rollouts.terrain if self.plane.plotted == (0, 1) else None

    def _partition(self, axes: Axes) -> None:
        maps.draw_partition(axes, self.plane, self.policy)
        if self._terrain:
            drawing.draw_terrain(axes, self._terrain)

    def _values(self, axes: Axes, head: Choice, learned: bool) -> None:
        """A learner's value, or else how clear the choice is: only a learner outputs returns."""

        def strength(features: np.ndarray) -> np.ndarray:
            outputs = self.policy.outputs(features)
            if isinstance(head, Probabilities):
                return head.probabilities(outputs).max(axis=1)
            second, best = np.sort(head.scores(outputs), axis=1)[:, -2:].T
            return best if learned else best - second

        labels = ("Value", "best expected return")
        if isinstance(head, Probabilities):
            labels = ("Confidence", "probability of the likeliest action")
        elif not learned:
            labels = ("Margin", "best score less the second best")
        maps.draw_values(axes, self.plane, self.plane.field(strength), *labels)
        if self._terrain:
            drawing.draw_terrain(axes, self._terrain, "white")

    def _actions(self, axes: Axes, actions: np.ndarray, dimension: int) -> None:
        space = self.policy.action_space
        if self._terrain and space.kind == "discrete":
            arrows = slice(_ARROW_SPACING // 2, None, _ARROW_SPACING)
            x, y = self.plane.points
            drawing.draw_pushes(axes, x[arrows], y[arrows], actions[arrows, arrows])
            self.plane.label_axes(axes, "Policy")
            drawing.draw_terrain(axes, self._terrain, drawing.GREY)
            color = drawing.BLUE
        else:
            title = (
                "Policy" if space.size == 1 else f"Policy, action {dimension + 1} of {space.size}"
            )
            colors = maps.ActionColors(space, dimension, actions)
            maps.draw_actions(axes, self.plane, actions, colors, title)
            color = drawing.INK
        episodes = self.rollouts.episodes
        if episodes and (self._terrain or not (self.plane.is_line or self.plane.is_slice)):
            for episode in range(min(_PATHS, len(episodes.seeds))):
                path = episodes.features[episodes.episode_indices == episode][:, self.plane.plotted]
                axes.plot(*path.T, color=color, linewidth=1, scalex=False, scaley=False)

    def _taken_actions(self, axes: Axes, states: np.ndarray) -> None:
        actions = self.policy.act(states)
        colors = maps.ActionColors(self.policy.action_space, 0, actions)
        maps.draw_taken_actions(
            axes, self.plane, states, actions, colors, "Policy in visited states"
        )

    def _return_distributions(self, axes: Axes) -> None:
        observation = self.policy.observation_space.unflatten(self.state)
        atoms, probabilities = self.agent.raw_return_distribution(observation)
        best = np.sort(np.argsort(-probabilities @ atoms, kind="stable")[:MAX_RIDGES])
        labels = [_format_vector(action) for action in self.agent.head.actions[best]]
        drawing.draw_distributions(axes, atoms, probabilities[best], labels)
        label = "action" if len(best) == len(probabilities) else f"the {len(best)} best actions"
        axes.set(title="Return distributions", ylabel=label)
        axes.set_xlabel(f"discounted return from {_format_vector(self.state)}")

    def _action_distribution(self, axes: Axes, head: Probabilities) -> None:
        probabilities = head.probabilities(self.policy.outputs(self.state))
        if head.edges is not None and head.space.size == 1:
            edges, label = head.edges.values[0], "action"
        elif head.space.size == 1:
            edges, label = drawing.cell_edges(head.actions.ravel().astype(float)), "action"
        else:
            edges, label = np.arange(head.n_actions + 1) - 0.5, "joint action"
        axes.stairs(probabilities, edges, fill=True)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=head.edges is None))
        axes.set(title="Action distribution", ylabel="probability")
        axes.set_xlabel(f"{label} at {_format_vector(self.state)}")

    def _returns(self, axes: Axes, returns: np.ndarray) -> None:
        axes.plot(np.sort(returns), "o", markersize=4)
        axes.axhline(returns.mean(), color=drawing.GREY, linewidth=1, zorder=1)
        axes.set(xlabel="episodes, worst to best", ylabel="return", xticks=[])
        axes.set_title("Measured returns")


def _format_vector(values: np.ndarray) -> str:
    flat = np.ravel(values)
    listed = ", ".join(f"{value:.3g}" if value % 1 else str(int(value)) for value in flat[:4])
    return listed if len(flat) == 1 else f"({listed}{', ...' * (len(flat) > 4)})"
