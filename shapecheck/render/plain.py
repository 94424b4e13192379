"""Plain text: the table of layers, then budgets and changes."""

from __future__ import annotations

from collections.abc import Sequence

from shapecheck.render import table
from shapecheck.render.findings import render_finding
from shapecheck.report import Outcome, Report


def render(outcomes: Sequence[Outcome], *, depth: int | None, colour: bool) -> str:
    return "\n\n".join(
        render_report(outcome.report, depth=depth, colour=colour)
        if outcome.report
        else f"{outcome.name}: {outcome.error}"
        for outcome in outcomes
    )


def render_report(report: Report, *, depth: int | None = None, colour: bool = False) -> str:
    return table.render(report, depth=depth, colour=colour)


def render_problems(report: Report) -> str:
    return "\n\n".join(map(render_finding, report.problems))
