"""Moved to `fuzzy_gym.options`. This file goes once its importers are renamed."""

from numbers import Integral

from fuzzy_gym.options import CertificateOptions as Criteria
from fuzzy_gym.runtime.errors import require

__all__ = ["Criteria", "require_counts"]


def require_counts(least: int, **counts: object) -> None:
    for name, count in counts.items():
        require(
            count is None or (isinstance(count, Integral) and int(count) >= least),
            f"{name} must be a whole number of at least {least}, not {count!r}",
        )
