"""The report as a web page in one file, or as a piece of a notebook's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING

from shapecheck.render import changes, model_summary, status
from shapecheck.render.html.boxes import Flow
from shapecheck.render.html.chart import chart, makeup
from shapecheck.render.html.finding_list import finding_card
from shapecheck.render.html.layer_table import layer_table
from shapecheck.render.html.markup import Content, Markup, prose, tag
from shapecheck.render.html.picture import Picture
from shapecheck.render.overview import overview
from shapecheck.render.tree import LayerTree
from shapecheck.report import Finding, Moment, Report

if TYPE_CHECKING:
    from shapecheck.report.script import ScriptModel, ScriptReport

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta name="color-scheme" content="light dark"><meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'\">"
)


def render(report: Report | ScriptReport) -> str:
    """A whole page, which loads nothing else."""
    return _page(overview(report).title, _sections(report, is_page=True))


def failure(reason: str) -> str:
    """The page for a check that reached no verdict."""
    title = tag("h2", tag("span", status.COULD_NOT_CHECK), " ", prose(reason))
    return _page(status.COULD_NOT_CHECK, tag("article.finding.error", title))


def _page(title: str, content: Content) -> str:
    head = tag("head", _HEAD, tag("title", f"{title} · shapecheck"), _style())
    body = tag("body.shapecheck.page", content, tag("script", _asset("page.js")))
    return _ascii(f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n")


def fragment(report: Report | ScriptReport) -> str:
    """An element with no script, whose styles reach nothing outside it."""
    return _ascii(tag("div.shapecheck", _style(), _sections(report, is_page=False)))


def _ascii(html: str) -> str:
    """So that the page survives a pipe or a file of any encoding."""
    return html.encode("ascii", "xmlcharrefreplace").decode()


@cache
def _style() -> Markup:
    return tag("style", [_asset(f"{name}.css") for name in ("report", "table", "graph", "chart")])


def _asset(name: str) -> Markup:
    return Markup(files(__name__).joinpath(name).read_text(encoding="ascii"))


def _sections(report: Report | ScriptReport, is_page: bool) -> Iterator[Content]:
    words = overview(report)
    verdict = tag(f"p.verdict.{words.verdict.style}", words.verdict.text)
    yield tag("header", _heading("h1", words.title, words.conditions), verdict)
    if isinstance(report, Report):
        flows = [_flow(report, report.findings)]
        timeline = report.details.timeline if report.details else ()
        body = [_panels(report, flows[0], _memory(report, timeline, is_page), is_page)]
    else:
        flows = [_flow(model.report, _about(model, report)) for model in report.models]
        body = _memory(report, report.timeline, is_page)
        for section, flow in zip(words.models, flows, strict=True):
            heading = _heading("h2", section.title, section.conditions)
            body += [tag("header", heading), _panels(section.report, flow, [], is_page)]
    linked = {fault.number for flow in flows for fault in flow.all_faults if is_page}
    for number, finding in enumerate(report.findings):
        yield finding_card(finding, number if number in linked else None)
    if words.caveat:
        yield tag("p.caveat" + ".warning" * words.is_partial, words.caveat)
    yield tag("dl.totals", map(_total, words.totals))
    yield body
    for title, lines in (*words.remarks, *_review(report)):
        yield _panel(title, tag("ul.remarks", [tag("li", prose(line)) for line in lines]))


def _heading(level: str, title: str, conditions: Sequence[str]) -> Markup:
    return tag("div", tag(level, title), tag("p", " · ".join(conditions)))


def _review(report: Report | ScriptReport) -> Iterator[model_summary.Remarks]:
    if report.budgets:
        yield model_summary.Remarks("Budgets", status.usages(report))
    if not isinstance(report, Report):
        return
    if report.checkpoint and report.checkpoint.loads:
        yield model_summary.Remarks(
            "Checkpoint", [f"`{report.checkpoint.file}` loads into this model"]
        )
    if report.diff:
        yield model_summary.Remarks("Changes since the baseline", changes.lines(report.diff))


def _flow(report: Report, findings: Sequence[Finding]) -> Flow:
    return Flow(report.details.flow if report.details else (), LayerTree(report.layers), findings)


def _about(model: ScriptModel, report: ScriptReport) -> list[Finding]:
    """The script's findings, each placed at its layer if no other model has one of that name.

    A finding's node is in the step that showed it, which may not be the step that is drawn.
    """
    others = (other.report for other in report.models if other is not model)
    shared = {layer.name for other in others for layer in other.layers}
    return [
        replace(finding, node=None, module=None if finding.module in shared else finding.module)
        for finding in report.findings
    ]


def _memory(
    report: Report | ScriptReport, timeline: Sequence[Moment], is_page: bool
) -> list[Markup]:
    if not timeline:
        return []
    at_peak = makeup(report.memory.at_peak) if report.memory.at_peak else None
    return [_panel("Memory over time", chart(timeline), at_peak, is_open=is_page)]


def _panels(report: Report, flow: Flow, above_table: Sequence[Markup], is_page: bool) -> Markup:
    """A notebook's cell is small, so there the pictures start closed."""
    figures, picture = list(above_table), None
    if report.layers:
        figures.append(_panel("Layers", layer_table(report, flow.tree, interactive=is_page)))
    if any(node.sources for node in flow.nodes):
        graph = Picture(flow, links=is_page).draw()
        picture = tag("div.picture", _panel("Data flow", graph, is_open=is_page))
    return tag("div.panels", picture, tag("div.figures", figures))


def _panel(title: str, *content: Content, is_open: bool = True) -> Markup:
    return tag("details.panel", tag("summary", tag("h2", title)), content, open=is_open)


def _total(total: model_summary.Total) -> Markup:
    details = [
        tag("dd", [[tag("span", prose(clause)), " "] for clause in model_summary.clauses(line)])
        for line in total.details
    ]
    style = f"--length:{sum(map(len, total.details))}"  # so that all are about equally tall
    return tag("div", tag("dt", total.label), tag("dd.value", total.value), details, style=style)
