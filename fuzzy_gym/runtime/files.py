"""Writing a file so that a crash or a full disk leaves the previous one intact."""

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.interrupts import sigterm_as_interrupt

_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` only once it is complete and on disk.

    As with `open`, a link is followed, and a file that is there keeps its mode and owner.
    """
    target = Path(os.path.realpath(Path(path).expanduser()))
    before = require_replaceable(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.partial")
    mode = 0o600 if before else 0o666  # never, even briefly, more open than the file it replaces
    with sigterm_as_interrupt():
        try:
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if before:
                _inherit(partial, before)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def require_replaceable(path: str | os.PathLike[str]) -> os.stat_result | None:
    """The status of the file at `path`, if any. A write-protected one is refused, even to root."""
    target = Path(path).expanduser()
    try:
        status = target.stat()
    except FileNotFoundError:
        return None
    require(stat.S_ISREG(status.st_mode), f"{path} is not a regular file; choose another name")
    if not (status.st_mode & _WRITABLE and os.access(target, os.W_OK)):
        raise PermissionError(errno.EACCES, "The file is write-protected", os.fspath(path))
    return status


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def _inherit(file: Path, before: os.stat_result) -> None:
    if hasattr(os, "chown"):
        with suppress(OSError):  # a member may set the group, and only root the owner
            os.chown(file, -1, before.st_gid)
            os.chown(file, before.st_uid, -1)
    file.chmod(stat.S_IMODE(before.st_mode))
