"""The search over the sizes of one architecture, and the DAgger training of each size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import NamedTuple, Protocol

import numpy as np

from fuzzy_gym.compression.candidates import Candidate, Trial
from fuzzy_gym.compression.students.family import Proposal, SearchContext
from fuzzy_gym.compression.students.model import Model
from fuzzy_gym.compression.students.training import Trainer
from fuzzy_gym.options import SearchOptions
from fuzzy_gym.runtime.integer.converting import to_integer
from fuzzy_gym.runtime.memory import Memory
from fuzzy_gym.runtime.numbers import INTEGER_FORMATS
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.simulation.episodes import Episodes


class Architecture(Protocol):
    """A kind of `Model`, such as rules or networks, in a range of sizes."""

    def __init__(self, options: SearchOptions, n_features: int, n_outputs: int, overhead: int, /):
        """`overhead` is the bytes of the policy that are not the model's."""

    @property
    def method(self) -> str:
        """Its name in `--method` and in reports."""

    @property
    def sizes(self) -> Sequence[int]:
        """From the smallest up, in any unit."""

    @property
    def stride(self) -> int:
        """How many sizes the search climbs at a time. Those between are for the way down."""

    @property
    def formats(self) -> Sequence[str]:
        """The number formats, from the narrowest up."""

    def nbytes(self, size: int) -> int:
        """The bytes of a policy of that size, in the narrowest format."""

    def initial_models(
        self, size: int, nearest: Model | None, trainer: Trainer, count: int
    ) -> list[Model]:
        """About `count` initial models. One is derived from `nearest`, which has another size."""

    def round(self, model: Model, format: str, trainer: Trainer) -> Policy:
        """The model as a policy in that format."""


class _Weighting(NamedTuple):
    """The shares of the training weight for episodes' first steps, and for the demonstrations."""

    early: float
    teacher: float


_DEFAULT_WEIGHTING = _Weighting(0.15, 0.25)
# With so few bytes a student cannot follow its teacher, and its loss says little of its return.
# Several initial models then race on return, each with its own weighting.
FEW_BYTES = 120
_RACE_WEIGHTINGS = (
    _Weighting(0.0, 0.6),
    _Weighting(0.6, 0.25),
    _Weighting(0.0, 0.25),
    _Weighting(0.15, 0.6),
)
_RACERS_PER_ROUND, _STEPS_PER_RACER, _FINALISTS = (4, 3, 2, 2), 2500, 3
# A larger student plays a number of steps in each round that grows with its bytes, within a range.
_STEPS_PER_BYTE, _ROUND_STEPS, _MAX_EPISODES = 10, (4000, 14_000), 48
_ROUNDS, _EDGE_ROUNDS = 3, 6  # the second applies once a rare failure has cost a certificate
_LATER_RATE_FACTOR = 0.5  # on the learning rate, after the first fit
# While only a few episodes fail, the rounds go on until one has no failure. An episode fails if it
# is this many tolerances below the teacher's poorest tenth.
_MAX_ROUNDS, _FEW_FAILURES, _FAILURE_TOLERANCES, _POOR_QUANTILE = 8, 0.34, 5, 0.1
_DISTURBED_SHARE = 0.15  # extra episodes under noise or delay, in each round
# A format is good enough if its imitation error is at most this many times the unrounded model's,
# plus a slack.
_ERROR_RATIO, _SLACK, _PRECISE_SLACK = 2.0, 0.05, 0.002

# Losses in tolerances. Past the first a size is skipped, and past the second it is not retried.
_FAR_LOSS, _HOPELESS_LOSS, _MIN_SKIPPED_BYTES = 1.2, 8.0, 64
# A student "fails rarely" if it has counterexamples, and its median and mean losses are within the
# first two. Its size gets another attempt if it is small, or if its mean is within the third.
_RARE_FAILURE_MEDIAN_LOSS, _RARE_FAILURE_LOSS, _NEAR_LOSS = 0.5, 4.0, 1.5
_MAX_ATTEMPTS = 3  # at one size
# The climb ends once this many sizes have brought neither loss nor error down to this share.
_STALLED_SIZES, _PROGRESS = 3, 0.85
_MIN_SAVING = 1.08  # on the way down, a size must be this many times smaller to be worth a try
# A penalty for each attempt in a row that another family beat with a similar number of bytes.
_PENALTY, _SIMILAR_BYTES = 2.5, 1.15
_SIMILAR_LOSS = 0.7  # losses are noisy, so one above this share of a rival's is no clear lead


