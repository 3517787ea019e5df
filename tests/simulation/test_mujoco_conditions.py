"""A condition on a MuJoCo model must play as the model compiled from the edited XML."""

from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np
import pytest

from fuzzy_gym import FuzzyGymError
from fuzzy_gym.simulation.actors import FunctionActor
from tests.plants import linear, plain_loop
from tests.simulation.test_conditions import play

XML = """<mujoco><compiler angle="radian"/><option timestep="{timestep}" gravity="0 0 {gravity}"/>
<asset><mesh name="wedge" vertex="0 0 0 .2 0 0 0 .1 0 0 0 .3 .1 .1 .1"/></asset>
<worldbody><geom name="floor" type="plane" size="5 5 .1" friction="{friction}"/>
<body name="cart" pos="0 0 1"><joint name="rail" type="slide" axis="1 0 0" damping="{damping}"/>
  <geom type="box" size=".1 .1 .1" mass="{cart}"/>
  <body name="arm"><joint name="hip" axis="0 1 0" armature="{armature}" stiffness="{stiffness}"
      frictionloss="{dry}" range="{range}"/>
    <geom type="capsule" fromto="0 0 0 .1 0 -.4" size=".03" mass="{rod}"/>
    <geom type="mesh" mesh="wedge" pos=".1 0 -.4" mass="{wedge}"/>
    <body name="hand" pos="{reach} 0 -.5" gravcomp="{gravcomp}"><joint name="wrist" axis="0 1 0"/>
      <inertial pos="{centre} 0 -.1" mass="{hand}" diaginertia="{inertia}"/>
      <geom size=".05"/></body></body></body>
<body name="puck" pos="2 0 .09"><freejoint/><geom type="box" size=".1 .1 .1" friction=".1"/></body>
</worldbody><actuator><motor joint="rail" gear="{gear}" forcerange="{forces}"/>
<position joint="wrist" kp="{kp}"/></actuator></mujoco>"""
USUAL = {
    "timestep": 0.005, "gravity": -9.81, "friction": 1, "damping": 0, "cart": 1, "armature": 0,
    "stiffness": 0, "dry": 0, "range": "0 0", "rod": 0.5, "wedge": 0.25, "reach": 0.1,
    "gravcomp": 0, "centre": 0.02, "hand": 0.3, "inertia": ".01 .01 .01", "gear": 5,
    "forces": "0 0", "kp": 2,
}  # fmt: skip
PUSH = FunctionActor(lambda features: np.ones((len(features), 2), np.float32))


