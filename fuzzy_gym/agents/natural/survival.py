"""Keeping a young policy from learning to end its episodes, where their steps pay."""

import numpy as np
import scipy  # loads its slow `stats` only when that is used

from fuzzy_gym.agents.natural.horizon import horizon
from fuzzy_gym.policy_gradient import Transitions

_BONUS, _BONUS_UNTIL = 1.5, 0.2  # in usual rewards, and as a share of the run
_PRIZE = 2.0  # times the largest reward of a step that went on
_SURE = 4.0  # standard errors
_AFFORDABLE = 0.5  # of what a step would pay without noise


class SurvivalBonus:
    """Staying up pays more early in a run.

    Diving is learned sooner than standing, and no small change leads from a dive to a gait.
    """

    def __init__(self, usual_reward: float = 0.0) -> None:
        self.usual_reward = usual_reward

    def added(self, steps: Transitions, discount: float, remaining: float) -> Transitions:
        self.usual_reward = self.usual_reward or max(float(np.median(steps.rewards)), 0)
        bonus = _BONUS * max(1 - (1 - remaining) / _BONUS_UNTIL, 0) * self.usual_reward
        # A goal gets the bonuses that it cuts short, or they would teach the policy to avoid it.
        largest = steps.rewards[~steps.terminated].max(initial=0)
        is_goal = steps.terminated & (steps.rewards > _PRIZE * largest)
        counts = np.where(is_goal, horizon(discount, len(is_goal)), 1)
        return steps._replace(rewards=steps.rewards + bonus * counts)


def is_noise_too_dear(rewards: np.ndarray, straying: np.ndarray) -> bool:
    """Whether steps would surely pay without noise, and it takes most of that.

    A robot that is charged for effort would then rather fall than explore. `straying` (n,) is each
    action's squared distance from the one without noise.
    """
    if not (np.ptp(straying) and np.ptp(rewards)):
        return False
    line = scipy.stats.linregress(straying, rewards)
    is_sure = line.slope < -_SURE * line.stderr and line.intercept > _SURE * line.intercept_stderr
    return bool(is_sure and -line.slope * straying.mean() > _AFFORDABLE * line.intercept)
