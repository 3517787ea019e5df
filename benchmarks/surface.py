"""What is possible on FuzzySurface-v0, by search, and what a random policy does there."""

import math

import numpy as np

from benchmarks import Benchmark, Places, Result
from fuzzy_gym.envs.surface import HOLE, START, SurfaceEnv
from fuzzy_gym.envs.surface_search import best_route, reachable
from fuzzy_gym.envs.terrain import State

FALLEN = 0.2  # the distance from the hole's centre within which the mass counts as lost
EPISODES = 5000


def distance_to_hole(state: State) -> float:
    return math.hypot(state[0] - HOLE.x, state[1] - HOLE.y)


def best_returns(*_: object) -> Result:
    terrain = SurfaceEnv().terrain
    routes = [best_route(terrain, resolution=resolution) for resolution in (0.04, 0.02, 0.01)]
    for sign in (1, -1):
        routes.append(
            best_route(terrain, allowed=lambda s, y=sign: abs(s[0]) > 0.1 or y * s[1] > 0)
        )
    returns = ", ".join(f"{route.episode_return:g}" for route in routes)
    return {"Answer": f"{returns}: at three resolutions, then above and below the hole"}


def escapes(*_: object) -> Result:
    terrain = SurfaceEnv().terrain
    states = [route.end for route in reachable(terrain, [(*START, 0.0, 0.0)])]
    fallen = [state for state in states if distance_to_hole(state) < FALLEN]
    ends = (route.end for route in reachable(terrain, fallen, resolution=0.005))
    farthest = max(map(distance_to_hole, ends))
    return {"Answer": f"from {len(fallen):,} states in it, no actions lead beyond {farthest:.3f}"}


def random_walks(seed: int, _: Places) -> Result:
    env, arrivals, falls = SurfaceEnv(), 0, 0
    for plan in np.random.default_rng(seed).integers(9, size=(EPISODES, 200)).tolist():
        env.reset()
        arrivals += any(env.step(action)[2] for action in plan)
        falls += distance_to_hole(env.state) < FALLEN
    return {"Answer": f"{arrivals / EPISODES:.1%} arrive, {falls / EPISODES:.0%} fall in"}


QUESTIONS = {"Best return": best_returns, "The hole": escapes, "Random walks": random_walks}
BENCHMARKS = {"surface": Benchmark(QUESTIONS, [0])}
