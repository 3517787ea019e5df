from contextlib import closing

import gymnasium as gym
import mujoco
import numpy as np
import pytest

from fuzzy_gym.simulation.actors import FunctionActor
from fuzzy_gym.simulation.env_simulator import PLAIN_LOOP
from fuzzy_gym.simulation.episodes import Ending
from fuzzy_gym.simulation.task import Task

XML = """<mujoco><option timestep="0.01" gravity="0 0 0"/><worldbody><body>
<joint name="rail" type="slide"/><geom size=".1" mass="1"/></body></worldbody>
<actuator><motor joint="rail"/></actuator></mujoco>"""


class Slider(gym.Env):
    """Its reset leaves MuJoCo's warning counters as they are."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self):
        self.model = mujoco.MjModel.from_xml_string(XML)
        self.simulator = {"data": mujoco.MjData(self.model)}

    def reset(self, *, seed=None, options=None):
        data, self.steps = self.simulator["data"], 0
        data.qpos, data.qvel = 1, 0
        return np.float32([1, 0]), {}

    def step(self, action):
        data, self.steps = self.simulator["data"], self.steps + 1
        data.ctrl = action
        mujoco.mj_step(self.model, data, 2)
        state = np.float32([data.qpos[0], data.qvel[0]])
        return state, -min(abs(data.qpos[0]), 1), False, self.steps == 50, {}


class Rebuilt(Slider):
    def reset(self, *, seed=None, options=None):
        self.simulator = {"data": mujoco.MjData(self.model)}
        return super().reset()


def controller(gain):
    return FunctionActor(lambda x: np.float32(-gain * x @ [[10], [5]]))


@pytest.mark.parametrize("plant", [Slider, Rebuilt])
def test_a_blow_up_is_a_diverged_episode_and_the_next_episode_starts_clean(plant):
    def endings(gain):
        return task.play(controller(gain), range(3)).endings.tolist()

    with Task(plant) as task:
        task.execution.mode = PLAIN_LOOP
        assert endings(1) == [Ending.TRUNCATED] * 3
        assert endings(3000) == [Ending.DIVERGED] * 3
        assert endings(1) == [Ending.TRUNCATED] * 3


def test_a_blow_up_in_another_process_is_seen_too():
    from stable_baselines3.common.vec_env import SubprocVecEnv

    with closing(SubprocVecEnv([Slider], start_method="fork")) as vector, Task(vector) as task:
        for gain, ending in ((3000, Ending.DIVERGED), (1, Ending.TRUNCATED)):
            assert task.play(controller(gain), range(2)).endings.tolist() == [ending] * 2
