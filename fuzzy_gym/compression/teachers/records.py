"""What is known of a teacher's past: where it came from, and what it returned in training."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

# Earlier episodes of a short training run show a worse agent than the saved one.
_LAST_EPISODES = 20


class Provenance(NamedTuple):
    """A name without directories, and the digest of the file or else of the weights."""

    name: str
    sha256: str | None = None

    @classmethod
    def of_file(cls, path: Path, *parts: Path) -> Self:
        """`parts` are further files that hold its weights. The digest is of all, end to end."""
        digest = hashlib.sha256()
        for own in (path, *parts):
            with own.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        return cls(path.name, digest.hexdigest())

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
    episodes: int

    @classmethod
    def of(cls, returns: Iterable[float]) -> Self | None:
        values = np.fromiter(returns, float)[-_LAST_EPISODES:]
        if not (values.size and np.isfinite(values).all()):
            return None
        return cls(float(values.mean()), float(values.std()), len(values))

    def is_far_above(self, returns: np.ndarray) -> bool:
        """By a tenth of itself and two standard errors. Without noise, agents mostly gain."""
        error = np.sqrt(self.deviation**2 / self.episodes + returns.var() / len(returns))
        return bool(self.mean - returns.mean() > 0.1 * abs(self.mean) + 2 * error)
