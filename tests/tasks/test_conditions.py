import gymnasium as gym
import numpy as np
import pytest

from fuzzy_gym import FuzzyGymError
from fuzzy_gym.tasks.actors import Reflex
from fuzzy_gym.tasks.conditions import read_conditions
from fuzzy_gym.tasks.replay import ReplayCheck
from fuzzy_gym.tasks.task import Task
from tests.plants import Servo, linear, pd, plain_loop

SPREAD = np.array([2.0, 10.0])
SEEDS = range(6)
IDLE = Reflex(lambda features: np.zeros((len(features), 1), np.float32))


def play(settings, player=None, env=Servo, seeds=SEEDS):
    """Under the condition, and afterwards as trained on the same instances."""
    player = player or linear()
    with Task(env) as task:
        spread = np.resize(SPREAD, task.observation_space.size)
        (own,) = ReplayCheck(task, player, 0).admit(read_conditions({"it": settings}), spread)
        return [view.play(player, seeds, record=True) for view in (task.under(own), task)]


def test_noise_has_the_asked_size_and_is_the_same_for_any_player():
    noisy, clean = play({"noise": 0.1}, IDLE, seeds=range(100))
    errors = noisy.features - clean.features
    np.testing.assert_allclose(errors.std(axis=0), 0.1 * SPREAD, rtol=0.05)
    np.testing.assert_array_equal(noisy.returns, clean.returns)  # the plant feels none of it
    other, _ = play({"noise": 0.1}, seeds=range(100))
    np.testing.assert_array_equal(other.ends[:, 0], noisy.ends[:, 0])


def test_named_noise_and_bias_are_in_the_features_units():
    changed, clean = play(
        {"noise": {"speed": 0.5}, "bias": {"angle": 0.25}}, IDLE, seeds=range(100)
    )
    errors = changed.features - clean.features
    np.testing.assert_allclose(errors[:, 0], 0.25, atol=1e-5)
    assert errors[:, 1].std() == pytest.approx(0.5, rel=0.05)


def test_delay_equals_a_queue_in_a_plain_loop():
    def late_return(seed):
        queue = [np.zeros(1), np.zeros(1)]
        return plain_loop(Servo(), lambda x: queue.append(pd(x)) or queue.pop(0), [seed])[0]

    np.testing.assert_allclose(play({"delay": 2})[0].returns, list(map(late_return, SEEDS)), 1e-5)


def test_arguments_and_attributes_hold_for_the_episode_and_no_longer():
    env = Servo(inertia=2.0)
    env.load = 0.5
    changed, after = play({"env_kwargs": {"inertia": 2.0}, "set": {"load": 0.5}})
    np.testing.assert_array_equal(changed.returns, plain_loop(env, linear(), SEEDS))
    np.testing.assert_array_equal(after.returns, plain_loop(Servo(), linear(), SEEDS))
    np.testing.assert_array_equal(play({"set": {"load": 1}})[1].returns, after.returns)


@pytest.mark.parametrize("key", ["set", "env_kwargs"])
def test_a_range_is_drawn_for_each_episode_and_is_whole_only_for_a_whole_setting(key):
    class Loaded(Servo):
        def __init__(self, load=0.0, steps=20):
            super().__init__(steps=steps)
            self.load = load

    ranges = {key: {"load": {"low": 1, "high": 3}, "steps": {"low": 2, "high": 4}}}
    played, _ = play(ranges, IDLE, Loaded, range(200))
    first, second = played.features[played.starts], played.features[played.starts + 1]
    loads = second[:, 1] / Servo.dt - first[:, 0]
    np.testing.assert_allclose(np.quantile(loads, [0, 0.25, 0.75, 1]), [1, 1.5, 2.5, 3], atol=0.15)
    assert set(played.lengths) == {2, 3, 4}


def test_longer_episodes():
    policy = linear((0, -2, -1), env=gym.make("Pendulum-v1"))
    longer, after = play({"max_episode_steps": 260}, policy, "Pendulum-v1", [0])
    assert (longer.lengths, after.lengths) == (260, 200)


@pytest.mark.parametrize(
    "path", ["model.body_mass[2]", "model.body_mass.2", "model.body('pole').mass"]
)
def test_a_path_reaches_mujocos_model(path):
    env = gym.make("InvertedPendulum-v5", max_episode_steps=20)
    policy = linear((0.5, 8.0, 0.8, 1.2), env=env)
    changed, after = play({"set": {path: 15.0}}, policy, env)
    np.testing.assert_array_equal(after.returns, plain_loop(env, policy, SEEDS))
    env.unwrapped.model.body_mass[2] = 15.0
    observation, _ = env.reset(seed=0)
    observation, *_ = env.step(policy.predict(observation)[0])
    np.testing.assert_array_equal(changed.features[1], observation)


