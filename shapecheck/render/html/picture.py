"""The data-flow graph, drawn as CSS grids within `<details>` elements: it needs no script.

Each rank takes four rows of a grid: its boxes, the bends from a box to its tensors, their shapes,
and the bends to their readers. Each column takes two tracks, so that a grid line runs down its
middle for wires to follow.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from shapecheck.render.html.boxes import Box, Fault, Flow
from shapecheck.render.html.layout import Layout, lay_out
from shapecheck.render.html.markup import Content, Markup, tag
from shapecheck.render.html.scenes import Scene, Wire, numbered, scene_of
from shapecheck.report import units
from shapecheck.report.time import duration

_ROWS = 4  # for each rank
_FEW_BOXES = 16  # a scene this small has room to open its main box
_CURVE_RIGHT = tag("path", d="M0 0C0 6 9 3 9 9")
_CURVE_LEFT = tag("path", d="M9 0C9 6 0 3 0 9")

_Piece = tuple[int, int, int, int]  # the rows at which it starts and ends, and the columns


class Picture:
    """One model's graph. With `links`, each fault has an id, and links back to its finding."""

    def __init__(self, flow: Flow, *, links: bool) -> None:
        self._flow = flow
        self._links = links
        self._whole = scene_of(flow, flow.whole())
        self._numbers = numbered(self._whole)

    def draw(self) -> Markup:
        graph = tag(
            "div.flow", self._scene(self._whole), tabindex=0, role="group", aria_label="Data flow"
        )
        return tag("div", graph, tag("p.legend", [tag("span", entry) for entry in self._legend()]))

    def _legend(self) -> Iterator[str]:
        yield "Each wire is one tensor. Select its shape to trace it."
        if self._numbers:
            yield "#n: the same tensor, inside and outside a module"
        if any(node.added for node in self._flow.nodes):
            yield "dashed: added by shapecheck's repair, and not in your code"

    def _scene(self, scene: Scene) -> Markup:
        layout = lay_out(len(scene.boxes), [(wire.sender, wire.readers) for wire in scene.wires])
        has_room = len(scene.boxes) <= _FEW_BOXES
        is_fed = {reader for wire in scene.wires for reader in wire.readers}
        leaving: list[list[Markup]] = [[] for _ in scene.boxes]
        for number, wire in enumerate(scene.wires):
            leaving[wire.sender].append(self._wire(wire, number, layout))
        # Each box comes just before its wires, which is the order in which a keyboard meets them.
        content = [
            [
                tag(
                    "div.slot" + ".fed" * (at in is_fed),
                    self._box(scene.boxes[at], scene.inner[at], has_room),
                    style=_area(_ROWS * rank, _ROWS * rank + 1, 2 * column, 2 * column + 2),
                ),
                leaving[at],
            ]
            for at, (rank, column) in enumerate(layout.cells)
        ]
        return tag("div.scene", content, style=_template(scene, layout))

    def _box(self, box: Box, inside: Scene | None, has_room: bool) -> Markup:
        if box.kind == "port":
            return tag("div.port", box.name)
        faults = self._flow.faults(box.nodes)
        classes = f".box.{box.kind}.{_severity(faults)}" + ".stacked" * (box.repeats > 1)
        if inside is None:
            classes += ".added" * self._flow.is_added(box)
            return tag("div" + classes, self._label(box), map(self._rule, faults))
        deeper = [fault for part in inside.boxes for fault in self._flow.faults(part.nodes)]
        rules = [self._rule(fault) for fault in faults if fault not in deeper]
        is_main = has_room and 2 * len(box.nodes) > len(self._flow.nodes)
        note = tag("small.one", f"the first of {box.repeats}") if box.repeats > 1 else None
        content = tag("summary", self._label(box)), rules, note, self._scene(inside)
        return tag("details" + classes, content, open=is_main or any(faults))

    def _label(self, box: Box) -> Iterator[Markup]:
        layers = [self._flow.tree.layers[index] for index in box.layers]
        yield tag("b", box.name)
        if box.kind == "module" and not box.name.endswith("()"):
            yield tag("i", layers[0].type)
        if box.repeats > 1:
            wiring = "in series" if box.in_series else "in parallel"
            yield tag("span.repeats", f"× {box.repeats} {wiring}")
        params, macs = sum(m.total_params for m in layers), sum(m.total_macs for m in layers)
        time_ms = sum(layer.total_time_ms or 0 for layer in layers)
        figures = [f"{units.parameters(params)} params"] * bool(params)
        figures += [f"{units.count(2 * macs)} FLOPs"] * bool(macs)
        figures += [duration(time_ms)] * bool(time_ms)
        if self._flow.is_added(box):
            figures.append(
                "our repair" + ", in your call's place" * any(self._flow.faults(box.nodes))
            )
        if figures:
            yield tag("small", " · ".join(figures))

    def _rule(self, fault: Fault) -> Markup:
        if not self._links:
            return tag("small.rule", fault.finding.rule)
        link = tag("a", fault.finding.rule, href=f"#finding-{fault.number}")
        return tag("small.rule", link, id=f"node-{fault.number}")

    def _wire(self, wire: Wire, number: int, layout: Layout) -> Markup:
        """All the edges that carry one tensor, and its shape."""
        pieces: dict[_Piece, str] = {}
        for reader, faults in sorted(wire.readers.items(), key=lambda item: bool(item[1])):
            pieces |= dict.fromkeys(_route(layout, number, wire.sender, reader), _severity(faults))
        row, column = _ROWS * layout.cells[wire.sender].rank + 2, 2 * layout.labels[number]
        severity = _severity(fault for faults in wire.readers.values() for fault in faults)
        shape = tag(
            f"span.shape.{severity}",
            self._shape(wire),
            tabindex=0,
            style=_area(row, row + 1, column, column + 2),
        )
        is_added = all(self._flow.nodes[tensor.maker].added for tensor in wire.tensors)
        return tag(
            "div.wires" + ".many" * (len(wire.tensors) > 1) + ".added" * is_added,
            [_piece(*piece, severity) for piece, severity in pieces.items()],
            shape,
            data_tensors=" ".join(f"{tensor.maker}.{tensor.position}" for tensor in wire.tensors),
        )

    def _shape(self, wire: Wire) -> Content:
        first = wire.tensors[0]
        if len(wire.tensors) > 1:
            is_uniform = all(tensor.spec == first.spec for tensor in wire.tensors)
            sample = f"{'each' if is_uniform else 'the first is'} {first.spec} {first.spec.dtype}"
            return f"{len(wire.tensors):,} tensors", tag("i", sample)
        number = self._numbers.get(first)
        return (
            tag("b", f"#{number} ") if number else None,
            str(first.spec),
            tag("i", first.spec.dtype),
        )


