"""What a user can ask of compression. Light to import, so that `--help` can read it."""

from dataclasses import dataclass

from fuzzy_gym.certification.criteria import require_counts
from fuzzy_gym.runtime.errors import require

BASES = ("dct", "dft", "db4", "svd", "gmm", "fixed-gmm")
TABLE_METHODS = (*BASES, "table")
# What the students are called, what their components are, and how many they may have.
_TRAINED = {"rules": ("rules", "rules", 256), "network": ("networks", "units", 512)}
METHODS = ("auto", *_TRAINED, *TABLE_METHODS)
MEMORIES = ("auto", "none")
RECIPES = ("repaired", "paper")
TARGETS = ("action", "actor", "critic")


def _require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    require(value in choices, f"{name} must be one of {', '.join(choices)}, not {value!r}")


@dataclass(frozen=True)
class GridOptions:
    """How a teacher is tabulated. What is left out follows the recipe."""

    recipe: str = "repaired"
    target: str | None = None
    n_bins: int | None = None
    action_bins: int | None = None
    temperature: float = 1.0
    min_visits: int | None = None

    def __post_init__(self) -> None:
        _require_choice("recipe", self.recipe, RECIPES)
        if self.target is not None:
            _require_choice("target", self.target, TARGETS)
        require_counts(1, n_bins=self.n_bins)
        require_counts(2, action_bins=self.action_bins)
        require_counts(0, min_visits=self.min_visits)
        require(self.temperature > 0, f"temperature must be positive, not {self.temperature}")


@dataclass(frozen=True)
class Request:
    """What kind of student is wanted."""

    method: str = "auto"
    components: int | None = None
    max_bytes: int | None = None
    rollouts: int | None = None
    integer: bool = False
    memory: str = "auto"
    seed: int = 0
    grid: GridOptions = GridOptions()

    def __post_init__(self) -> None:
        _require_choice("method", self.method, METHODS)
        _require_choice("memory", self.memory, MEMORIES)
        require_counts(1, components=self.components, max_bytes=self.max_bytes)
        require_counts(2, rollouts=self.rollouts)
        require_counts(0, seed=self.seed)
        require(
            self.components is None or self.method not in ("auto", "table"),
            f"the {self.method} method takes no components; choose rules, network or one of "
            + ", ".join(BASES),
        )
        require(
            not (self.integer and self.method in BASES),
            f"{self.method} has no integer form; choose auto, rules, network or table",
        )
        if self.method not in _TRAINED:
            return
        students, parts, most = _TRAINED[self.method]
        require(
            (self.components or 0) <= most,
            f"{self.components} {parts} are past the limit of {most}",
        )
        require(
            self.grid == GridOptions(target=self.grid.target),
            f"{students} use no grid: recipe, bins, visits and temperature do not apply",
        )
        require(
            self.grid.target in (None, "action"),
            f"{students} imitate the deterministic action; for other targets choose a grid method",
        )

    @property
    def needs_table(self) -> bool:
        """A request for a distribution, or for the paper's recipe, is a request for a table."""
        deterministic = self.grid.recipe == "repaired" and self.grid.target in (None, "action")
        return self.method in TABLE_METHODS or not deterministic

    @property
    def methods(self) -> tuple[str, ...]:
        """Those that the student may come from."""
        if self.method != "auto":
            return (self.method,)
        return TABLE_METHODS if self.needs_table else (*_TRAINED, *TABLE_METHODS)
