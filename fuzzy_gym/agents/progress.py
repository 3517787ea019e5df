"""Where an agent is on its schedules, when it cannot know which call of `learn` is the last."""

from dataclasses import asdict, dataclass
from typing import Self

from fuzzy_gym.agents.base import Tree
from fuzzy_gym.runtime.errors import require

# With fewer updates in each call, all of them could fall at the same end of its schedule.
_UPDATES_TO_ANNEAL = 4


@dataclass
class Progress:
    """The remaining progress, from 1 to 0, that each kind of schedule is read at.

    Any call may be the last, so each anneals the step size to its end: a warm restart, as in
    Loshchilov and Hutter 2017, "SGDR". Exploration needs many steps in a row, so it also follows
    the whole run. A first call is a whole run, and has one progress for everything.

    Attributes:
        steps: Those taken in all calls, whether or not `num_timesteps` was reset.
        start: `steps` when the present call began.
        end: `steps` when it is due to end.
        longest: The most steps that an earlier call took.
        peak: The remaining progress that the present call anneals from.
        anneals: False for a call that is too short for that. It stays at half of `peak`.
    """

    steps: int = 0
    start: int = 0
    end: int = 0
    longest: int = 0
    peak: float = 1.0
    anneals: bool = True

    def begin_call(self, n_steps: int, restart: bool, steps_per_update: int) -> None:
        """Unless told to `restart`, a short addition to a long call only fine-tunes its result."""
        end = self.steps + max(n_steps, 0)
        if not restart and end == self.end:  # the rest of a call that was interrupted
            return
        self.longest = max(self.longest, self.steps - self.start)
        self.start, self.end = self.steps, end
        self.peak = 1.0 if restart or end >= 2 * self.longest else end / self.longest - 1
        self.anneals = self.steps == 0 or n_steps >= _UPDATES_TO_ANNEAL * steps_per_update

    def of_call(self) -> float:
        """For the step size."""
        if not self.anneals:
            return self.peak / 2
        length = self.end - self.start
        return self.peak * max(1.0 - (self.steps - self.start) / length, 0.0) if length > 0 else 1.0

    def of_run(self, usual_steps: int) -> float:
        """For what happens once in a run. After the first call `usual_steps` is its length."""
        if self.start == 0:
            return self.of_call()
        return min(max(1.0 - self.steps / usual_steps, 0.0), self.peak)

    def to_tree(self) -> Tree:
        return asdict(self)

    @classmethod
    def from_tree(cls, tree: Tree) -> Self:
        saved = cls(**tree)
        counts = saved.steps, saved.start, saved.end, saved.longest
        require(
            all(type(count) is int for count in counts)
            and 0 <= saved.longest <= saved.start <= saved.steps
            and 0 <= saved.peak <= 1,
            "the saved progress is malformed",
        )
        return saved
