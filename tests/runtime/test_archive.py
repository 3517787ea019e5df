import io
import json
import zipfile

import numpy as np
import pytest

from fuzzy_gym import FuzzyGymError
from fuzzy_gym.folders import claim_folder
from fuzzy_gym.runtime import archive
from fuzzy_gym.runtime.archive import MANIFEST, read_archive, write_archive
from fuzzy_gym.runtime.migrations import FORMAT_VERSION


def handmade(path, member, version=1):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr(MANIFEST, json.dumps({"format": version, "x": {"$array": "0.npy"}}))
        file.writestr("0.npy", member)
    return path


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def test_round_trip_with_and_without_the_suffix(tmp_path):
    write_archive(tmp_path / "a", {"x": {"y": [np.arange(3, dtype=np.int8), np.float32(2), None]}})
    for name in ("a", "a.zip"):
        array, number, nothing = read_archive(tmp_path / name)["x"]["y"]
        assert (array.dtype, array.tolist(), number, nothing) == (np.int8, [0, 1, 2], 2, None)


def test_a_failed_save_leaves_the_previous_file(tmp_path, monkeypatch):
    path = tmp_path / "a.zip"
    write_archive(path, {"x": 1})

    def fail(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(archive.npy, "write_array", fail)
    with pytest.raises(OSError, match="No space"):
        write_archive(path, {"x": np.ones(3)})
    assert read_archive(path) == {"x": 1}
    assert list(tmp_path.iterdir()) == [path]


def test_a_truncated_file_is_refused(tmp_path):
    path = handmade(tmp_path / "a.zip", npy(np.ones(9)))
    assert read_archive(path)["x"].sum() == 9
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(FuzzyGymError, match="truncated or damaged"):
        read_archive(path)


def test_an_object_array_is_refused(tmp_path):
    with pytest.raises(FuzzyGymError, match="object"):
        read_archive(handmade(tmp_path / "a.zip", npy(np.array([{}]))))


def test_a_newer_format_is_refused(tmp_path):
    newer = FORMAT_VERSION + 1
    with pytest.raises(FuzzyGymError, match=rf"version is {newer}.*upgrade"):
        read_archive(handmade(tmp_path / "a.zip", npy(np.ones(1)), version=newer))


def test_an_array_that_claims_terabytes_is_refused(tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
    np.lib.format.write_array_header_1_0(header, claim)
    with pytest.raises(FuzzyGymError, match="claims 8,000,000,000,000 bytes"):
        read_archive(handmade(tmp_path / "a.zip", header.getvalue()))


def test_a_folder_takes_one_run_and_keeps_its_results(tmp_path):
    with claim_folder(tmp_path, ["result"]):
        with pytest.raises(FuzzyGymError, match="another run"), claim_folder(tmp_path):
            pass
        (tmp_path / "result").touch()
    with pytest.raises(FuzzyGymError, match="already holds"), claim_folder(tmp_path, ["result"]):
        pass
    with claim_folder(tmp_path, ["result"], overwrite=True) as folder:
        assert folder == tmp_path
