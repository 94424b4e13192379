"""Which steps, layers and directions of a recurrent layer's results a model reads."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from shapecheck.ir import families
from shapecheck.ir.graph import Call, Trace, Value
from shapecheck.ir.queries import downstream, is_dead, is_unread

_ONE_BY_ONE = families.COPIES | families.DROPOUTS | families.ACTIVATIONS | {"index_select"}


class Read(NamedTuple):
    """A view of a result that is computed with, or returned."""

    view: Value
    indices: frozenset[int]  # that it covers, along the axis that was asked about
    halves: frozenset[int]  # of the last axis, where a bidirectional output has its directions


def reads_of(trace: Trace, result: Value, axis: int) -> Iterator[Read]:
    """Views share their base's storage, so strides tell what each covers, however it was cut."""

    def is_view(call: Call) -> bool:
        shares = all(value.block is result.block for value in call.outputs)
        return bool(call.outputs) and shares and not call.in_place

    views = [c for c in downstream(trace, [result], is_view) if is_view(c)]
    for view in (result, *(value for call in views for value in call.outputs)):
        readers = [c for c in trace.users.get(view, ()) if not (is_view(c) or is_dead(trace, c))]
        copies = [call for call in readers if _keeps_places(call, view, result, axis)]
        for call in copies:
            yield from reads_of(trace, call.outputs[0], axis)
        if len(readers) > len(copies) or view in trace.outputs or view in trace.objectives:
            steps, width = result.spec.strides, max(result.shape[-1] // 2, 1)
            start = view.offset - result.offset
            indices = _covered(view, start, steps[axis], result.shape[axis])
            yield Read(view, indices, _covered(view, start, steps[-1] * width, 2))


def is_used(trace: Trace, result: Value) -> bool:
    return not is_unread(trace, result) and any(reads_of(trace, result, 0))


def _keeps_places(call: Call, view: Value, result: Value, axis: int) -> bool:
    """Dropout or an activation on the whole result; or torch's own unsorting of the batch."""
    is_whole = (view.shape, view.spec.strides) == (result.shape, result.spec.strides)
    if not (is_whole and call.name in _ONE_BY_ONE and call.inputs[0] is view):
        return False
    return call.outputs[0].shape == view.shape and (call.name != "index_select" or not call.site)


def _covered(view: Value, start: int, stride: int, count: int) -> frozenset[int]:
    """The indices that a view touches, along its base's axis of this stride and size."""
    if count == 1 or not stride:
        return frozenset(range(count))
    period = stride * count
    offsets = {start % period}
    for size, step in zip(view.shape, view.spec.strides, strict=True):
        if step % period and size * step > stride:
            jump = max(stride // step, 1)
            moves = [*range(0, min(size, period // step + 1), jump), size - 1]
            offsets = {(offset + move * step) % period for offset in offsets for move in moves}
    return frozenset(offset // stride for offset in offsets)
