"""Rendering a policy as a C header. The C itself is in `templates/`, one file for each part."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from fuzzy_gym.export import syntax
from fuzzy_gym.export.layout import Layout
from fuzzy_gym.export.provenance import evidence_notes, wrappers_in
from fuzzy_gym.export.vectors import choose_vectors
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.spaces import FEATURE_LIMIT

TEMPLATES = Path(__file__).with_name("templates")
MAX_BYTES = 2**24

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,39}")
_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)


def render_header(
    policy: Policy,
    name: str = "policy",
    observations: np.ndarray | None = None,
    notes: Sequence[str] = (),
    report: Mapping[str, Any] | None = None,
) -> str:
    """The text of a C99 header that computes the policy's deterministic action.

    Args:
        policy: What to export.
        name: The prefix of every identifier; macros get it in capitals.
        observations: Flat features (n, d) to take test vectors and the inputs' ranges from. Left
            out, the vectors are spread over the partition.
        notes: Lines of any text for the opening comment.
        report: The policy's report, for its verdict. Left out, the header says that it has none.

    Raises:
        FuzzyGymError: The name is no C identifier, or the policy is past 16 MiB.

    Examples:
        >>> from fuzzy_gym import load_policy
        >>> "int balance_act(" in render_header(load_policy("compressed/CartPole-v1"), "balance")
        True
    """
    require(
        policy.nbytes <= MAX_BYTES,
        f"the policy's constants take {policy.nbytes:,} bytes, past the export limit of "
        f"{MAX_BYTES:,}; make it smaller with `fuzzy-gym compress`",
    )
    templates, layout = environment(name), Layout(policy, name)
    features = None if observations is None else as_features(policy, observations)

    def render(template: str, **more: Any) -> str:
        return templates.get_template(f"{template}.jinja").render(layout.context, **more)

    # The header is built from its entry points upward, so that it holds only what they use.
    code = render("code")
    for helper in reversed(render("helpers").strip().split("\n\n")):
        if re.findall(r"(\w+)\(", _COMMENT.sub("", helper))[0] in _words(code):
            code = f"{helper}\n\n{code}"
    used = _words(code)
    declarations = [
        text
        for constant in layout.constants.values()
        for symbol, text in constant.declarations().items()
        if symbol in used
    ]
    body = render(
        "body",
        code=code,
        used=used,
        declarations=declarations,
        vectors=choose_vectors(policy, features),
    )
    return render(
        "header",
        body=re.sub(r"\n{3,}", "\n\n", body),
        digest=hashlib.sha256(body.encode()).hexdigest()[:8].upper(),
        notes=[*evidence_notes(report, policy), *notes],
        is_unwrapped=wrappers_in(report) == [],
        seen=None if features is None else np.array([features.min(0), features.max(0)]),
    )


def as_features(policy: Policy, observations: np.ndarray) -> np.ndarray:
    """Checked, rounded and clamped as `predict` would."""
    space, features = policy.observation_space, np.asarray(observations, dtype=np.float32)
    require(
        features.shape[1:] == (space.size,) and len(features),
        f"observations must be flat features of shape (n, {space.size}), not {features.shape}",
    )
    require(np.isfinite(features).all(), "the observations hold a non-finite value (NaN or inf)")
    return features.clip(-FEATURE_LIMIT, FEATURE_LIMIT)


@lru_cache
def environment(name: str) -> jinja2.Environment:
    """Templates are written as plain C for the name `policy`, and renamed as they are loaded."""
    require(
        _NAME.fullmatch(name),
        f"the name must be a letter followed by at most 39 letters, digits or _, not {name!r}",
    )
    prefixes = {"policy_": f"{name}_", "POLICY_": f"{name.upper()}_"}

    def load(template: str) -> str:
        source = (TEMPLATES / template).read_text(encoding="utf-8")
        return re.sub(r"\b(policy|POLICY)_", lambda found: prefixes[found[0]], source)

    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(load),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.globals.update(axes=syntax.axes, zip=zip, template=_template)
    templates.filters.update(
        comment=syntax.comment,
        paragraph=syntax.paragraph,
        initializer=syntax.initializer,
        real=syntax.real,
        plus=syntax.plus,
        decimal=syntax.decimal,
    )
    return templates


def _template(folder: str, part: object) -> str:
    """The file in `folder` that is named after the part's class, or its nearest base class."""
    names = (re.sub(r"\B([A-Z])", r"_\1", kind.__name__).lower() for kind in type(part).__mro__)
    paths = (f"{folder}/{name}.jinja" for name in names)
    return next(path for path in paths if (TEMPLATES / path).exists())


def _words(code: str) -> set[str]:
    return set(re.findall(r"\w+", _COMMENT.sub("", code)))
