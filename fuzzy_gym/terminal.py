"""Safe printing: control characters are escaped, and a failing stream does not end a run."""

import errno
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

# Control characters, and those that break a line or reverse its direction.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
# Windows reports a closed pipe as an invalid argument.
_READER_LEFT = (errno.EPIPE, errno.EINVAL)


def printable(line: str) -> str:
    """The line with each control character spelt as Python would, such as `\\x1b`."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], line)


def say(*lines: str, file: TextIO | None = None) -> None:
    """Print each as one line of plain text. Commands use this in place of `print`."""
    print(*map(printable, lines), sep="\n", file=file, flush=True)


class TolerantStream:
    """A text stream that escapes what its encoding lacks, and goes quiet once it cannot write.

    `error` is why output was lost, unless the reader left, as `head` does.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.error: OSError | None = None

    def write(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        escaped = text.encode(encoding, "backslashreplace").decode(encoding)
        self._attempt(lambda: self._stream.write(escaped))
        return len(text)

    def flush(self) -> None:
        self._attempt(lambda: self._stream.flush())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, action: Callable[[], object]) -> None:
        if self._stream is None:  # the program was started with it closed
            return
        try:
            action()
        except OSError as error:
            if error.errno not in _READER_LEFT:
                self.error = error
            # Otherwise what is still buffered fails again when Python exits.
            with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def tolerant_output() -> Iterator[TolerantStream]:
    """Make both standard streams tolerant, whoever prints to them. Yields standard output."""
    output: Any = TolerantStream(sys.stdout)
    errors: Any = TolerantStream(sys.stderr)
    with redirect_stdout(output), redirect_stderr(errors):
        try:
            yield output
        finally:
            output.flush()
            errors.flush()
