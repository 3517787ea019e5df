"""The thesis's headline, that fuzzy agents beat hard ones, under what section 4.4 leaves open.

Each variation changes one thing from `surface`. The list was fixed before any of them was run.
"""

import math
from dataclasses import dataclass

import numpy as np

from fuzzy_gym.distributional import mixture
from fuzzy_gym.distributional.jit import kernel
from fuzzy_gym.distributional.partitions import FUZZY, NEAREST, Reader
from fuzzy_gym.distributional.sampling import new_random_state
from fuzzy_gym.envs.surface import GOAL_REWARD, HOLE, OBSTACLES, START, STEP_REWARD
from fuzzy_gym.envs.terrain import PUSHES, Bump, Slopes, Terrain
from fuzzy_gym.experiments.malle import surface
from fuzzy_gym.experiments.malle.surface import LOST, TIME_LIMIT, compiled_advance, compiled_at_goal
from fuzzy_gym.experiments.run import Results, Run, gather
from fuzzy_gym.experiments.tables import mean_std
from fuzzy_gym.fuzzy.fitting import fit_centers

# As with HOLE, each rim's slope first exceeds the agent's push at about 0.256 from the centre.
SHARP_RIM = (Bump(0.0, 0.0, 0.265, -0.35),)
GENTLE_RIM = (Bump(0.0, 0.0, 0.263, -0.124), Bump(0.0, 0.0, 0.5, -0.083))
_N_ACTIONS = len(PUSHES)


@dataclass(frozen=True)
class Variation:
    hole: tuple[Bump, ...] = (HOLE,)
    side: int = surface.BINS  # there are as many representatives as bins: the square of this
    placement: str = "visits"
    fuzzifier: float = surface.FUZZIFIER


VARIATIONS = {
    "as reconstructed": Variation(),
    "sharp rim": Variation(hole=SHARP_RIM),
    "gentle rim": Variation(hole=GENTLE_RIM),
    "no hole": Variation(hole=()),
    "25 representatives": Variation(side=5),
    "400 representatives": Variation(side=20),
    "placed on a grid": Variation(placement="grid"),
    "placed by random walks": Variation(placement="walks"),
    "fuzzifier 1.2": Variation(fuzzifier=1.2),
}


def reproduce(run: Run) -> Results:
    trials = run.trials(_trial)
    tables: dict[str, list[Results]] = {}
    with run.figure("differences", 1, len(surface.RATES), size=(4.2, 3.6), sharey=True) as panels:
        for axes, rate in zip(panels, surface.RATES, strict=True):
            rows = tables[f"Learning rate {rate}: the last two thirds of the episodes"] = []
            for place, name in enumerate(VARIATIONS):
                (hard, hard_lost), (fuzzy, fuzzy_lost) = gather(trials, name, str(rate)).T
                rows.append(
                    {"variation": name, "hard": mean_std(hard), "fuzzy": mean_std(fuzzy)}
                    | {"lost %, hard": hard_lost.mean(), "lost %, fuzzy": fuzzy_lost.mean()}
                    | surface.comparison(fuzzy - hard)
                )
                axes.plot(fuzzy - hard, np.full(len(hard), place), "o", color="C0", alpha=0.6)
            axes.axvline(0, color="black", linewidth=1)
            axes.set_xscale("symlog", linthresh=10)
            axes.xaxis.set_major_formatter("{x:g}")
            axes.set(title=f"Learning rate {rate}", xlabel="fuzzy less hard, for each seed")
        panels[0].set_yticks(range(len(VARIATIONS)), list(VARIATIONS))
        panels[0].invert_yaxis()
    return {"settings": {"episodes": surface.n_episodes(run)}, "tables": tables}


def _trial(run: Run, seed: int) -> Results:
    return {
        name: {
            str(rate): _compare(variation, rate, seed, surface.n_episodes(run))
            for rate in surface.RATES
        }
        for name, variation in VARIATIONS.items()
    }


def _compare(variation: Variation, rate: float, seed: int, episodes: int) -> np.ndarray:
    """Mean returns, then percentages lost, of a hard and a fuzzy agent on the same centres."""
    rng, slopes = np.random.default_rng(seed), Terrain([*variation.hole, *OBSTACLES]).slopes
    ticks = (2 * np.arange(variation.side) + 1) / variation.side - 1
    centers = np.stack(np.meshgrid(ticks, ticks), axis=-1).reshape(-1, 2)
    if variation.placement != "grid":  # the nearest point of a grid is a bin
        walks = variation.placement == "walks"
        length, epsilon = (episodes // 15, 1.0) if walks else (episodes, surface.EPSILON)
        _, visits = train(centers, None, slopes, rate, length, rng, epsilon)
        centers = fit_centers(
            rng.choice(visits, surface.KMEANS_SAMPLES), len(centers), np.ones(2), seed
        )
    scored = np.array(
        [
            train(centers, fuzzifier, slopes, rate, episodes, rng)[0][episodes // 3 :]
            for fuzzifier in (None, variation.fuzzifier)
        ]
    )
    return np.array([scored.mean(axis=1), 100 * (scored == LOST).mean(axis=1)])


def train(
    centers: np.ndarray,
    fuzzifier: float | None,
    slopes: Slopes,
    rate: float,
    episodes: int,
    rng: np.random.Generator,
    epsilon: float = surface.EPSILON,
) -> tuple[np.ndarray, np.ndarray]:
    """Each episode's return, and the positions visited, of K-Means PC or with a fuzzifier F-CDRL.

    Actions depend on the means alone, which two atoms keep exactly.
    """
    kind, exponent = (NEAREST, math.inf) if fuzzifier is None else (FUZZY, 1 / (fuzzifier - 1))
    reader = Reader(
        kind, len(centers), centers=centers.T.copy(), scale=np.ones(2), exponent=exponent
    )
    table = mixture.new_table(
        _N_ACTIONS, len(centers), 2, (-surface.RETURN_RANGE, surface.RETURN_RANGE)
    )
    rule = surface.GAMMA, rate, False, epsilon, new_random_state(rng)
    return _play(reader, table, slopes, episodes, rule)


_act, _update = mixture.act, mixture.update


@kernel
def _play(
    reader: Reader, table: mixture.Table, slopes: Slopes, episodes: int, rule: tuple
) -> tuple[np.ndarray, np.ndarray]:
    returns, visits, count = np.zeros(episodes), np.empty((episodes * TIME_LIMIT + 1, 2)), 0
    masks, greedy = np.ones((1, _N_ACTIONS), np.bool_), np.full(1, mixture.GREEDY)
    rewards, arrived = np.empty(1), np.empty(1, np.bool_)
    for episode in range(episodes):
        state = (START[0], START[1], 0.0, 0.0)
        visits[count] = START
        actions = _act(reader, table, visits[count : count + 1], masks, rule[3], rule[4])
        for _ in range(TIME_LIMIT):
            state = compiled_advance(state, actions[0], slopes)
            count += 1
            visits[count], arrived[0] = state[:2], compiled_at_goal(state)
            rewards[0] = STEP_REWARD + GOAL_REWARD * arrived[0]
            returns[episode] += rewards[0]
            before, after = visits[count - 1 : count], visits[count : count + 1]
            step = before, actions, rewards, after, arrived, masks, greedy
            actions, _ = _update(reader[:], table[:], *step, *rule)
            if arrived[0]:
                break
    return returns, visits[:count]
