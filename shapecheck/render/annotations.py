"""What the formats that annotate source code, GitHub's and SARIF, both need."""

from __future__ import annotations

import os
from pathlib import Path

from shapecheck.render.diagnostics import fix_heading, fix_location, turn
from shapecheck.report import Finding, Outcome


def repository_path(file: str) -> Path:
    """A file's path from the top of the checkout, which is how a code host finds it."""
    path, here = Path(file).resolve(), Path.cwd().resolve()
    checkouts = (folder for folder in (here, *here.parents) if (folder / ".git").exists())
    tops = (os.environ.get("GITHUB_WORKSPACE"), next(checkouts, None), here)
    for top in (Path(top).resolve() for top in tops if top):
        if path.is_relative_to(top):
            return path.relative_to(top)
    return path


def has_lines(file: str | None) -> bool:
    """A notebook's lines are counted within its code, so they locate nothing in its file."""
    return file is not None and ".ipynb" not in Path(file).name


def describe(finding: Finding, outcome: Outcome) -> str:
    """All that a finding says, for a reader who has its line in view."""
    lines = [f"{outcome.name}: {finding.message}" if outcome.name else finding.message]
    if finding.cell:
        lines.append(f"in {finding.cell}")
    if moment := turn(finding.epoch, finding.step):
        lines.append(f"when: {moment}")
    if finding.help:
        lines.append(f"help: {finding.help}")
    if place := fix_location(finding):
        lines.append(f"the line to change: {place}")
    lines += [": ".join(fix_heading(fix)) for fix in finding.fixes]
    return "\n".join(lines)


def failure_title(outcome: Outcome) -> str:
    return f"could not check {outcome.name}" if outcome.name else "could not check"
