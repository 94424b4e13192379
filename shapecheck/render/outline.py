"""Which rows of the layer tree to show."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from shapecheck.render.tree import LayerTree, Row
from shapecheck.report import Report

SCREEN_ROWS = 40


class Line(NamedTuple):
    """A row that is shown, and its place in the tree."""

    row: Row
    branches: str  # what is drawn before the name: "│ └ "
    is_open: bool

    @property
    def level(self) -> int:
        return len(self.branches) // 2


def outline(report: Report, tree: LayerTree, depth: int | None) -> list[Line]:
    """The rows down to `depth`, or as deep as fits a screen and down to every fault.

    A depth that is asked for opens the repeats above it; a chosen one keeps them all folded.
    """
    if depth is not None:
        return list(_Walk(tree, depth, set(), unfold=True).lines(tree.root))
    wanted = {ancestor for fault in _faults(report) for ancestor in tree.ancestors(fault)}
    walk = _Walk(tree, 1, wanted, opens_idle=False)
    lines = list(walk.lines(tree.root))
    for deeper in range(2, max(layer.depth for layer in report.layers) + 1):
        attempt = list(islice(walk._replace(depth=deeper).lines(tree.root), SCREEN_ROWS + 1))
        if len(attempt) > SCREEN_ROWS:
            break
        lines = attempt
    return lines


def everything(tree: LayerTree) -> list[Line]:
    """Every row, with repeats folded."""
    return list(_Walk(tree, len(tree.layers), set()).lines(tree.root))


def _faults(report: Report) -> Iterator[int]:
    """The layers that failed, that were repaired, or that an error names."""
    named = {finding.module for finding in report.findings if finding.severity == "error"}
    for index, layer in enumerate(report.layers):
        if "failed" in layer.marks or "repaired" in layer.marks or layer.name in named:
            yield index


class _Walk(NamedTuple):
    """Lists the rows down to a depth, and to the wanted layers."""

    tree: LayerTree
    depth: int
    wanted: set[int]  # layers to open at any depth
    unfold: bool = False
    opens_idle: bool = True

    def lines(self, row: Row, level: int = 0, branches: str = "", stem: str = "") -> Iterator[Line]:
        is_group = row.kind == "group"  # it has no name of its own, so it is never left closed
        is_wanted = level < self.depth or not self.wanted.isdisjoint(row.members)
        is_wanted &= self.opens_idle or row.kind != "idle"
        is_open = is_group or (is_wanted and self.tree.can_open(row))
        yield Line(row, branches, is_open)
        if not is_open:
            return
        level += not is_group
        rows = self.tree.open(row, fold=not self.unfold or level >= self.depth)
        for position, child in enumerate(rows, 1):
            branch, trunk = ("└ ", "  ") if position == len(rows) else ("├ ", "│ ")
            yield from self.lines(child, level, stem + branch, stem + trunk)
