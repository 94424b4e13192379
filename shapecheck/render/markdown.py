"""Markdown for a pull request: the models against their budgets, findings, and what changed."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from shapecheck.render import changes, status, table
from shapecheck.render.diagnostics import render_finding
from shapecheck.render.text import printable
from shapecheck.report import Outcome, Report

_TABLE_WIDTH = 100


def render(outcomes: Sequence[Outcome], depth: int | None = None) -> str:
    sections = (section for outcome in outcomes for section in _model(outcome, depth))
    return "\n\n".join(["## shapecheck", _overview(outcomes), *sections])


def _overview(outcomes: Sequence[Outcome]) -> str:
    rows = [_emphasised(outcome) for outcome in outcomes]
    headers = status.headers(rows)
    body = ([row.get(header, "") for header in headers] for row in rows)
    lines: Iterable[list[str]] = (headers, ["---"] * len(headers), *body)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _emphasised(outcome: Outcome) -> dict[str, str]:
    row = status.row(outcome)
    result = f"**{row['Result']}**" if outcome.status else row["Result"]
    return row | {"Model": row["Model"] and _code(row["Model"]), "Result": result}


def _model(outcome: Outcome, depth: int | None) -> Iterator[str]:
    name, report = outcome.name, outcome.report
    if name is not None:
        yield f"### {_code(name)}"
    if report is None:
        yield _block(f"could not check: {outcome.error}")
        return
    yield from (_block(render_finding(finding)) for finding in report.findings)
    if isinstance(report, Report) and report.checkpoint and report.checkpoint.loads:
        yield f"The weights in {_code(report.checkpoint.file)} load into this model."
    if isinstance(report, Report) and report.diff:
        yield "Changes since the baseline:"
        yield _block("\n".join(changes.lines(report.diff)), "diff")
    layers = _block(table.render(report, depth=depth, width=_TABLE_WIDTH))
    yield f"<details><summary>Full report</summary>\n\n{layers}\n\n</details>"


def _code(text: str) -> str:
    """Inline code in which no sign of Markdown, HTML or a table has any effect."""
    if re.fullmatch(r"[\w.:/-]+", text):
        return f"`{text}`"
    inert = re.sub(r"[^\w ]|_", lambda sign: f"&#{ord(sign[0])};", printable(text))
    return f"<code>{inert}</code>"


def _block(text: str, language: str = "text") -> str:
    """A fence longer than any run of backticks in the text, so that the text cannot close it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
