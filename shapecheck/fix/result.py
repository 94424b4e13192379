"""The confirmed edits: as a diff, as a summary, and written to the user's files."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import unified_diff
from pathlib import Path
from typing import NamedTuple

from shapecheck.errors import CannotCheckError
from shapecheck.fix.documents import Project, text_of
from shapecheck.render.diagnostics import location
from shapecheck.render.text import printable
from shapecheck.report import Finding, Outcome, units
from shapecheck.report.fixes import split_lines
from shapecheck.support.files import accessing, shown, write_atomically


class Refusal(NamedTuple):
    """A safe fix that was not applied, and why."""

    finding: Finding
    reason: str


@dataclass(frozen=True)
class FixResult:
    """What `--fix` would do. Only `write` changes a file."""

    before: Sequence[Outcome]
    after: Sequence[Outcome]  # of the edited source
    fixed: Sequence[Finding]
    refused: Sequence[Refusal]
    project: Project
    files: Mapping[Path, bytes]  # the edited ones

    def write(self) -> None:
        """Replace the edited files, unless any is read-only or has changed since it was read."""
        for path in self.files:
            with accessing(path, "read"):
                is_unchanged = path.read_bytes() == self.project.originals[path]
                # A rename would replace a read-only file, and root may write to any.
                is_writable = os.access(path, os.W_OK) and path.stat().st_mode & stat.S_IWUSR
            if not (is_unchanged and is_writable):
                why = "is read-only" if is_unchanged else "changed while it was being checked"
                raise CannotCheckError(f"{shown(str(path))} {why}, so nothing was fixed")
        for path, data in self.files.items():
            write_atomically(path, data)

    def diff(self) -> str:
        """The edits as a unified diff, which `git apply` and `patch -p1` take."""
        return "".join(line for path in sorted(self.files) for line in self._diff_lines(path))

    def _diff_lines(self, path: Path) -> Iterator[str]:
        old, new = (
            split_lines(text_of(path, data))
            for data in (self.project.originals[path], self.files[path])
        )
        name = Path(shown(str(path))).as_posix().lstrip("/")
        for line in unified_diff(old, new, f"a/{name}", f"b/{name}"):
            yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"

    def summary(self, written: bool) -> str:
        """What was fixed, or would be, and what was left."""
        verb = "fixed" if written else "would fix"
        lines = [f"{verb} {_described(finding)}" for finding in self.fixed]
        for finding, reason in self.refused:
            lines += [f"not applied: {_described(finding)}", f"  because {reason}"]
        left = sum(len(outcome.report.problems) for outcome in self.after if outcome.report)
        if self.fixed:
            files = units.plural(len(self.files), "file")
            done = f"{verb.capitalize()} {units.plural(len(self.fixed), 'problem')} in {files}"
            lines.append(f"{done}; {left} left to fix by hand." if left else f"{done}.")
        elif left:
            lines.append(f"No fix can be applied safely: {units.plural(left, 'problem')} left.")
        else:
            lines.append("Nothing to fix.")
        return "\n".join(map(printable, lines))


def _described(finding: Finding) -> str:
    assert finding.fix is not None
    place = location(finding.file, finding.line, finding.cell)
    return f"{finding.rule} at {place}: {finding.fix.title}"
