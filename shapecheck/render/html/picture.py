"""The data-flow graph, drawn as CSS grids within `<details>` elements: it needs no script.

Each rank takes three rows of a grid: its boxes, their tensors' shapes, and the bends of the edges.
Each column takes two tracks, so that a grid line runs down its middle for edges to follow.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from shapecheck.render import summary
from shapecheck.render.html.boxes import Box, Flow, Scene
from shapecheck.render.html.layout import Layout, lay_out
from shapecheck.render.html.markup import Markup, tag
from shapecheck.report import Finding, units

_MOST_SHAPES = 2  # on one edge
_FEW_BOXES = 16  # a scene this small has room to open its main box
_CURVE_RIGHT = tag("path", d="M0 0C0 6 9 3 9 9")
_CURVE_LEFT = tag("path", d="M9 0C9 6 0 3 0 9")


def graph(flow: Flow) -> Markup:
    return tag("div.flow", _scene(flow, flow.whole()))


def _scene(flow: Flow, scene: Scene) -> Markup:
    sources: list[list[int]] = [[] for _ in scene.boxes]
    for sender, reader in scene.edges:
        sources[reader].append(sender)
    layout = lay_out(sources)
    has_room = len(scene.boxes) <= _FEW_BOXES
    wires = [_wires(scene, layout, box) for box, readers in enumerate(layout.readers) if readers]
    slots = [
        tag(
            "div.slot" + ".fed" * bool(senders),
            _box(flow, box, has_room),
            style=_area(3 * rank, 3 * rank + 1, 2 * column, 2 * column + 2),
        )
        for box, senders, (rank, column) in zip(scene.boxes, sources, layout.cells, strict=True)
    ]
    # Edges are positioned absolutely, which makes no tracks, so every track is declared.
    last_rank = max(cell.rank for cell in layout.cells)
    columns = 1 + max([cell.column for cell in layout.cells] + [*layout.lanes.values()])
    style = f"--ranks:{max(last_rank, 1)};--tracks:{2 * columns}"
    return tag("div.scene", wires, slots, style=style)


def _box(flow: Flow, box: Box, has_room: bool) -> Markup:
    if box.kind == "port":
        return tag("div.port", box.name)
    faults = flow.faults(box.nodes)
    layers = [flow.tree.layers[index] for index in box.layers]
    params, macs = sum(m.total_params for m in layers), sum(m.total_macs for m in layers)
    figures = [f"{units.parameters(params)} params"] * bool(params)
    figures += [f"{units.count(2 * macs)} FLOPs"] * bool(macs)
    inside = flow.inside(box)
    label = [
        tag("b", box.name),
        tag("i", layers[0].type) if box.kind == "module" else None,
        tag("span.repeats", f"× {box.repeats}") if box.repeats > 1 else None,
        tag("small", " · ".join(figures)) if figures else None,
    ]
    classes = f".box.{box.kind}.{_severity(faults)}" + ".stacked" * (box.repeats > 1)
    title = layers[0].name if box.kind == "module" else None
    if inside is None:
        rules = [tag("small.rule", finding.rule) for finding in faults]
        return tag("div" + classes, label, rules, title=title)
    is_main = has_room and 2 * len(box.nodes) > len(flow.nodes)
    note = tag("small.one", f"the first of {box.repeats}") if box.repeats > 1 else None
    heading = tag("summary", label, title=title)
    return tag(
        "details" + classes, heading, note, _scene(flow, inside), open=is_main or any(faults)
    )


def _wires(scene: Scene, layout: Layout, sender: int) -> Markup:
    """All the edges from one box, and the shapes that they carry."""
    rank, column = layout.cells[sender]
    edges = {reader: scene.edges[sender, reader] for reader in layout.readers[sender]}
    pieces: dict[tuple[int, int, int, int], str] = {}
    for reader in sorted(edges, key=lambda reader: bool(edges[reader].faults)):
        pieces |= dict.fromkeys(_route(layout, sender, reader), _severity(edges[reader].faults))
    tensors = list(dict.fromkeys(spec for edge in edges.values() for spec in edge.tensors))
    shape = tag(
        f"span.shape.{_severity(fault for edge in edges.values() for fault in edge.faults)}",
        summary.shapes(tensors, _MOST_SHAPES),
        title=summary.tensors(tensors),
        style=_area(3 * rank + 1, 3 * rank + 2, 2 * column, 2 * column + 2),
    )
    return tag("div.wires", [_piece(*piece, severity) for piece, severity in pieces.items()], shape)


def _route(layout: Layout, sender: int, reader: int) -> Iterator[tuple[int, int, int, int]]:
    """An edge's pieces: the rows at which each starts and ends, and the columns."""
    start, end = layout.cells[sender], layout.cells[reader]
    row, column = 3 * start.rank + 2, start.column
    yield row - 2, row, column, column
    if end.rank > start.rank + 1:
        lane, last_row = layout.lanes[sender], 3 * end.rank - 1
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


def _severity(faults: Iterable[Finding]) -> str:
    # "error" sorts before "warning", and is the graver.
    return min((finding.severity for finding in faults), default="")
