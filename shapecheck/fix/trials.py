"""Try each safe fix on a copy of the source, and keep those that a fresh check confirms."""

from __future__ import annotations

import linecache
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from shapecheck.fix.documents import CannotEditError, Project
from shapecheck.fix.result import FixResult, Refusal
from shapecheck.report import Finding, Outcome, Report
from shapecheck.report.script import ScriptReport
from shapecheck.sandbox import substituted

Check = Callable[[], Sequence[Outcome]]

_MOST_IN_A_CHAIN = 20


class _Draft(NamedTuple):
    """The source with some fixes applied, and what a check of it gives."""

    files: Mapping[Path, bytes]  # the edited ones
    fixed: tuple[Finding, ...]
    outcomes: Sequence[Outcome]

    @property
    def problems(self) -> list[Finding]:
        return [found for one in self.outcomes if one.report for found in one.report.problems]

    @property
    def fixable(self) -> list[Finding]:
        """A warning about a model that still crashes may have the same cause as the crash."""
        return [
            found
            for report in filter(None, (outcome.report for outcome in self.outcomes))
            for found in _fixable(report.problems)
            if found.severity == "error" or _runs(report)
        ]

    @property
    def is_cut_short(self) -> bool:
        return any(one.report and not one.report.complete for one in self.outcomes)


def find_fixes(check: Check, folders: Iterable[Path] = ()) -> FixResult:
    """Find the edits that `--fix` would make. Nothing is written.

    Only files of the working directory's project, or within `folders`, are edited.
    """
    project = Project(folders)
    first = draft = _Draft({}, (), check())
    refusals: dict[Finding, str] = {}
    while finding := next((f for f in draft.fixable if f not in refusals), None):
        try:
            draft = _confirmed(check, project, draft, finding)
            refusals.clear()  # what stood in their way may be gone
        except CannotEditError as error:
            refusals[finding] = str(error)
    refused = [Refusal(*pair) for pair in refusals.items()]
    return FixResult(first.outcomes, draft.outcomes, draft.fixed, refused, project, draft.files)


def _runs(report: Report | ScriptReport) -> bool:
    return report.complete and not (isinstance(report, Report) and report.repaired)


def _fixable(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.fix and finding.fix.safe]


def _confirmed(check: Check, project: Project, start: _Draft, finding: Finding) -> _Draft:
    """The draft in which the finding is gone, and nothing is new.

    An error that stops the run hides those after it. They may be fixed along with it, but if one
    of them cannot be, nothing shows that the first fix did not cause it.
    """
    draft, target = start, finding
    for _ in range(_MOST_IN_A_CHAIN):
        hides_more = draft.is_cut_short and target.severity == "error"
        draft = _checked(check, project, draft, target)
        new = _new_problems(start, draft, finding)
        if not new:
            return draft
        if not (_fixable(new) and (hides_more or len(draft.fixed) > len(start.fixed) + 1)):
            break
        target = _fixable(new)[0]
    raise CannotEditError(f"the edited source gives {new[0].rule}: {new[0].message}")


def _checked(check: Check, project: Project, draft: _Draft, finding: Finding) -> _Draft:
    assert finding.fix is not None
    files = project.with_fix(draft.files, finding.fix)
    _forget_lines(files)
    try:
        with substituted(files):
            outcomes = check()
    finally:
        _forget_lines(files)
    for before, after in zip(draft.outcomes, outcomes, strict=True):
        if before.report and not after.report:
            reason = after.error.partition("\n")[0]
            raise CannotEditError(f"the edited source cannot be checked: {reason}")
    return _Draft(files, (*draft.fixed, finding), outcomes)


def _forget_lines(files: Container[Path]) -> None:
    for name in [name for name in linecache.cache if Path(name).absolute() in files]:
        del linecache.cache[name]


def _new_problems(before: _Draft, after: _Draft, fixed: Finding) -> list[Finding]:
    """Line numbers and layers' names move with edits, so a finding goes by its line's text."""
    fixes = [found.fix for found in after.fixed[len(before.fixed) :] if found.fix]
    edited = {change.text.strip() for fix in fixes for change in fix.changes}

    def key(finding: Finding) -> tuple[str | None, ...]:
        text = (finding.source or "").strip()
        return finding.rule, finding.file, None if text in edited else text

    allowed = Counter(map(key, before.problems)) - Counter([key(fixed)])
    excess = Counter(map(key, after.problems)) - allowed
    return [finding for finding in after.problems if key(finding) in excess]
