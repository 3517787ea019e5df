"""The DAgger dataset: episodes labelled by the teacher, which all families learn from."""

from collections import deque
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from fuzzy_gym.certification.baseline import MAX_TRAINING_STATES
from fuzzy_gym.compression.students.model import Scaler
from fuzzy_gym.compression.students.training import Examples, loss_for
from fuzzy_gym.fuzzy.fitting import feature_scale
from fuzzy_gym.runtime.heads import student_head
from fuzzy_gym.runtime.memory import Memory
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.spaces import Space
from fuzzy_gym.simulation.actors import Actor
from fuzzy_gym.simulation.conditions import at_the_edges
from fuzzy_gym.simulation.episodes import Episodes
from fuzzy_gym.simulation.executor import Job
from fuzzy_gym.simulation.scenario import Scenario, Seeds
from fuzzy_gym.simulation.task import Task

_MAX_ROUNDS, _MAX_COUNTEREXAMPLE_BATCHES = 24, 8  # older ones are dropped
_COUNTEREXAMPLE_SHARE = 0.1  # of the training weight
_ROUND_DECAY = 0.9  # a factor on a round's weight for each newer round
# In standard deviations from the teacher's mean: states past the first count for less, and those
# past the second not at all, so that a runaway plant does not decide the fit.
NEAR_DISTANCE, _MAX_DISTANCE = 4.0, 40.0
_ERROR_SAMPLE_SIZE = 4000


