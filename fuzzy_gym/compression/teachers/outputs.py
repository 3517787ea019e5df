"""Working out which output of an exported network holds the action."""

import re
from collections.abc import Set

import numpy as np

from fuzzy_gym.compression.teachers.found import Setting
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.spaces import Space

_ACTION = re.compile(r"action|logits|q_?val|(^|_)(mus?|mean|loc)(_|$)")
_NO_ACTION = re.compile(r"(?<!q_)(?<!q)value|vf_|critic|log_?p|std|sigma|variance|entropy|shape")
_MEAN_AND_DEVIATION = re.compile(r"(mean|mu|loc).*(std|sigma)")


def choose_output(
    samples: dict[str, np.ndarray],
    *,
    sampled: Set[str],
    random: Set[str],
    states: Set[str | None],
    setting: Setting,
) -> tuple[str, str]:
    """The output that holds the action, and what `_meaning` makes of it.

    `samples` has each output's values (n, k) for some observations. Those that are `sampled` were
    seen to change from call to call, and a random number reaches those that are `random`.
    """
    space, asked = setting.actions, setting.teacher_output
    listed = ", ".join(f"{name} ({values.shape[1]} wide)" for name, values in samples.items())
    names = [name for name in samples if name not in states or _ACTION.search(name.lower())]
    if asked is not None:
        by_position = {str(position): name for position, name in enumerate(samples)}
        names = [str(asked) if asked in samples else by_position.get(str(asked), "")]
        require(names[0], f"the teacher has no output {asked!r}; it has {listed}")
    meanings = {
        name: meaning
        for name in names
        if (meaning := _meaning(samples[name], space))
        and (asked is not None or _name_allows(name.lower(), meaning, is_alone=len(names) == 1))
    }
    require(
        meanings,
        f"the teacher gives {listed}, and {setting.env.name} takes {_wanted(space)}. "
        "Check that it was trained in this environment",
    )
    named = [name for name in meanings if _ACTION.search(name.lower())]
    fitting = [name for name in meanings if name not in sampled]
    # Beside a sampled action there is often a value of the same width.
    if len(fitting) < len(meanings):
        fitting = [name for name in fitting if name in named or samples[name].shape[1] > 1]
    require(
        fitting,
        f"the teacher samples its action, and a certificate needs a deterministic one. Export the "
        f"mean or the logits or, if it is among {listed}, name it with --teacher-output",
    )
    preferred = [name for name in fitting if name in named] or fitting
    doubtful = {name for name in preferred if name in random or meanings[name] == "gaussian"}
    if preferred[0] in named:
        preferred.sort(key=lambda name: (name in random, name in doubtful))
    elif len(preferred) > 1 and (preferred[0] != names[0] or names[0] in doubtful):
        raise FuzzyGymError(
            f"any of the teacher's outputs {', '.join(preferred)} could be the action. Name one "
            "with --teacher-output (`teacher_output` in Python)"
        )
    output = preferred[0]
    if len(names) > 1:
        setting.notes.append(f"Of the teacher's outputs, {output} is taken for its action.")
    if meanings[output] == "gaussian":
        setting.notes.append(
            f"The teacher's {output} is twice as wide as the action, so it is read as means and "
            "then log deviations. The means are taken."
        )
    return output, meanings[output]


def has_known_name(output: str) -> bool:
    """As an action, a value or the like, and so not as a state."""
    return bool(_ACTION.search(output.lower()) or _NO_ACTION.search(output.lower()))


def _name_allows(name: str, meaning: str, *, is_alone: bool) -> bool:
    if meaning == "gaussian" and name.endswith(("action", "actions")):
        return False  # these are the actions of another environment
    if meaning == "gaussian" and _MEAN_AND_DEVIATION.search(name):
        return True
    return is_alone or not _NO_ACTION.search(name)


def _meaning(values: np.ndarray, space: Space) -> str | None:
    """How values (n, k) can be read.

    That is as "actions", "scores", a "gaussian"'s parameters, or a bit's "chances" or "logits".
    """
    width, is_float = values.shape[1], values.dtype.kind == "f"
    if space.kind == "box":
        whole = np.dtype(space.dtype).kind != "f"
        if is_float and not whole and width == 2 * space.size:
            return "gaussian"
        return "actions" if width == space.size and (is_float or whole) else None
    if is_float and width == _n_scores(space) > space.size:
        return "scores"
    if width != space.size:
        return None
    if np.array_equal(values, np.rint(values.astype(float)).clip(space.low, space.high)):
        return "actions"
    if space.kind == "multi_binary" and is_float:
        return "chances" if np.all((values >= 0) & (values <= 1)) else "logits"
    return None


def _wanted(space: Space) -> str:
    if space.kind == "box":
        return f"{space.size} continuous action{'s' * (space.size > 1)}"
    return f"{space.size} whole number{'s' * (space.size > 1)} or {_n_scores(space)} scores"


def _n_scores(space: Space) -> int:
    return int((space.high - space.low + 1).sum())
