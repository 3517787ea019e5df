"""Measuring one policy with no teacher beside it: its return, its endings and its limits."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from scipy import stats

from fuzzy_gym.certification.certificate import LimitResult, describe
from fuzzy_gym.certification.claims import Claim, Verdict, worst_of
from fuzzy_gym.certification.formatting import limit_sentence, number, percent
from fuzzy_gym.certification.limits import Limit
from fuzzy_gym.certification.setup import Setup
from fuzzy_gym.simulation.actors import Player, random_actor
from fuzzy_gym.simulation.conditions import AS_TRAINED, Condition
from fuzzy_gym.simulation.episodes import Episodes
from fuzzy_gym.simulation.executor import Job
from fuzzy_gym.simulation.figures import FLAG, Figures
from fuzzy_gym.simulation.replay_check import ReplayCheck
from fuzzy_gym.simulation.scenario import Seeds
from fuzzy_gym.simulation.task import Task

EPISODES = 100
_PILOT_EPISODES = 16
_PILOT_HORIZON = 1000


@dataclass(frozen=True)
class Measurement:
    """The episodes in one condition, and the claim of each limit on them."""

    condition: Condition
    played: Episodes
    claims: dict[Limit, Claim]
    confidence: float

    @property
    def verdicts(self) -> dict[Limit, Verdict]:
        delta = 1 - self.confidence
        return {limit: claim.verdict(delta, delta / 4) for limit, claim in self.claims.items()}

    @property
    def limits(self) -> list[dict[str, Any]]:
        delta, verdicts = 1 - self.confidence, self.verdicts
        return [
            asdict(
                LimitResult.of(
                    limit, claim, self.played, verdicts[limit], claim.lower_bound(delta), delta
                )
            )
            for limit, claim in self.claims.items()
        ]

    def as_json(self) -> dict[str, Any]:
        played, figures = self.played, self.played.figures
        return {
            "mean_return": float(played.returns.mean()),
            "interval": list(mean_interval(played.returns, self.confidence)),
            "seeds": played.seeds.tolist(),
            "returns": played.returns.tolist(),
            "terminated": int(played.terminated.sum()),
            "figures": {
                key: describe(played, key, figures.kind(key) == FLAG)
                for key in figures.outcome_keys()
            },
            "limits": self.limits,
        } | ({"verdict": worst_of([*self.verdicts.values()])} if self.claims else {})

    def sentences(self) -> list[str]:
        played, facts = self.played, self.as_json()
        returns, worst, (low, high) = played.returns, played.returns.argmin(), facts["interval"]
        return [
            f"Mean return {number(returns.mean())} over {len(played)} episodes "
            f"({percent(self.confidence)} interval {number(low)} to {number(high)}).",
            f"Standard deviation {number(returns.std(), 4)}; worst {number(returns[worst])} "
            f"(seed {played.seeds[worst]}); mean length {played.lengths.mean():.1f} steps.",
            f"{facts['terminated']} terminated and {len(played) - facts['terminated']} timed out.",
            *map(limit_sentence, facts["limits"]),
        ]


def checked_views(
    task: Task, player: Player, setup: Setup, seed: int, spread: Sequence[float] | None
) -> list[Task]:
    """The task as trained and under each condition, after the replay check.

    Noise is a share of `spread`; without one, of the features' spread under this player.
    """
    check = ReplayCheck(task, player, seed)
    if spread is None and setup.conditions:
        played = task.play(player, Seeds("baseline", seed).take(_PILOT_EPISODES), record=True)
        spread = played.features.std(axis=0)
    conditions = check.admit(
        setup.conditions, np.asarray(spread), {limit.key for limit in setup.limits}
    )
    return [task.with_conditions(condition) for condition in (AS_TRAINED, *conditions)]


def measure(
    views: Sequence[Task], player: Player, setup: Setup, seed: int, episodes: int | None
) -> list[Measurement]:
    """With no number of episodes it plays 100 at a time, until the limits are decided.

    It then stops at `max_episodes` in any case.
    """
    pilots = [_pilot(view, player, seed) for view in views if setup.limits]
    figures = Figures.join([seen for _, seen in pilots])
    limits, most = [limit.resolved(figures) for limit in setup.limits], setup.options.max_episodes
    measurements = []
    for index, view in enumerate(views):
        seeds = Seeds("evaluation", seed)
        batches: list[Episodes] = []
        while True:
            count = min(EPISODES, most - sum(map(len, batches))) if episodes is None else episodes
            job = Job(player, view.scenarios(seeds.take(count)))
            batches += view.executor.run_for_verdict([[job]])[0]
            played = Episodes.join(batches)
            claims = {limit: limit.claim(played, pilots[index][0]) for limit in limits}
            measurement = Measurement(view.conditions[0], played, claims, setup.options.confidence)
            is_open = worst_of([*measurement.verdicts.values()]) == "inconclusive"
            if episodes or not is_open or len(played) >= most:
                break
        measurements.append(measurement)
    measurements[0].played.require_complete()
    return measurements


def mean_interval(values: np.ndarray, confidence: float) -> tuple[float, float]:
    """Student's interval, widened to the bootstrap's. It cannot allow for crashes never seen."""
    if np.ptp(values) == 0:
        return float(values[0]), float(values[0])
    options = {"batch": 500, "method": "percentile", "rng": np.random.default_rng(0)}
    drawn = stats.bootstrap((values,), np.mean, confidence_level=confidence, **options)
    plain = stats.t.interval(confidence, len(values) - 1, values.mean(), stats.sem(values))
    ends = [*drawn.confidence_interval, *plain]
    return float(min(ends)), float(max(ends))


def _pilot(view: Task, player: Player, seed: int) -> tuple[Episodes, Figures]:
    """Episodes that set the limits' caps, and the keys that they and random play give."""
    seeds = Seeds("baseline", seed).take(_PILOT_EPISODES)
    played = view.play(player, seeds, record=True)
    random = view.with_horizon(_PILOT_HORIZON).play(
        random_actor(view.action_space, played.actions), seeds
    )
    return played, Figures.join([played.figures, random.figures])
