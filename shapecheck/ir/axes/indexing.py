"""What `x[index]` and `x[index] = y` do to axes."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

from shapecheck.ir.axes.factors import Axis, Layout, filled, is_copies_of, new_layout, resized
from shapecheck.ir.axes.flow import AxisFlow, Operand, Role, transfers
from shapecheck.ir.axes.views import broadcast
from shapecheck.ir.graph import Call, Value
from shapecheck.ir.shape_arithmetic import axes_indexed, is_mask

# Where an item of one of these types puts the axes does not depend on its value.
_BASIC_ITEMS = {type(item): item for item in (0, slice(None), None, ...)}


class _Selection(NamedTuple):
    """Where an index puts each axis of the tensor that it indexes."""

    ndim: int  # of the result
    sliced: dict[int, int]  # the place in the result of each axis that a slice keeps
    picked: list[int]  # the axes that an integer removes
    gathered: dict[int, Any]  # the tensor or list that indexes each axis
    end: int  # the place in the result after the axes that those make


def _rank(index: Any) -> int:
    """How many axes a tensor or a list puts into the result."""
    if isinstance(index, Value):
        return 1 if is_mask(index) else index.ndim
    return int(isinstance(index, list | tuple | range))


def _selection(ndim: int, index: Any) -> _Selection:
    items = index if type(index) is tuple else (index,)
    kinds = tuple(map(type, items))
    is_basic = all(map(_BASIC_ITEMS.__contains__, kinds))
    return _basic_selection(ndim, kinds) if is_basic else _selection_by(ndim, list(items))


@lru_cache(maxsize=256)
def _basic_selection(ndim: int, kinds: tuple[type, ...]) -> _Selection:
    return _selection_by(ndim, [_BASIC_ITEMS[kind] for kind in kinds])


def _selection_by(ndim: int, items: list[Any]) -> _Selection:
    rest = next((at for at, item in enumerate(items) if item is ...), len(items))
    items[rest : rest + 1] = [slice(None)] * (ndim - sum(map(axes_indexed, items)))
    picked: list[int] = []
    gathered: dict[int, Any] = {}
    order: list[int | str] = []  # a source axis, "new" or "gathered"
    axis = 0
    for item in items:
        span = 1 if type(item) is slice else axes_indexed(item)
        if type(item) is slice:
            order.append(axis)
        elif not span:
            order.append("new")
        elif _rank(item):
            gathered |= dict.fromkeys(range(axis, axis + span), item)
            order.append("gathered")
        else:
            picked.append(axis)
        axis += span
    end = 0
    if gathered:  # as in numpy, these axes go first unless they are side by side
        places = [at for at, entry in enumerate(order) if entry == "gathered"]
        start = places[0] if places[-1] - places[0] < len(places) else 0
        end = start + max(map(_rank, gathered.values()))
        order = [entry for entry in order if entry != "gathered"]
        order[start:start] = ["gathered"] * (end - start)
    sliced = {entry: at for at, entry in enumerate(order) if isinstance(entry, int)}
    return _Selection(len(order), sliced, picked, gathered, end)


@transfers("getitem")
def _read(flow: AxisFlow, call: Call) -> Layout | None:
    value, result = call.inputs[0], call.outputs[0]
    before, after = value.spec.shape, result.spec.shape
    selection = _selection(len(before), call.args[1])
    if selection.ndim != len(after):  # such as a numpy array, or nested lists
        return None
    new: list[Axis] = [()] * len(after)
    indices = [index for index in call.inputs[1:] if index.ndim and not is_mask(index)]
    if indices and (operands := broadcast(flow, indices, selection.end)):
        new[: selection.end] = flow.lined_up(call, operands)
    layout = flow.layouts.get(value)
    if layout is None:
        return filled(new, result, "features")
    if selection.picked:
        flow.use("pick", call, value, selection.picked)
    for axis, place in selection.sliced.items():
        if before[axis] == after[place]:
            new[place] = layout[axis]
        elif _takes_one_copy(layout[axis], value, result, axis, place):
            new[place] = layout[axis][1:]
        else:
            flow.use("pick" if after[place] == 1 else "slice", call, value, [axis])
            new[place] = resized(layout[axis], result, place)
    for axis, index in selection.gathered.items():
        role: Role = "slice" if is_mask(index) else "gather"
        if role == "gather" and _lists_each(index, before[axis]):
            role, new[selection.end - index.ndim] = "reorder", layout[axis]
        flow.use(role, call, value, [axis])
    return filled(new, result, "unknown") if selection.gathered else tuple(new)


def _takes_one_copy(old: Axis, value: Value, result: Value, axis: int, place: int) -> bool:
    """Whether a slice is one of the tensors that were joined along an axis."""
    size, step = result.shape[place], value.spec.strides[axis]
    is_run = is_copies_of(old, size) and 0 < step == result.spec.strides[place]
    return (
        is_run
        and result.block is value.block
        and (result.offset - value.offset) // step % size == 0
    )


def _lists_each(index: Any, size: int) -> bool:
    """`x[arange(n), last]`, or a shuffle."""
    return isinstance(index, Value) and 1 < size == index.shape[0] == index.spec.numel


@transfers("setitem")
def _write(flow: AxisFlow, call: Call) -> Layout | None:
    """A buffer that is filled piece by piece takes the axes that each piece covers in full."""
    target, written = call.inputs[0], call.args[2]
    if target in flow.layouts or not isinstance(written, Value) or written not in flow.layouts:
        return flow.layouts.get(target)
    selection = _selection(target.ndim, call.args[1])
    operand: Operand = broadcast(flow, [written], selection.ndim)[0]
    sizes = (1,) * selection.ndim + written.shape
    layout = list(new_layout("unknown", call.outputs[0]))
    for axis, place in selection.sliced.items():
        if sizes[place - selection.ndim] == target.shape[axis]:
            layout[axis] = operand.layout[place - selection.ndim]
    return tuple(layout)
