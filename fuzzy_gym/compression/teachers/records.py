"""What is known of a teacher's past: where it came from, and what it returned in training."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np


class Provenance(NamedTuple):
    """A name without directories, and the digest of the file or else of the weights."""

    name: str
    sha256: str | None = None

    @classmethod
    def of_file(cls, path: Path) -> Self:
        with path.open("rb") as file:
            return cls(path.name, hashlib.file_digest(file, "sha256").hexdigest())

    @classmethod
    def of_weights(cls, name: str, weights: Iterable[np.ndarray]) -> Self:
        digest = hashlib.sha256()
        for array in weights:
            digest.update(array.tobytes())
        return cls(name, digest.hexdigest())


class RecordedReturn(NamedTuple):
    """Over the last episodes of training, which had exploration noise."""

    mean: float
    deviation: float

    @classmethod
    def of(cls, returns: Iterable[float]) -> Self | None:
        values = np.fromiter(returns, float)
        if not (values.size and np.isfinite(values).all()):
            return None
        return cls(float(values.mean()), float(values.std()))
