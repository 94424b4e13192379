"""The tree of layers as a plain table. The page's script adds opening, closing and sorting."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from shapecheck.render import summary
from shapecheck.render.html.markup import Markup, tag
from shapecheck.render.outline import Line, everything, outline
from shapecheck.render.tree import LayerTree
from shapecheck.report import Report, TensorSpec, units

_MOST_SHAPES = 2  # in one cell
_FIGURES = (
    ("Parameters", "params", units.parameters),
    ("FLOPs", "flops", units.count),
    ("Kept for backward", "saved", units.size),
)


def layer_table(report: Report, tree: LayerTree, *, interactive: bool) -> Markup:
    """With `interactive`, the rows that do not fit a screen are there too, hidden."""
    shown = outline(report, tree, None)
    lines = everything(tree) if interactive else shown
    is_open = {line.row: line.is_open for line in shown}
    whole = tree.figures(tree.root)
    totals = whole if whole.saved_bytes else whole[:2]
    has_formulas = any(tree.formula(line.row) for line in lines)

    def heading(text: str, kind: str, sorts: bool = True) -> Markup:
        label = tag("button", text, type="button") if interactive and sorts else text
        return tag(f"th.{kind}", label, scope="col")

    head = [heading("Layer", "name"), heading("Input", "", False), heading("Output", "", False)]
    head += [heading(title, "figure") for title, _, _ in _FIGURES[: len(totals)]]
    head += [heading("MACs", "", False)] * has_formulas
    rows = [
        tag(
            "tr." + ".".join(tree.marks(line.row)),
            _name(tree, line, is_open.get(line.row, False), interactive),
            _cells(tree, line, totals),
            tag("td.formula", tree.formula(line.row)) if has_formulas else None,
            data_level=line.level,
            hidden=line.row not in is_open,
        )
        for line in lines
    ]
    table = tag("table.layers", tag("thead", tag("tr", head)), tag("tbody", rows))
    legend = tag("p.legend", [tag("span", entry) for entry in summary.legend(tree, lines)])
    return tag("div", tag("div.scrolls", table), legend)


def _name(tree: LayerTree, line: Line, is_open: bool, interactive: bool) -> Markup:
    row = line.row
    name, kind = tree.title(row)
    label = [tag("b", name), " ", tag("i", kind)]
    if row.repeats > 1:
        label += [" ", tag("span.repeats", f"× {row.repeats}")]
    for sign, meaning in summary.signs(tree.marks(row)):
        label += [" ", tag("abbr", sign, title=meaning)]
    layer = tree.sample(row)
    if interactive and tree.can_open(row):
        content = tag("button", label, type="button", aria_expanded=str(is_open).lower())
    else:
        content = tag("span", label)
    title = layer.name if layer else None
    return tag("td.name", content, title=title, style=f"--level:{line.level}")


def _cells(tree: LayerTree, line: Line, totals: Sequence[int]) -> Iterator[Markup]:
    layer = tree.sample(line.row)
    yield _shapes(layer.inputs if layer else ())
    yield _shapes(layer.outputs if layer else ())
    figures = tree.figures(line.row)
    for total, value, (_, kind, show) in zip(totals, figures, _FIGURES, strict=False):
        if not value or not total:
            yield tag("td.figure", data_value=0)
            continue
        yield tag(
            f"td.figure.{kind}",
            show(value),
            " ",
            tag("small", units.share(value, total)),
            title=f"{value:,}",
            data_value=value,
            style=f"--share:{value / total:.3f}",
        )


def _shapes(specs: Sequence[TensorSpec]) -> Markup:
    text = summary.shapes(specs, _MOST_SHAPES).replace(", ", ",\N{NO-BREAK SPACE}")
    return tag("td.shapes", text, title=summary.tensors(specs) or None)
