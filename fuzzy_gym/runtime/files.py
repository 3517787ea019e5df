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
# More than a typical result needs: a student with its reports, a trained agent or a picture.
ROOM_BYTES = 2 << 20


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` only once it is complete and on disk.

    As with `open`, a link is followed, and a file that is there keeps its mode and owner.
    """
    target = Path(os.path.realpath(Path(path).expanduser()))
    existing = require_replaceable(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.partial")
    mode = 0o600 if existing else 0o666  # never, even briefly, more open than the file it replaces
    with sigterm_as_interrupt(), _errors_naming(path):
        try:
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if existing:
                _copy_permissions(partial, existing)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def require_replaceable(path: str | os.PathLike[str]) -> os.stat_result | None:
    """Check that `path` may be replaced, and return the status of the file there, if any.

    A write-protected file is refused, even for root.
    """
    target = Path(path).expanduser()
    try:
        status = target.stat()
    except FileNotFoundError:
        return None
    require(stat.S_ISREG(status.st_mode), f"{path} is not a regular file; choose another name")
    require_unprotected(target)
    return status


def require_unprotected(path: Path) -> None:
    """Raise `PermissionError` if the file or folder is write-protected."""
    if not (path.stat().st_mode & _WRITABLE and os.access(path, os.W_OK)):
        kind = "folder" if path.is_dir() else "file"
        raise PermissionError(errno.EACCES, f"The {kind} is write-protected", os.fspath(path))


def require_room(folder: str | os.PathLike[str]) -> None:
    """Raise the `OSError` that saving in this folder would, before any long work is done.

    The folder need not exist yet. Only a real write detects a quota or a read-only mount, and the
    bytes are random so that the file system cannot compress them.
    """
    path = Path(os.path.realpath(Path(folder).expanduser()))
    nearest = next(parent for parent in (path, *path.parents) if parent.exists())
    with _errors_naming(folder), tempfile.TemporaryFile(dir=nearest) as probe:
        probe.write(os.urandom(ROOM_BYTES))
        probe.flush()
        os.fsync(probe.fileno())


def require_writable(path: str | os.PathLike[str]) -> None:
    """Raise the error that `atomic_write` would, before any long work is done."""
    require_replaceable(path)
    require_room(Path(os.path.realpath(Path(path).expanduser())).parent)


def write_together(files: Mapping[Path, bytes]) -> None:
    """Write several files, replacing none of the old ones until all are on disk."""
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
def _errors_naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Add the path to an `OSError` that names no file, such as that of a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = os.fspath(path)
        raise


def _copy_permissions(file: Path, existing: os.stat_result) -> None:
    if hasattr(os, "chown"):
        with suppress(OSError):  # a member may set the group, and only root the owner
            os.chown(file, -1, existing.st_gid)
            os.chown(file, existing.st_uid, -1)
    file.chmod(stat.S_IMODE(existing.st_mode))
