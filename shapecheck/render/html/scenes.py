"""The inside of each box: its boxes, and one wire for each tensor between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from shapecheck.render.html.boxes import Box, Fault, Flow
from shapecheck.report import FlowTensor

_MOST_WIRES = 8  # between the same boxes; more than this are drawn as one, and counted
_MOST_NAMED = 2  # on one port
_OUTSIDE = -1


class Wire(NamedTuple):
    """One tensor or, past `_MOST_WIRES`, all that take the same way."""

    tensors: Sequence[FlowTensor]
    sender: int  # a position in the scene's boxes
    readers: dict[int, list[Fault]]  # each with the faults at which the tensor arrives there


class Scene(NamedTuple):
    """Each sender comes before its readers."""

    boxes: list[Box]
    wires: list[Wire]
    inner: list[Scene | None]  # for each box

    def walk(self) -> Iterator[Scene]:
        yield self
        for scene in filter(None, self.inner):
            yield from scene.walk()


def scene_of(flow: Flow, boxes: Sequence[Box]) -> Scene:
    """Join the boxes, with a port for each wire that enters or leaves them."""
    nodes = range(boxes[0].nodes.start, boxes[-1].nodes.stop)
    wires = list(_wires(flow, boxes, nodes))
    entering = [wire for wire in wires if wire.sender == _OUTSIDE]
    everything = [
        _port(flow, "from", (tensor.maker for tensor in wire.tensors), nodes) for wire in entering
    ]
    everything += boxes
    shift, entrances, joined = len(entering), iter(range(len(entering))), []
    for tensors, sender, readers in wires:
        ends = {reader + shift: faults for reader, faults in readers.items() if reader != _OUTSIDE}
        if _OUTSIDE in readers:
            ends[len(everything)] = readers[_OUTSIDE]
            later = (at for tensor in tensors for at in flow.readers[tensor] if at >= nodes.stop)
            everything.append(_port(flow, "to", later, nodes))
        joined.append(
            Wire(tensors, next(entrances) if sender == _OUTSIDE else sender + shift, ends)
        )
    insides = map(flow.inside, everything)
    return Scene(everything, joined, [scene_of(flow, each) if each else None for each in insides])


def numbered(whole: Scene) -> dict[FlowTensor, int]:
    """A number for each tensor that crosses a box's edge beside another, to tell them apart."""
    alike: set[FlowTensor] = set()
    for scene in whole.walk():
        ports = {at for at, box in enumerate(scene.boxes) if box.kind == "port"}
        single = [wire for wire in scene.wires if len(wire.tensors) == 1]
        entering = [wire.tensors[0] for wire in single if wire.sender in ports]
        leaving = [wire.tensors[0] for wire in single if not ports.isdisjoint(wire.readers)]
        alike.update(*(side for side in (entering, leaving) if len(side) > 1))
    return {tensor: number for number, tensor in enumerate(sorted(alike), start=1)}


def _wires(flow: Flow, boxes: Sequence[Box], nodes: range) -> Iterator[Wire]:
    """Senders and readers are positions in `boxes`, or `_OUTSIDE`."""
    positions = {index: position for position, box in enumerate(boxes) for index in box.nodes}
    touched = [
        tensor
        for index in nodes
        for tensor in (*flow.nodes[index].sources, *flow.results.get(index, ()))
    ]
    by_way: dict[tuple[int, ...], list[Wire]] = defaultdict(list)
    for tensor in dict.fromkeys(touched):
        sender, readers = positions.get(tensor.maker, _OUTSIDE), dict[int, list[Fault]]()
        for index in flow.readers[tensor]:
            if (reader := positions.get(index, _OUTSIDE)) != sender:
                readers.setdefault(reader, []).extend(_faults_reached(flow, tensor, index))
        if readers:
            by_way[(sender, *readers)].append(Wire([tensor], sender, readers))
    for same_way in by_way.values():
        if len(same_way) <= _MOST_WIRES:
            yield from same_way
            continue
        _, sender, readers = same_way[0]
        faults = {at: [f for wire in same_way for f in wire.readers[at]] for at in readers}
        yield Wire([wire.tensors[0] for wire in same_way], sender, faults)


def _faults_reached(flow: Flow, tensor: FlowTensor, reader: int) -> list[Fault]:
    """A fault is given the tensors that the user's code made, whatever a repair put between."""
    if flow.nodes[tensor.maker].added:
        return []
    ahead, reached = [reader], []
    while ahead:
        index = ahead.pop()
        reached += [f for f in flow.all_faults if index in f.nodes and tensor.maker not in f.nodes]
        if flow.nodes[index].added:
            ahead += [at for result in flow.results.get(index, ()) for at in flow.readers[result]]
    return reached


def _port(flow: Flow, way: str, others: Iterable[int], nodes: range) -> Box:
    """Named for the largest modules that hold the `others` and not these nodes."""
    enclosing = set(flow.modules_around(nodes[0])) & set(flow.modules_around(nodes[-1]))
    names = list(dict.fromkeys(_name(flow, index, enclosing) for index in others))
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return Box("port", f"{way} {', '.join(names[:_MOST_NAMED])}{more}", range(0))


def _name(flow: Flow, index: int, enclosing: set[int]) -> str:
    apart = [layer for layer in flow.modules_around(index) if layer not in enclosing]
    if not apart:
        return flow.nodes[index].label
    path = flow.tree.layers[apart[-1]].name.split(".")
    return ".".join(path[-2:]) if path[-1].isdigit() else path[-1]
