"""The file format: a zip of one JSON manifest and .npy arrays, with no pickles."""

import json
import math
import os
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.files import atomic_write
from fuzzy_gym.runtime.migrations import FORMAT_VERSION, migrate, require_readable
from fuzzy_gym.runtime.model_paths import find_model

MANIFEST = "fuzzy-gym.json"
MAX_MANIFEST_BYTES = 2**25
MAX_ARRAY_BYTES = 2**31
_MAX_DEPTH = 32
_ARRAY_KEY = "$array"
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    ArithmeticError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)

File = str | os.PathLike[str] | IO[bytes]


def write_archive(file: File, tree: dict[str, Any]) -> None:
    """Save a tree of JSON values and numeric arrays. A path with no suffix gains `.zip`."""
    arrays: dict[str, np.ndarray] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
            raise FuzzyGymError(f"cannot save {value!r:.80}: it is not JSON or a numeric array")
        name = f"{len(arrays)}.npy"
        arrays[name] = value
        return {_ARRAY_KEY: name}

    manifest = json.dumps({"format": FORMAT_VERSION, **tree}, default=encode)
    _require_within_limits(len(manifest), sum(array.nbytes + 1024 for array in arrays.values()))
    if isinstance(file, str | os.PathLike):
        path = Path(file)
        with atomic_write(path if path.suffix else f"{path}.zip") as output:
            _write(output, manifest, arrays)
    else:
        _write(file, manifest, arrays)


def read_archive(file: File) -> dict[str, Any]:
    """Read a saved tree and migrate it to the current format. Tuples come back as lists.

    A path is resolved by `find_model`, so it may be a folder or a shipped policy's name.
    """
    if not isinstance(file, str | os.PathLike):
        return _read(file, "the stream")
    with find_model(file).file.open("rb") as stream:
        return _read(stream, str(file))


def is_archive(path: str | os.PathLike[str]) -> bool:
    """Whether fuzzy-gym saved this file, as opposed to Stable-Baselines3, for example."""
    try:
        with zipfile.ZipFile(path) as archive:
            return MANIFEST in archive.namelist()
    except _CORRUPTION_ERRORS:
        return False


def _require_within_limits(manifest_bytes: int, array_bytes: int) -> None:
    require(manifest_bytes <= MAX_MANIFEST_BYTES, "the manifest is past the limit of 32 MiB")
    require(array_bytes <= MAX_ARRAY_BYTES, "the arrays are past the limit of 2 GiB")


def _write(output: IO[bytes], manifest: str, arrays: dict[str, np.ndarray]) -> None:
    # Members opened by name carry no date, so the same tree gives the same bytes.
    with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        with archive.open(MANIFEST, "w") as member:
            member.write(manifest.encode())
        for name, array in arrays.items():
            with archive.open(name, "w") as member:
                npy.write_array(member, array, version=(1, 0), allow_pickle=False)


def _read(stream: IO[bytes], name: str) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(stream) as archive:
            return _read_tree(archive)
    except FuzzyGymError as error:
        raise FuzzyGymError(f"cannot load {name}: {error}") from error
    except _CORRUPTION_ERRORS as error:
        raise FuzzyGymError(f"cannot load {name}: it is truncated or damaged ({error})") from error


def _read_tree(archive: zipfile.ZipFile) -> dict[str, Any]:
    members = {member.filename: member for member in archive.infolist()}
    require(
        MANIFEST in members,
        "fuzzy-gym did not save it. For a Stable-Baselines3 agent, run `fuzzy-gym compress` first",
    )
    require(
        {member.compress_type for member in members.values()}
        <= {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED},
        "it uses a compression other than deflate",
    )
    manifest_bytes = members.pop(MANIFEST).file_size
    _require_within_limits(manifest_bytes, sum(member.file_size for member in members.values()))
    with archive.open(MANIFEST) as manifest:
        tree = json.loads(manifest.read(manifest_bytes))
    version = tree["format"]
    require_readable(version)
    del tree["format"]

    def decode(value: Any, depth: int) -> Any:
        require(depth <= _MAX_DEPTH, "its manifest is nested too deeply")
        if isinstance(value, list):
            return [decode(item, depth + 1) for item in value]
        if not isinstance(value, dict):
            return value
        if _ARRAY_KEY in value:
            # Popped, so that one member cannot be inflated many times.
            return _read_array(archive, members.pop(value[_ARRAY_KEY]))
        return {key: decode(item, depth + 1) for key, item in value.items()}

    return migrate({key: decode(value, 0) for key, value in tree.items()}, version)


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as stream:
        require(npy.read_magic(stream) == (1, 0), f"{member.filename} is not .npy version 1")
        shape, _, dtype = npy.read_array_header_1_0(stream)
        require(dtype.kind in "biuf", f"{member.filename} holds {dtype} values, not numbers")
        claimed, actual = math.prod(shape) * dtype.itemsize, member.file_size - stream.tell()
        require(
            claimed == actual, f"{member.filename} claims {claimed:,} bytes but holds {actual:,}"
        )
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False)
