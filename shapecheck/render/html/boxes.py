"""The data flow as boxes within boxes.

Operators come in the order in which they ran, so a module, a run of repeats or any other box is a
range of them. What is inside a box is worked out only when it is asked for: of 80 identical
blocks, only the first is ever looked into.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise, takewhile
from math import ceil
from typing import Literal, NamedTuple

from shapecheck.render.tree import LayerTree, longest_repeat, name_span
from shapecheck.report import Finding, FlowNode, FlowTensor

_FEWEST_PLAIN_REPEATS = 4  # three alike are usually q, k and v, which read better side by side
_MOST_BOXES = 120  # side by side; more than this are bundled
_BUNDLE = 40


class Box(NamedTuple):
    """Something drawn in the graph, and the nodes of the flow that it stands for."""

    # "port" is where a tensor enters or leaves the enclosing box.
    kind: Literal["input", "operator", "output", "module", "bundle", "port"]
    name: str
    nodes: range
    layers: tuple[int, ...] = ()  # those whose figures add up to the box's
    repeats: int = 1
    parts: tuple[Box, ...] = ()  # of a bundle, or one round of a repeat
    in_series: bool = False  # each repeat reads the one before it


class Fault(NamedTuple):
    """A finding, and the operator or the module's operators that it is about."""

    number: int  # its position among the report's findings
    finding: Finding
    nodes: range


class Flow:
    """A model's nodes, with their readers, their faults and the boxes that group them."""

    def __init__(
        self, nodes: Sequence[FlowNode], tree: LayerTree, findings: Sequence[Finding]
    ) -> None:
        self.nodes = nodes
        self.tree = tree
        self.readers: dict[FlowTensor, list[int]] = defaultdict(list)
        self.results: dict[int, list[FlowTensor]] = defaultdict(list)  # those that are read
        for index, node in enumerate(nodes):
            for tensor in node.sources:
                if tensor not in self.readers:
                    self.results[tensor.maker].append(tensor)
                self.readers[tensor].append(index)
        self.all_faults = [
            Fault(number, finding, span)
            for number, finding in enumerate(findings)
            if finding.severity != "note" and (span := self._nodes_of(finding))
        ]

    def faults(self, nodes: range) -> list[Fault]:
        """Those that lie within these nodes."""
        return [f for f in self.all_faults if f.nodes[0] in nodes and f.nodes[-1] in nodes]

    def whole(self) -> list[Box]:
        return self._arrange(list(self._split(range(len(self.nodes)), 0)))

    def inside(self, box: Box) -> list[Box]:
        """Nothing for a box that holds only what its label says."""
        if box.kind == "bundle":
            return self._bundle(list(box.parts))
        first = box.parts[0] if box.parts else box
        if first.kind != "module":
            return []
        parts = list(self._split(first.nodes, first.layers[0]))
        if len(parts) == 1 and parts[0].kind == "operator" and not self.is_added(parts[0]):
            return []
        return self._arrange(parts)

    def is_added(self, box: Box) -> bool:
        return box.kind == "operator" and self.nodes[box.nodes.start].added

    def modules_around(self, index: int) -> list[int]:
        """From the innermost out."""
        layer = self.nodes[index].layer or 0
        return [layer, *self.tree.ancestors(layer)]

    def _nodes_of(self, finding: Finding) -> range:
        """The finding's operator or, if it has none, the first call of its module."""
        if finding.node is not None:
            return (
                range(finding.node, finding.node + 1)
                if finding.node < len(self.nodes)
                else range(0)
            )
        names = [layer.name for layer in self.tree.layers]
        if not finding.module or finding.module not in names:
            return range(0)
        layer = names.index(finding.module)
        connected = filter(self._is_connected, range(len(self.nodes)))
        within = [index for index in connected if layer in self.modules_around(index)]
        return range(within[0], within[-1] + 1) if within else range(0)

    def _is_connected(self, index: int) -> bool:
        """False for bookkeeping that no tensor reaches or leaves, such as BatchNorm's counter."""
        node = self.nodes[index]
        return node.kind != "operator" or bool(node.sources) or index in self.results

    def _split(self, nodes: range, parent: int) -> Iterator[Box]:
        """One box for each child of `parent` that ran, and for each operator between them."""
        shown = (i for i in nodes if self._is_connected(i) or self.faults(range(i, i + 1)))
        for child, run in groupby(shown, lambda index: self._child_holding(index, parent)):
            indices = list(run)
            if child is not None and "operator" not in self.tree.layers[child].marks:
                span = range(indices[0], indices[-1] + 1)
                yield Box("module", self.tree.local_name(child), span, (child,))
                continue
            for index in indices:
                node = self.nodes[index]
                layers = () if child is None else (child,)
                yield Box(node.kind, node.label, range(index, index + 1), layers)

    def _child_holding(self, index: int, parent: int) -> int | None:
        around = self.modules_around(index)
        return around[around.index(parent) - 1] if parent in around[1:] else None

    def _arrange(self, boxes: Sequence[Box]) -> list[Box]:
        return self._bundle(list(self._fold(boxes)))

    def _fold(self, boxes: Sequence[Box]) -> Iterator[Box]:
        signatures = [self._signature(box) for box in boxes]
        start = 0
        while start < len(boxes):
            period, repeats = longest_repeat(signatures, start)
            in_series, repeats = self._wiring(boxes[start : start + period * repeats], period)
            run = boxes[start : start + period * repeats]
            has_blocks = any(self.tree.children[i] for box in run for i in box.layers)
            if repeats < (2 if has_blocks and in_series else _FEWEST_PLAIN_REPEATS):
                run = run[:1]
                yield run[0]
            else:
                yield _repeated(run, period)._replace(in_series=in_series)
            start += len(run)

    def _wiring(self, run: Sequence[Box], period: int) -> tuple[bool, int]:
        """Whether the second round reads the first, and how many rounds are wired that way."""
        rounds = [_span(run[start : start + period]) for start in range(0, len(run), period)]
        links = [
            any(tensor.maker in earlier for index in later for tensor in self.nodes[index].sources)
            for earlier, later in pairwise(rounds)
        ]
        return any(links[:1]), 1 + len(list(takewhile(lambda link: link == links[0], links)))

    def _signature(self, box: Box) -> object:
        if box.kind in ("input", "output") or self.faults(box.nodes):
            return box.nodes  # like no other
        if box.kind == "module":
            return self.tree.signatures[box.layers[0]], len(box.nodes)
        node = self.nodes[box.nodes.start]
        return node.label, node.added, [tensor.spec for tensor in node.sources]

    def _bundle(self, boxes: list[Box]) -> list[Box]:
        if len(boxes) <= _MOST_BOXES:
            return boxes
        size = max(_BUNDLE, ceil(len(boxes) / _BUNDLE))
        runs = (boxes[start : start + size] for start in range(0, len(boxes), size))
        return [_together(f"{run[0].name} … {run[-1].name}", run) for run in runs]


def _repeated(run: Sequence[Box], period: int) -> Box:
    box = _together("(in turn)", run)._replace(
        repeats=len(run) // period, parts=tuple(run[:period])
    )
    if period == 1:
        return box._replace(kind=run[0].kind, name=name_span(run[0].name, run[-1].name))
    return box


def _together(name: str, run: Sequence[Box]) -> Box:
    layers = tuple(dict.fromkeys(layer for box in run for layer in box.layers))
    return Box("bundle", name, _span(run), layers, parts=tuple(run))


def _span(run: Sequence[Box]) -> range:
    return range(run[0].nodes.start, run[-1].nodes.stop)
