import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from fuzzy_gym import FuzzyGymError
from fuzzy_gym.simulation.actors import FunctionActor, PolicyActor, UniformActor, random_actor
from fuzzy_gym.simulation.episodes import RUIN, Ending
from fuzzy_gym.simulation.figures import CHATTER, FLAG, NUMBER, SATURATION, WHOLE
from fuzzy_gym.simulation.scenario import PURPOSES, Seeds
from fuzzy_gym.simulation.task import Task
from tests.plants import Servo, linear, plain_loop


def lean(features):
    return (features[..., 2] > 0).astype(int)


def play(env, player, seeds=range(3), **options):
    with Task(env) as task:
        return task.play(player, seeds, **options)


def test_lockstep_episodes_equal_a_plain_loop():
    seeds = np.random.default_rng(0).permutation(80).tolist()
    with Task("CartPole-v1") as task:
        (played,) = task.play_each(
            [FunctionActor(lean)], seeds, record=True
        )  # more than play at once
        assert task.steps == played.lengths.sum()
    env = gym.make("CartPole-v1")
    for episode, seed in enumerate(seeds):
        shown, done = [env.reset(seed=seed)[0]], False
        while not done:
            observation, _, done, _, _ = env.step(lean(shown[-1]))
            shown.append(observation)
        own = played.select([episode])
        assert own.returns == own.lengths == len(shown) - 1
        assert own.endings == Ending.TERMINATED
        np.testing.assert_array_equal(own.features, shown[:-1])
        np.testing.assert_array_equal(own.actions, lean(np.array(shown[:-1])))
        assert played.times[played.episode_indices == episode].tolist() == list(
            range(len(shown) - 1)
        )
        np.testing.assert_array_equal(own.endpoints[0], [shown[0], shown[-1]])


def test_an_endless_episode_gets_a_message():
    played = play(lambda: Servo(steps=-1), linear(), [0])
    with pytest.raises(FuzzyGymError, match=r"did not end within 20,000.*max_episode_steps"):
        played.require_complete()


@pytest.mark.parametrize("fault", ["reward", "observation", "overflow"])
def test_an_episode_whose_numbers_break_is_ruined_and_the_others_go_on(fault):
    class Fragile(Servo):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            if self.np_random_seed != 1 or self.time < 5:
                return observation, reward, *rest
            if fault == "overflow":
                raise OverflowError
            return (
                (observation, np.nan, *rest)
                if fault == "reward"
                else (observation * np.inf, 0, *rest)
            )

    played = play(Fragile, linear())
    assert played.endings.tolist() == [Ending.TRUNCATED, Ending.DIVERGED, Ending.TRUNCATED]
    expected = plain_loop(Servo(), linear(), range(3))
    np.testing.assert_allclose(played.returns, [expected[0], RUIN, expected[2]])
    with pytest.raises(FuzzyGymError, match=r"non-finite reward or observation at step 5.*seed 1"):
        played.require_complete()


class OneArray(Servo):
    def observe(self):
        self.shown = getattr(self, "shown", np.zeros(2, np.float32))
        self.shown[:] = self.angle, self.speed
        return self.shown


class RowAfterReset(Servo):
    def observe(self):
        return super().observe()[None] if self.time else list(super().observe())


class RewardInAnArray(Servo):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, np.array([reward]), *rest


class ClipsInPlace(Servo):
    def step(self, action):
        outcome = super().step(action)
        action[:] = 0
        return outcome


@pytest.mark.parametrize("habit", [OneArray, RowAfterReset, RewardInAnArray, ClipsInPlace])
def test_an_environments_habits_change_nothing(habit):
    played, usual = (play(env, linear(), record=True) for env in (habit, Servo))
    for name in ("returns", "features", "actions", "endpoints"):
        np.testing.assert_array_equal(getattr(played, name), getattr(usual, name))


def test_a_wrong_shape_and_a_reward_of_several_numbers_are_named():
    with pytest.raises(FuzzyGymError, match=r"observation has shape \(4,\), and its space \(2,\)"):
        play(gym.wrappers.TransformObservation(Servo(), lambda x: np.tile(x, 2), None), linear())
    with pytest.raises(FuzzyGymError, match="the reward must be one number"):
        play(gym.wrappers.TransformReward(Servo(), lambda r: np.array([r, r])), linear())


class Valves(gym.Env):
    observation_space, action_space = spaces.Discrete(1), spaces.MultiDiscrete([2, 2])

    def __init__(self, masks):
        self.action_masks = lambda: masks

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(action.dot([1, 10]).item()), True, False, {}


@pytest.mark.parametrize(
    "masks",
    [
        [False, True, True, False],
        np.array([0, 1, 1, 0]),
        np.array([[0.0, 1], [1, 0]]),
        [np.array([False, True]), [True, False]],
        np.array([[0, 1, 1, 0]], np.int8),
    ],
)
def test_every_form_of_mask_is_obeyed(masks):
    with Task(lambda: Valves(masks)) as task:
        space = task.action_space
        for actor in (
            UniformActor(space, space.low, space.high),
            UniformActor(space, space.low, space.low),
        ):
            assert set(task.play(actor, range(20)).returns) == {1}


def test_discrete_actions_are_numpy_integers():
    kinds = set()
    env = gym.wrappers.TransformAction(
        gym.make("CartPole-v1"), lambda a: kinds.add(type(a)) or a, None
    )
    play(env, FunctionActor(lean))
    assert kinds == {np.int64}