@dataclass(frozen=True)
class Checkpoint:
    """A model in training, and the candidate that it rounds to.

    Attributes:
        is_coarse: Whether a wider format would be clearly nearer to the model.
    """

    model: Model
    candidate: Candidate
    is_coarse: bool


class Dagger:
    """Trains one architecture by DAgger: fit, play, label the visited states, and fit again."""

    def __init__(
        self, context: SearchContext, architecture: Architecture, memory: Memory | None
    ) -> None:
        self._context, self._dataset = context, context.dataset
        self._architecture, self._memory = architecture, memory
        self._rng = np.random.default_rng([context.options.seed, *architecture.method.encode()])

    def train(self, size: int, nearest: Model | None, precise: bool) -> Iterator[Checkpoint]:
        """Yield a checkpoint for each round. The first needs no new episodes.

        With `precise`, rounding may add almost nothing to the error, whatever bytes that takes.
        """
        context, nbytes = self._context, self._architecture.nbytes(size)
        trainer = self._trainer(_DEFAULT_WEIGHTING)
        count = len(_RACE_WEIGHTINGS) if nbytes <= FEW_BYTES else 2
        models = self._architecture.initial_models(size, nearest, trainer, count)
        if nbytes <= FEW_BYTES:
            yield from self._race(models, precise)
            return
        model = min(map(trainer.fit, models), key=trainer.mean_loss)
        n_episodes = self._episodes_for(np.clip(_STEPS_PER_BYTE * nbytes, *_ROUND_STEPS))
        n_disturbed = round(_DISTURBED_SHARE * n_episodes)
        poor_merit = np.quantile(context.merit(context.demonstrations), _POOR_QUANTILE)
        failing_merit = poor_merit - _FAILURE_TOLERANCES * context.tolerance
        min_rounds = _EDGE_ROUNDS if self._dataset.edge_task else _ROUNDS
        has_few_failures = False
        for done in range(_MAX_ROUNDS + 1):
            yield (checkpoint := self._checkpoint(model, trainer, precise))
            if done == _MAX_ROUNDS or (done >= min_rounds and not has_few_failures):
                return
            policy = checkpoint.candidate.policy
            (played,) = self._dataset.collect([policy], n_episodes, n_disturbed)
            failure_rate = np.mean(context.merit(played) < failing_merit)
            if done + 1 >= min_rounds and has_few_failures and not failure_rate:
                return
            has_few_failures = 0 < failure_rate <= _FEW_FAILURES
            trainer = self._trainer(_DEFAULT_WEIGHTING)
            model = trainer.fit(model, _LATER_RATE_FACTOR)

    def _race(self, models: list[Model], precise: bool) -> Iterator[Checkpoint]:
        """Train several models side by side, dropping the worst by merit as the rounds go on."""
        context, n_episodes = self._context, self._episodes_for(_STEPS_PER_RACER)
        if len(models) == 1:
            models = 2 * models
        racers = list(zip(models, _RACE_WEIGHTINGS, strict=False))
        has_flaws = any(trial.flaws for trial in context.leaderboard.trials)
        winners: list[Checkpoint] = []
        for count in _RACERS_PER_ROUND:
            checkpoints = []
            for model, weighting in racers[:count]:
                trainer = self._trainer(weighting)
                checkpoints.append(self._checkpoint(trainer.fit(model), trainer, precise))
            yield winners[-1] if winners else checkpoints[0]
            policies = [checkpoint.candidate.policy for checkpoint in checkpoints]
            played = self._dataset.collect(policies, n_episodes, n_episodes if has_flaws else 0)
            order = np.argsort(-self._mean_merits(played))
            racers = [(checkpoints[i].model, racers[i][1]) for i in order]
            winners.append(checkpoints[order[0]])
        finalists = winners[::-1][:_FINALISTS]
        policies = [checkpoint.candidate.policy for checkpoint in finalists]
        played = context.task.play_each(policies, self._dataset.seeds.take(2 * n_episodes))
        yield finalists[self._mean_merits(played).argmax()]

    def _checkpoint(self, model: Model, trainer: Trainer, precise: bool) -> Checkpoint:
        """Round to the narrowest format that is good enough, or else the widest that could win."""
        architecture, error = self._architecture, self._dataset.imitation_error
        finest = model.rounding(architecture.formats[-1])
        allowed = _ERROR_RATIO * error(self._add_memory(finest.policy(finest.start)))
        checkpoints: list[Checkpoint] = []
        for format in architecture.formats:
            policy = self._add_memory(architecture.round(model, format, trainer))
            if self._context.options.integer:
                policy = to_integer(policy, trainer.examples.extent, INTEGER_FORMATS[format])
            if checkpoints and not self._context.leaderboard.could_win(policy.nbytes):
                break
            excess = error(policy) - allowed
            candidate = Candidate(architecture.method, model.components, format, policy)
            checkpoints.append(Checkpoint(model, candidate, excess > _PRECISE_SLACK))
            if excess <= (_PRECISE_SLACK if precise else _SLACK):
                break
        return checkpoints[-1]

    def _add_memory(self, core: Policy) -> Policy:
        space = self._context.task.observation_space
        return core.with_memory(self._memory, space) if self._memory else core

    def _trainer(self, weighting: _Weighting) -> Trainer:
        examples = self._dataset.examples(self._memory, weighting.teacher)
        return Trainer(examples, self._rng, weighting.early)

    def _mean_merits(self, batches: list[Episodes]) -> np.ndarray:
        return np.array([self._context.merit(batch).mean() for batch in batches])

    def _episodes_for(self, steps: float) -> int:
        length = self._context.demonstrations.lengths.mean()
        return int(np.clip(round(steps / length), 2, _MAX_EPISODES))


