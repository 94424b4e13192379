"""The tree of layers as a plain table. The page's script adds opening, closing and sorting."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from shapecheck.render import model_summary
from shapecheck.render.html.markup import Content, Markup, tag
from shapecheck.render.outline import Line, everything, outline
from shapecheck.render.tree import LayerTree, Row
from shapecheck.report import Report, TensorSpec, units
from shapecheck.report.time import duration

_MOST_SHAPES = 2  # in one cell, until exact figures are asked for


class _Figure(NamedTuple):
    """A column of numbers."""

    title: str
    style: str
    value: Callable[[LayerTree, Row], float]
    brief: Callable[[Any], str]
    exact: str  # a format


_FIGURES = (
    _Figure("Parameters", "params", lambda t, row: t.figures(row).params, units.parameters, "{:,}"),
    _Figure("FLOPs", "flops", lambda t, row: t.figures(row).flops, units.count, "{:,}"),
    _Figure(
        "Kept for backward",
        "saved",
        lambda t, row: t.figures(row).saved_bytes,
        units.size,
        "{:,} B",
    ),
    _Figure("Time", "time", LayerTree.time_ms, duration, "{:,.3f} ms"),
)
_ALWAYS_SHOWN = _FIGURES[:2]


def layer_table(report: Report, tree: LayerTree, *, interactive: bool) -> Markup:
    """With `interactive`, the rows that do not fit a screen are there too, hidden."""
    shown = outline(report, tree, None)
    lines = everything(tree) if interactive else shown
    is_open = {line.row: line.is_open for line in shown}
    totals = {figure: figure.value(tree, tree.root) for figure in _FIGURES}
    totals = {figure: total for figure, total in totals.items() if total or figure in _ALWAYS_SHOWN}
    has_formulas = any(tree.formula(line.row) for line in lines)

    def heading(text: str, kind: str, sorts: bool = True) -> Markup:
        label = tag("button", text, type="button") if interactive and sorts else text
        return tag(f"th.{kind}", label, scope="col")

    head = [
        heading("Layer", "name"),
        heading("Input", "shapes", False),
        heading("Output", "shapes", False),
    ]
    head += [heading(figure.title, "figure") for figure in totals]
    head += [heading("MACs", "formula", False)] * has_formulas
    rows = [
        tag(
            "tr." + ".".join(tree.marks(line.row)),
            _name(tree, line, is_open.get(line.row, False), interactive),
            _shape_cells(tree, line.row),
            [_figure_cell(tree, line.row, figure, total) for figure, total in totals.items()],
            tag("td.formula", tree.formula(line.row)) if has_formulas else None,
            data_level=line.level,
            hidden=line.row not in is_open,
        )
        for line in lines
    ]
    table = tag("table.layers", tag("thead", tag("tr", head)), tag("tbody", rows))
    switches = [_switch("exact", "Exact figures and dtypes")]
    if interactive and any(line.row.repeats > 1 for line in lines):
        switches.append(_switch("by-one", "Sort repeats by one block"))
    legend = tag("p.legend", [tag("span", entry) for entry in model_summary.legend(tree, lines)])
    return tag("div.table", tag("p.switches", switches), table, legend)


def _switch(name: str, text: str) -> Markup:
    return tag("label", tag(f"input.{name}", type="checkbox"), text)


def _name(tree: LayerTree, line: Line, is_open: bool, interactive: bool) -> Markup:
    row = line.row
    name, kind = tree.title(row)
    label = [tag("b", _breakable(name, ".")), " ", tag("i", kind)]
    if row.repeats > 1:
        label += [" ", tag("span.repeats", f"× {row.repeats}")]
    label += [tag("span.mark", " ", mark.sign) for mark in model_summary.signs(tree.marks(row))]
    if interactive and tree.can_open(row):
        content = tag("button", label, type="button", aria_expanded=str(is_open).lower())
    else:
        content = tag("span", label)
    return tag("td.name", content, style=f"--level:{line.level}")


def _shape_cells(tree: LayerTree, row: Row) -> Iterator[Markup]:
    layer = tree.sample(row)
    sides: Sequence[Sequence[TensorSpec]] = (layer.inputs, layer.outputs) if layer else ((), ())
    for side, specs in zip(("input", "output"), sides, strict=True):
        brief = _whole_shapes(model_summary.shapes(specs, _MOST_SHAPES))
        yield tag(
            f"td.shapes.{side}", _either(brief, model_summary.tensors(specs, 8)) if specs else None
        )


def _whole_shapes(text: str) -> Content:
    """A cell breaks between shapes before it breaks within one."""
    return [(tag("span.whole", shape), " ") for shape in re.split(r"(?<=\)) (?=\()", text)]


def _figure_cell(tree: LayerTree, row: Row, figure: _Figure, total: float) -> Markup:
    value = figure.value(tree, row)
    if not value or not total:
        return tag("td.figure", data_value=0)

    def number(value: float) -> Content:
        return _either(figure.brief(value), _breakable(figure.exact.format(value), ","))

    one = _one_block(tree, row, figure)
    return tag(
        f"td.figure.{figure.style}",
        tag("div", number(value), " ", tag("small", units.share(value, total))),
        tag("em", number(one), " each") if one else None,
        data_label=figure.title,
        data_value=value,
        data_one=one,
        style=f"--share:{value / total:.3f}",
    )


def _one_block(tree: LayerTree, row: Row, figure: _Figure) -> float | None:
    """The figure for one of the layers, or rounds, that a row sums up.

    There is none if the first has it all, as with the parameters of a layer that is called again.
    """
    size = len(row.parts) if row.kind == "group" else 1
    blocks, whole = len(row.members) // size, figure.value(tree, row)
    if row.kind == "idle" or figure.value(tree, row._replace(members=row.members[:size])) == whole:
        return None
    return whole // blocks if isinstance(whole, int) else whole / blocks


def _either(brief: Content, exact: Content) -> Content:
    return tag("span.brief", brief), tag("span.exact", exact)


def _breakable(text: str, sign: str) -> Content:
    """A narrow cell may break the text after each `sign`."""
    *parts, last = text.split(sign)
    return [*((part + sign, tag("wbr")) for part in parts), last]
