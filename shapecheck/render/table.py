"""The report on a terminal: the table of layers, the totals, the findings and a verdict."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from shapecheck.render import model_summary
from shapecheck.render.diagnostics import render_finding
from shapecheck.render.grid import grid
from shapecheck.render.outline import Line, outline
from shapecheck.render.overview import Overview, overview
from shapecheck.render.text import Paint, columns, painter, printable
from shapecheck.render.tree import LayerTree
from shapecheck.report import Report
from shapecheck.support.entry_point import worded

if TYPE_CHECKING:
    from shapecheck.report.script import ScriptReport

_WIDTH_OFF_TERMINAL = 120
_LEAST_WIDTH = 40


def render(
    report: Report | ScriptReport,
    *,
    depth: int | None = None,
    width: int | None = None,
    colour: bool = False,
) -> str:
    width = max(width or shutil.get_terminal_size((_WIDTH_OFF_TERMINAL, 0)).columns, _LEAST_WIDTH)
    paint = painter(colour)
    words = overview(report)
    sections = [_heading(words.title, words.conditions, width, paint)]
    if isinstance(report, Report):
        sections.append(_layers(report, depth, width, paint))
    for model in words.models:
        heading = _heading(model.title, model.conditions, width, paint)
        sections += [heading, _layers(model.report, depth, width, paint)]
    sections += [
        list(_totals(words, width, paint)),
        *(list(_remarks(remarks, width, paint)) for remarks in words.remarks),
        *([render_finding(finding, colour)] for finding in report.findings),
        [paint(words.verdict.text, words.verdict.style)],
    ]
    return "\n\n".join(filter(None, map("\n".join, sections)))


def _heading(title: str, conditions: Sequence[str], width: int, paint: Paint) -> list[str]:
    return [paint(line, "bold") for line in _wrap(title, width)] + _fill(conditions, " · ", width)


def _layers(report: Report, depth: int | None, width: int, paint: Paint) -> list[str]:
    if not report.layers:
        return []
    tree = LayerTree(report.layers)
    lines = outline(report, tree, depth)
    table = grid(report, tree, lines, width, paint)
    legend = list(_legend(tree, lines, shows_saved="Saved" in table[0]))
    return table + [paint(line, "dim") for line in _fill(legend, " · ", width)]


def _legend(tree: LayerTree, lines: Sequence[Line], shows_saved: bool) -> Iterator[str]:
    if shows_saved:
        yield "Saved: kept for backward"
    yield from model_summary.legend(tree, lines)
    closed = [line.row for line in lines if not line.is_open and tree.can_open(line.row)]
    if closed:
        level = min(tree.layers[row.members[0]].depth for row in closed)
        yield f"{worded('--depth ', 'depth=')}{level + 1} shows more"


def _totals(words: Overview, width: int, paint: Paint) -> Iterator[str]:
    for line in _wrap(words.caveat, width):
        yield paint(line, "warning" if words.is_partial else "bold")
    totals = words.totals
    label_width = max(len(total.label) for total in totals)
    value_width = max(len(total.value) for total in totals)
    beside = label_width + value_width + 4
    indent = beside if width - beside >= _LEAST_WIDTH else 2  # or else the details go beneath
    for label, value, details in totals:
        lead = f"{label:<{label_width}}  {paint(value.rjust(value_width), 'bold')}"
        lines = [
            line
            for text in details
            for line in _fill(model_summary.clauses(text), " ", width - indent)
        ]
        yield f"{lead}  {lines.pop(0)}" if lines and indent == beside else lead
        yield from (" " * indent + line for line in lines)


def _remarks(remarks: model_summary.Remarks, width: int, paint: Paint) -> Iterator[str]:
    yield from (paint(line, "bold") for line in _wrap(remarks.title, width))
    for remark in remarks.lines:
        for position, line in enumerate(_wrap(remark, width - 2)):
            yield ("  " if position else "- ") + line


def _wrap(text: str, width: int) -> list[str]:
    return _fill(text.split(), " ", width)


def _fill(phrases: Iterable[str], separator: str, width: int) -> list[str]:
    """Lines of whole phrases. Only a phrase that is longer than a line is split, between words."""
    lines: list[str] = []
    for phrase in map(printable, phrases):
        if lines and columns(lines[-1] + separator + phrase) <= width:
            lines[-1] += separator + phrase
        elif columns(phrase) > width and " " in phrase:
            lines += _wrap(phrase, width)
        else:
            lines.append(phrase)
    return lines
