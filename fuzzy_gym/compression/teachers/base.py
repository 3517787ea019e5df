"""What compression may ask of any teacher."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property, reduce
from typing import Any, Self

import numpy as np

from fuzzy_gym.compression.teachers.records import Provenance, RecordedReturn
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.heads import Scores
from fuzzy_gym.runtime.spaces import Space
from fuzzy_gym.simulation.actors import Actor, ObservationBatch
from fuzzy_gym.simulation.source import EnvSource


@dataclass
class Memory:
    """What a network keeps of one episode."""

    steps: int = 0
    state: Any = None


def advance(memories: Sequence[Any]) -> np.ndarray | None:
    """Count a step. Returns how many came before it in each episode, or None outside episodes."""
    if not memories or memories[0] is None:
        return None
    for own in memories:
        own.steps += 1
    return np.array([own.steps - 1 for own in memories])


@dataclass(frozen=True, kw_only=True, eq=False)
class Teacher(Actor):
    """An agent and the environment that it acts in.

    A task plays it through `begin` and `step`. `act`, `scores`, `actor_probabilities` and
    `critic_values` ask about raw features (n, d) outside any episode, so a teacher with memory
    refuses them. Joint actions are numbered in C order over the action's dimensions.

    `notes` are sentences for the report. A teacher that `uses_masks` was trained with them.
    Its environment stacks `frames` observations along their last axis, oldest first.
    """

    env: EnvSource
    observation_space: Space
    action_space: Space
    family: str
    provenance: Provenance
    notes: tuple[str, ...] = ()
    gamma: float | None = None
    uses_masks: bool = False
    frames: int = 1
    recorded_return: RecordedReturn | None = None  # kept only if `doubt` should compare with it
    feature_names: tuple[str, ...] | None = None
    action_names: tuple[str, ...] | None = None

    @property
    @abstractmethod
    def n_parameters(self) -> int | None:
        """How many numbers the deterministic action depends on, where that is known."""

    @abstractmethod
    def _rows(self, batch: ObservationBatch) -> np.ndarray:
        """What `label` gives, before clipping and masking. Advances the memories."""

    @property
    def has_memory(self) -> bool:
        """Whether its action is known to depend on the episode so far."""
        return False

    @property
    def kept_frames(self) -> int:
        """How many frames it stacks for itself, where its environment gives one."""
        return 1

    @property
    def expert(self) -> "Expert":
        return Expert(self)

    def doubt(self, returns: np.ndarray) -> str | None:
        """Given its returns in some episodes, why it may have been misread, if there is a sign.

        No verdict may then be given: a student easily matches a crippled teacher.
        """
        record = self.recorded_return
        if record is None or not record.is_far_above(np.asarray(returns, float)):
            return None
        return (
            f"The teacher returns {np.mean(returns):.4g} here but {record.mean:.4g} at the end of "
            "its training, so it may have been trained on normalised observations, or in another "
            "environment. Give its statistics with --vec-normalize FILE, or say that it had none "
            "with --vec-normalize none."
        )

    def label(self, batch: ObservationBatch) -> np.ndarray:
        """Rows (n, k) for a student to learn from.

        Box actions are flat and clipped. Finite ones have each dimension's scores end to end, as
        masks do, with -inf where they are masked.
        """
        rows, space = self._rows(batch), self.action_space
        if space.kind == "box":
            return np.minimum(np.maximum(rows, space.low), space.high)
        return rows if batch.masks is None else np.where(batch.masks, rows, -np.inf)

    def step(self, batch: ObservationBatch) -> np.ndarray:
        rows, space = self.label(batch), self.action_space
        if space.kind != "box":
            rows = space.low + np.stack([rows[:, own].argmax(1) for own in self._dimensions], 1)
        return rows.astype(space.dtype).reshape(-1, *space.shape)

    def act(self, features: np.ndarray) -> np.ndarray:
        """Deterministic actions (n, *action shape), inside the action space."""
        return Teacher.step(self, self._glance(features))

    def scores(self, features: np.ndarray) -> np.ndarray:
        """Logits or Q-values (n, joint actions), highest at the teacher's action."""
        digits, rows = self._choices.digits, self._rows(self._glance(features))
        dimensions = enumerate(self._dimensions)
        return reduce(np.add, (rows[:, own.start + digits[:, i]] for i, own in dimensions))

    def actor_probabilities(
        self, features: np.ndarray, edges: np.ndarray | None = None
    ) -> np.ndarray:
        """The chance (n, joint actions) of each action, or of each joint bin of Box actions.

        `edges` is (dimensions, bins + 1). The end bins take all the mass beyond them.
        """
        raise FuzzyGymError(
            f"this {self.family} teacher has no distribution over actions. "
            "Take its deterministic action as the target."
        )

    def critic_values(self, features: np.ndarray, actions: np.ndarray | None = None) -> np.ndarray:
        """Q-values (n, m) of every joint action, or of m Box `actions` in environment units."""
        raise FuzzyGymError(
            f"this {self.family} teacher has no critic that values actions. "
            "Take its deterministic action as the target."
        )

    def _glance(self, features: np.ndarray) -> ObservationBatch:
        """Features that belong to no episode."""
        if self.has_memory:
            raise FuzzyGymError(
                f"this {self.family} teacher has memory, so an observation alone does not decide "
                "its action. Play whole episodes, with its `begin` and `step`"
            )
        return ObservationBatch((), np.asarray(features), None, [None] * len(features))

    @cached_property
    def _dimensions(self) -> list[slice]:
        """Where each dimension of a finite action has its scores."""
        ends = np.cumsum(self.action_space.high - self.action_space.low + 1, dtype=int).tolist()
        return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]

    def _one_hot(self, actions: np.ndarray) -> np.ndarray:
        """The rows of a teacher that gives finite actions and no scores."""
        levels = np.rint(actions.reshape(len(actions), -1) - self.action_space.low).astype(int)
        rows = np.zeros((len(actions), self._dimensions[-1].stop), np.float32)
        np.put_along_axis(rows, levels + [own.start for own in self._dimensions], 1, axis=1)
        return rows

    @cached_property
    def _choices(self) -> Scores:
        require(self.action_space.kind != "box", "Box actions have no scores; use `act`")
        return Scores(self.action_space)

    def _inner_edges(self, edges: np.ndarray | None) -> np.ndarray:
        size = self.action_space.size
        given = np.asarray(edges, dtype=np.float64)
        require(
            given.ndim == 2 and len(given) == size and given.shape[1] > 1,
            f"Box actions need edges of shape ({size}, bins + 1)",
        )
        require(np.all(np.diff(given) >= 0), "action edges must rise")
        Scores(self.action_space, max(given.shape[1] - 1, 2))  # refuses too many joint bins
        return given[:, 1:-1]

    def _flat_actions(self, actions: np.ndarray | None) -> np.ndarray:
        size = self.action_space.size
        given = np.asarray(actions, dtype=np.float64)
        require(
            given.ndim > 0 and given.size == len(given) * size,
            f"give the Box actions to be valued, with shape (m, {size})",
        )
        return given.reshape(-1, size)


