"""Heads: the last stage of a policy, which turns a table's outputs into an action."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.numbers import Component, Numbers, collapsed, require_shape
from fuzzy_gym.runtime.parts import require_sizes
from fuzzy_gym.runtime.spaces import Space

MAX_ACTIONS = 4096
# Action bounds are not a useful scale if they are wider than this, or than this many times the
# range that the teacher uses.
_MAX_SCALED_WIDTH, _MAX_WIDTH_RATIO = 2000.0, 20.0


@dataclass(frozen=True, eq=False)
class Head(Component):
    """Maps outputs (..., n_outputs) to actions in `space`."""

    space: Space

    chooses: ClassVar[bool] = True  # whether it picks from a finite set of actions
    samples: ClassVar[bool] = False  # whether it defines a distribution to sample from

    def __post_init__(self) -> None:
        require(not self.space.parts, f"{self.space.kind} actions are not supported")
        if self.space.kind == "box":
            require(
                np.dtype(self.space.dtype).kind == "f",
                "Box actions must be floating-point; use MultiDiscrete for whole numbers",
            )

    @property
    def n_outputs(self) -> int:
        raise NotImplementedError

    def output_names(self) -> list[str]:
        """What each output means, in words."""
        raise NotImplementedError

    @property
    def legend(self) -> str:
        """A sentence on how the outputs become an action."""
        raise NotImplementedError

    def in_action_units(self, terms: np.ndarray) -> np.ndarray:
        """Convert affine terms (..., outputs, 1 + features) to the units of `output_names`."""
        return terms

    def to_positions(self, actions: np.ndarray) -> np.ndarray:
        """Encode actions as a memory stores them, (n, dimensions).

        A discrete action is counted from its first value, and a continuous one is the output that
        gives it.
        """
        return actions.reshape(len(actions), -1) - self.space.low

    def position_name(self, dimension: int) -> str:
        """The expression for one dimension of `to_positions`, in the action's name."""
        return _minus(self.space.names("action")[dimension], self.space.low[dimension])

    def to_fixed(self, outputs: np.ndarray, masks: ArrayLike | None = None) -> np.ndarray:
        """The action as an integer policy gives it in C, (n, dimensions)."""
        return self.act(outputs, masks).reshape(len(outputs), -1)

    def decide(
        self, outputs: np.ndarray, masks: ArrayLike | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The actions for a batch of outputs, and their encoding by `to_positions`."""
        actions = self.act(outputs, masks)
        return actions, self.to_positions(actions)

    def act(self, outputs: np.ndarray, masks: ArrayLike | None = None) -> np.ndarray:
        """The deterministic action, of shape (..., *space.shape)."""
        raise NotImplementedError

    def sample(
        self,
        outputs: np.ndarray,
        rng: np.random.Generator,
        masks: ArrayLike | None = None,
        noise: bool = False,
    ) -> np.ndarray:
        """A random action. It is the deterministic one unless the outputs are probabilities."""
        return self.act(outputs, masks)

    def mass(self, outputs: np.ndarray, actions: ArrayLike) -> np.ndarray:
        """The probability that `sample` gives each action, or an action in the same bin."""
        chosen = self.space.flatten(self.act(outputs))
        return np.isclose(chosen, self.space.flatten(actions), rtol=1e-6).all(axis=-1)

    @property
    def _has_finite_bounds(self) -> bool:
        """Looser than `Space.bounded`: a saved head may scale by any bound short of infinity."""
        return bool(np.isfinite([self.space.low, self.space.high]).all())


def _minus(name: str, amount: float) -> str:
    return f"({name} {'-' if amount > 0 else '+'} {abs(amount):g})" if amount else name


@dataclass(frozen=True, eq=False)
class Continuous(Head):
    """One output for each action dimension, clipped to whichever bounds the action has.

    If `scaled`, and every bound is finite, outputs of -1 and 1 mean the bounds. Otherwise outputs
    are in the action's own units. Either way the action is `middle + radius * output`.
    """

    scaled: bool = True

    chooses = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.space.kind == "box", "continuous outputs need Box actions")
        require(isinstance(self.scaled, bool), "scaled must be true or false")

    @property
    def n_outputs(self) -> int:
        return self.space.size

    @cached_property
    def rescales(self) -> bool:
        """Whether outputs must be mapped from [-1, 1] to the action's bounds."""
        return self.scaled and self._has_finite_bounds and not self._has_unit_bounds

    @cached_property
    def middle(self) -> np.ndarray:
        space = self.space
        return (space.high + space.low) / 2 if self.rescales else np.zeros(space.size)

    @cached_property
    def radius(self) -> np.ndarray:
        space = self.space
        return (space.high - space.low) / 2 if self.rescales else np.ones(space.size)

    @cached_property
    def limits(self) -> np.ndarray:
        """The outputs (2, dimensions) past which the action is clipped; infinite if it is not."""
        bounds = self.space.bounds
        return np.ones_like(bounds) * [[-1], [1]] if self.rescales else bounds

    def constants(self) -> dict[str, Numbers]:
        if self._has_unit_bounds:
            return {}
        low, high = self.space.low, self.space.high
        if not self.rescales:
            low, high = (collapsed(bound[np.isfinite(bound)]) for bound in self.limits)
        return {"action_low": Numbers.exact(low), "action_high": Numbers.exact(high)}

    def output_names(self) -> list[str]:
        return self.space.names("action")

    @property
    def legend(self) -> str:
        return "The action is clipped to its bounds." * bool(np.isfinite(self.limits).any())

    def in_action_units(self, terms: np.ndarray) -> np.ndarray:
        terms = terms * self.radius[:, None]
        terms[..., 0] += self.middle
        return terms

    def to_positions(self, actions: np.ndarray) -> np.ndarray:
        return self.to_outputs(actions)

    def position_name(self, dimension: int) -> str:
        middle, radius = self.middle[dimension], self.radius[dimension]
        name = _minus(self.output_names()[dimension], middle)
        return name if radius == 1 else f"{name} / {radius:g}"

    def to_outputs(self, actions: np.ndarray) -> np.ndarray:
        """The outputs (n, dimensions) that give these actions."""
        offsets = actions.reshape(len(actions), -1) - self.middle
        return offsets / np.where(self.radius > 0, self.radius, 1)

    def act(self, outputs: np.ndarray, masks: ArrayLike | None = None) -> np.ndarray:
        if masks is not None:
            raise FuzzyGymError("action masks need discrete actions")
        space, (low, high) = self.space, self._finite_bounds
        if self.rescales:
            outputs = self.middle + self.radius * outputs
        actions = np.minimum(np.maximum(outputs, low), high).astype(space.dtype)
        return (
            actions if len(space.shape) == 1 else actions.reshape(actions.shape[:-1] + space.shape)
        )

    @property
    def _has_unit_bounds(self) -> bool:
        return bool(np.all(self.space.low == -1) and np.all(self.space.high == 1))

    @cached_property
    def _finite_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        largest = float(min(np.finfo(self.space.dtype).max, np.finfo(np.float32).max))
        return self.space.low.clip(-largest, largest), self.space.high.clip(-largest, largest)


@dataclass(frozen=True, eq=False)
class DiscreteHead(Head):
    """A head that scores a finite set of actions and takes the best that a mask allows."""

    @cached_property
    def counts(self) -> tuple[int, ...]:
        """The number of values that each action dimension can take."""
        return tuple(int(count) for count in self.space.high - self.space.low + 1)

    @property
    def groups(self) -> tuple[int, ...]:
        """The sizes of the consecutive groups of `scores`. Each group has one winner."""
        return self.counts

    def scores(self, outputs: np.ndarray) -> np.ndarray:
        """One score for each candidate, including those that are fixed at 0 and have no output."""
        return outputs

    def allowed(self, masks: ArrayLike) -> np.ndarray:
        """A flag for each score, from masks that list each dimension's flags in turn."""
        flags, expected = np.atleast_1d(np.asarray(masks, dtype=bool)), sum(self.counts)
        require(flags.shape[-1] == expected, f"a mask needs {expected} flags, not {flags.shape}")
        return flags

    def one_hot(self, actions: np.ndarray) -> np.ndarray:
        """Flags for the scores that correspond to flat actions (n, dimensions)."""
        raise NotImplementedError

    def masked_scores(self, outputs: np.ndarray, masks: ArrayLike | None) -> np.ndarray:
        """The scores, with -inf for any that the masks forbid."""
        scores = self.scores(outputs)
        return scores if masks is None else np.where(self.allowed(masks), scores, -np.inf)


@dataclass(frozen=True, eq=False)
class SeparateScores(DiscreteHead):
    """Scores for each dimension of a discrete action. Each dimension is chosen independently.

    A dimension's first value scores 0 and has no output. The first of equal scores wins.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.space.kind != "box", "separate scores need discrete actions")
        require(
            max(self.counts) <= MAX_ACTIONS,
            f"an action dimension has {max(self.counts):,} values, past the limit of "
            f"{MAX_ACTIONS:,}",
        )

    @property
    def n_outputs(self) -> int:
        return sum(self.counts) - len(self.counts)

    def output_names(self) -> list[str]:
        dimensions = zip(self.space.names("action"), self.space.low, self.counts, strict=True)
        return [
            f"score of {name} = {low + step:.0f}"
            for name, low, count in dimensions
            for step in range(1, count)
        ]

    @property
    def legend(self) -> str:
        return "Each dimension takes its value of highest score; its first value scores 0."

    def scores(self, outputs: np.ndarray) -> np.ndarray:
        """Each dimension's scores in turn, in the same layout as a mask."""
        scores = np.zeros((*outputs.shape[:-1], sum(self.counts)))
        scores[..., self._scored] = outputs
        return scores

    def allowed(self, masks: ArrayLike) -> np.ndarray:
        flags = super().allowed(masks)
        require(flags[..., self._slots].any(axis=-1).all(), "the action mask allows no action")
        return flags

    def one_hot(self, actions: np.ndarray) -> np.ndarray:
        values = np.concatenate([np.arange(count) for count in self.counts])
        return np.repeat(actions - self.space.low, self.counts, axis=1) == values

    def choose(self, outputs: np.ndarray, masks: ArrayLike | None = None) -> np.ndarray:
        """The position of the best value in each dimension, (..., dimensions)."""
        return self.masked_scores(outputs, masks).take(self._slots, -1).argmax(-1)

    def act(self, outputs: np.ndarray, masks: ArrayLike | None = None) -> np.ndarray:
        return self.space.unflatten(self.space.low + self.choose(outputs, masks))

    @cached_property
    def _slots(self) -> np.ndarray:
        """Positions in `scores`, (dimensions, most values). Short rows repeat their last."""
        counts = np.array(self.counts)[:, None]
        return counts.cumsum(0) - counts + np.minimum(np.arange(counts.max()), counts - 1)

    @cached_property
    def _scored(self) -> np.ndarray:
        return np.setdiff1d(np.arange(sum(self.counts)), self._slots[:, 0])


@dataclass(frozen=True, eq=False)
class Choice(DiscreteHead):
    """Picks one of a list of joint actions, numbered in C order over the action's dimensions.

    The deterministic action has the highest output; the first, where several tie.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self._has_finite_bounds,
            "Box actions need finite bounds here; declare them in the environment",
        )
        require(
            self.n_actions <= MAX_ACTIONS,
            f"{self.space.size} action dimensions make {self.n_actions:,} joint actions, past the "
            f"limit of {MAX_ACTIONS:,}. Use fewer levels, or train SAC or PPO and compress it",
        )

    @property
    def box_levels(self) -> Numbers | None:
        """For Box actions, the values (dimensions, levels) that each dimension can take."""
        raise NotImplementedError

    @property
    def _n_levels(self) -> int:
        raise NotImplementedError

    @cached_property
    def counts(self) -> tuple[int, ...]:
        if self.space.kind == "box":
            return (self._n_levels,) * self.space.size
        return super().counts

    @property
    def n_actions(self) -> int:
        return math.prod(self.counts)

    @property
    def n_outputs(self) -> int:
        return self.n_actions

    @property
    def groups(self) -> tuple[int, ...]:
        return (self.n_actions,)

    @cached_property
    def digits(self) -> np.ndarray:
        """The level of each dimension in each joint action, (actions, dimensions)."""
        return np.array(list(np.ndindex(self.counts)))

    @cached_property
    def actions(self) -> np.ndarray:
        """Every joint action, (actions, *space.shape)."""
        space, levels = self.space, self.box_levels
        if levels is None:
            return space.unflatten(space.low + self.digits)
        values = levels.values[np.arange(space.size), self.digits]
        return space.unflatten(values.clip(space.low, space.high))

    def constants(self) -> dict[str, Numbers]:
        return {} if self.box_levels is None else {"action_levels": self.box_levels}

    def output_names(self) -> list[str]:
        named = f"{', '.join(self.space.labels)} = " * bool(self.space.labels)
        scored = self.actions[self.n_actions - self.n_outputs :]
        return [f"score of {named}{action}" for action in scored]

    @property
    def legend(self) -> str:
        if self.n_outputs == self.n_actions:
            return "The highest score wins."
        return f"Action {self.actions[0]} scores 0, and the highest score wins."

    def index(self, actions: ArrayLike) -> np.ndarray:
        """The index of the joint action that is nearest to each action."""
        digits = self._digits_of(self.space.flatten(actions))
        require(np.all((digits >= 0) & (digits < self.counts)), "an action is outside the space")
        return np.asarray(np.ravel_multi_index(tuple(np.moveaxis(digits, -1, 0)), self.counts))

    def _digits_of(self, values: np.ndarray) -> np.ndarray:
        if self.box_levels is None:
            return np.rint(values - self.space.low).astype(np.int64)
        return np.abs(values[..., None] - self.box_levels.values).argmin(axis=-1)

    def allowed(self, masks: ArrayLike) -> np.ndarray:
        flags = super().allowed(masks)
        starts = np.cumsum((0, *self.counts[:-1]))
        allowed = np.asarray(flags[..., starts + self.digits].all(axis=-1))
        require(allowed.any(axis=-1).all(), "the action mask allows no action")
        return allowed

    def one_hot(self, actions: np.ndarray) -> np.ndarray:
        listed = self.actions.reshape(self.n_actions, -1).astype(actions.dtype)
        return np.all(actions[:, None] == listed, axis=-1)

    def to_fixed(self, outputs: np.ndarray, masks: ArrayLike | None = None) -> np.ndarray:
        if self.box_levels is None:
            return super().to_fixed(outputs, masks)
        return self.digits[self.choose(outputs, masks)]

    def choose(self, outputs: np.ndarray, masks: ArrayLike | None = None) -> np.ndarray:
        return self.masked_scores(outputs, masks).argmax(-1)

    def act(self, outputs: np.ndarray, masks: ArrayLike | None = None) -> np.ndarray:
        return self.actions.take(self.choose(outputs, masks), 0)


@dataclass(frozen=True, eq=False)
class Scores(Choice):
    """Outputs are scores, such as Q-values. Box actions get `levels` even steps, ends included.

    With `first_is_zero` the first action scores 0 and has no output: only differences matter.
    """

    levels: int = 0
    first_is_zero: bool = False

    def __post_init__(self) -> None:
        require_sizes("action levels", self.levels, least=2 if self.space.kind == "box" else 0)
        require(isinstance(self.first_is_zero, bool), "first_is_zero must be true or false")
        super().__post_init__()

    @property
    def _n_levels(self) -> int:
        return self.levels

    @cached_property
    def box_levels(self) -> Numbers | None:
        if self.space.kind != "box":
            return None
        return Numbers.exact(np.linspace(self.space.low, self.space.high, self.levels, axis=1))

    @property
    def n_outputs(self) -> int:
        return self.n_actions - self.first_is_zero

    def scores(self, outputs: np.ndarray) -> np.ndarray:
        if not self.first_is_zero:
            return outputs
        scores = np.zeros((*outputs.shape[:-1], outputs.shape[-1] + 1))
        scores[..., 1:] = outputs
        return scores


@dataclass(frozen=True, eq=False)
class Probabilities(Choice):
    """Outputs are probabilities, once clipped at 0 and renormalised.

    Box actions are binned by `edges` (dimensions, bins + 1), and a bin acts as its midpoint.
    """

    edges: Numbers | None = None

    samples = True

    def __post_init__(self) -> None:
        require((self.edges is not None) == (self.space.kind == "box"), "Box actions need edges")
        if self.edges is not None:
            require_sizes("action bins", self._n_levels)
            require_shape("edges", self.edges, self.space.size, self._n_levels + 1)
            require(np.all(np.diff(self.edges.values) >= 0), "action edges must rise")
        super().__post_init__()

    @property
    def _n_levels(self) -> int:
        return 0 if self.edges is None else self.edges.shape[-1] - 1

    @cached_property
    def box_levels(self) -> Numbers | None:
        if self.edges is None:
            return None
        middles = (self.edges.values[:, 1:] + self.edges.values[:, :-1]) / 2
        return Numbers.exact(middles.clip(self.space.low[:, None], self.space.high[:, None]))

    def _digits_of(self, values: np.ndarray) -> np.ndarray:
        if self.edges is None:
            return super()._digits_of(values)
        return (values[..., None] >= self.edges.values[:, 1:-1]).sum(axis=-1)

    def probabilities(self, outputs: np.ndarray, masks: ArrayLike | None = None) -> np.ndarray:
        """The distribution over joint actions. A row with no positive entry is uniform."""
        allowed = np.ones(self.n_actions, dtype=bool) if masks is None else self.allowed(masks)
        mass = np.maximum(outputs, 0) * allowed
        mass = np.where(mass.any(axis=-1, keepdims=True), mass, allowed)
        return mass / mass.sum(axis=-1, keepdims=True)

    def mass(self, outputs: np.ndarray, actions: ArrayLike) -> np.ndarray:
        chosen = self.index(actions)[..., None] == np.arange(self.n_actions)
        return (self.probabilities(outputs) * chosen).sum(axis=-1)

    def sample(
        self,
        outputs: np.ndarray,
        rng: np.random.Generator,
        masks: ArrayLike | None = None,
        noise: bool = False,
    ) -> np.ndarray:
        """Draw by the inverse CDF. With `noise` a Box action is uniform within its bin."""
        cumulative = self.probabilities(outputs, masks).cumsum(axis=-1)
        draws = rng.random((*cumulative.shape[:-1], 1)) * cumulative[..., -1:]
        chosen = (cumulative <= draws).sum(axis=-1)
        if self.edges is None or not noise:
            return self.actions.take(chosen, 0)
        dimensions, bins = np.arange(self.space.size), self.digits[chosen]
        edges = self.edges.values
        values = rng.uniform(edges[dimensions, bins], edges[dimensions, bins + 1])
        return self.space.unflatten(values.clip(self.space.low, self.space.high))


def student_head(
    space: Space, actions: np.ndarray | None = None
) -> Continuous | Scores | SeparateScores:
    """The head with the fewest outputs that can give every action of a space.

    `actions`, a sample of the teacher's, show whether a Box's bounds are a useful scale.
    """
    if space.kind != "box":
        return Scores(space, first_is_zero=True) if space.size == 1 else SeparateScores(space)
    widest = _MAX_SCALED_WIDTH
    if actions is not None:
        widest = _MAX_WIDTH_RATIO * float(np.ptp(actions.reshape(len(actions), -1), axis=0).max())
    return Continuous(
        space, scaled=space.bounded and bool(np.max(space.high - space.low) <= widest)
    )