class Crane(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (10,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, **edits):
        self.model = mujoco.MjModel.from_xml_string(XML.format(**USUAL | edits))
        self.data = mujoco.MjData(self.model)
        self.start = self.data.qpos.copy()
        self.weight = -self.model.body("hand").mass[0] * self.model.opt.gravity[2]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos, self.steps = self.start, 0
        self.data.qvel[:4] = self.np_random.uniform(1, 2, 4)
        return self.data.qpos.copy(), {}

    def step(self, action):
        self.data.ctrl, self.steps = action, self.steps + 1
        mujoco.mj_step(self.model, self.data, 4)
        reward = self.weight + self.data.qpos.sum()
        return self.data.qpos.copy(), reward, False, self.steps == 25, {}


class SharedCrane(Crane):
    model = Crane().model

    def __init__(self):
        self.data = mujoco.MjData(self.model)
        self.start, self.weight = self.data.qpos.copy(), 0.0


def returns(env):
    return plain_loop(env, lambda _: np.ones(2, np.float32), range(2))


@pytest.mark.parametrize(
    ("fields", "edits"),
    [
        ({"body('cart').mass": 3}, {"cart": 3}),
        ({"body_mass[2]": 3}, {"rod": 2, "wedge": 1}),
        ({"body_mass.3": 2}, {"hand": 2}),
        ({"body_mass[1:4]": 3}, {"cart": 3, "rod": 2, "wedge": 1, "hand": 3}),
        ({"body('hand').inertia": [0.2, 0.3, 0.2]}, {"inertia": ".2 .3 .2"}),
        ({"body_ipos[3, 0]": 0.2}, {"centre": 0.2}),
        ({"body('hand').pos[0]": 0.3}, {"reach": 0.3}),
        ({"body_gravcomp[3]": 1}, {"gravcomp": 1}),
        ({"joint('hip').armature": 0.5, "dof_frictionloss[1]": 1}, {"armature": 0.5, "dry": 1}),
        ({"dof_damping[0]": 4, "jnt_stiffness[1]": 3}, {"damping": 4, "stiffness": 3}),
        ({"joint('hip').range": [-0.1, 0.1]}, {"range": "-.1 .1"}),
        ({"geom('floor').friction[0]": 0.3}, {"friction": 0.3}),
        ({"actuator_gear[0, 0]": 9}, {"gear": 9}),
        ({"actuator_forcerange[0]": [-0.2, 0.2]}, {"forces": "-.2 .2"}),
        ({"actuator_gainprm[1, 0]": 6}, {"kp": 6}),
        ({"opt.gravity[2]": -3, "opt.timestep": 0.002}, {"gravity": -3, "timestep": 0.002}),
    ],
)
def test_a_field_gives_the_model_of_the_edited_xml_and_is_put_back(fields, edits):
    settings = {"set": {f"model.{path}": value for path, value in fields.items()}}
    changed, after = play(settings, PUSH, Crane, range(2))
    np.testing.assert_allclose(changed.returns, returns(Crane(**edits)), rtol=1e-7)
    np.testing.assert_array_equal(after.returns, returns(Crane()))


def test_copies_that_share_a_model_get_the_edited_one_and_leave_it_as_it_was():
    before, edited = returns(SharedCrane()), Crane(rod=2, wedge=1)
    edited.weight = 0.0
    changed, _ = play({"set": {"model.body_mass[2]": 3}}, PUSH, SharedCrane, range(2))
    np.testing.assert_allclose(changed.returns, returns(edited), rtol=1e-7)
    np.testing.assert_array_equal(returns(SharedCrane()), before)


def test_gymnasiums_own_model(tmp_path):
    env = gym.make("InvertedPendulum-v5", max_episode_steps=20)
    policy, mass = linear((0.5, 8.0, 0.8, 1.2), env=env), env.unwrapped.model.body("pole").mass[0]
    changed, after = play({"set": {"model.body('pole').mass": 3 * mass}}, policy, env, range(2))
    np.testing.assert_array_equal(after.returns, plain_loop(env, policy, range(2)))
    text = Path(env.unwrapped.fullpath).read_text()
    text = text.replace('name="cpole"', 'name="cpole" density="3000"')
    (tmp_path / "heavy.xml").write_text(text)
    heavy = gym.make("InvertedPendulum-v5", xml_file=str(tmp_path / "heavy.xml"))
    observation, _ = heavy.reset(seed=0)
    for _ in range(5):
        observation, *_ = heavy.step(policy.predict(observation)[0])
    np.testing.assert_allclose(changed.features[5], observation, rtol=1e-6)


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        ("model.geom_size[1]", 0.2, "from geom_size .* env_kwargs"),
        ("model.geom('floor').contype", 0, "from geom_contype"),
        ("model.body_subtreemass[1]", 9, "from body_subtreemass"),
        ("model.body('puck').pos", 1, "from body_pos"),
        ("model.body('puck').ipos", 0.05, "MuJoCo cannot follow it"),
        ("model.qpos0[1]", 0.2, "from qpos0"),
        ("model.nq", 3, "cannot be set"),
        ("model.body_mass[1]", {"low": -1, "high": 2}, "a mass must be above 0"),
        ("model.body_inertia[3]", [1, 1, 3], "no body has such an inertia"),
        ("model.body_inertia[3]", [1, 1], "cannot be set"),
        ("model.jnt_range[1]", 0.5, "a lower bound and a higher one"),
        ("model.body('leg').mass", 1, "no entry 'leg'"),
        ("data.qvel[0]", 1, "reset overwrites it"),
        ("masses[1]", 2, "Write it as model.body_mass"),
    ],
)
def test_what_cannot_be_followed_is_refused(path, value, cause):
    class WithView(Crane):
        def __init__(self):
            super().__init__()
            self.masses = self.model.body_mass

    with pytest.raises(FuzzyGymError, match=f"condition 'it', set .*{cause}"):
        play({"set": {path: value}}, PUSH, WithView)
