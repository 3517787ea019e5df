"""`evaluate --replay` draws and films the episodes that it prints, and never fails for them."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import fuzzy_gym
from fuzzy_gym.cli.main import main
from fuzzy_gym.reports import replays
from tests.reports.tanks import ID, drain

pytestmark = pytest.mark.filterwarnings("ignore:Glyph .* missing")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A student that drains the tank, and a file that fills it, to stand as the teacher."""
    folder = tmp_path_factory.mktemp("saved")
    options = {"method": "rules", "components": 1, "max_episodes": 2, "n_jobs": 1}
    fuzzy_gym.compress(drain, ID, **options).save(folder / "small" / "policy.zip")
    fuzzy_gym.compress(lambda seen: np.ones(1), ID, **options).save(folder / "other.zip")
    return folder


@pytest.fixture
def run(saved, tmp_path, monkeypatch, capsys):
    def run(*arguments):
        assert main(["evaluate", str(saved / "small"), "--env", ID, *map(str, arguments)]) == 0
        printed = capsys.readouterr()
        return printed.out, printed.err.splitlines()

    monkeypatch.chdir(tmp_path)
    return run


def levels(file, seed, **settings):
    """The first level at each step of a plain loop, and the return."""
    policy, env = fuzzy_gym.load_policy(file), gym.make(ID, **settings)
    seen, total, ends = [env.reset(seed=seed)[0]], 0, []
    while not any(ends):
        observation, reward, *ends, _ = env.step(policy.predict(seen[-1])[0])
        seen, total = [*seen, observation], total + reward
    return np.array(seen)[:, 0], total


def test_the_video_shows_each_sides_own_episode_in_its_condition(run, saved):
    moviepy = pytest.importorskip("moviepy")
    Path("rig.yml").write_text("../strong: {env_kwargs: {gain: 0.4}}")
    out, _ = run(
        "--replay", 3, "--against", saved / "other.zip", "--conditions", "rig.yml", "--json"
    )
    written = {f"small-3{where}.{kind}" for where in ("", "-strong") for kind in ("png", "mp4")}
    assert {path.name for path in Path("replays").iterdir()} == written
    result = json.loads(out)["conditions"]["../strong"]
    sides = [levels(saved / name, 3, gain=0.4) for name in ("other.zip", "small")]
    assert [*result["teacher"]["returns"], *result["returns"]] == [total for _, total in sides]
    assert len(sides[0][0]) < len(sides[1][0]) == 13
    with moviepy.VideoFileClip("replays/small-3-strong.mp4") as clip:
        assert clip.fps == 4
        for step, frame in zip(range(13), clip.iter_frames(), strict=False):
            for (track, _), half in zip(sides, np.split(frame, 2, axis=1), strict=True):
                expected = min(128 + 60 * track[min(step, len(track) - 1)], 255)
                assert half[150, 180].mean() == pytest.approx(expected, abs=4)
        assert step == 12


def test_the_lines_stay_and_nothing_is_replaced(run, saved):
    Path("mine.png").write_text("mine")
    Path("mine.2.mp4").write_text("mine")
    out, messages = run("--replay", 3, "--out", "mine.png", "--no-video")
    assert out == f"Seed 3: return {levels(saved / 'small', 3)[1]:.6g} in 12 steps\n"
    assert messages == ["Wrote mine.3.png"] and Path("mine.3.png").read_bytes()[1:4] == b"PNG"
    assert Path("mine.png").read_text() == Path("mine.2.mp4").read_text() == "mine"


def test_a_place_that_cannot_be_written_costs_only_the_picture(run):
    Path("replays").write_text("mine")
    out, (line,) = run("--replay", 3)
    assert out.startswith("Seed 3") and line.startswith("No picture") and "--out" in line


@pytest.mark.parametrize(
    ("camera", "cause"),
    [
        ("none", "does not render"),
        pytest.param("aborts", "crashed", marks=pytest.mark.slow),
        pytest.param("shakes", "does not repeat", marks=pytest.mark.slow),
    ],
)
def test_one_line_says_why_there_is_no_video(run, camera, cause):
    pytest.importorskip("moviepy")
    _, (picture, video) = run("--replay", 3, "--env-kwargs", f"camera:{camera}")
    assert picture.startswith("Wrote") and video.startswith("No video") and cause in video
    assert [path.name for path in Path("replays").iterdir()] == ["small-3.png"]


def test_many_seeds_are_all_printed_and_few_are_drawn(run, monkeypatch):
    monkeypatch.setattr(replays, "find_spec", lambda name: None)
    monkeypatch.setattr("fuzzy_gym.evaluation.MAX_DEFAULT_REPLAYS", 2)
    out, messages = run("--replay", 1, 1, 2, 3)
    assert len(out.splitlines()) == 4 and "--out draws all" in messages[0]
    assert sorted(path.name for path in Path("replays").iterdir()) == ["small-1.png", "small-2.png"]
    assert messages[-1] == "No video: it needs moviepy, which is fuzzy-gym's `video` extra."
