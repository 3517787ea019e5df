"""The one store of states that the teacher has labelled, which every family learns from."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from fuzzy_gym.certification.baseline import MOST_SHOWN_STATES
from fuzzy_gym.compression.students.losses import Loss, loss_for
from fuzzy_gym.compression.students.model import Frame
from fuzzy_gym.compression.workshop import Workshop
from fuzzy_gym.fuzzy.fitting import feature_scale
from fuzzy_gym.runtime.heads import student_head
from fuzzy_gym.runtime.memory import Memory
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.simulation.conditions.edges import at_the_edges
from fuzzy_gym.simulation.episodes import Episodes
from fuzzy_gym.simulation.executor import Job
from fuzzy_gym.simulation.scenario import Scenario
from fuzzy_gym.simulation.seeds import Seeds
from fuzzy_gym.simulation.task import Task

_SETBACKS = 0.1  # their share of the training
_KEPT_LESSONS, _KEPT_SETBACKS = 24, 8
_FADING = 0.9  # of a lesson's weight, with each newer one
# In deviations from the teacher's mean. A runaway plant must not decide the fit.
_NEAR, _FARTHEST = 4.0, 40.0
_MEASURED_STATES = 4000


@dataclass(frozen=True, eq=False)
class Examples:
    """The store as a student is trained on it, with a row for each state.

    Attributes:
        points: Standardised features, and then a 1.
        even: Each row's chance of being drawn if all steps of an episode count alike.
        early: The same if they count as 1 / time.
    """

    frame: Frame
    loss: Loss
    points: np.ndarray
    targets: np.ndarray
    even: np.ndarray
    early: np.ndarray

    def draw(self, count: int, early_share: float, rng: np.random.Generator) -> np.ndarray:
        chances = self.even + early_share * (self.early - self.even)
        return rng.permutation(np.arange(len(chances)).repeat(rng.multinomial(count, chances)))

    @cached_property
    def extent(self) -> np.ndarray:
        """Some of the states in their own units, with each feature's least and greatest."""
        points = self.points[:, :-1]
        rows = np.arange(0, len(points), 1 + len(points) // _MEASURED_STATES)
        return self.frame.features(points[np.hstack([rows, points.argmin(0), points.argmax(0)])])


class DaggerDataset:
    """Whole episodes with the teacher's labels at each step, so a teacher may have memory."""

    def __init__(self, workshop: Workshop) -> None:
        self._workshop, shown = workshop, workshop.demonstrations
        kept = np.flatnonzero(shown.starts < MOST_SHOWN_STATES)
        self.shown = shown.select(kept)
        self.lessons: deque[Episodes] = deque(maxlen=_KEPT_LESSONS)
        self.setbacks: deque[Episodes] = deque(maxlen=_KEPT_SETBACKS)
        self.seeds = Seeds("imitation", workshop.request.seed)
        space = workshop.task.action_space
        self._actions = self.shown.actions.reshape(-1, space.size).clip(space.low, space.high)
        self.head = student_head(space, self._actions)
        self._disturbed = workshop.disturbed
        self.edges: Task | None = None
        self._views: dict[Memory | None, _View] = {}
        self._errors: WeakKeyDictionary[Policy, float] = WeakKeyDictionary()

    def visit(self, students: Sequence[Policy], episodes: int, disturbed: int = 0) -> np.ndarray:
        """Let each play the same new seeds with the teacher advising, and give their merits.

        The first also plays `disturbed` episodes under noise or delay, and as many at the edges as
        ordinary ones once those are included. These are only learned from.
        """
        task, expert = self._workshop.task, self._workshop.teacher.expert
        seeds = self.seeds.take(episodes)
        played = task.executor.spread(
            [Job(one, task.scenarios(seeds), expert=expert) for one in students]
        )
        merits = np.array([self._workshop.merit(own) for own in played])
        if disturbed and self._disturbed:
            try:
                seeds = self.seeds.take(disturbed)
                played.append(self._disturbed.play(students[0], seeds, expert=expert))
            except Exception:  # nobody asked for them, and not every teacher or task can take them
                self._disturbed = None
        if self.edges:
            try:
                played.append(
                    self.edges.play(students[0], self.seeds.take(episodes), expert=expert)
                )
            except Exception:  # likewise
                self.edges = None
        self.lessons.append(Episodes.join(played))
        return merits

    def include_edges(self) -> None:
        """From now on, also visit episodes whose draws are at the ends of their ranges."""
        task = self._workshop.task
        self.edges = task.under(*map(at_the_edges, task.conditions))

    def revisit(self, student: Policy, scenarios: Sequence[Scenario]) -> None:
        """Label episodes that went rarely but badly wrong, which new seeds would seldom repeat."""
        if scenarios:
            job = Job(student, scenarios, expert=self._workshop.teacher.expert)
            self.setbacks.extend(self._workshop.task.executor.spread([job]))

    def examples(self, memory: Memory | None = None, teachers_share: float = 0.25) -> Examples:
        """With a memory, the features are followed by what it would have remembered."""
        visited = 1 - teachers_share - _SETBACKS
        fading = _FADING ** np.arange(len(self.lessons))[::-1]
        fading *= [np.sqrt(own.lengths).sum() for own in self.lessons]
        shares = {self.shown: teachers_share}
        shares |= dict(zip(self.lessons, visited * fading / fading.sum(), strict=True))
        shares |= {own: _SETBACKS / len(self.setbacks) for own in self.setbacks}
        return self._view(memory).examples(shares)

    def error(self, policy: Policy) -> float:
        """How far it is from the teacher on the teacher's states, by one measure for all families.

        That is the mean distance in deviations of the actions, or the share of choices that differ.
        """
        if policy not in self._errors:
            self._errors[policy] = self._error(policy)
        return self._errors[policy]

    def _error(self, policy: Policy) -> float:
        rows = slice(None, None, 1 + len(self._actions) // _MEASURED_STATES)
        features, masks = self._view(policy.memory).shown[rows], self.shown.masks[rows]
        actions = policy.core.act(features, masks if masks.size else None)
        errors = actions.reshape(len(features), -1) - self._actions[rows]
        if policy.action_space.kind != "box":
            return float(np.mean(errors != 0))
        return float(np.linalg.norm(errors, axis=1).mean() / (self._action_spread or 1))

    @cached_property
    def _action_spread(self) -> float:
        return float(np.linalg.norm(self._actions.std(axis=0)))

    def _view(self, memory: Memory | None) -> "_View":
        if memory not in self._views:
            if memory is not None:  # a search may try any number of memories
                self._views = {key: own for key, own in self._views.items() if key is None}
            self._views[memory] = _View(self, self._workshop.task, memory)
        return self._views[memory]


class _View:
    """The store's episodes as rows for students with one kind of memory, or with none."""

    def __init__(self, store: DaggerDataset, task: Task, memory: Memory | None) -> None:
        self._memory, self._head, space = memory, store.head, task.observation_space
        self.shown = shown = self._features(store.shown)
        self._loss = loss = loss_for(store.head, store.shown.labels)
        self._frame = Frame(
            space=memory.extended(space, store.head) if memory else space,
            head=store.head,
            mean=shown.mean(axis=0, dtype=np.float64),
            scale=feature_scale(shown),
            middle=loss.middle,
            spread=loss.spread,
        )
        self._rows: dict[Episodes, list[np.ndarray]] = {}

    def examples(self, shares: dict[Episodes, float]) -> Examples:
        new = {own: self._features(own) for own in shares if own not in self._rows}
        for features in new.values():
            self._frame = self._frame.noticing(features)
        self._rows = {
            own: self._label(own, new[own]) if own in new else self._rows[own] for own in shares
        }
        points, targets, even, early = map(np.concatenate, zip(*self._rows.values(), strict=True))
        weights = np.repeat([*shares.values()], [len(rows[0]) for rows in self._rows.values()])
        even, early = (own * weights / own.dot(weights) for own in (even, early))
        return Examples(self._frame, self._loss, points, targets, even, early)

    def _features(self, episodes: Episodes) -> np.ndarray:
        if self._memory is None:
            return episodes.features.astype(np.float32)
        own = self._memory.replay(episodes.features, episodes.actions, episodes.times, self._head)
        return own.astype(np.float32)

    def _label(self, episodes: Episodes, features: np.ndarray) -> list[np.ndarray]:
        points = (features - self._frame.mean) * self._frame.scale
        distances = np.abs(points).max(axis=1)
        kept = (distances <= _FARTHEST) & ~np.isnan(episodes.labels).any(axis=1)
        targets, importance = self._loss.targets(episodes.labels[kept])
        importance = importance * _NEAR / np.maximum(distances[kept], _NEAR)
        # An episode counts as the root of its length, lest standing still swamp a short fall.
        roots = np.sqrt(episodes.lengths)
        importance = importance * (roots / roots.sum())[episodes.owners[kept]]
        even, early = 1 / episodes.lengths[episodes.owners], 1 / (1 + episodes.times)
        early /= np.bincount(episodes.owners, early)[episodes.owners]
        points = np.pad(points[kept].astype(np.float32), [(0, 0), (0, 1)], constant_values=1)
        return [points, targets, *(own[kept] * importance for own in (even, early))]
