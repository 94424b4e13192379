"""Which steps, layers and directions of a recurrent layer's results a model reads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from shapecheck.ir import families
from shapecheck.ir.arguments import argument
from shapecheck.ir.axes import axes_of
from shapecheck.ir.axes.factors import Axis, Layout
from shapecheck.ir.graph import Call, Trace, Value
from shapecheck.ir.queries import is_dead, walk

_MIX_FEATURES = ("linear", "layer_norm")
_STEP_BY_STEP = families.ELEMENTWISE | {"index_select", *_MIX_FEATURES}


class _Base(NamedTuple):
    """A result, or what was made of it step by step."""

    value: Value
    axis: int
    halves: frozenset[int] | None  # that went into it; None while they still lie side by side


class Read(NamedTuple):
    """A view of a result that is computed with, or returned."""

    view: Value
    indices: frozenset[int]  # that it covers, along the axis that was asked about
    halves: frozenset[int]  # of the last axis, where a bidirectional output has its directions


def reads_of(trace: Trace, result: Value, axis: int) -> list[Read]:
    """Calls that work step by step are looked through, so `head(output)[:, -1]` reads one step."""
    layouts = axes_of(trace).layouts
    along = layouts[result][axis] if result in layouts else ()
    reads: list[Read] = []

    def derived(base: _Base) -> Iterator[_Base]:
        for view in _views(trace, base.value):
            read = _read(base, view)
            readers = [c for c in trace.users.get(view, ()) if _computes(trace, c, view)]
            is_whole = bool(along) and along in layouts.get(view, ())
            passing = [call for call in readers if is_whole and _keeps(layouts, call, along)]
            if len(readers) > len(passing) or view in trace.outputs or view in trace.objectives:
                reads.append(read)
            for call in passing:
                made = call.outputs[0]
                is_aligned = call.name not in _MIX_FEATURES and made.shape == result.shape
                halves = base.halves if is_aligned else read.halves
                yield _Base(made, layouts[made].index(along), halves)

    list(walk([_Base(result, axis, None)], derived))
    return reads


def _views(trace: Trace, base: Value) -> Iterator[Value]:
    def made_from(value: Value) -> Iterator[Value]:
        calls = (call for call in trace.users.get(value, ()) if _is_view(call, value))
        return (view for call in calls for view in call.outputs)

    return walk([base], made_from)


def _is_view(call: Call, value: Value) -> bool:
    shares = all(result.block is value.block for result in call.outputs)
    return bool(call.outputs) and shares and not call.in_place


def _computes(trace: Trace, call: Call, value: Value) -> bool:
    return not (_is_view(call, value) or is_dead(trace, call))


def _read(base: _Base, view: Value) -> Read:
    """Views share their base's storage, so strides tell what each covers, however it was cut."""
    shape, strides, _ = base.value.spec
    start = view.offset - base.value.offset
    halves = base.halves or _covered(view, start, strides[-1] * max(shape[-1] // 2, 1), 2)
    return Read(view, _covered(view, start, strides[base.axis], shape[base.axis]), halves)


def is_used(trace: Trace, result: Value) -> bool:
    return bool(reads_of(trace, result, 0))


def _keeps(layouts: Mapping[Value, Layout], call: Call, axis: Axis) -> bool:
    if call.name not in _STEP_BY_STEP or not call.outputs:
        return False
    made = layouts.get(call.outputs[0], ())
    return axis in made and (call.name != "index_select" or made[argument(call, "dim")] != axis)


def _covered(view: Value, start: int, stride: int, count: int) -> frozenset[int]:
    """The indices that a view touches, along its base's axis of this stride and size."""
    if count < 2 or not stride:
        return frozenset(range(count))
    period = stride * count
    offsets = {start % period}
    for size, step in zip(view.shape, view.spec.strides, strict=True):
        if step % period and size * step > stride:
            jump = max(stride // step, 1)
            moves = [*range(0, min(size, period // step + 1), jump), size - 1]
            offsets = {(offset + move * step) % period for offset in offsets for move in moves}
    return frozenset(offset // stride for offset in offsets)
