"""DAgger: fitting a student, letting it play, and fitting it to the states that it came to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from fuzzy_gym.compression.candidates import Candidate
from fuzzy_gym.compression.options import Request
from fuzzy_gym.compression.students.family import Bench
from fuzzy_gym.compression.students.model import Model
from fuzzy_gym.compression.students.training import Trainer
from fuzzy_gym.runtime.integer.converting import to_integer
from fuzzy_gym.runtime.memory import Memory
from fuzzy_gym.runtime.numbers import WHOLE_FORMATS
from fuzzy_gym.runtime.policy import Policy


class Emphasis(NamedTuple):
    """The shares of training that go to an episode's first steps, and to the teacher's episodes."""

    early: float = 0.15
    teachers: float = 0.25


# With so few bytes a student cannot follow its teacher, and its loss says little of its return.
# Several starts then race, each with its own emphasis, and these many play each round.
FEW_BYTES = 120
_EMPHASES = (Emphasis(0.0, 0.6), Emphasis(0.6, 0.25), Emphasis(0.0, 0.25), Emphasis(0.15, 0.6))
_RUNNERS = (4, 3, 2, 2)
_STEPS_PER_RUNNER, _FINALISTS = 2500, 3
# A larger one plays about as many steps in each round as it has bytes, times this.
_ROUNDS, _STEPS_PER_BYTE, _ROUND_STEPS = 3, 10, (4000, 14_000)
_EDGE_ROUNDS = 6  # once a rare failure has cost a certificate
_LATER_BOLDNESS = 0.5  # of the learning rate, once a model has been fitted
# While only a few of its episodes fail, the rounds go on until one has no failure. An episode fails
# if it is so many tolerances below the teacher's poorest tenth.
_MOST_ROUNDS, _FEW_FAILURES, _FAILURE_TOLERANCES, _POOR_SHARE = 8, 0.34, 5, 0.1
_MOST_EPISODES = 48
_DISTURBED_SHARE = 0.15  # further episodes under noise or delay, in each round
# A format is good enough if it leaves at most this many times the error, and a little more.
_ERROR_RATIO, _FIRST_SLACK, _LATER_SLACK = 2.0, 0.05, 0.002


class Kind(Protocol):
    """A kind of model that `Trainer` can fit. `overhead` is the bytes that are not the model's."""

    def __init__(self, request: Request, n_features: int, n_outputs: int, overhead: int): ...

    @property
    def method(self) -> str: ...

    @property
    def sizes(self) -> Sequence[int]:
        """From the smallest up, in any measure."""

    @property
    def stride(self) -> int:
        """How many sizes the search climbs at a time. Those between are for the way down."""

    @property
    def formats(self) -> Sequence[str]:
        """From the narrowest up."""

    def nbytes(self, size: int) -> int:
        """In the narrowest format."""

    def starts(self, size: int, nearest: Model | None, trainer: Trainer, count: int) -> list[Model]:
        """About `count` models of that size. One is made from `nearest`, of another size."""

    def round(self, model: Model, format: str, trainer: Trainer) -> Policy: ...


@dataclass(frozen=True)
class Draft:
    """`is_coarse` says that a wider format would be clearly nearer to the model."""

    model: Model
    candidate: Candidate
    is_coarse: bool


