"""Plain text: the table of layers, then budgets, the checkpoint and what changed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from shapecheck.render import changes, status, table
from shapecheck.render.diagnostics import render_finding
from shapecheck.render.text import painter, printable
from shapecheck.report import Outcome, Report

if TYPE_CHECKING:
    from shapecheck.report.script import ScriptReport


def render(outcomes: Sequence[Outcome], *, depth: int | None, colour: bool) -> str:
    """One model in full. Of several, what is worth reading in a CI log, unless `depth` asks."""
    if len(outcomes) == 1 and outcomes[0].report:
        return render_report(outcomes[0].report, depth=depth, colour=colour)
    if outcomes[0].name is None:
        return _failure(outcomes[0].error, colour)
    paint = painter(colour)
    sections = []
    for name, report, error, *_ in outcomes:
        if report is None:
            parts = [_failure(error, colour)]
        elif depth is None:
            parts = [render_finding(finding, colour) for finding in report.findings]
            parts += _changes(report, colour)
        else:
            parts = [render_report(report, depth=depth, colour=colour)]
        if parts:
            sections += [paint(f"== {printable(name or '')} ==", "bold"), *parts]
    return "\n\n".join([*sections, status.table([*map(status.row, outcomes)])])


def render_report(
    report: Report | ScriptReport, *, depth: int | None = None, colour: bool = False
) -> str:
    layers = table.render(report, depth=depth, colour=colour)
    return "\n\n".join([layers, *_expectations(report, colour), *_changes(report, colour)])


def render_problems(report: Report | ScriptReport) -> str:
    """What a failed check says: the diagnostics, and what changed if that is known."""
    return "\n\n".join([*map(render_finding, report.problems), *_changes(report, colour=False)])


def _failure(error: str, colour: bool) -> str:
    reason = "\n".join(map(printable, error.splitlines()))
    return f"{painter(colour)(status.COULD_NOT_CHECK, 'error')}: {reason}"


def _expectations(report: Report | ScriptReport, colour: bool) -> Iterator[str]:
    paint = painter(colour)
    if report.budgets:
        usages = (f"  {usage}" for usage in status.usages(report))
        yield "\n".join([paint("Budgets", "bold"), *usages])
    if isinstance(report, Report) and report.checkpoint and report.checkpoint.loads:
        yield f"The weights in {printable(report.checkpoint.file)} load into this model."


def _changes(report: Report | ScriptReport, colour: bool) -> Iterator[str]:
    if isinstance(report, Report) and report.diff:
        title = painter(colour)("Changes since the baseline", "bold")
        yield "\n".join([title, *changes.lines(report.diff)])
