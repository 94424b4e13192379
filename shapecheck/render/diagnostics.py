"""A finding as a compiler would print it: the message, the user's line, carets and the fix."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from shapecheck.render.text import Paint, clip, columns, painter, printable
from shapecheck.report import Finding, Fix
from shapecheck.support.entry_point import worded
from shapecheck.support.files import shown

_MAX_SOURCE = 120  # columns; a longer line is cut down to the part around the fault
_LEAD_IN = 30  # characters kept before the fault in such a line
_CHANGE_STYLES = {"-": "error", "+": "ok"}


class Excerpt(NamedTuple):
    """A printable line of source, split around the expression at fault."""

    before: str
    fault: str
    after: str


def render_finding(finding: Finding, colour: bool = False) -> str:
    paint = painter(colour)
    changed = (change.line for fix in finding.fixes for change in fix.changes)
    numbers = (finding.line or 0, finding.fix_line or 0, *changed)
    gutter = _Gutter(len(str(max(numbers))), paint)
    title = paint(f"{finding.severity}[{finding.rule}]", finding.severity)
    lines = [f"{title}: {paint(_hanging(finding.message, gutter.width + 3), 'bold')}"]
    lines += _fault_lines(finding, gutter)
    lines += _fix_lines(finding, gutter)
    if moment := turn(finding.epoch, finding.step):
        lines.append(gutter.line("=", f"{paint('when', 'bold')}: {moment}"))
    if finding.help:
        advice = _hanging(finding.help, gutter.width + len(" = help: "))
        lines.append(gutter.line("=", f"{paint('help', 'bold')}: {advice}"))
    for fix in finding.fixes:
        lines += _edit_lines(fix, finding.file, gutter)
    return "\n".join(lines)


def turn(epoch: int | None, step: int | None) -> str:
    """A moment of a training run: "epoch 3, step 41"."""
    counters = {"epoch": epoch, "step": step}
    return ", ".join(f"{name} {number:,}" for name, number in counters.items() if number)


def fix_heading(fix: Fix) -> tuple[str, str]:
    """What to call a fix, and what it does."""
    if not fix.safe:
        return "possible fix", fix.title
    return "fix", f"{fix.title} (`{worded('--fix', 'shapecheck --fix')}` applies it)"


def location(file: str | None, line: int | None, cell: str = "") -> str:
    """`model.py:19`, relative to the working directory when the file is beneath it."""
    if not file:
        return f"line {line}" if line else ""
    place = printable(shown(file)) + (f":{line}" if line else "")
    return f"{place} ({cell})" if cell else place


def fault_location(finding: Finding) -> str:
    """The line at fault or, when that is not known, the module."""
    module = f"in `{printable(finding.module)}`" if finding.module else ""
    return location(finding.file, finding.line, finding.cell) or module


def fix_location(finding: Finding) -> str:
    """Where the line to change is; empty if there is none, or it is the line at fault."""
    place = (finding.fix_file or finding.file, finding.fix_line)
    is_elsewhere = finding.fix_line and place != (finding.file, finding.line)
    return location(*place, finding.fix_cell) if is_elsewhere else ""


def excerpt(source: str, start: int | None = None, end: int | None = None) -> Excerpt:
    """Split a line at `start` and `end`. Without a usable span, the whole statement is at fault."""
    source = source.rstrip()
    if start is None or not source[start:end].strip():
        start, end = len(source) - len(source.lstrip()), None
    before, fault = printable(source[:start]), printable(source[start:end])
    after = printable(source[end:]) if end else ""
    if columns(before + fault + after) > _MAX_SOURCE:
        if len(before) > _LEAD_IN:
            before = "…" + before[-_LEAD_IN:]
        fault = clip(fault, _MAX_SOURCE - columns(before) - 1)
        after = clip(after, _MAX_SOURCE - columns(before + fault))
    return Excerpt(before, fault, after)


class _Gutter(NamedTuple):
    """The margin that holds line numbers."""

    width: int
    paint: Paint

    def line(self, sign: str, text: str = "", number: int | None = None) -> str:
        margin = self.paint(f"{number or '':>{self.width}} {sign}", "gutter")
        return f"{margin} {text}" if text else margin

    def place(self, arrow: str, text: str) -> str:
        return f"{' ' * self.width}{self.paint(arrow, 'gutter')} {text}"

    def quote(
        self, number: int | None, code: Excerpt, sign: str, label: str, style: str
    ) -> list[str]:
        underline = f"{sign * max(columns(code.fault), 1)} {printable(label)}".rstrip()
        return [
            self.line("|"),
            self.line("|", "".join(code), number),
            self.line("|", " " * columns(code.before) + self.paint(underline, style)),
            self.line("|"),
        ]


def _fault_lines(finding: Finding, gutter: _Gutter) -> list[str]:
    where = fault_location(finding)
    lines = [gutter.place("-->", where)] if where else []
    if finding.source:
        code = excerpt(finding.source, finding.column, finding.end_column)
        lines += gutter.quote(finding.line, code, "^", finding.label, finding.severity)
    elif finding.label:
        lines.append(gutter.line("=", printable(finding.label)))
    return lines


def _fix_lines(finding: Finding, gutter: _Gutter) -> list[str]:
    where = fix_location(finding)
    if not where:
        return []
    if not finding.fix_source:
        return [gutter.place(":::", f"{where} is the line to change")]
    code = excerpt(finding.fix_source)
    quoted = gutter.quote(finding.fix_line, code, "-", "the line to change", "gutter")
    return [gutter.place(":::", where), *quoted]


def _edit_lines(fix: Fix, file: str | None, gutter: _Gutter) -> Iterator[str]:
    kind, title = fix_heading(fix)
    yield gutter.line("=", f"{gutter.paint(kind, 'bold')}: {printable(title)}")
    for change in fix.changes:
        if change.file != file:
            file = change.file
            yield gutter.place(":::", location(file, None))
        text = gutter.paint(clip(printable(change.text), _MAX_SOURCE), _CHANGE_STYLES[change.sign])
        yield gutter.line(change.sign, text, change.line)


def _hanging(text: str, indent: int) -> str:
    """Printable text whose lines after the first are indented."""
    return ("\n" + " " * indent).join(map(printable, text.splitlines()))
