"""`fuzzy-gym plot` draws every kind of policy, and draws the right numbers."""

import gymnasium as gym
import matplotlib
import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image

from fuzzy_gym.agents import CDRL, FCDRL
from fuzzy_gym.cli.main import main
from fuzzy_gym.reports import drawing
from fuzzy_gym.reports.maps import Plane
from fuzzy_gym.reports.overview import plot
from fuzzy_gym.runtime.errors import FuzzyGymError
from fuzzy_gym.runtime.numbers import Numbers
from fuzzy_gym.runtime.partitions import Lattice, Whole
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.tables import Dense, Sloped
from fuzzy_gym.simulation.environment.recipe import EnvRecipe
from fuzzy_gym.simulation.environment.spaces import from_gymnasium
from tests.export.policies import EVERY_KIND, TORQUE, box, make_policy, scores
from tests.runtime.test_memory import balancer, without_speeds

QUICK = ["no terms", "pruned rules", "network with memory"]


@pytest.fixture
def panels(monkeypatch):
    """The next figure's axes by the first word of their titles, in place of a file."""
    found = {}

    def keep(figure, path):
        found.update({axes.get_title("left").split(":")[0]: axes for axes in figure.axes})
        found["heading"] = figure.get_suptitle()

    monkeypatch.setattr(drawing, "save", keep)
    return found


@pytest.fixture(scope="module")
def walker():
    return CDRL("TablePolicy", "ChainWalk-v0", seed=0).learn(1500)


def linear(slopes, space=None):
    table = Sloped(Numbers.of([[0]]), Numbers.of([[slopes]]))
    return Policy(space or box(len(slopes)), Whole(len(slopes)), table, TORQUE)


@pytest.mark.parametrize(
    "kind",
    [pytest.param(kind, marks=() if kind in QUICK else pytest.mark.slow) for kind in EVERY_KIND],
)
def test_every_kind_of_policy_is_drawn_without_an_environment(kind, tmp_path):
    notes = plot(make_policy(kind), tmp_path / "policy.png")
    assert "--env" in notes[-1]
    assert np.asarray(Image.open(tmp_path / "policy.png")).std() > 10


def test_maps_have_the_first_feature_across_and_the_second_up(panels):
    space = from_gymnasium(spaces.MultiDiscrete([3, 2], start=[5, 0]))
    table = Dense(Numbers.of([[0, margin] for margin in (1, 2, 3, 4, 5, -6)]))
    plot(Policy(space, Lattice((3, 2), (5, 0)), table, scores(2)), "unused.png")
    [margins], [actions] = panels["Margin"].images, panels["Policy"].images
    np.testing.assert_array_equal(margins.get_array(), [[1, 3, 5], [2, 4, 6]])
    assert (margins.origin, list(margins.get_extent())) == ("lower", [4.5, 7.5, -0.5, 1.5])
    colors = [[matplotlib.colors.to_hex(pixel) for pixel in row] for row in actions.get_array()]
    assert colors == [[drawing.ORANGE] * 3, [drawing.ORANGE, drawing.ORANGE, drawing.BLUE]]


def test_a_learners_values_and_distributions_are_its_own(walker, panels):
    plot(walker, "unused.png", at=[3], episodes=2)
    [curve] = panels["Value"].patches
    np.testing.assert_allclose(curve.get_data().values, walker.q_values(np.arange(10)).max(axis=1))
    means = [tick.get_xdata()[0] for tick in panels["Return distributions"].lines]
    np.testing.assert_allclose(means, walker.q_values(3), atol=1e-4)


@pytest.mark.slow
def test_the_surface_shows_its_terrain_and_the_route(panels):
    agent = FCDRL("TablePolicy", "FuzzySurface-v0", n_clusters=8, seed=0, learning_starts=300)
    plot(agent.learn(400), "unused.png", episodes=1)
    for name in ("Partition", "Value", "Policy"):
        [goal] = panels[name].patches
        assert goal.center == (0.8, 0.45)
    np.testing.assert_allclose(panels["Policy"].lines[-1].get_xydata()[0], [-0.8, -0.45])


