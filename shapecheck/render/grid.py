"""The table of layers, made to fit a width."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tabulate import tabulate

from shapecheck.render import model_summary
from shapecheck.render.outline import Line
from shapecheck.render.text import Paint, clip, columns, printable
from shapecheck.render.tree import LayerTree
from shapecheck.report import Report, units
from shapecheck.report.time import duration

_GAP = 2  # between columns
_HEADER_PADDING = 2  # tabulate keeps this much room beside each header
_ROOMY_NAME, _NARROW_NAME = 40, 24  # names are cut to these widths before more columns go


class _Column(NamedTuple):
    """A header and its cells."""

    header: str
    cells: Sequence[str]
    align: str = "right"

    @property
    def width(self) -> int:
        return max(len(self.header) + _HEADER_PADDING, *map(len, self.cells))


class _Label(NamedTuple):
    """The first cell of a row: the layer's name within the tree."""

    branches: str
    name: str
    type: str
    suffix: str  # repeats and marks, which are never cut off
    style: str

    @property
    def width(self) -> int:
        return len(self.branches) + columns(f"{self.name} {self.type}".strip()) + len(self.suffix)

    def draw(self, width: int, paint: Paint) -> str:
        branches = clip(self.branches, max(width - len(self.suffix) - 4, 1))
        room = width - len(branches) - len(self.suffix)
        text = clip(f"{self.name} {self.type}".strip(), room)
        name, kind = text[: len(self.name)], text[len(self.name) :]
        drawn = paint(branches, "dim") + paint(name, self.style) + paint(kind, "dim")
        return drawn + paint(self.suffix, self.style or "note") + " " * (room - columns(text))


def grid(
    report: Report, tree: LayerTree, lines: Sequence[Line], width: int, paint: Paint
) -> list[str]:
    labels = [_label(tree, line) for line in lines]
    longest = max(len("Layer"), *(label.width for label in labels))
    for least_name, shown in _layouts(report, tree, lines):
        room = width - sum(column.width + _GAP for column in shown)
        if room >= min(longest, least_name):
            break
    name_width = max(min(longest, room), len("Layer"))
    # The tree is drawn apart: tabulate would strip its indent and miscount wide characters.
    header, *rows = tabulate(
        zip(*(column.cells for column in shown), strict=True),
        headers=[column.header for column in shown],
        colalign=[column.align for column in shown],
        tablefmt="plain",
        disable_numparse=True,
    ).split("\n")
    gap = " " * _GAP
    rule = paint("─" * (name_width + sum(column.width + _GAP for column in shown)), "dim")
    body = [
        f"{label.draw(name_width, paint)}{gap}{paint(row, 'bold' * line.is_open)}".rstrip()
        for label, row, line in zip(labels, rows, lines, strict=True)
    ]
    return [paint("Layer".ljust(name_width) + gap + header, "bold"), rule, *body, rule]


def _label(tree: LayerTree, line: Line) -> _Label:
    row, marks = line.row, tree.marks(line.row)
    name, kind = map(printable, tree.title(row))
    suffix = f" × {row.repeats}" if row.repeats > 1 else ""
    suffix += "".join(f" {mark.sign}" for mark in model_summary.signs(marks))
    style = "error" if "failed" in marks else "warning" if "repaired" in marks else ""
    return _Label(line.branches, name, kind, suffix, style or "bold" * line.is_open)


def _layouts(
    report: Report, tree: LayerTree, lines: Sequence[Line]
) -> Iterator[tuple[int, list[_Column]]]:
    """Ever narrower sets of columns, each with the least room for names that it is worth."""
    samples = [tree.sample(line.row) for line in lines]
    inputs = [layer.inputs if layer else () for layer in samples]
    outputs = [layer.outputs if layer else () for layer in samples]
    params, flops, saved = zip(*(tree.figures(line.row) for line in lines), strict=True)
    bare = [
        _Column("Params", [units.parameters(n) if n else "-" for n in params]),
        _Column("FLOPs", [units.count(n) if n else "-" for n in flops]),
    ]
    figures = [_with_share(bare[0], params), _with_share(bare[1], flops)]
    if report.mode == "train" and any(saved):
        bare.append(_Column("Saved", [units.size(n) if n else "-" for n in saved]))
        figures.append(bare[-1])
    if any(times := [tree.time_ms(line.row) for line in lines]):
        bare.insert(2, _Column("Time", [duration(ms) if ms else "-" for ms in times]))
        figures.append(_with_share(bare[2], times))
    formulas = _Column("MACs", [tree.formula(line.row) for line in lines], "left")

    def shapes(most: int, tight: bool) -> list[_Column]:
        return [
            _Column(
                header, [model_summary.shapes(specs, most, tight=tight) for specs in cells], "left"
            )
            for header, cells in (("Input", inputs), ("Output", outputs))
        ]

    compact = shapes(1, tight=True)
    if any(formulas.cells):
        yield _ROOMY_NAME, [*shapes(1, tight=False), *figures, formulas]
        yield _ROOMY_NAME, [compact[1], *figures, formulas]
    yield _ROOMY_NAME, [*shapes(3, tight=False), *figures]
    yield _ROOMY_NAME, [*shapes(1, tight=False), *figures]
    yield _ROOMY_NAME, [*compact, *figures]
    yield _NARROW_NAME, [compact[1], *figures]
    yield _NARROW_NAME, [compact[1], *bare]
    output = compact[1]._replace(cells=[clip(cell, _NARROW_NAME) for cell in compact[1].cells])
    yield _NARROW_NAME // 2, [output, *bare[:2]]
    yield 0, bare[:2]


def _with_share(column: _Column, values: Sequence[float]) -> _Column:
    """Add each value's share of the first, which is the whole model's."""
    cells = [
        f"{cell} {units.share(value, values[0]):>4}" if value else "-    -"
        for cell, value in zip(column.cells, values, strict=True)
    ]
    return _Column(column.header, cells)
