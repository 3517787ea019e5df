"""Stopping on request with nothing lost: SIGTERM acts as Ctrl-C, and either can be held back."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# `timeout` signals its command and then the whole process group, so one request arrives twice.
_ECHO_SECONDS = 1.0
_holds: list[list[int]] = []


@contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGTERM, with which Docker, Slurm and `timeout` stop a program.

    It nests, and does nothing outside the main thread or where the program has its own handler.
    """
    owner, last = os.getpid(), -math.inf

    def terminate(number: int, frame: object) -> None:
        nonlocal last
        if os.getpid() != owner:  # a forked worker, whose pool ends it in this way
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif time.monotonic() - last > _ECHO_SECONDS:
            last = time.monotonic()
            _interrupt(number, frame)

    with _handled(signal.SIGTERM, signal.SIG_DFL, terminate):
        yield


@contextmanager
def deferred_interrupt() -> Iterator[list[int]]:
    """Yield a list that Ctrl-C or SIGTERM appends to; if one did, raise KeyboardInterrupt after.

    Raised inside a Numba call, it would become a SystemError. A second request acts at once.
    """
    requests: list[int] = []
    if not _in_main_thread():
        yield requests
        return
    with sigterm_as_interrupt(), _handled(signal.SIGINT, signal.default_int_handler, _interrupt):
        _holds.append(requests)
        try:
            yield requests
        finally:
            _holds.pop()
            if requests:  # also in place of the error from a worker that the signal has ended
                raise KeyboardInterrupt


def _interrupt(number: int, _: object) -> None:
    if not _holds or _holds[-1]:
        raise KeyboardInterrupt
    _holds[-1].append(number)


@contextmanager
def _handled(number: int, usual: object, handler: Callable[[int, object], None]) -> Iterator[None]:
    if not _in_main_thread() or signal.getsignal(number) is not usual:
        yield
        return
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        if signal.getsignal(number) is handler:
            signal.signal(number, before)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
