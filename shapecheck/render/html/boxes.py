"""The data flow as boxes within boxes.

Operators come in the order in which they ran, so a module, a run of repeats or any other box is a
range of them. What is inside a box is worked out only when it is asked for: of 80 identical
blocks, only the first is ever looked into.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from math import ceil
from typing import Literal, NamedTuple

from shapecheck.render.tree import LayerTree, longest_repeat, name_span
from shapecheck.report import Finding, FlowNode, TensorSpec

_FEWEST_PLAIN_REPEATS = 4  # three alike are usually q, k and v, which read better side by side
_MOST_BOXES = 120  # side by side; more than this are bundled
_BUNDLE = 40
_MOST_PORTS = 6


class Box(NamedTuple):
    # "port" is where a tensor enters or leaves the enclosing box.
    kind: Literal["input", "operator", "output", "module", "bundle", "port"]
    name: str
    nodes: range
    layers: tuple[int, ...] = ()  # those whose figures add up to the box's
    repeats: int = 1
    parts: tuple[Box, ...] = ()  # of a bundle, or one round of a repeat


class Edge(NamedTuple):
    tensors: list[TensorSpec]
    faults: list[Finding]  # about the operators that it feeds


class Scene(NamedTuple):
    """The inside of a box."""

    boxes: list[Box]
    edges: dict[tuple[int, int], Edge]  # by the positions in `boxes` of the sender and the reader


class Flow:
    def __init__(
        self, nodes: Sequence[FlowNode], tree: LayerTree, findings: Sequence[Finding]
    ) -> None:
        self.nodes = nodes
        self.tree = tree
        self._faults = [finding for finding in findings if finding.node is not None]
        self._last_reader = {
            source: index for index, node in enumerate(nodes) for source, _ in node.sources
        }

    def faults(self, nodes: range) -> list[Finding]:
        return [finding for finding in self._faults if finding.node in nodes]

    def whole(self) -> Scene:
        return self._connect(self._arrange(list(self._split(range(len(self.nodes)), 0))))

    def inside(self, box: Box) -> Scene | None:
        """None for a box that holds nothing but what its label says."""
        if box.kind == "bundle":
            return self._connect(self._bundle(list(box.parts)))
        first = box.parts[0] if box.parts else box
        if first.kind != "module":
            return None
        parts = list(self._split(first.nodes, first.layers[0]))
        if len(parts) == 1 and parts[0].kind == "operator":
            return None
        return self._connect(self._arrange(parts))

    def _split(self, nodes: range, parent: int) -> Iterator[Box]:
        """One box for each child of `parent` that ran, and for each operator between them."""
        for child, run in groupby(nodes, lambda index: self._child_holding(index, parent)):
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
        around = self._modules_around(index)
        return around[around.index(parent) - 1] if parent in around[1:] else None

    def _arrange(self, boxes: Sequence[Box]) -> list[Box]:
        return self._bundle(list(self._fold(boxes)))

    def _fold(self, boxes: Sequence[Box]) -> Iterator[Box]:
        signatures = [self._signature(box) for box in boxes]
        start = 0
        while start < len(boxes):
            period, repeats = longest_repeat(signatures, start)
            run = boxes[start : start + period * repeats]
            has_blocks = any(self.tree.children[i] for box in run for i in box.layers)
            if repeats < (2 if has_blocks else _FEWEST_PLAIN_REPEATS):
                run = run[:1]
                yield run[0]
            else:
                yield _repeated(run, period)
            start += len(run)

    def _signature(self, box: Box) -> object:
        if box.kind in ("input", "output") or self.faults(box.nodes):
            return box.nodes  # like no other
        if box.kind == "module":
            return self.tree.signatures[box.layers[0]], len(box.nodes)
        return box.name, [spec for _, spec in self.nodes[box.nodes.start].sources]

    def _bundle(self, boxes: list[Box]) -> list[Box]:
        if len(boxes) <= _MOST_BOXES:
            return boxes
        size = max(_BUNDLE, ceil(len(boxes) / _BUNDLE))
        runs = (boxes[start : start + size] for start in range(0, len(boxes), size))
        return [_together(f"{run[0].name} … {run[-1].name}", run) for run in runs]

    def _connect(self, boxes: Sequence[Box]) -> Scene:
        """Join the boxes, with a port for each tensor from outside and one for all that leave."""
        nodes = range(boxes[0].nodes.start, boxes[-1].nodes.stop)
        uses = [(s, index, spec) for index in nodes for s, spec in self.nodes[index].sources]
        entrances = self._entrances((s for s, _, _ in uses if s < nodes.start), nodes.start)
        ports = list(dict.fromkeys(entrances.values()))
        scene = Scene([*ports, *boxes], {})
        positions = {source: ports.index(port) for source, port in entrances.items()}
        for position, box in enumerate(boxes, len(ports)):
            positions |= dict.fromkeys(box.nodes, position)

        def join(sender: int, reader: int, spec: TensorSpec, node: int) -> None:
            edge = scene.edges.setdefault((sender, reader), Edge([], []))
            if spec not in edge.tensors:
                edge.tensors.append(spec)
            edge.faults.extend(self.faults(range(node, node + 1)))

        for source, index, spec in uses:
            if positions[source] != positions[index]:
                join(positions[source], positions[index], spec, index)
        leaving = list(self._leaving(nodes))
        for source, index, spec in leaving:
            join(positions[source], len(scene.boxes), spec, index)
        if leaving:
            scene.boxes.append(Box("port", "out", range(0)))
        return scene

    def _leaving(self, nodes: range) -> Iterator[tuple[int, int, TensorSpec]]:
        """Each tensor that is read after these nodes, with its maker and its last reader."""
        for maker in nodes:
            reader = self._last_reader.get(maker, 0)
            if reader >= nodes.stop:
                sources = self.nodes[reader].sources
                yield from ((maker, reader, spec) for source, spec in sources if source == maker)

    def _entrances(self, sources: Iterable[int], first: int) -> dict[int, Box]:
        """A port for each source, named for the largest module around it but not around `first`."""
        enclosing = set(self._modules_around(first))
        ports = {}
        for source in sources:
            apart = [layer for layer in self._modules_around(source) if layer not in enclosing]
            if apart:
                name = self.tree.layers[apart[-1]].name.split(".")
                brief = ".".join(name[-2:]) if name[-1].isdigit() else name[-1]
                ports[source] = Box("port", f"from {brief}", range(0), (apart[-1],))
            else:
                label = self.nodes[source].label
                ports[source] = Box("port", f"from {label}", range(source, source + 1))
        if len(ports) > _MOST_PORTS:  # a dense block's layer reads all those before it
            return dict.fromkeys(ports, Box("port", f"from {len(ports)} operators", range(0)))
        return ports

    def _modules_around(self, index: int) -> list[int]:
        """From the innermost out."""
        layer = self.nodes[index].layer or 0
        return [layer, *self.tree.ancestors(layer)]


def _repeated(run: Sequence[Box], period: int) -> Box:
    box = _together("(in turn)", run)._replace(
        repeats=len(run) // period, parts=tuple(run[:period])
    )
    if period == 1:
        return box._replace(kind=run[0].kind, name=name_span(run[0].name, run[-1].name))
    return box


def _together(name: str, run: Sequence[Box]) -> Box:
    nodes = range(run[0].nodes.start, run[-1].nodes.stop)
    layers = tuple(dict.fromkeys(layer for box in run for layer in box.layers))
    return Box("bundle", name, nodes, layers, parts=tuple(run))
