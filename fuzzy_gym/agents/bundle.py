"""The four files that a compression leaves in its folder."""

import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fuzzy_gym.export import check_header, header_of_file
from fuzzy_gym.folders import claim_folder
from fuzzy_gym.reports.page import render_report
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.files import require_writable, write_together
from fuzzy_gym.runtime.locating import find_model

if TYPE_CHECKING:
    from fuzzy_gym.agents.compressed import CompressedAgent

FILES = ("policy.zip", "policy.h", "report.json", "report.html")


def write_bundle(agent: "CompressedAgent", folder: Path) -> None:
    """Write all of `FILES` or, if that fails, leave an earlier result as it was.

    It also checks the compiled header against Python, and adds the result to the report.
    """
    require(agent.states, "this agent has no report: it did not come from `compress`")
    if not any((folder / name).exists() for name in FILES):
        agent.save(folder / FILES[0])  # so that a crash below cannot cost the search's result
    visited = np.concatenate([agent.states["student"], agent.states["teacher"]])
    with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=folder) as scratch:
        draft = Path(scratch, FILES[0])
        agent.save(draft)
        agent.report["c_check"] = check_header(header_of_file(draft), agent.policy, visited)
        agent.save(draft)
        archive, header = draft.read_bytes(), header_of_file(draft)  # with its new hash
    report = json.dumps(agent.report, indent=1) + "\n"
    page = render_report(agent.report, agent.policy, agent.states, agent.traces)
    contents = (archive, header.encode(), report.encode(), page.encode())
    write_together({folder / name: data for name, data in zip(FILES, contents, strict=True)})


def require_rewritable(path: str) -> None:
    """Before long work, check that a saved student can be replaced, with its folder's reports."""
    file = find_model(path).file
    if file.name == FILES[0] and file.with_name("report.json").exists():
        with claim_folder(file.parent, FILES, overwrite=True):
            return
    require_writable(file)
