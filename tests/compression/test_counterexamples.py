"""A failure that is too rare for selection costs one certificate, and is then looked for."""

import gymnasium as gym
import numpy as np

from fuzzy_gym.certification.plan import TestPlan
from fuzzy_gym.certification.sequential import SequentialTest
from fuzzy_gym.compression.counterexamples import RegressionSuite
from fuzzy_gym.options import CertificateOptions
from fuzzy_gym.simulation.actors import PolicyActor
from fuzzy_gym.simulation.conditions import AS_TRAINED, at_the_edges
from fuzzy_gym.simulation.executor import Job
from fuzzy_gym.simulation.task import Task
from tests.plants import Servo, linear, plain_loop


class Gusty(Servo):
    def step(self, action):
        self.load = self.np_random.uniform([2, -1], [4, 0])[0]
        *outcome, _ = super().step(action)
        return *outcome, {"gust": abs(self.load - 3)}


def test_at_the_edges_every_uniform_draw_is_near_an_end_and_a_seed_repeats_it():
    with Task(Gusty) as task:
        view = task.with_conditions(at_the_edges(AS_TRAINED))
        played, again = (view.play(linear(), range(40)) for _ in range(2))
        ordinary = task.play(linear(), range(5))
    starts = played.endpoints[:, 0, 0]
    assert np.all((np.abs(starts) >= 0.96) & (np.abs(starts) <= 1))
    assert 10 < np.sum(starts > 0) < 30
    assert played.figures.values("gust", "min").min() >= 0.96
    assert played.returns.tolist() == again.returns.tolist()
    assert ordinary.returns.tolist() == plain_loop(Gusty(), linear(), range(5)).tolist()


class Crane(gym.Env):
    """Its load tips if it is pulled hard when it is both far out and high, once in 500 starts."""

    observation_space = gym.spaces.Box(-2, 2, (2,), np.float32)
    action_space = gym.spaces.Box(-2, 2, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.x, self.height), self.time = self.np_random.uniform(-1, 1, 2), 0
        return np.float32([self.x, self.height]), {}

    def step(self, action):
        pull = min(max(float(action[0]), -2), 2)
        tipped = bool(self.x + self.height > 1.87 and pull < -0.6)
        self.x, self.time = self.x + 0.5 * pull, self.time + 1
        self.height *= 0.5
        return (
            np.float32([self.x, self.height]),
            -abs(self.x),
            False,
            self.time == 5,
            {"tipped": tipped},
        )


def test_later_students_must_get_through_what_cost_an_earlier_one_its_certificate():
    careful, hasty = linear((-1, 0.5), env=Crane), linear((-1, 0), env=Crane)
    with Task(Crane, teacher := PolicyActor(careful)) as task:
        test_plan = TestPlan(task, teacher, CertificateOptions(max_episodes=1500), seed=0)
        test, suite = SequentialTest(test_plan, hasty, "certificate"), RegressionSuite(test_plan)
        test.run()
        assert test.verdict == "inconclusive"
        assert not suite.counterexamples(hasty)
        worst, *_ = suite.learn_from(test)
        assert Crane().reset(seed=worst.seed)[0].sum() > 1.87
        assert not suite.counterexamples(careful)
        # This one tips the load in the very corner alone, where the certificate never started.
        scenarios = suite.counterexamples(linear((-1, -1), 1.355, Crane))
        (replayed,) = task.executor.run([Job(hasty, scenarios)])
        assert np.all(replayed.endpoints[:, 0] > 0.96)
