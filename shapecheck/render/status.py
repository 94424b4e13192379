"""Each model against its budgets, a row apiece: the end of a run over many models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from tabulate import tabulate

from shapecheck.render.text import printable
from shapecheck.report import FIGURES, Budget, Outcome, Report
from shapecheck.report.totals import brief

if TYPE_CHECKING:
    from shapecheck.report.script import ScriptReport

Row = Mapping[str, str]  # plain strings, so that it can travel from a pytest-xdist worker

COULD_NOT_CHECK = "could not check"

_HEADERS = {figure: name[0].upper() + name[1:] for figure, name in FIGURES.items()}
_ALWAYS_SHOWN = ("params", "flops", "memory")


def row(outcome: Outcome) -> dict[str, str]:
    report = outcome.report
    if report is None:
        return {"Model": outcome.name or "", "Result": COULD_NOT_CHECK}
    cells = _figures(report) | {budget.figure: usage(budget) for budget in report.budgets}
    figures = {_HEADERS[figure]: cell for figure, cell in cells.items()}
    name = outcome.name or (report.model if isinstance(report, Report) else report.script)
    return {"Model": name, **figures, "Result": _result(report)}


def _figures(report: Report | ScriptReport) -> dict[str, str]:
    """A question mark follows a figure that may be too low."""
    if not isinstance(report, Report):
        return {"memory": brief("memory", report.memory.peak) + "?" * (not report.complete)}
    cells = {figure: brief(figure, report.figure(figure)) for figure in _ALWAYS_SHOWN}
    if not report.complete or report.repaired:
        return {figure: f"{cell}?" for figure, cell in cells.items()}
    return cells | {"flops": cells["flops"] + "?" * bool(report.uncounted_ops)}


def usage(budget: Budget) -> str:
    used, limit = brief(budget.figure, budget.used), brief(budget.figure, budget.limit)
    if budget.verdict == "over":
        return f"{used} > {limit}"
    return f"{used}{'?' * (not budget.complete)} of {limit}"


def usages(report: Report | ScriptReport) -> list[str]:
    return [f"{FIGURES[budget.figure]}: {usage(budget)}" for budget in report.budgets]


def _result(report: Report | ScriptReport) -> str:
    failed = ", ".join(dict.fromkeys(finding.rule for finding in report.problems))
    return failed or ("ok" if report.complete else "stopped early")


def headers(rows: Sequence[Row]) -> list[str]:
    used = [header for header in _HEADERS.values() if any(header in cells for cells in rows)]
    return ["Model", *used, "Result"]


def table(rows: Sequence[Row]) -> str:
    shown = headers(rows)
    body = [[printable(cells.get(header, "")) for header in shown] for cells in rows]
    return tabulate(body, shown, disable_numparse=True)
