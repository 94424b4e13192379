"""One script to dry-run, as any entry point describes it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from shapecheck.config.options import Options
from shapecheck.config.shapes import InputSpec

if TYPE_CHECKING:
    from shapecheck.report.script import ScriptReport


class ScriptJob(NamedTuple):
    """A script, and the options of its dry run, which hold its arguments."""

    script: str  # a path, or "-m package.train"
    inputs: Sequence[InputSpec] = ()  # one batch of a DataLoader whose data is not at hand
    options: Options = Options()
    name: str | None = None  # its key in pyproject.toml
    root: Path | None = None  # the directory that it runs in

    def run(self, on_progress: Callable[[str], None] | None = None) -> ScriptReport:
        from shapecheck.dry_run import dry_run

        return dry_run(self.script, self.options, self.inputs, self.root, on_progress)
