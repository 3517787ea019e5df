"""Older files are migrated whole, and a saved integer policy keeps its bits.

    python -m tests.frozen.test_formats

adds the integer files that are missing. It never replaces one.
"""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

from fuzzy_gym import load_policy
from fuzzy_gym.runtime import migrations
from fuzzy_gym.runtime.archive import MANIFEST, read_archive, write_archive
from tests.export.policies import make_integer, play, usual_states

FOLDER = Path(__file__).parent / "files"
INTEGERS = {
    "sparse": "int8",
    "rules with memory": "float8",
    "rules": "int8",
    "odd network": "int4",
    "linear with memory": "int8",
}


def integer_file(kind):
    return FOLDER / f"integer-{kind.replace(' ', '-')}.zip"


def version_of(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(MANIFEST))["format"]


def arrays_in(tree):
    if isinstance(tree, dict | list):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from arrays_in(item)
    elif isinstance(tree, np.ndarray):
        yield tree.dtype.str, tree.shape, tree.tobytes()


RELEASED = [path for path in sorted(FOLDER.glob("*.zip")) if version_of(path) == 1]


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.stem)
def test_a_released_file_loses_no_array_and_saves_in_todays_format(path, tmp_path):
    with zipfile.ZipFile(path) as archive:
        manifest = json.loads(archive.read(MANIFEST))
        members = (name for name in archive.namelist() if name != MANIFEST)
        stored = [np.load(io.BytesIO(archive.read(name))) for name in members]
    tree = read_archive(path)
    assert manifest.keys() - {"format"} <= tree.keys()
    assert set(arrays_in(stored)) <= set(arrays_in(tree))
    write_archive(tmp_path / "again.zip", tree)
    assert version_of(tmp_path / "again.zip") == migrations.FORMAT_VERSION > 1
    assert list(arrays_in(read_archive(tmp_path / "again.zip"))) == list(arrays_in(tree))


def test_each_step_runs_once_in_order_and_only_on_older_files(monkeypatch, tmp_path):
    steps = [lambda tree: tree.update(steps=[1]), lambda tree: tree["steps"].append(2)]
    monkeypatch.setitem(migrations.STEPS, 1, steps)
    assert read_archive(RELEASED[0])["steps"] == [1, 2]
    write_archive(tmp_path / "new.zip", {"steps": []})
    assert read_archive(tmp_path / "new.zip")["steps"] == []


@pytest.mark.parametrize("kind", INTEGERS)
def test_an_integer_policy_gives_the_bits_that_it_gave(kind):
    expected = np.load(integer_file(kind).with_suffix(".npz"))
    policy = load_policy(integer_file(kind))
    assert np.array_equal(play(policy, expected["features"]), expected["actions"])


if __name__ == "__main__":
    for kind, format in INTEGERS.items():
        if not (path := integer_file(kind)).exists():
            policy = make_integer(kind, format)
            write_archive(path, {"policy": policy.to_tree()})
            features = usual_states(policy, 120, seed=1)[0]
            expected = {"features": features, "actions": play(policy, features)}
            np.savez_compressed(path.with_suffix(".npz"), **expected)