@dataclass
class _Attempt:
    """One training run at the size with this index, and whether a student had passed before it."""

    index: int
    checkpoint: Checkpoint
    had_incumbent: bool


class SizeSearch:
    """Proposes larger and larger students of one architecture until one passes, then smaller ones.

    With a `memory`, its students read that memory's terms as well as the features.
    """

    def __init__(
        self, context: SearchContext, architecture: type[Architecture], memory: Memory | None = None
    ) -> None:
        options, head = context.options, context.dataset.head
        n_features = context.task.observation_space.size
        parts = [head, memory] if memory else [head]
        overhead = sum(array.nbytes for part in parts for array in part.constants().values())
        overhead += n_features * options.integer
        n_inputs = memory.n_outputs if memory else n_features
        self._architecture = architecture(options, n_inputs, head.n_outputs, overhead)
        self._context, self._leaderboard = context, context.leaderboard
        self._dagger = Dagger(context, self._architecture, memory)
        self._bytes = [self._architecture.nbytes(size) for size in self._architecture.sizes]
        self._attempts: list[_Attempt] = []

    def propose(self) -> Proposal | None:
        leaderboard = self._leaderboard
        for index in self._promising_sizes():
            nbytes = self._bytes[index]
            if nbytes >= leaderboard.min_bytes and leaderboard.could_win(nbytes):
                break
        else:
            return None
        n_beaten = len(list(takewhile(self._is_beaten, reversed(self._attempts))))
        description = f"{self._architecture.method} of about {nbytes:,} bytes"
        proposal = Proposal(description, nbytes, partial(self._build, index), _PENALTY**n_beaten)
        incumbent = leaderboard.incumbent
        return None if incumbent and proposal.cost > incumbent.cost else proposal

    def _promising_sizes(self) -> Iterator[int]:
        """The indices of the sizes that are worth trying, the likeliest first."""
        if not self._attempts:
            yield 0
            return
        last, tried = self._attempts[-1], [attempt.index for attempt in self._attempts]
        if self._context.options.components:
            if len(tried) < _MAX_ATTEMPTS and not self._last_succeeded():
                yield 0
            return
        if self._bytes[max(tried)] < self._leaderboard.min_bytes:
            yield from range(max(tried) + 1, len(self._bytes))
        if not self._last_succeeded() and tried.count(last.index) < self._allowed_attempts(last):
            yield last.index
        largest = max(reversed(self._attempts), key=lambda attempt: attempt.index)
        stride, incumbent = self._architecture.stride, self._leaderboard.incumbent
        if not self._is_stalled():
            target = min(largest.index + self._step_up(largest), len(self._bytes) - 1)
            larger = range(target, largest.index, -1)
            yield from larger[::stride] if incumbent else larger
        if incumbent:
            smaller = [
                i for i, nbytes in enumerate(self._bytes) if nbytes * _MIN_SAVING < incumbent.nbytes
            ]
            if smaller and smaller[-1] <= largest.index:
                yield from (index for index in smaller[-stride:] if not self._is_ruled_out(index))

    def _step_up(self, largest: _Attempt) -> int:
        """How many sizes to climb: more from far away, and one at a time among the smallest."""
        trial, nbytes = self._trial(largest), self._bytes[largest.index]
        if trial and trial.loss > _FAR_LOSS:
            skips = nbytes >= _MIN_SKIPPED_BYTES and not _fails_rarely(trial)
            return self._architecture.stride * (1 + skips)
        return self._architecture.stride if nbytes > FEW_BYTES else 1

    def _allowed_attempts(self, attempt: _Attempt) -> int:
        """More training at one size may fix rare failures, and a wider format a coarse student."""
        trial = self._trial(attempt)
        if trial and _fails_rarely(trial) and not attempt.had_incumbent:
            if trial.nbytes <= FEW_BYTES:  # a race is cheap, and its winner is partly luck
                return 2
            if trial.loss <= _NEAR_LOSS:
                return _MAX_ATTEMPTS
        return 1 + attempt.checkpoint.is_coarse

    def _is_ruled_out(self, index: int) -> bool:
        """Whether this size, or one a little larger, has failed and deserves no other attempt.

        A size that failed on the way up gets another if it came near or gave counterexamples,
        since there is now a passing student to prune from.
        """
        for attempt in self._attempts:
            if not 0 <= attempt.index - index < self._architecture.stride:
                continue
            trial = self._trial(attempt)
            if trial is None or (attempt.had_incumbent and not trial.accepted):
                return True
            was_rejected = trial.accepted and not self._leaderboard.is_eligible(trial)
            if attempt.index > index or was_rejected:
                continue
            max_loss = _NEAR_LOSS if trial.nbytes > FEW_BYTES else _HOPELESS_LOSS
            if attempt.had_incumbent or (not trial.counterexamples and trial.loss > max_loss):
                return True
        return False

    def _last_succeeded(self) -> bool:
        trial = self._trial(self._attempts[-1])
        return bool(trial and self._leaderboard.is_eligible(trial) and not trial.flaws)

    def _is_stalled(self) -> bool:
        """Whether larger sizes have stopped improving both the loss and the imitation error."""
        evaluated = filter(None, map(self._trial, self._attempts))
        trials = [trial for trial in evaluated if trial.nbytes >= self._leaderboard.min_bytes]
        losses = [max(trial.loss, 0) for trial in trials]
        errors = [self._context.dataset.imitation_error(trial.candidate.policy) for trial in trials]
        return self._leaderboard.matches_teacher or (
            len(trials) > _STALLED_SIZES + 1
            and all(
                min(values[-_STALLED_SIZES:]) >= _PROGRESS * min(values[:-_STALLED_SIZES])
                for values in (losses, errors)
            )
        )

    def _is_beaten(self, attempt: _Attempt) -> bool:
        """Whether the attempt failed, and another family did better at a similar size."""
        trial, error = self._trial(attempt), self._context.dataset.imitation_error
        if trial is None or trial.accepted:
            return False
        max_bytes, policy = _SIMILAR_BYTES * trial.nbytes, trial.candidate.policy
        rivals = [rival for rival in self._leaderboard.trials if rival.nbytes <= max_bytes]
        if not policy.memory and any(
            rival.candidate.policy.memory and rival.loss < _PROGRESS * trial.loss
            for rival in rivals
        ):
            return True  # no size makes up for missing information
        return attempt.index > 0 and any(
            rival.candidate.method != trial.candidate.method
            and _SIMILAR_LOSS * rival.loss <= trial.loss
            and error(rival.candidate.policy) < error(policy)
            for rival in rivals
        )

    def _trial(self, attempt: _Attempt) -> Trial | None:
        return self._leaderboard.trial_of(attempt.checkpoint.candidate)

    def _build(self, index: int) -> Iterator[Candidate]:
        earlier, had_incumbent = self._attempts[::-1], self._leaderboard.incumbent is not None
        # Of two equally near sizes take the larger: pruning finds better models than growing does.
        nearest = min(earlier, key=lambda attempt: abs(attempt.index - index - 0.6), default=None)
        model = nearest.checkpoint.model if nearest else None
        precise = any(other.index == index and other.checkpoint.is_coarse for other in earlier)
        for checkpoint in self._dagger.train(self._architecture.sizes[index], model, precise):
            self._attempts[len(earlier) :] = [_Attempt(index, checkpoint, had_incumbent)]
            yield checkpoint.candidate


def _fails_rarely(trial: Trial) -> bool:
    is_near = trial.median_loss <= _RARE_FAILURE_MEDIAN_LOSS and trial.loss <= _RARE_FAILURE_LOSS
    return is_near and bool(trial.counterexamples)