class DaggerDataset:
    """Whole episodes with the expert's label at each step, so that a teacher may have memory.

    Args:
        disturbed_task: The task under a little noise or delay, if candidates are probed with those.
        expert: Labels each step of a student's episode.

    Attributes:
        demonstrations: The teacher's own episodes.
        rounds: The students' episodes, a batch for each DAgger round.
        edge_task: The task with its random draws at the ends of their ranges, once it is included.
        head: Turns any trained student's outputs into actions.
    """

    def __init__(
        self,
        task: Task,
        disturbed_task: Task | None,
        expert: Actor,
        demonstrations: Episodes,
        seed: int,
    ) -> None:
        self._task, self._disturbed_task, self._expert = task, disturbed_task, expert
        self.edge_task: Task | None = None
        self.seeds = Seeds("imitation", seed)
        kept = np.flatnonzero(demonstrations.starts < MAX_TRAINING_STATES)
        self.demonstrations = demonstrations.select(kept)
        self.rounds: deque[Episodes] = deque(maxlen=_MAX_ROUNDS)
        self._counterexamples: deque[Episodes] = deque(maxlen=_MAX_COUNTEREXAMPLE_BATCHES)
        space = task.action_space
        actions = self.demonstrations.actions.reshape(-1, space.size)
        self._actions = actions.clip(space.low, space.high)
        self.head = student_head(space, self._actions)
        self._encoders: dict[Memory | None, _Encoder] = {}
        self._errors: WeakKeyDictionary[Policy, float] = WeakKeyDictionary()

    def collect(
        self, students: Sequence[Policy], n_episodes: int, n_disturbed: int = 0
    ) -> list[Episodes]:
        """Add a DAgger round in which all students play the same new seeds. Returns their episodes.

        The first student also plays `n_disturbed` episodes under noise or delay, and `n_episodes`
        at the edges once those are included. These are trained on, but not returned.
        """
        scenarios = self._task.scenarios(self.seeds.take(n_episodes))
        played = self._label(students, scenarios)
        extra = []
        # The user asked for neither, and not every teacher or task can run under them.
        if n_disturbed and self._disturbed_task:
            try:
                scenarios = self._disturbed_task.scenarios(self.seeds.take(n_disturbed))
                extra += self._label(students[:1], scenarios)
            except Exception:
                self._disturbed_task = None
        if self.edge_task:
            try:
                scenarios = self.edge_task.scenarios(self.seeds.take(n_episodes))
                extra += self._label(students[:1], scenarios)
            except Exception:
                self.edge_task = None
        self.rounds.append(Episodes.join(played + extra))
        return played

    def include_edges(self) -> None:
        """From now on, also collect episodes whose random draws are at the ends of their ranges."""
        self.edge_task = self._task.with_conditions(*map(at_the_edges, self._task.conditions))

    def add_counterexamples(self, student: Policy, scenarios: Sequence[Scenario]) -> None:
        """Label the student's rare failures, which new seeds would seldom repeat."""
        self._counterexamples.extend(self._label([student], scenarios))

    def examples(self, memory: Memory | None, teacher_share: float) -> Examples:
        """The training set, in which the demonstrations have `teacher_share` of the weight.

        With a memory, each state's features are followed by what that would have remembered.
        """
        student_share = 1 - teacher_share - _COUNTEREXAMPLE_SHARE
        weights = _ROUND_DECAY ** np.arange(len(self.rounds))[::-1]
        weights *= [np.sqrt(batch.lengths).sum() for batch in self.rounds]
        shares = {self.demonstrations: teacher_share}
        shares |= dict(zip(self.rounds, student_share * weights / weights.sum(), strict=True))
        for batch in self._counterexamples:
            shares[batch] = _COUNTEREXAMPLE_SHARE / len(self._counterexamples)
        return self._encoder(memory).examples(shares)

    def imitation_error(self, policy: Policy) -> float:
        """How far the policy is from the teacher on the demonstrations, in any family.

        For Box actions this is the mean distance, in standard deviations of the teacher's actions.
        For discrete ones it is the share of choices that differ.
        """
        if policy not in self._errors:
            self._errors[policy] = self._measure_error(policy)
        return self._errors[policy]

    def _measure_error(self, policy: Policy) -> float:
        rows = slice(None, None, 1 + len(self._actions) // _ERROR_SAMPLE_SIZE)
        features = self._encoder(policy.memory).teacher_features[rows]
        masks = self.demonstrations.masks[rows]
        actions = policy.core.act(features, masks if masks.size else None)
        errors = actions.reshape(len(features), -1) - self._actions[rows]
        if policy.action_space.kind != "box":
            return float(np.mean(errors != 0))
        deviation = float(np.linalg.norm(self._actions.std(axis=0)))
        return float(np.linalg.norm(errors, axis=1).mean() / (deviation or 1))

    def _label(self, students: Sequence[Policy], scenarios: Sequence[Scenario]) -> list[Episodes]:
        jobs = [Job(student, scenarios, expert=self._expert) for student in students]
        return self._task.executor.run_split(jobs)

    def _encoder(self, memory: Memory | None) -> "_Encoder":
        if memory not in self._encoders:
            if memory is not None:  # a search may try any number of memories, so keep just one
                self._encoders = {None: self._encoders[None]} if None in self._encoders else {}
            self._encoders[memory] = _Encoder(self, self._task.observation_space, memory)
        return self._encoders[memory]


class _Encoder:
    """Turns episodes into training rows for students with one memory or none, and caches them."""

    def __init__(self, dataset: DaggerDataset, space: Space, memory: Memory | None) -> None:
        self._memory, self._head = memory, dataset.head
        self.teacher_features = features = self._features(dataset.demonstrations)
        self._loss = loss = loss_for(dataset.head, dataset.demonstrations.labels)
        self._scaler = Scaler(
            space=memory.extended(space, dataset.head) if memory else space,
            head=dataset.head,
            mean=features.mean(axis=0, dtype=np.float64),
            scale=feature_scale(features),
            output_mean=loss.output_mean,
            output_scale=loss.output_scale,
        )
        self._rows: dict[Episodes, list[np.ndarray]] = {}

    def examples(self, shares: dict[Episodes, float]) -> Examples:
        """The rows of these batches, each of which gets its share of the weight."""
        new = {batch: self._features(batch) for batch in shares if batch not in self._rows}
        for features in new.values():
            self._scaler = self._scaler.updated(features)
        self._rows = {
            batch: self._encode(batch, new[batch]) if batch in new else self._rows[batch]
            for batch in shares
        }
        points, targets, even, early = map(np.concatenate, zip(*self._rows.values(), strict=True))
        row_shares = np.repeat([*shares.values()], [len(rows[0]) for rows in self._rows.values()])
        even, early = (weights * row_shares / weights.dot(row_shares) for weights in (even, early))
        return Examples(self._scaler, self._loss, points, targets, even, early)

    def _features(self, episodes: Episodes) -> np.ndarray:
        features = episodes.features
        if self._memory is not None:
            features = self._memory.replay(features, episodes.actions, episodes.times, self._head)
        return features.astype(np.float32)

    def _encode(self, episodes: Episodes, features: np.ndarray) -> list[np.ndarray]:
        """The `points`, `targets`, `even` and `early` of `Examples`, for one batch."""
        points = (features - self._scaler.mean) * self._scaler.scale
        distances = np.abs(points).max(axis=1)
        kept = (distances <= _MAX_DISTANCE) & ~np.isnan(episodes.labels).any(axis=1)
        targets, importance = self._loss.targets(episodes.labels[kept])
        importance = importance * NEAR_DISTANCE / np.maximum(distances[kept], NEAR_DISTANCE)
        # An episode counts as the root of its length, so that long, calm episodes do not swamp a
        # short fall.
        roots = np.sqrt(episodes.lengths)
        importance = importance * (roots / roots.sum())[episodes.episode_indices[kept]]
        points = np.pad(points[kept].astype(np.float32), [(0, 0), (0, 1)], constant_values=1)
        even, early = step_weights(episodes)
        return [points, targets, even[kept] * importance, early[kept] * importance]


def step_weights(episodes: Episodes) -> tuple[np.ndarray, np.ndarray]:
    """Two weightings of the steps that each sum to 1 in every episode: uniform, and as 1 / time."""
    episode_indices, early = episodes.episode_indices, 1 / (1 + episodes.times)
    return 1 / episodes.lengths[episode_indices], early / np.bincount(episode_indices, early)[
        episode_indices
    ]