def _template(scene: Scene, layout: Layout) -> str:
    """Wires are positioned absolutely, which makes no tracks, so every track is declared."""
    senders = [layout.cells[wire.sender] for wire in scene.wires]
    fanning = {
        cell.rank
        for cell, label in zip(senders, layout.labels, strict=True)
        if label != cell.column
    }
    ranks = range(max(cell.rank for cell in layout.cells))
    rows = "".join(f"auto {'14px' if rank in fanning else '0'} auto 17px " for rank in ranks)
    columns = [*(cell.column for cell in layout.cells), *layout.labels, *layout.lanes.values()]
    return f"grid-template-rows:{rows}auto;--tracks:{2 * max(columns) + 2}"


def _route(layout: Layout, wire: int, sender: int, reader: int) -> Iterator[_Piece]:
    start, end = layout.cells[sender], layout.cells[reader]
    row, column = _ROWS * start.rank, layout.labels[wire]
    if column == start.column:
        yield row, row + 3, column, column
    else:
        yield row, row + 1, start.column, start.column
        yield row + 1, row + 2, start.column, column
        yield row + 2, row + 3, column, column
    row += 3
    if end.rank > start.rank + 1:
        lane, last_row = layout.lanes[wire], _ROWS * end.rank - 1
        yield row, row + 1, column, lane
        yield row + 1, last_row, lane, lane
        row, column = last_row, lane
    yield row, row + 1, column, end.column


def _piece(top: int, bottom: int, start: int, end: int, severity: str) -> Markup:
    left, right = sorted((2 * start + 1, 2 * end + 1))
    style = _area(top, bottom, left, max(right, left + 1))
    if start == end:
        return tag(f"span.wire.{severity}", style=style)
    curve = _CURVE_RIGHT if start < end else _CURVE_LEFT
    spec = f"svg.bend.{severity}"
    return tag(spec, curve, viewBox="0 0 9 9", preserveAspectRatio="none", style=style)


def _area(top: int, bottom: int, left: int, right: int) -> str:
    return f"grid-area:{top + 1}/{left + 1}/{bottom + 1}/{right + 1}"


def _severity(faults: Iterable[Fault]) -> str:
    # "error" sorts before "warning", and is the graver.
    return min((fault.finding.severity for fault in faults), default="")