def test_returns_are_those_of_the_seeded_episodes(panels):
    policy, expected = linear([0, -2, -0.5]), []
    env = gym.make("Pendulum-v1")
    for seed in (7, 8):
        observation, total = env.reset(seed=seed)[0], 0
        for _ in range(200):
            observation, reward, *_ = env.step(policy.predict(observation)[0])
            total += reward
        expected.append(total)
    plot(policy, "unused.png", "Pendulum-v1", episodes=2, seed=7)
    np.testing.assert_allclose(panels["Measured returns"].lines[0].get_ydata(), sorted(expected))
    assert "slice at obs[0]" in panels["heading"] and "Policy in visited states" in panels


def test_a_bandit_gets_only_its_distributions(panels):
    plot(CDRL("TablePolicy", "BanditTurntable-v0", seed=0).learn(300), "unused.png", episodes=1)
    assert set(panels) == {"heading", "Return distributions"}


def test_the_features_that_matter_are_shown_over_the_range_visited():
    visited = np.random.default_rng(0).uniform(-1, 1, (500, 6)).astype(np.float32)
    wide = from_gymnasium(spaces.Box(-3e38, 3e38, (6,)))
    plane = Plane.of(linear([0, 0.5, 0.01, 0, -0.4, 0], wide), visited)
    assert plane.plotted == (1, 4)
    assert all(1 < points[-1] < 1.3 and -1.3 < points[0] < -1 for points in plane.points)
    assert (visited == plane.reference).all(axis=1).any()


def test_a_sine_is_not_shown_against_its_cosine():
    angle, speed = np.random.default_rng(0).uniform(-np.pi, np.pi, (2, 2000))
    visited = np.float32([np.cos(angle), np.sin(angle), speed]).T
    assert 2 in Plane.of(linear([0.3, 0.3, 0.05]), visited).plotted


def test_names_stay_text_and_the_users_style_stays_theirs(tmp_path):
    space = from_gymnasium(spaces.Dict({r"$\nonsense{$ <b>": spaces.Box(-1, 1, (3,))}))
    with matplotlib.rc_context({"font.size": 31}):
        plot(linear([1, 1, 0], space), tmp_path / "policy.svg", episodes=0)
        assert matplotlib.rcParams["font.size"] == 31
    assert "<b>" not in (tmp_path / "policy.svg").read_text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"features": [0, 0]}, "different features"),
        ({"features": [3]}, "from 0 to 2"),
        ({"at": [1, 2]}, "3 finite numbers"),
        ({"at": [1, 2, np.nan]}, "3 finite numbers"),
        ({"episodes": -1}, "negative"),
        ({"env": "CartPole-v1"}, "observations are"),
        ({"path": "policy.txt"}, r"\.png"),
    ],
)
def test_bad_options_are_named(options, cause, tmp_path):
    with pytest.raises(FuzzyGymError, match=cause):
        plot(linear([1, 1, 1]), **{"path": tmp_path / "policy.png"} | options)


def test_the_command_keeps_an_existing_picture(walker, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(walker, "recipe", EnvRecipe("Gone-v0"))
    walker.save("walker.zip")
    (tmp_path / "walker.png").write_text("mine")
    assert main(["plot", "walker.zip"]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert (tmp_path / "walker.png").read_text() == "mine"
    assert main(["plot", "walker.zip", "--overwrite"]) == 0
    assert "No episodes were played: cannot find the environment" in capsys.readouterr().out
    assert Image.open("walker.png").format == "PNG"


@pytest.mark.parametrize(
    "kind", ["two gains", "PI", pytest.param("pruned network", marks=pytest.mark.slow)]
)
def test_names_stay_text(kind, tmp_path):
    policy = make_policy(kind)
    names = [f"$\\nonsense{i}$" for i in range(9)]
    policy = policy.named(
        names[: policy.observation_space.size], names[-policy.action_space.size :]
    )
    plot(policy, tmp_path / "policy.svg")
    assert "<!-- $\\nonsense8$ -->" in (tmp_path / "policy.svg").read_text()


def test_a_memory_is_drawn_as_further_features_along_real_episodes(panels):
    plot(
        balancer().named(["x", "angle"]), "unused.png", without_speeds, features=[1, 3], episodes=1
    )
    assert "Mean return 500" in panels["heading"]
    visited = panels["Policy in visited states"]
    assert (visited.get_xlabel(), visited.get_ylabel()) == ("angle", "change in angle")
    assert 0 < np.abs(visited.collections[0].get_offsets()[:, 1]).max() < 0.02