def test_copies_that_share_a_setting_do_not_meet_each_others_draws():
    class Configured(Servo):
        config = {"load": 0.0}  # noqa: RUF012

        def step(self, action):
            self.load = self.config["load"]
            return super().step(action)

    shared, _ = play({"set": {"config.load": {"low": 1.0, "high": 3.0}}}, IDLE, Configured)
    loads = np.diff(shared.features[:, 1]) / Servo.dt - shared.features[:-1, 0]
    assert all(np.ptp(loads[start : start + 19]) < 1e-3 for start in shared.starts)
    assert len(set(loads[shared.starts].round(3))) == len(SEEDS)
    assert Configured.config == {"load": 0.0}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"nosie": 0.1}, "no setting 'nosie'. Did you mean 'noise'"),
        ({"bias": {"angel": 0.1}}, "no feature 'angel'. Did you mean 'angle'"),
        ({"set": {"laod": 1}}, "no attribute 'laod'. Did you mean 'load'"),
        ({"env_kwargs": {"mass": 2}}, "mass"),
        ({"set": {"inertia": 2.0}}, "set inertia: it has no effect"),
        ({"set": {"angle": 0.5}}, "set angle: it has no effect|no attribute"),
        ({"set": {"load": 1, "inertia": 2.0}, "noise": 0.1}, "set inertia: it has no effect"),
        ({"env_kwargs": {"inertia": 1.0}}, "env_kwargs inertia: it has no effect"),
        ({"max_episode_steps": 500}, "max_episode_steps: it has no effect"),
        ({"noise": 0}, "noise: it has no effect"),
        ({"noise": -0.1}, "must be at least 0"),
        ({"delay": 1.5}, "must be a whole number"),
        ({"delay": 10**6}, "past the limit"),
        ({"set": {"load": "heavy"}}, "must be a number"),
        ({"set": {"load": {"low": 2, "high": 1}}}, "low 2 is above its high 1"),
        ({"set": {"load": {"low": 2}}}, "needs both low and high"),
        ({"set": {"step": 1}}, "is a method"),
        ({"set": {"__class__.dt": 1}}, "not a setting"),
        ({"set": 3}, "must be {name: value}"),
        ({}, "a condition needs"),
    ],
)
def test_a_bad_setting_is_named(settings, cause):
    with pytest.raises(FuzzyGymError, match=cause):
        play(settings)


def test_a_setting_that_only_shows_in_info_has_no_effect():
    class Telling(Servo):
        def step(self, action):
            return *super().step(action)[:4], {"inertia": self.inertia}

    with pytest.raises(FuzzyGymError, match="it has no effect"):
        play(
            {"set": {"inertia": 50.0}}, env=lambda: gym.wrappers.RecordEpisodeStatistics(Telling())
        )


def test_a_file_as_people_type_it_equals_the_mapping(tmp_path):
    text = (
        "\ufeff# the rig\r\noff:\r\n  noise: 5e-2\r\n  delay: '1'\r\n"
        "2: {set: {load: {low: .5, high: 1}}, bias: {angle: -0.02}}\r\n"
    )
    (tmp_path / "rig.yml").write_bytes(text.encode())
    meant = {
        "off": {"delay": 1, "noise": 0.05},
        "2": {"set": {"load": {"low": 0.5, "high": 1}}, "bias": {"angle": -0.02}},
    }
    assert read_conditions(tmp_path / "rig.yml") == read_conditions(meant)


def test_an_error_in_a_file_names_its_line(tmp_path):
    (tmp_path / "rig.yml").write_text("late: {delay: 1}\nnoisy:\n  nosie: 0.1\n")
    with pytest.raises(FuzzyGymError, match=r"rig.yml, line 3: condition 'noisy'.*'nosie'"):
        read_conditions(tmp_path / "rig.yml")


def test_text_stays_out_of_a_conditions_description():
    (own,) = read_conditions(
        {"lab": {"env_kwargs": {"token": "hunter2", "g": {"low": 8.0, "high": 9}}}}
    )
    assert str(own) == "token = <text>, g = 8.0 to 9"
