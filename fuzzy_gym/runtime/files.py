"""Writing a file so that a crash or a full disk leaves the previous one intact."""

import errno
import os
import secrets
import stat
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.interrupts import sigterm_as_interrupt

_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
# More than a usual result takes: a student with its reports, a trained agent or a picture.
ROOM_BYTES = 2 << 20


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
    with sigterm_as_interrupt(), _naming(path):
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
    require_unprotected(target)
    return status


def require_unprotected(path: Path) -> None:
    if not (path.stat().st_mode & _WRITABLE and os.access(path, os.W_OK)):
        kind = "folder" if path.is_dir() else "file"
        raise PermissionError(errno.EACCES, f"The {kind} is write-protected", os.fspath(path))


def require_room(folder: str | os.PathLike[str]) -> None:
    """Before long work, raise the `OSError` that saving in a folder would. It need not exist yet.

    Only a real write finds a quota or a read-only mount. Random bytes cannot be compressed away.
    """
    path = Path(os.path.realpath(Path(folder).expanduser()))
    nearest = next(place for place in (path, *path.parents) if place.exists())
    with _naming(folder), tempfile.TemporaryFile(dir=nearest) as probe:
        probe.write(os.urandom(ROOM_BYTES))
        probe.flush()
        os.fsync(probe.fileno())


def require_writable(path: str | os.PathLike[str]) -> None:
    """Before long work, raise what `atomic_write` would."""
    require_replaceable(path)
    require_room(Path(os.path.realpath(Path(path).expanduser())).parent)


def write_together(files: Mapping[Path, bytes]) -> None:
    """Replace none of the files until all of the new ones are on disk."""
    with ExitStack() as pending:
        for path, contents in files.items():
            file = pending.enter_context(atomic_write(path))
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


@contextmanager
def _naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """A full disk's error names no file."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = os.fspath(path)
        raise


def _inherit(file: Path, before: os.stat_result) -> None:
    if hasattr(os, "chown"):
        with suppress(OSError):  # a member may set the group, and only root the owner
            os.chown(file, -1, before.st_gid)
            os.chown(file, before.st_uid, -1)
    file.chmod(stat.S_IMODE(before.st_mode))
