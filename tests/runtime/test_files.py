"""Saving onto what is already there."""

import os
import signal
import stat

import pytest

from fuzzy_gym import FuzzyGymError, load_policy
from fuzzy_gym.agents import CDRL
from fuzzy_gym.runtime.files import atomic_write, write_text


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def old(tmp_path):
    (tmp_path / "agent.zip").write_text("old")
    return tmp_path / "agent.zip"


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o755])
def test_the_mode_is_kept_and_never_wider_meanwhile(old, mode):
    old.chmod(mode)
    with atomic_write(old) as file:
        file.write(b"new")
        [partial] = old.parent.glob(".*.partial")
        assert mode_of(partial) & ~mode == 0
    assert (old.read_text(), mode_of(old)) == ("new", mode)


def test_a_new_file_has_the_mode_that_open_gives(old):
    write_text(old.with_name("new"), "")
    assert mode_of(old.with_name("new")) == mode_of(old)


@pytest.mark.parametrize("name", ["agent.zip", "agent", "link.zip"])
def test_a_write_protected_file_is_refused(old, name):
    old.chmod(0o444)
    old.with_name("link.zip").symlink_to(old.name)
    with pytest.raises(PermissionError, match="write-protected"):
        CDRL("TablePolicy", "ChainWalk-v0").save(old.with_name(name))
    assert old.read_text() == "old"
    assert sorted(path.name for path in old.parent.iterdir()) == ["agent.zip", "link.zip"]


@pytest.mark.parametrize("target", ["agent.zip", "not/yet/there.zip"])
def test_a_link_stays_and_its_target_is_written(old, target):
    link = old.with_name("latest.zip")
    link.symlink_to(target)
    CDRL("TablePolicy", "ChainWalk-v0").save(link)
    assert link.is_symlink()
    assert load_policy(old.parent / target).action_space.kind == "discrete"


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FuzzyGymError, match="not a regular file"):
        write_text(tmp_path / "pipe", "new")


def test_sigterm_within_a_write_leaves_only_the_old_file(old):
    with pytest.raises(KeyboardInterrupt), atomic_write(old) as file:
        file.write(b"half")
        signal.raise_signal(signal.SIGTERM)
    assert (list(old.parent.iterdir()), old.read_text()) == ([old], "old")
