"""Where the command writes its report, and which files it may replace to do so."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from shapecheck.errors import CannotCheckError
from shapecheck.render import render
from shapecheck.support.files import accessing, write_atomically
from shapecheck.support.terminal import for_stdout, wants_colour

if TYPE_CHECKING:
    from shapecheck.report import Outcome

_FORMAT_OF_SUFFIX = {".json": "json", ".md": "markdown", ".html": "html", ".sarif": "sarif"}
_SOURCES = (".py", ".ipynb", ".toml")
_STDOUT = (Path("-"), Path("/dev/stdout"))
_LARGEST_REPORT = 2**28  # bytes; a larger file is not even read


class Destination(NamedTuple):
    """The report's file, or None for stdout, and its format."""

    path: Path | None
    form: str

    @classmethod
    def of(cls, path: Path | None, form: str | None) -> Destination:
        """What `-o` and `--format` ask for. A file that must be kept is refused now."""
        if path is None or path in _STDOUT:
            return cls(None, form or "table")
        _refuse_unless_replaceable(path)
        return cls(path, form or _FORMAT_OF_SUFFIX.get(path.suffix.lower(), "table"))

    def write(self, outcomes: Sequence[Outcome], depth: int | None = None) -> None:
        colour = self.path is None and wants_colour(sys.stdout)
        document = render(outcomes, self.form, depth=depth, colour=colour)
        if self.path is None:
            to_stdout(document, self.form)
            return
        _refuse_unless_replaceable(self.path)  # it may have changed while the check ran
        write_atomically(self.path, document + "\n")

    def retract(self, reason: str) -> None:
        """Write to the file, over any earlier verdict, why there is no new one."""
        from shapecheck.report import Outcome

        if self.path and (self.path.is_file() or not self.path.exists()):
            self.write([Outcome(None, error=reason)])


def to_stdout(document: str, form: str, end: str = "\n") -> None:
    document += end
    # Only the table is for the terminal; the rest are files, whose encoding is UTF-8.
    encoded = for_stdout(document) if form == "table" else document.encode(errors="replace")
    # A reader such as `head` may have left; the verdict stands.
    with accessing(Path("stdout"), "write to"), suppress(BrokenPipeError):
        click.echo(encoded, nl=False, color=True)


def _refuse_unless_replaceable(path: Path) -> None:
    if path.suffix.lower() in _SOURCES:
        raise CannotCheckError(f"-o names the report to write, and {path} is no place for one")
    with accessing(path, "write"):
        if not path.exists() or path.is_fifo() or path.is_char_device():
            return
        from shapecheck.render.recognise import is_report

        if path.is_file() and path.stat().st_size <= _LARGEST_REPORT:
            content = path.read_bytes()
            if not content.strip() or is_report(content.decode("utf-8-sig", "replace")):
                return
    raise CannotCheckError(
        f"-o will not replace {path}, which is not a report of shapecheck's: "
        "choose another name, or delete the file first"
    )
