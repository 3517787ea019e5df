"""From a saved file to a header, or an ONNX model, on disk."""

import hashlib
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fuzzy_gym.certification.grounds import valid_report
from fuzzy_gym.export.header import render_header
from fuzzy_gym.export.provenance import environment_notes, evidence_notes, verdict_of, wrappers_in
from fuzzy_gym.runtime.archive import read_archive
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.files import atomic_write
from fuzzy_gym.runtime.model_paths import find_model
from fuzzy_gym.runtime.policy import Policy, policy_in
from fuzzy_gym.simulation.environment.recipe import recipe_in

FIRMWARE = Path(__file__).with_name("firmware")


@dataclass(frozen=True)
class _SavedPolicy:
    """A saved policy, with what its export should say about it."""

    policy: Policy
    report: dict[str, Any]  # empty for a learner
    visited: np.ndarray | None
    notes: list[str]
    evidence: list[str]

    @classmethod
    def read(cls, source: Path) -> "_SavedPolicy":
        tree = read_archive(source)
        policy, digest = policy_in(tree, source), hashlib.sha256(source.read_bytes()).hexdigest()
        recipe = recipe_in(tree)
        try:
            agent = tree.get("agent") or {}
            report, states = (
                valid_report(agent.get("report") or {}, policy),
                agent.get("states") or {},
            )
            sides = [states[side] for side in ("student", "teacher") if side in states]
            visited = np.concatenate(sides) if sides else None
            notes = environment_notes(recipe, wrappers_in(report))
            notes.append(f"SHA-256 of {source.name}: {digest}")
            return cls(policy, report, visited, notes, evidence_notes(report, policy))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise FuzzyGymError(f"cannot load {source}: its report is damaged ({error})") from error

    def header(self, name: str) -> str:
        return render_header(self.policy, name, self.visited, self.notes, self.report)


def header_of_file(file: str | PathLike[str], name: str = "policy") -> str:
    """The header for a saved policy, which states the file's verdict and its hash."""
    return _SavedPolicy.read(find_model(file).file).header(name)


def export_file(
    file: str | PathLike[str],
    out: str | PathLike[str],
    name: str = "policy",
    overwrite: bool = False,
    force: bool = False,
    firmware: bool = False,
) -> Policy:
    """Write the policy in any saved file as a C header or, to a `.onnx` path, as an ONNX model.

    Args:
        file: A zip or folder that fuzzy-gym saved, or a shipped agent's name.
        out: Where to write.
        name: The prefix of the header's identifiers.
        overwrite: Replace a file at `out` that has other contents.
        force: Export a compressed policy whose verdict is not a pass. A learner's file was never
            judged, so it needs none; its header says so.
        firmware: Also write the example firmware beside `out`, which must be a policy.h. There
            `make` runs it on emulated boards.

    Returns:
        The policy.

    Raises:
        FuzzyGymError: The verdict is not a pass, or a file cannot be read or written.

    Examples:
        >>> export_file("compressed/CartPole-v1", "balance.h", name="balance").is_integer
        True
    """
    source, target = find_model(file).file, Path(out)
    require(not target.is_dir(), f"{out} is a folder; name a file, such as {target / 'policy.h'}")
    require(
        not (target.exists() and target.samefile(source)),
        f"{out} is the saved policy itself; name another file, such as policy.h",
    )
    require(target.is_file() or not target.exists(), f"{out} is not a regular file")
    require(
        not firmware or (target.name, name) == ("policy.h", "policy"),
        "the example firmware needs a header called policy.h, with the default --name",
    )
    saved = _SavedPolicy.read(source)
    verdict, options = verdict_of(saved.report), saved.report.get("grounds", {}).get("options", [])
    command = " ".join(["fuzzy-gym evaluate FILE --against TEACHER --save", *options])
    require(
        force or not saved.report or verdict == "PASS",
        f"{file} has {'no verdict' if verdict == 'NONE' else f'the verdict {verdict}'}, and only "
        f"a PASS is exported. Certify it with `{command}`, which keeps its limits and conditions, "
        "or pass --force",
    )
    if target.suffix.lower() == ".onnx":
        try:
            from fuzzy_gym.export.onnx_model import render_onnx
        except ImportError as error:
            message = "writing ONNX needs the extra: pip install 'fuzzy-gym[onnx]'"
            raise FuzzyGymError(message) from error
        contents = render_onnx(saved.policy, saved.visited, [*saved.evidence, *saved.notes])
    else:
        contents = saved.header(name).encode()
    files = {target: contents}
    if firmware:
        sources = (path for path in FIRMWARE.rglob("*") if path.is_file())
        files |= {target.parent / path.relative_to(FIRMWARE): path.read_bytes() for path in sources}
    for path, data in files.items():
        require(
            overwrite or not path.exists() or path.read_bytes() == data,
            f"{path} already exists; choose another --out, or replace it with --overwrite",
        )
    for path, data in files.items():
        with atomic_write(path) as output:
            output.write(data)
    return saved.policy