class Imitation:
    """Trains one kind of model on the shared store."""

    def __init__(self, bench: Bench, kind: Kind, memory: Memory | None = None) -> None:
        self._bench, self._kind, self._memory = bench, kind, memory
        self._rng = np.random.default_rng([bench.workshop.request.seed, *kind.method.encode()])

    def drafts(self, size: int, nearest: Model | None, precise: bool) -> Iterator[Draft]:
        """Better and better ones. The first needs no episode.

        With `precise`, rounding may add next to nothing to the error, whatever bytes that takes.
        """
        is_small = self._kind.nbytes(size) <= FEW_BYTES
        trainer = self._trainer(Emphasis())
        starts = self._kind.starts(size, nearest, trainer, len(_EMPHASES) if is_small else 2)
        if is_small:
            yield from self._race(starts, precise)
            return
        model = min(map(trainer.fit, starts), key=lambda own: trainer.losses(own).mean())
        episodes = self._episodes(np.clip(_STEPS_PER_BYTE * self._kind.nbytes(size), *_ROUND_STEPS))
        workshop, is_shaky = self._bench.workshop, False
        poor = np.quantile(workshop.merit(workshop.demonstrations), _POOR_SHARE)
        rounds = _EDGE_ROUNDS if self._bench.store.edges else _ROUNDS
        for done in range(_MOST_ROUNDS + 1):
            yield (draft := self._draft(model, trainer, precise))
            if done == _MOST_ROUNDS or (done >= rounds and not is_shaky):
                return
            disturbed = round(_DISTURBED_SHARE * episodes)
            merits = self._bench.store.visit([draft.candidate.policy], episodes, disturbed)
            failures = np.mean(merits < poor - _FAILURE_TOLERANCES * workshop.tolerance)
            if done + 1 >= rounds and is_shaky and not failures:
                return
            is_shaky = 0 < failures <= _FEW_FAILURES
            trainer = self._trainer(Emphasis())
            model = trainer.fit(model, _LATER_BOLDNESS)

    def _race(self, starts: list[Model], precise: bool) -> Iterator[Draft]:
        store, task = self._bench.store, self._bench.workshop.task
        runners = list(zip(starts * 2 if len(starts) == 1 else starts, _EMPHASES, strict=False))
        episodes = self._episodes(_STEPS_PER_RUNNER)
        winners: list[Draft] = []
        has_flaws = any(trial.flaws for trial in self._bench.standings.trials)
        for count in _RUNNERS:
            models, emphases = zip(*runners[:count], strict=True)
            pairs = zip(models, map(self._trainer, emphases), strict=True)
            drafts = [self._draft(trainer.fit(model), trainer, precise) for model, trainer in pairs]
            yield winners[-1] if winners else drafts[0]
            policies = [draft.candidate.policy for draft in drafts]
            order = np.argsort(-store.visit(policies, episodes, has_flaws * episodes).mean(axis=1))
            runners = [(drafts[i].model, emphases[i]) for i in order]
            winners.append(drafts[order[0]])
        finalists = winners[::-1][:_FINALISTS]
        played = task.play_each(
            [one.candidate.policy for one in finalists], store.seeds.take(2 * episodes)
        )
        yield finalists[np.argmax([self._bench.workshop.merit(own).mean() for own in played])]

    def _draft(self, model: Model, trainer: Trainer, precise: bool) -> Draft:
        """In the narrowest format that is good enough, or else the widest that could still win."""
        kind, store = self._kind, self._bench.store
        allowed = _ERROR_RATIO * store.error(self._unrounded(model))
        drafts: list[Draft] = []
        for format in kind.formats:
            policy = self._behind(kind.round(model, format, trainer))
            if self._bench.workshop.request.integer:
                policy = to_integer(policy, trainer.examples.extent, WHOLE_FORMATS[format])
            if drafts and not self._bench.standings.wants(policy.nbytes):
                break
            excess = store.error(policy) - allowed
            candidate = Candidate(kind.method, model.components, format, policy)
            drafts.append(Draft(model, candidate, excess > _LATER_SLACK))
            if excess <= (_LATER_SLACK if precise else _FIRST_SLACK):
                break
        return drafts[-1]

    def _unrounded(self, model: Model) -> Policy:
        rounding = model.rounding(self._kind.formats[-1])
        return self._behind(rounding.policy(rounding.start))

    def _behind(self, core: Policy) -> Policy:
        space = self._bench.workshop.task.observation_space
        return core.behind(self._memory, space) if self._memory else core

    def _trainer(self, emphasis: Emphasis) -> Trainer:
        examples = self._bench.store.examples(self._memory, emphasis.teachers)
        return Trainer(examples, self._rng, emphasis.early)

    def _episodes(self, steps: float) -> int:
        length = self._bench.workshop.demonstrations.lengths.mean()
        return int(np.clip(round(steps / length), 2, _MOST_EPISODES))
