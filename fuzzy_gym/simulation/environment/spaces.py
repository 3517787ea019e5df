"""Converting between Gymnasium's spaces and the runtime's description of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.spaces import Space

MAX_FEATURES = 1024


def from_gymnasium(space: spaces.Space[Any]) -> Space:
    if isinstance(space, spaces.Dict):
        return _composite("dict", list(space.values()), tuple(space.keys()))
    if isinstance(space, spaces.Tuple):
        return _composite("tuple", list(space), ())
    low: Any
    high: Any
    if isinstance(space, spaces.Box):
        kind, low, high = "box", space.low, space.high
    elif isinstance(space, spaces.Discrete):
        kind, low, high = "discrete", space.start, space.start + space.n - 1
    elif isinstance(space, spaces.MultiDiscrete):
        kind, low, high = "multi_discrete", space.start, space.start + space.nvec - 1
    elif isinstance(space, spaces.MultiBinary):
        kind, low, high = "multi_binary", np.zeros(space.shape), np.ones(space.shape)
    else:
        raise FuzzyGymError(
            f"{type(space).__name__} spaces are not supported; "
            "use Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple"
        )
    shape = tuple(int(n) for n in np.shape(low))
    is_image = kind == "box" and len(shape) >= 3 and space.dtype == np.uint8
    require(
        np.size(low) <= MAX_FEATURES and not is_image,
        f"a space of shape {shape} is an image or is past the limit of {MAX_FEATURES:,} features. "
        "Extract a few features with a wrapper, or use Stable-Baselines3's CnnPolicy",
    )
    flat_low, flat_high = (np.ravel(bound).astype(np.float64) for bound in (low, high))
    return Space(kind, shape, np.dtype(space.dtype).name, flat_low, flat_high)


def to_gymnasium(space: Space) -> spaces.Space[Any]:
    parts = [to_gymnasium(part) for part in space.parts]
    if space.kind == "dict":
        return spaces.Dict(list(zip(space.keys, parts, strict=True)))
    if space.kind == "tuple":
        return spaces.Tuple(parts)
    dtype = np.dtype(space.dtype).type
    low, high = space.low.reshape(space.shape), space.high.reshape(space.shape)
    if space.kind == "discrete":
        return spaces.Discrete(int(high - low + 1), start=int(low), dtype=dtype)
    if space.kind == "multi_discrete":
        return spaces.MultiDiscrete(high - low + 1, start=low, dtype=dtype)
    if space.kind == "multi_binary":
        return spaces.MultiBinary(space.size if len(space.shape) == 1 else space.shape)
    if np.issubdtype(dtype, np.integer):
        # float64 rounds the ends of 64-bit integers out of range.
        limits = np.iinfo(dtype)
        low, high = np.clip([low, high], limits.min, np.nextafter(limits.max + 1.0, 0))
    return spaces.Box(np.asarray(low, dtype), np.asarray(high, dtype), space.shape, dtype)


def features_of(space: Space, observations: Sequence[Any]) -> np.ndarray:
    """Flat float64 features (n, d). Shapes may differ from the space's by axes of length 1."""
    try:
        if space.parts:
            members = zip(space.keys or range(len(space.parts)), space.parts, strict=True)
            return np.hstack(
                [features_of(part, [item[key] for item in observations]) for key, part in members]
            )
        try:
            array = np.array(observations, np.float64)
        except ValueError:  # `reset` and `step` disagree about an axis of length 1
            array = np.array([np.squeeze(item) for item in observations], np.float64)
    except (LookupError, TypeError, ValueError) as error:
        raise FuzzyGymError(f"an observation does not fit its space: {error}") from error
    shape = array.shape[1:]
    if shape != space.shape and [n for n in shape if n != 1] != [n for n in space.shape if n != 1]:
        raise FuzzyGymError(f"an observation has shape {shape}, and its space {space.shape}")
    return array.reshape(len(array), space.size)


def as_reward(reward: Any) -> float:
    """From a number of any type, or an array that holds one."""
    try:
        return float(reward if isinstance(reward, float) else +np.asarray(reward).item())
    except (RuntimeError, TypeError, ValueError):
        raise FuzzyGymError(f"the reward must be one number, not {reward!r:.80}") from None


def require_same_layout(what: str, saved: Space, found: Space) -> None:
    """Box bounds may differ, as they do between versions of an environment."""
    same = saved.kind == found.kind and saved.shape == found.shape and saved.keys == found.keys
    if same:
        discrete = saved.discrete
        same = (
            np.array_equal(discrete, found.discrete)
            and np.array_equal(saved.low[discrete], found.low[discrete])
            and np.array_equal(saved.high[discrete], found.high[discrete])
        )
    if not same:
        raise FuzzyGymError(
            f"the policy's {what} are {to_gymnasium(saved)} but the environment's are "
            f"{to_gymnasium(found)}; check the environment and its wrappers"
        )


def _composite(kind: str, members: list[spaces.Space[Any]], keys: tuple[str, ...]) -> Space:
    require(members, f"an empty {kind} space has nothing to observe")
    parts = tuple(from_gymnasium(member) for member in members)
    low = np.concatenate([part.low for part in parts])
    high = np.concatenate([part.high for part in parts])
    return Space(kind, low.shape, "float32", low, high, parts, keys)
