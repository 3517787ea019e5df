"""The docs run as written, their links lead somewhere, and the README repeats their figures."""

import doctest
import inspect
import os
import pkgutil
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from fuzzy_gym.agents import load_agent

ROOT = Path(__file__).parents[1]
README, TUTORIAL = ROOT / "README.md", ROOT / "docs/tutorial.md"
PAGES = [README, *sorted(ROOT.glob("docs/**/*.md"))]
API = re.findall(r"^::: (\S+)", "".join(page.read_text() for page in PAGES), re.MULTILINE)


def python_in(page):
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if python_in(page) and page != TUTORIAL], ids=lambda p: p.name
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text(python_in(page))
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.slow
@pytest.mark.parametrize("name", API)
def test_the_examples_in_the_reference_hold(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    thing = pkgutil.resolve_name(name)
    names = dict(vars(inspect.getmodule(thing)))
    example = doctest.DocTestParser().get_doctest(thing.__doc__, names, name, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0


@pytest.mark.slow
def test_the_tutorial_ends_in_passes_that_a_plain_loop_confirms(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    folder = tmp_path / "tutorial"
    command = [sys.executable, ROOT / "examples/tutorial.py", folder]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "self-test: passed" in output or not shutil.which("arm-none-eabi-gcc")
    assert load_agent(folder / "small-pid").report["verdict"] == "pass"

    monkeypatch.setattr(gym, "register", lambda *_, **__: None)
    env = runpy.run_path(str(folder / "servo.py"))["Servo"]()
    env.load = 0.25
    student, teacher = load_agent(folder / "small"), load_agent(folder / "logs/nac/Servo-v0_1")
    steps = {student: [], teacher: []}
    for seed in range(100):
        for agent, own in steps.items():
            observation, _ = env.reset(seed=seed)
            for _ in range(75):
                action = agent.predict(observation, deterministic=True)[0]
                observation, reward, _, _, info = env.step(action)
                own.append((75 * reward, info["amps"], info["hit_stop"]))
    (earned, amps, stops), (bar, _, _) = (np.mean(own, axis=0) for own in steps.values())
    assert bar - earned < student.report["conditions"]["heavy"]["certificate"]["tolerance"]
    assert amps < 1
    assert stops == 0


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists()
        assert not anchor or anchor in anchors_in(path), f"{target}#{anchor}"


def rows_in(text):
    """Each row of a table that has figures: its first cell, and the numbers in the others."""
    for first, rest in re.findall(r"^\| (.*?) \|(.*\d.*)\|$", text, re.MULTILINE):
        yield first, set(re.findall(r"-?\d(?:[\d,.]*\d)?", rest))


def test_the_readme_repeats_only_rows_of_the_measurements():
    results = README.read_text().partition("## Results")[2].partition("\n## ")[0]
    measured = list(rows_in((ROOT / "docs/measurements.md").read_text()))
    repeated = list(rows_in(results))
    assert len(repeated) > 8
    for name, figures in repeated:
        assert any(name == own and figures <= numbers for own, numbers in measured), name


def test_each_benchmark_is_on_the_page_and_the_shipped_sizes_are_true():
    from benchmarks.__main__ import BENCHMARKS
    from fuzzy_gym.trained import shipped

    text = (ROOT / "docs/measurements.md").read_text()
    assert [name for name in BENCHMARKS if f"`{name}`" not in text] == []
    rows = dict(rows_in(text))
    for name in shipped():
        assert f"{load_agent(name).policy.nbytes:,}" in rows[f"`{name}`"]
