"""Where refinement plays: new seeds, merits that can be averaged, and the states to learn from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.spaces import FEATURE_LIMIT
from fuzzy_gym.simulation.actors import Player
from fuzzy_gym.simulation.episodes import RUIN, Episodes
from fuzzy_gym.simulation.seeds import Seeds
from fuzzy_gym.simulation.task import Task

Merit = Callable[[Episodes], np.ndarray]

# An episode has run away if a feature goes this many times as far as it does in most.
_WILD_REACH = 1000
_USUAL_INPUTS = 5000


@dataclass
class Ground:
    task: Task
    merit: Merit
    seeds: Seeds
    returns: np.ndarray = field(init=False)  # of the episodes that were played last

    def record(self, players: Sequence[Player], count: int) -> Episodes:
        """Each player's episodes in turn, on the same new seeds."""
        played = Episodes.join(self.task.play_each(players, self.seeds.take(count), record=True))
        self.returns = played.returns
        return played

    def compare(self, policies: Sequence[Policy], count: int) -> np.ndarray:
        """Finite merits (policies, count), on the same new seeds.

        An episode that diverged ranks below all the others, and lower the sooner it did.
        """
        played = self.task.play_each(policies, self.seeds.take(count))
        returns = np.array([one.returns for one in played])
        merits = np.array([self.merit(one) for one in played], dtype=np.float64)
        self.returns, sound = returns.ravel(), (returns > RUIN) & np.isfinite(merits)
        if sound.all():
            return merits
        known = merits[sound] if sound.any() else np.zeros(1)
        lengths = np.array([one.lengths for one in played])
        gap = np.ptp(known) or abs(known[0]) or 1
        return np.where(sound, merits, known.min() - gap * (2 - lengths / lengths.max()))


def tame(played: Episodes) -> np.ndarray:
    """The positions of the recorded episodes that neither diverged nor ran away."""
    offsets = np.abs(played.features - np.median(played.features, axis=0))
    reach = np.maximum.reduceat(offsets, played.starts)
    usual = np.median(reach, axis=0)
    is_wild = ((reach > _WILD_REACH * usual) & (usual > 0)).any(axis=1) & (played.lengths > 1)
    return np.flatnonzero((played.returns > RUIN) & ~is_wild)


def core_inputs(policy: Policy, played: Episodes) -> np.ndarray:
    """What `policy.core` was given at each recorded step."""
    features = played.features.clip(-FEATURE_LIMIT, FEATURE_LIMIT)
    if policy.memory is None:
        return features
    return policy.memory.replay(features, played.actions, played.times, policy.head)


def usual_inputs(policy: Policy, played: Episodes) -> np.ndarray:
    """A sample of `core_inputs` to take scales from. If all episodes ran away, their beginnings."""
    kept = tame(played)
    early = played.times <= played.lengths[played.owners] // 20
    inputs = core_inputs(policy, played)[np.isin(played.owners, kept) if len(kept) else early]
    return inputs[:: 1 + len(inputs) // _USUAL_INPUTS]
