"""Exact returns of policies on tasks with discrete states, by dynamic programming."""

from functools import cache
from typing import Any

import numpy as np

from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.simulation.environment.wrapper_stack import time_limit
from fuzzy_gym.simulation.task import MAX_UNLIMITED_STEPS


def tabular_model(env: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Chances (S, A, S) of going on to each state, mean rewards (S, A) and first states (S,)."""
    if hasattr(env, "transitions"):
        return env.transitions, env.rewards, env.initial_distribution
    shape = env.observation_space.n, env.action_space.n
    moves, rewards = np.zeros((*shape, shape[0])), np.zeros(shape)
    for state, action in np.ndindex(shape):
        for chance, after, reward, terminated in env.P[state][action]:
            moves[state, action, after] += chance * (not terminated)
            rewards[state, action] += chance * reward
    return moves, rewards, env.initial_state_distrib


def exact_returns(env: Any, policy: Policy, gamma: float) -> tuple[float, float]:
    """The expected return of the policy, and of the one that is optimal under the discount."""
    if env.spec.id == "Blackjack-v1":
        return blackjack(policy), blackjack(None)
    moves, rewards, start = tabular_model(env.unwrapped)
    states, q = np.arange(len(start)), np.zeros_like(rewards)
    for _ in range(2000):
        q, before = rewards + gamma * (moves @ q.max(axis=1)), q
        if np.allclose(q, before, rtol=1e-10, atol=0):
            break

    def expected(actions: np.ndarray) -> float:
        values, chain = np.zeros(len(start)), moves[states, actions]
        for _ in range(time_limit(env) or MAX_UNLIMITED_STEPS):
            values = rewards[states, actions] + chain @ values
        return float(start @ values)

    return expected(policy.predict(states)[0]), expected(q.argmax(axis=1))


def blackjack(policy: Policy | None) -> float:
    """The expected return of a policy, or of the best, under Blackjack-v1's rules."""
    cards = [min(card, 10) for card in range(1, 14)]

    def points(hard: int, ace: bool) -> int:
        return hard + 10 * (ace and hard <= 11)

    @cache
    def stick(player: int, natural: bool, hard: int, ace: bool, n_cards: int) -> float:
        dealer = points(hard, ace)
        if dealer < 17:
            hands = ((hard + card, ace or card == 1, n_cards + 1) for card in cards)
            return float(np.mean([stick(player, natural, *hand) for hand in hands]))
        if dealer > 21 or (natural and (dealer, n_cards) != (21, 2)):
            return 1.0
        return float(np.sign(player - dealer))

    @cache
    def play(hard: int, ace: bool, upcard: int, first: bool) -> float:
        if hard > 21:
            return -1.0
        player = points(hard, ace)
        values = (
            stick(player, first and player == 21, upcard, upcard == 1, 1),
            float(np.mean([play(hard + card, ace or card == 1, upcard, False) for card in cards])),
        )
        if policy is None:
            return max(values)
        return values[int(policy.predict((player, upcard, int(player != hard)))[0])]

    deals = ((a + b, 1 in (a, b), upcard) for a in cards for b in cards for upcard in cards)
    return float(np.mean([play(*deal, True) for deal in deals]))
