"""What `x[index]` and `x[index] = y` do to the samples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from shapecheck.ir.graph import Call, Value
from shapecheck.rules.flow.batch.moves import keeps_whole_batches, moves
from shapecheck.rules.flow.batch.rows import LOST, PAIRS, Pooled, Rows, State, Track


class Selection(NamedTuple):
    sliced: dict[int, int]  # the place in the result of each axis that a slice keeps
    gathered: dict[int, Value]  # the tensor that indexes each axis
    end: int  # the place in the result after the axes that those tensors make


def _is_mask(item: Any) -> bool:
    return isinstance(item, Value) and item.dtype in (torch.bool, torch.uint8)


def _is_gather(item: Any) -> bool:
    return isinstance(item, Value) and item.ndim > 0


def _span(item: Any) -> int:
    if item is None or item is ... or type(item) is bool:
        return 0
    return item.ndim if _is_mask(item) else 1


def _selection(ndim: int, index: Any) -> Selection:
    items = list(index) if isinstance(index, (tuple, list)) else [index]
    rest = next((at for at, item in enumerate(items) if item is ...), len(items))
    items[rest : rest + 1] = [slice(None)] * (ndim - sum(map(_span, items)))
    gathered: dict[int, Value] = {}
    order: list[int | str] = []  # a source axis, "new" or "gathered"
    axis = 0
    for item in items:
        if type(item) is slice:
            order.append(axis)
        elif _is_gather(item):
            gathered |= dict.fromkeys(range(axis, axis + _span(item)), item)
            order.append("gathered")
        elif not _span(item):
            order.append("new")
        axis += _span(item)
    places = [at for at, entry in enumerate(order) if entry == "gathered"]
    width = max((1 if _is_mask(item) else item.ndim for item in gathered.values()), default=0)
    # As in numpy, gathered axes go first unless they are side by side.
    start = places[0] if places and places[-1] - places[0] < len(places) else 0
    order = [entry for entry in order if entry != "gathered"]
    order[start:start] = ["gathered"] * width
    sliced = {entry: at for at, entry in enumerate(order) if isinstance(entry, int)}
    return Selection(sliced, gathered, start + width)


@moves("getitem")
def _read(track: Track, call: Call, states: Sequence[State]) -> State:
    value, rows = call.inputs[0], states[0]
    if type(rows) is not Rows and len(states) == 1:
        return rows
    selection = _selection(value.ndim, call.args[1])
    if rows is None:
        return _look_up(track, selection)
    if type(rows) is not Rows:
        return rows
    if all(axis in selection.sliced for axis in rows.axes):
        return _sliced(track, call, rows, rows.moved(selection.sliced.__getitem__))
    if track.blames_reshape(call, value, rows) or rows.fold:
        return LOST
    index = selection.gathered.get(rows.axes[0])
    if index is None:
        return Pooled(call)
    if _is_mask(index):
        return LOST
    if index.shape[0] == index.spec.numel == track.size:  # `x[arange(n), last]`, or a shuffle
        return Rows((selection.end - index.ndim,))
    return track.refute()  # such as the ends of a graph's edges


def _look_up(track: Track, selection: Selection) -> State:
    """A table indexed by the samples."""
    for index in selection.gathered.values():
        state = track.states.get(index)
        if type(state) is Rows and not _is_mask(index):
            return state.shifted(selection.end - index.ndim)
        if state is PAIRS or type(state) is Pooled:
            return state
    return LOST


def _sliced(track: Track, call: Call, rows: Rows, moved: Rows) -> State:
    old = [call.inputs[0].shape[axis] for axis in rows.axes]
    new = [call.outputs[0].shape[axis] for axis in moved.axes]
    if old == new:
        return moved
    if track.blames_reshape(call, call.inputs[0], rows):
        return LOST
    if old != [track.size]:
        return moved if not rows.fold and keeps_whole_batches(track, moved, call.outputs) else LOST
    if new == [1]:
        return Pooled(call)
    return LOST if new[0] * 2 == track.size else track.refute()  # a batch is halved, never trimmed


@moves("setitem")
def _write(track: Track, call: Call, states: Sequence[State]) -> State:
    target, written = call.inputs[0], call.args[2]
    rows = track.states.get(written) if isinstance(written, Value) else None
    if states[0] or type(rows) is not Rows:
        return states[0] or LOST
    selection = _selection(target.ndim, call.args[1])
    sources = {place: axis for axis, place in selection.sliced.items()}
    moved = rows.shifted(max(selection.end, max(sources, default=0) + 1) - written.ndim)
    if not all(place in sources for place in moved.axes):
        return LOST
    moved = moved.moved(sources.__getitem__)
    is_whole = [target.shape[a] for a in moved.axes] == [written.shape[a] for a in rows.axes]
    return moved if is_whole else LOST
