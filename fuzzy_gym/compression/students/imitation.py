"""DAgger: fitting rules on the states that the students themselves visit."""

import time

import numpy as np

from fuzzy_gym.compression.students.rules import FORBIDDEN, RuleSets
from fuzzy_gym.compression.students.tables.tabulation import action_head
from fuzzy_gym.compression.workshop import Workshop
from fuzzy_gym.runtime.heads import Choice, Continuous, Head
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.tasks.episodes import Episodes

_ROUNDS = 5
# Each restart gives this share of its weight to states in proportion to 1 / time. Some tasks are
# decided by their first few actions, and others by holding a state precisely.
_EARLY_SHARES = (0.0, 0.6, 0.0, 0.25)
_FIRST_STEPS, _LATER_STEPS = 400, 200
_TEACHER_STATES, _STATES_PER_ROUND = 6000, 3000
_STEPS_PER_TRIAL = 2500
_FINALISTS = 4


def imitate(bench: Workshop, n_rules: int, seed: int, deadline: float) -> Policy:
    """The best of several restarts and rounds, judged on the demonstrations' seeds."""
    demonstrations, rng = bench.demonstrations, np.random.default_rng([seed, n_rules])
    space, head = bench.teacher.observation_space, action_head(bench.teacher.action_space)
    restarts = 2 if n_rules == 1 else len(_EARLY_SHARES)  # a linear fit is convex
    data = [_label(bench, head, demonstrations, _TEACHER_STATES, rng)]
    rules = RuleSets(space, head, data[0][0], n_rules, restarts, rng)
    known = len(demonstrations.seeds)
    per_trial = int(np.clip(_STEPS_PER_TRIAL / demonstrations.lengths.mean(), 3, 16))

    def trial(students: list[Policy], count: int, record: bool) -> tuple[list[float], Episodes]:
        chosen = rng.choice(known, min(known, count), replace=False)
        played = bench.task.play_each(students, demonstrations.seeds[chosen], record)
        leads = [float(np.mean(one.returns - demonstrations.returns[chosen])) for one in played]
        return leads, Episodes.join(played)

    snapshots: list[tuple[float, Policy]] = []
    for round_ in range(_ROUNDS):
        features, targets, weights = (np.concatenate(column) for column in zip(*data, strict=True))
        rules.fit(
            features, targets, weights[:, :restarts], _LATER_STEPS if round_ else _FIRST_STEPS
        )
        students = [rules.policy(restart) for restart in range(restarts)]
        leads, played = trial(students, per_trial, record=True)
        snapshots[:0] = zip(leads, students, strict=True)  # ties go to the later round
        if time.time() >= deadline:
            return max(snapshots, key=lambda snapshot: snapshot[0])[1]
        data.append(_label(bench, head, played, _STATES_PER_ROUND, rng))

    ranked = sorted(snapshots, key=lambda snapshot: -snapshot[0])
    finalists = [student for _, student in ranked[:_FINALISTS]]
    return finalists[np.argmax(trial(finalists, 3 * per_trial, record=False)[0])]


def _label(
    bench: Workshop, head: Head, episodes: Episodes, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Some of the visited states, the teacher's answers there, and each restart's weights."""
    # Each episode counts equally: a long one spent standing still would swamp a short fall.
    even, early = 1 / episodes.lengths[episodes.owners], 1 / (1 + episodes.times)
    early /= np.bincount(episodes.owners, early)[episodes.owners]
    chances = (even + early) / 2
    steps = rng.choice(len(chances), count, p=chances / chances.sum())
    features = episodes.features[steps].astype(np.float32)
    weights = (even + np.outer(_EARLY_SHARES, early - even))[:, steps].T / chances[steps, None]
    if isinstance(head, Continuous):
        return features, head.to_outputs(bench.teacher.act(features)), weights
    assert isinstance(head, Choice)
    scores = bench.teacher.scores(features)
    scores = scores - scores.max(axis=1, keepdims=True)
    scores = scores / (np.abs(scores).max() or 1)
    if bench.task.masked:
        scores = np.where(head.allowed(episodes.masks[steps]), scores, FORBIDDEN)
    return features, scores, weights
