"""The four files that a compression leaves in its folder."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fuzzy_gym.export import check_header, header_of_file
from fuzzy_gym.reports.page import render_report
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.files import write_text

if TYPE_CHECKING:
    from fuzzy_gym.agents.compressed import CompressedAgent

FILES = ("policy.zip", "policy.h", "report.json", "report.html")


def write_bundle(agent: "CompressedAgent", folder: Path) -> None:
    """Also checks the compiled header against Python, and adds the result to the report."""
    require(agent.states, "this agent has no report: it did not come from `compress`")
    # The policy goes first, so that nothing that fails later can cost the search's result.
    agent.save(folder / "policy.zip")
    for stale in FILES[1:]:
        (folder / stale).unlink(missing_ok=True)
    visited = np.concatenate([agent.states["student"], agent.states["teacher"]])
    header = header_of_file(folder / "policy.zip")
    agent.report["c_check"] = check_header(header, agent.policy, visited)
    agent.save(folder / "policy.zip")
    write_text(folder / "policy.h", header_of_file(folder / "policy.zip"))  # with its new hash
    write_text(folder / "report.json", json.dumps(agent.report, indent=1) + "\n")
    page = render_report(agent.report, agent.policy, agent.states, agent.traces)
    write_text(folder / "report.html", page)
