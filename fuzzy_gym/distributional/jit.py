"""The decorator that compiles a kernel with Numba and caches it safely."""

import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numba
from numba.extending import is_jitted

# Lets sums vectorise. Unlike `fastmath=True`, it keeps NaN and infinity meaningful.
REORDER = {"reassoc", "contract", "nsz", "arcp"}


def kernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """`numba.njit`, compiled at the first call and cached where a folder is writable.

    Define a kernel after the kernels that it calls.
    """
    if function is None:
        return partial(kernel, **options)
    # Numba would keep a stale copy of a callee from another file, and it fails on a stale cache
    # that names a class which has since moved. It names its cache files after the function, so
    # both are prevented by a name that changes with the source.
    function.__qualname__ += f"_{_source_digest(function)}"
    compiled = numba.njit(function, **{"error_model": "numpy", **options})
    if is_jitted(compiled):  # not so under NUMBA_DISABLE_JIT
        with suppress(RuntimeError):  # no writable folder: compile in each process
            compiled.enable_caching()
    return compiled


def _source_digest(function: Callable[..., Any]) -> str:
    """A hash of the function's file and of the names of its callees, which hold their hashes."""
    digest = hashlib.sha256(Path(inspect.getfile(function)).read_bytes())
    for name in function.__code__.co_names:
        callee: Any = function.__globals__.get(name)
        if is_jitted(callee):
            digest.update(callee.py_func.__qualname__.encode())
    return digest.hexdigest()[:8]
