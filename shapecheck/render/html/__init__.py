"""The report as a web page in one file, or as a piece of a notebook's."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from importlib.resources import files

from shapecheck.render import changes, diagnostics, status, summary
from shapecheck.render.html.boxes import Flow
from shapecheck.render.html.chart import chart, makeup
from shapecheck.render.html.layer_table import layer_table
from shapecheck.render.html.markup import Content, Markup, prose, tag
from shapecheck.render.html.picture import graph
from shapecheck.render.tree import LayerTree
from shapecheck.report import Finding, Report

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta name="color-scheme" content="light dark"><meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'\">"
)


def render(report: Report) -> str:
    """A whole page, which loads nothing else."""
    return _page(report.model, _sections(report, is_page=True))


def failure(reason: str) -> str:
    """The page for a check that reached no verdict."""
    title = tag("h2", tag("span", status.COULD_NOT_CHECK), " ", prose(reason))
    return _page(status.COULD_NOT_CHECK, tag("article.finding.error", title))


def _page(title: str, content: Content) -> str:
    head = tag("head", _HEAD, tag("title", f"{title} · shapecheck"), _style())
    body = tag("body.shapecheck.page", content, tag("script", _asset("layers.js")))
    return _ascii(f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n")


def fragment(report: Report) -> str:
    """An element with no script, whose styles reach nothing outside it."""
    return _ascii(tag("div.shapecheck", _style(), _sections(report, is_page=False)))


def _ascii(html: str) -> str:
    """So that the page survives a pipe or a file of any encoding."""
    return html.encode("ascii", "xmlcharrefreplace").decode()


@cache
def _style() -> Markup:
    return tag("style", _asset("report.css"), _asset("graph.css"), _asset("chart.css"))


def _asset(name: str) -> Markup:
    return Markup(files(__name__).joinpath(name).read_text(encoding="ascii"))


def _sections(report: Report, is_page: bool) -> Iterator[Content]:
    verdict = summary.verdict(report)
    yield tag(
        "header",
        tag("div", tag("h1", report.model), tag("p", " · ".join(summary.conditions(report)))),
        tag(f"p.verdict.{verdict.style}", verdict.text),
    )
    yield map(_finding, report.findings)
    if caveat := summary.caveat(report):
        yield tag("p.caveat" + ".warning" * (report.repaired or not report.complete), caveat)
    yield tag("dl.totals", map(_total, summary.totals(report)))
    yield tag("div.panels", _panels(report, is_page))
    for title, lines in (*summary.remarks(report), *_review(report)):
        yield _panel(title, tag("ul.remarks", [tag("li", prose(line)) for line in lines]))


def _review(report: Report) -> Iterator[summary.Remarks]:
    if report.budgets:
        yield summary.Remarks("Budgets", status.usages(report))
    if report.checkpoint and report.checkpoint.loads:
        yield summary.Remarks("Checkpoint", [f"`{report.checkpoint.file}` loads into this model"])
    if report.diff:
        yield summary.Remarks("Changes since the baseline", changes.lines(report.diff))


def _panels(report: Report, is_page: bool) -> Iterator[Markup]:
    """A notebook's cell is small, so there the pictures start closed."""
    tree = LayerTree(report.layers)
    nodes = report.details.flow if report.details else ()
    timeline = report.details.timeline if report.details else ()
    figures = []
    if timeline:
        at_peak = makeup(report.memory.at_peak) if report.memory.at_peak else None
        figures.append(_panel("Memory over time", chart(timeline), at_peak, is_open=is_page))
    if report.layers:
        figures.append(_panel("Layers", layer_table(report, tree, interactive=is_page)))
    if nodes:
        picture = graph(Flow(nodes, tree, report.problems))
        yield tag("div.picture", _panel("Data flow", picture, is_open=is_page))
    yield tag("div.figures", figures)


def _panel(title: str, *content: Content, is_open: bool = True) -> Markup:
    return tag("details.panel", tag("summary", tag("h2", title)), content, open=is_open)


def _total(total: summary.Total) -> Markup:
    details = [
        tag("dd", [[tag("span", prose(clause)), " "] for clause in summary.clauses(line)])
        for line in total.details
    ]
    style = f"--length:{sum(map(len, total.details))}"  # so that all are about equally tall
    return tag("div", tag("dt", total.label), tag("dd.value", total.value), details, style=style)


def _finding(finding: Finding) -> Markup:
    title = tag(
        "h2", tag("span", f"{finding.severity}[{finding.rule}]"), " ", prose(finding.message)
    )
    fault = diagnostics.excerpt(finding.source or "", finding.column, finding.end_column)
    quotes = [_quote(diagnostics.fault_location(finding), fault, finding.label, "fault")]
    if where := diagnostics.fix_location(finding):
        fix = diagnostics.excerpt(finding.fix_source or "")
        quotes.append(_quote(where, fix, "the line to change", "fix"))
    advice = tag("p.help", tag("b", "help"), " ", prose(finding.help)) if finding.help else None
    return tag(f"article.finding.{finding.severity}", title, tag("div.quotes", quotes), advice)


def _quote(where: str, code: diagnostics.Excerpt, label: str, kind: str) -> Markup | None:
    if not (where or code.fault or label):
        return None
    line = tag(
        "code", code.before.lstrip(), tag("mark", code.fault) if code.fault else None, code.after
    )
    return tag(
        f"div.quote.{kind}", tag("cite", prose(where)), tag("p", line, " ", tag("em", prose(label)))
    )
