"""The options that `compress`, `certify` and `evaluate` share, parsed before any work starts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fuzzy_gym.certification.limits import Limit, read_limits
from fuzzy_gym.options import CertificateOptions, CertifyOptions, CompressOptions, EvaluateOptions
from fuzzy_gym.simulation.conditions import Condition, read_conditions


@dataclass(frozen=True)
class Setup:
    """What must be shown, and where the episodes are played.

    Attributes:
        options: The tolerance, the confidence and the budget.
        drops_limits: Whether "none" was given, so that a saved student's limits are not kept.
        drops_conditions: The same for its conditions.
    """

    options: CertificateOptions
    conditions: Sequence[Condition]
    limits: Sequence[Limit]
    feature_names: Sequence[str] | None
    n_jobs: int | None
    scheduler: str | None
    drops_limits: bool = False
    drops_conditions: bool = False

    @classmethod
    def of(cls, options: CompressOptions | CertifyOptions | EvaluateOptions) -> "Setup":
        """Read the conditions' file, the limits' text and the features' names."""
        names, conditions = options.feature_names, options.conditions
        if isinstance(names, str):
            names = [name.strip() for name in names.split(",")]
        limits = [options.limit] if isinstance(options.limit, str) else options.limit
        drops_limits = isinstance(limits, list | tuple) and any(map(_is_none, limits))
        if limits and drops_limits:
            limits = [text for text in limits if not _is_none(text)]
        return cls(
            # Without the unparsed values: `conditions` may hold live objects and secrets.
            options=replace(options.only(CertificateOptions), conditions=None, limit=None),
            conditions=read_conditions(None if _is_none(conditions) else conditions),
            limits=read_limits(limits),
            feature_names=names,
            n_jobs=options.n_jobs,
            scheduler=options.scheduler,
            drops_limits=drops_limits,
            drops_conditions=_is_none(conditions),
        )


def _is_none(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == "none"
