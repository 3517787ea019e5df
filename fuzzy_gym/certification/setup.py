"""What `compress`, `certify` and `evaluate` share of their arguments, checked before any work."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from fuzzy_gym.certification.criteria import Criteria, require_counts
from fuzzy_gym.certification.limits import Limit, read_limits
from fuzzy_gym.simulation.conditions import Condition, read_conditions


@dataclass(frozen=True)
class Setup:
    """What must be shown, and where the episodes are played.

    A saved student's limits and conditions are kept too, unless `none` drops them.
    """

    criteria: Criteria
    conditions: Sequence[Condition]
    limits: Sequence[Limit]
    feature_names: Sequence[str] | None
    n_jobs: int | None
    scheduler: str | None
    drops_limits: bool = False
    drops_conditions: bool = False

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> "Setup":
        """From a function's keywords or a command's flags, among which are all of these."""
        require_counts(0, seed=keywords["seed"])
        require_counts(1, n_jobs=keywords["n_jobs"])
        names, conditions, texts = (
            keywords[key] for key in ("feature_names", "conditions", "limit")
        )
        texts = [texts] if isinstance(texts, str) else texts
        if drops_limits := isinstance(texts, list | tuple) and any(map(_is_none, texts)):
            texts = [text for text in texts if not _is_none(text)]
        return cls(
            criteria=Criteria(**picked(Criteria, keywords)),
            conditions=read_conditions(None if _is_none(conditions) else conditions),
            limits=read_limits(texts),
            feature_names=[own.strip() for own in names.split(",")]
            if isinstance(names, str)
            else names,
            n_jobs=keywords["n_jobs"],
            scheduler=keywords["scheduler"],
            drops_limits=drops_limits,
            drops_conditions=_is_none(conditions),
        )


def _is_none(given: object) -> bool:
    return isinstance(given, str) and given.strip().lower() == "none"


def picked(kind: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """Those of the keywords that are a dataclass's fields."""
    return {one.name: keywords[one.name] for one in fields(kind) if one.name in keywords}
