"""The table of sources: what it recognises, and what it imports."""

import subprocess
import sys
import types

import numpy as np
import pytest

from fuzzy_gym.compression import teachers
from fuzzy_gym.compression.teachers import load_teacher, loading
from fuzzy_gym.compression.teachers.base import Provenance, TeacherSource
from fuzzy_gym.compression.teachers.function import FunctionTeacher
from fuzzy_gym.runtime.errors import FuzzyGymError
from tests.compression.teachers.helpers import BATCH, FREE, SMALL, Noise


class GainMatrixSource(TeacherSource):
    family = "gain matrix"

    def __init__(self, saved):
        self.gains, self.provenance = np.loadtxt(saved.file), Provenance.of_file(saved.file)

    def build(self, env, options):
        return FunctionTeacher(function=self.gains.dot, **self.teacher_fields(env))


def test_a_new_format_is_one_module_and_one_line(tmp_path, monkeypatch):
    module = types.SimpleNamespace(GainMatrixSource=GainMatrixSource)
    monkeypatch.setitem(sys.modules, f"{teachers.__name__}.gains", module)
    line = {"gains:GainMatrixSource": lambda given: loading._has_suffix(given, ".txt")}
    monkeypatch.setattr(loading, "SOURCES", line | loading.SOURCES)
    np.savetxt(path := tmp_path / "lqr.txt", [[1, 0, 0], [0, 2, 3]])

    teacher = load_teacher(path, Noise(SMALL, FREE))
    expected = np.c_[BATCH[:, 0], 2 * BATCH[:, 1] + 3 * BATCH[:, 2]]
    np.testing.assert_allclose(teacher.act(BATCH), expected, atol=1e-6)
    assert (teacher.family, teacher.provenance.name) == ("gain matrix", "lqr.txt")
    with pytest.raises(FuzzyGymError, match="teacher_output does not apply"):
        load_teacher(path, Noise(SMALL, FREE), teacher_output=0)


def test_only_the_libraries_of_the_recognised_source_are_imported():
    script = (
        "import sys; from fuzzy_gym.compression.teachers import load_teacher;"
        "load_teacher(lambda obs: 0, 'CartPole-v1'); load_teacher('afcdrl/CartPole-v1');"
        "assert not {'torch', 'onnxruntime'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_git_lfs_pointer_is_named(tmp_path):
    (path := tmp_path / "policy.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(FuzzyGymError, match="git lfs pull"):
        load_teacher(path, "CartPole-v1")