@dataclass(frozen=True, kw_only=True, eq=False)
class TeacherWrapper(Teacher):
    """Turns what its environment gives into the input of another teacher, `reader`."""

    reader: Teacher

    @classmethod
    def around(cls, reader: Teacher, **changed: Any) -> Self:
        """With the reader's fields, but for those that are `changed`."""
        kept = {field.name: getattr(reader, field.name) for field in fields(Teacher)}
        return cls(reader=reader, **kept | changed)

    @property
    def n_parameters(self) -> int | None:
        return self.reader.n_parameters

    @property
    def batched(self) -> bool:
        return self.reader.batched

    def step(self, batch: ObservationBatch) -> np.ndarray:
        return self.reader.step(self._for_reader(batch))

    def _rows(self, batch: ObservationBatch) -> np.ndarray:
        return self.reader.label(self._for_reader(batch))

    @abstractmethod
    def _for_reader(self, batch: ObservationBatch) -> ObservationBatch: ...


@dataclass(frozen=True)
class Expert(Actor):
    """Follows an episode that another may be playing, and answers with `Teacher.label`."""

    teacher: Teacher

    @property
    def batched(self) -> bool:
        return self.teacher.batched

    def begin(self, seed: int) -> Any:
        return self.teacher.begin(seed)

    def step(self, batch: ObservationBatch) -> np.ndarray:
        return self.teacher.label(batch)
