"""What the search asks of a family of students, and what it lends to each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from fuzzy_gym.compression.candidates import Candidate
from fuzzy_gym.compression.dataset import DaggerDataset
from fuzzy_gym.compression.selection import Leaderboard
from fuzzy_gym.compression.workshop import Workshop

# Starting an episode, with its share of the work on each batch, counts as this many steps.
_STEPS_PER_START = 100


@dataclass(frozen=True)
class Offer:
    """A candidate that has not been made yet. The search takes the offer of least `rank`.

    Attributes:
        nbytes: About what it will take.
        make: Yields better and better drafts, or none. The last is judged, so the search may stop
            it after any of them.
        handicap: Above 1 where it is unlikely to win, and infinite for a last resort.
    """

    title: str
    nbytes: int
    make: Callable[[], Iterator[Candidate]]
    handicap: float = 1.0

    @property
    def rank(self) -> float:
        return self.nbytes * self.handicap


class Family(Protocol):
    def offer(self) -> Offer | None:
        """What it would try next, given the standings. Nothing changes until that is made."""


@dataclass(frozen=True)
class Bench:
    """What all families share."""

    workshop: Workshop
    store: DaggerDataset
    standings: Leaderboard

    def paced(self, steps: float) -> float:
        """A budget of steps, cut down where episodes are so short that few steps make many."""
        length = float(self.workshop.demonstrations.lengths.mean())
        return steps * length / (length + _STEPS_PER_START)
