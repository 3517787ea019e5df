import tracemalloc

import gymnasium as gym
import numpy as np

from fuzzy_gym.certification import plan
from fuzzy_gym.options import CertificateOptions
from fuzzy_gym.simulation.actors import FunctionActor
from fuzzy_gym.simulation.task import Task


class Wide(gym.Env):
    observation_space = gym.spaces.Box(-99, 99, (400,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = self.np_random.uniform(-1, 1, 400).astype(np.float32), 0
        return self.x.copy(), {}

    def step(self, action):
        self.x[0] += 0.1 * action[0]
        self.time += 1
        return self.x.copy(), -abs(float(self.x[0])), False, self.time == 150, {}


def test_a_baseline_records_only_the_steps_that_a_student_is_trained_on(monkeypatch):
    monkeypatch.setattr(plan, "MAX_TRAINING_STATES", 3000)
    teacher = FunctionActor(lambda features: -features[:, :1])
    with Task(Wide, teacher) as task:
        tracemalloc.start()
        baseline = plan.TestPlan(task, teacher, CertificateOptions(), 0).as_trained.baseline
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert (len(baseline.demonstrations.features), len(baseline.teacher)) == (3000, 64)
    assert peak < 5 * baseline.demonstrations.features.nbytes