def test_random_play_keeps_to_the_teachers_range_only_where_bounds_say_nothing():
    class Wide(Servo):
        action_space = spaces.Box(np.float32([-np.inf, -1e6, -3]), np.float32([np.inf, 1e6, 3]))

    with Task(Wide) as task:
        actor = random_actor(task.action_space, np.array([[-1, 0, 0], [2, 1, 0.5]]))
        actions = task.play(actor, range(30), record=True).actions
    np.testing.assert_allclose(
        [actions.min(0), actions.max(0)], [[-1, 0, -3], [2, 1, 3]], atol=0.06
    )


def test_info_is_summarised_for_each_episode():
    class Chatty(Servo):
        def step(self, action):
            *outcome, _ = super().step(action)
            t = self.time
            info = {"t": t, "late": t > 2, "on": t % 2, "stage": "near dock", "nothing": None}
            info |= {"id": f"run {t + 1000}", "password": "hunter", "state": Ending.CUT}
            info |= {"gauges": pd.Series({"level": 0.5, "flow": 2.0})}
            info |= {"motor": {"amps": np.array([t, -t])}, "frame": np.zeros((9, 9))}
            return *outcome, info | ({"once": 7.5} if t == 2 and self.np_random_seed else {})

    figures = play(lambda: Chatty(steps=4), linear(), [0, 1]).figures
    ours = {CHATTER, SATURATION}
    assert set(figures.table) - ours == {
        "t",
        "late",
        "on",
        "motor.amps[0]",
        "motor.amps[1]",
        "once",
        "stage=near dock",
        "state=CUT",
        "state",
        "id",
        "password",
        "gauges.level",
        "gauges.flow",
    }
    assert [figures.values("t", name)[0] for name in ("mean", "max", "min", "last")] == [
        2.5,
        4,
        1,
        4,
    ]
    assert figures.values("motor.amps[1]", "mean").tolist() == [-2.5, -2.5]
    np.testing.assert_array_equal(figures.values("once", "mean"), [np.nan, 7.5])
    assert [figures.kind(key) for key in ("once", "t", "on", "late")] == [
        NUMBER,
        WHOLE,
        WHOLE,
        FLAG,
    ]
    assert figures.values("on", "changes").tolist() == [3, 3]


def test_chatter_and_saturation_by_hand():
    volts = iter([12.0, 6.0, -20.0, -12.0])
    actor = FunctionActor(lambda _: np.array([[next(volts)]]))
    figures = play(lambda: Servo(steps=4), actor, [0]).figures
    assert figures.values(CHATTER, "mean") == pytest.approx((6 + 18 + 0) / 3 / 24)
    assert figures.values(SATURATION, "mean") == 3 / 4


def test_one_actuator_of_many_that_chatters_is_not_averaged_away():
    env = type("Wide", (Servo,), {"action_space": spaces.Box(-12, 12, (8,), np.float32)})
    signs = iter([1, -1, 1, -1])
    actor = FunctionActor(lambda _: 12.0 * next(signs) * np.eye(8)[[5]])
    figures = play(lambda: env(steps=4), actor, [0]).figures
    for key in (CHATTER, SATURATION):
        assert figures.values(key, "mean") == 1
        assert [figures.values(f"{key}[{i}]", "mean")[0] for i in range(8)] == [*np.eye(8)[5]]


def test_a_student_can_answer_along_anothers_episodes():
    played = play(Servo, linear(), record=True)
    expected = (played.features @ [-2, -1] + 0.5).clip(-12, 12)
    np.testing.assert_allclose(
        PolicyActor(linear((-2, -1), 0.5)).along(played)[:, 0], expected, atol=1e-6
    )


def test_names_come_from_the_caller_then_metadata_then_keys():
    class Keyed(Servo):
        metadata = {}  # noqa: RUF012
        observation_space = spaces.Dict(level=spaces.Box(0, 1), pump=spaces.Box(0, 1, (2,)))

    def names(env, **options):
        with Task(env, **options) as task:
            return task.observation_space.names() + task.action_space.names("action")

    assert names(Servo) == ["angle", "speed", "volts"]
    assert names(Servo, feature_names=["θ", "ω"]) == ["θ", "ω", "volts"]
    assert names(Keyed) == ["level", "pump[0]", "pump[1]", "action[0]"]
    stacked = names(gym.wrappers.FrameStackObservation(Servo(), 2))
    assert stacked[:4] == ["angle[t-1]", "speed[t-1]", "angle[t]", "speed[t]"]
    with pytest.raises(FuzzyGymError, match="3 names were given for 2"):
        names(Servo, feature_names=["a", "b", "c"])
    with pytest.raises(FuzzyGymError, match="'a' repeats"):
        names(Servo, feature_names=["a", "a"])


@pytest.mark.parametrize(
    ("env", "period"),
    [
        (Servo, 0.1),
        (lambda: gym.wrappers.MaxAndSkipObservation(Servo(), 3), 0.3),
        ("CartPole-v1", 0.02),
        ("InvertedPendulum-v5", 0.04),
        ("MountainCar-v0", None),
    ],
)
def test_the_control_period(env, period):
    with Task(env) as task:
        assert task.control_period(task.action_space.unflatten(task.action_space.high))[0] == period


def test_purposes_never_share_a_seed():
    ranges = [{s // 10**8 for k in range(20) for s in Seeds(p, k).take(50)} for p in PURPOSES]
    assert len(set.union(*ranges)) == sum(map(len, ranges))
