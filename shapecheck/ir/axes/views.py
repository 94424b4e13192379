"""What calls without weights do to axes: arithmetic, reshapes, joins and reductions."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

from shapecheck.ir import families
from shapecheck.ir.arguments import argument, arguments, permutation, reduced_axes, softmax_axis
from shapecheck.ir.axes.factors import (
    Axis,
    Factor,
    Kind,
    Layout,
    Origin,
    are_features,
    filled,
    has_data,
    is_copies_of,
    new_axis,
    regrouped,
    size_of,
)
from shapecheck.ir.axes.flow import AxisFlow, Operand, Role, transfers, transfers_first
from shapecheck.ir.graph import Call, Value

_REORDERS = ("index_select", "flip", "roll", "sort", "argsort")


def broadcast(flow: AxisFlow, values: Sequence[Value], ndim: int) -> list[Operand]:
    """Those of the values that have a layout, lined up from the right."""
    layouts = flow.layouts
    return [
        Operand(value, ((),) * (ndim - len(layouts[value])) + layouts[value])
        for value in values
        if value in layouts
    ]


@transfers(*families.ELEMENTWISE, "type_as", "type", "triu", "tril", "bernoulli", "fill", "zero")
def _elementwise(flow: AxisFlow, call: Call) -> Layout | None:
    inputs, result = call.inputs, call.outputs[0]
    shape = result.spec.shape
    if len(inputs) == 1 and inputs[0].spec.shape == shape:
        return flow.layouts[inputs[0]]
    if call.name in ("expand_as", "to", "type_as", "prelu"):  # the second operand is not broadcast
        inputs = inputs[:1]
    elif len(inputs) == 2 and inputs[0].spec.shape == shape:
        layout = flow.layouts.get(inputs[0])
        if layout == flow.layouts.get(inputs[1]):  # as in a residual sum
            return layout
    operands = broadcast(flow, inputs, len(shape))
    if not operands:
        return None
    layout = flow.lined_up(call, operands)
    if len(inputs) == 2 and len(operands) == 1:
        _note_table(flow, call, operands[0].value)
    if operands[0].value.spec.shape == shape:
        return layout
    return filled(layout, result, "copies" if len(inputs) == 1 else "features")


def _note_table(flow: AxisFlow, call: Call, value: Value) -> None:
    sizes, steps, _ = call.inputs[call.inputs[0] is value].spec
    layout = flow.layouts[value]
    shared = range(-min(len(sizes), len(layout)), 0)
    if axes := [at for at in shared if sizes[at] > 1 and steps[at] and has_data(layout[at])]:
        flow.use("table", call, value, [len(layout) + at for at in axes])


@transfers_first(*families.RESHAPES)
def _reshape(flow: AxisFlow, call: Call, layout: Layout) -> Layout | None:
    old, new = call.inputs[0].spec, call.outputs[0].spec
    if old.shape == new.shape:
        return layout
    if not 0 < new.numel == size_of(chain(*layout)):  # it is empty, or viewed as another dtype
        return None
    layout, tears = regrouped(layout, new.shape, call.outputs[0])
    if tears:
        flow.tears.append(call)
    return layout


@transfers_first(*families.TRANSPOSES)
def _transpose(flow: AxisFlow, call: Call, layout: Layout) -> Layout:
    return tuple([layout[axis] for axis in permutation(call)])


@transfers(*families.REDUCTIONS)
def _reduce(flow: AxisFlow, call: Call) -> Layout | None:
    if len(call.inputs) > 1:  # `max` of two tensors
        return _elementwise(flow, call)  # type: ignore[return-value]
    axes = reduced_axes(call)
    flow.use("reduce", call, call.inputs[0], axes)
    return _without(flow.layouts[call.inputs[0]], axes, call.outputs[0])


def _without(layout: Layout, axes: Sequence[int], result: Value) -> Layout:
    """After a reduction, which may keep its axes with size 1."""
    if result.ndim == len(layout):
        return tuple([() if at in axes else axis for at, axis in enumerate(layout)])
    return tuple([axis for at, axis in enumerate(layout) if at not in axes])


@transfers_first("unbind", "select")
def _pick(flow: AxisFlow, call: Call, layout: Layout) -> Layout:
    axes = [argument(call, "dim") % len(layout)]
    flow.use("pick", call, call.inputs[0], axes)
    return _without(layout, axes, call.outputs[0])


@transfers("cosine_similarity", "pairwise_distance")
def _compare(flow: AxisFlow, call: Call) -> Layout:
    ndim = max(1, *(value.ndim for value in call.inputs))
    axis = argument(call, "dim", -1) % ndim
    operands = broadcast(flow, call.inputs, ndim)
    for value, _ in operands:
        if axis >= ndim - value.ndim:
            flow.use("reduce", call, value, [axis - ndim + value.ndim])
    layout = _without(flow.lined_up(call, operands), [axis], call.outputs[0])
    return filled(layout, call.outputs[0], "features")


def _given_axes(call: Call, ndim: int) -> list[int]:
    named = arguments(call)
    given = named.get("dim", named.get("dims", -1))
    axes = given if isinstance(given, tuple | list) else [] if given is None else [given]
    return [int(axis) % ndim for axis in axes] or list(range(ndim)) if ndim else []


@transfers_first(*families.SOFTMAXES, *families.LOG_SOFTMAXES)
def _softmax(flow: AxisFlow, call: Call, layout: Layout) -> Layout:
    flow.use("softmax", call, call.inputs[0], [softmax_axis(call)] if layout else [])
    return layout


@transfers_first("normalize", "gumbel_softmax")
def _normalise(flow: AxisFlow, call: Call, layout: Layout) -> Layout:
    role: Role = "normalise" if call.name == "normalize" else "softmax"
    flow.use(role, call, call.inputs[0], _given_axes(call, len(layout)))
    return layout


@transfers(*families.ALONG_AXIS)
def _along(flow: AxisFlow, call: Call) -> Layout | list[Layout] | None:
    ndim = call.outputs[0].ndim
    value = next((v for v in call.inputs if v.ndim == ndim and v in flow.layouts), None)
    if value is None or (call.name == "index_select" and value is not call.inputs[0]):
        return None
    is_reordered = call.name in _REORDERS and call.outputs[0].shape == value.shape
    role: Role = "slice" if call.name in families.SPLITS else "gather"
    axes, layout = _given_axes(call, ndim), flow.layouts[value]
    if role == "slice" and all(
        is_copies_of(layout[axes[0]], v.shape[axes[0]]) for v in call.outputs
    ):
        return tuple([axis[1:] if at in axes else axis for at, axis in enumerate(layout)])
    flow.use("reorder" if is_reordered else role, call, value, axes)
    return [flow.fitted(value, result) for result in call.outputs]


@transfers("stack")
def _stack(flow: AxisFlow, call: Call) -> Layout:
    result = call.outputs[0]
    axis = argument(call, "dim") % result.ndim
    layout = flow.lined_up(call, broadcast(flow, call.inputs, result.ndim - 1))
    return (*layout[:axis], new_axis("copies", result, axis), *layout[axis:])


@transfers(*families.CONCATS)
def _concatenate(flow: AxisFlow, call: Call) -> Layout | None:
    result = call.outputs[0]
    axis = argument(call, "dim", 0) % result.ndim
    parts = [value for value in call.inputs if value.spec.numel]
    operands = broadcast(flow, parts, result.ndim)
    if not operands:
        return None
    joined = [layout[axis] for _, layout in operands]
    for (value, _), factors in zip(operands, joined, strict=True):
        if has_data(factors):
            flow.use("join", call, value, [axis])
    others = [Operand(v, (*axes[:axis], (), *axes[axis + 1 :])) for v, axes in operands]
    layout = flow.lined_up(call, others)
    if has_data(joined[0]) and joined.count(joined[0]) == len(parts):
        new = _copies(len(parts), result, axis) + joined[0]
    else:
        new = new_axis(_joined_kind(joined), result, axis, max(joined, key=has_data))
    return (*layout[:axis], new, *layout[axis + 1 :])


def _joined_kind(axes: Sequence[Axis]) -> Kind:
    if any(axis and are_features(axis) for axis in axes):
        return "features"
    factors = [factor for axis in axes for factor in axis]
    is_plain = factors and all(f.origin.is_data and f.is_whole for f in factors)
    return "positions" if is_plain else "unknown"


def _copies(count: int, value: Value, axis: int) -> Axis:
    return (Factor(Origin("copies", count, value, axis, False), count),) if count != 1 else ()


@transfers_first("repeat", "tile")
def _repeat(flow: AxisFlow, call: Call, layout: Layout) -> Layout | None:
    value, result = call.inputs[0], call.outputs[0]
    if not result.spec.numel:
        return None
    added = result.ndim - value.ndim
    old = zip((1,) * added + value.shape, ((),) * added + layout, strict=True)
    return tuple(
        _copies(result.shape[at] // size, result, at) + axis for at, (size, axis) in enumerate(old)
    )


@transfers_first("repeat_interleave")
def _repeat_each(flow: AxisFlow, call: Call, layout: Layout) -> Layout | None:
    times, axis = argument(call, "repeats"), argument(call, "dim")
    if axis is None and len(layout) != 1:
        return None
    if type(times) is not int or not times:
        return flow.fitted(call.inputs[0], call.outputs[0])
    axis = (axis or 0) % len(layout)
    new = layout[axis] + _copies(times, call.outputs[0], axis)
    return (*layout[:axis], new, *layout[axis + 1 :])


@transfers_first("pad", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "grid_sample")
def _resize(flow: AxisFlow, call: Call, layout: Layout) -> Layout:
    value, result = call.inputs[0], call.outputs[0]
    pairs = enumerate(zip(value.shape, result.shape, strict=True))
    flow.use("resize", call, value, [at for at, (old, new) in pairs if old != new])
    return flow.fitted(value, result)


@transfers_first("one_hot", "view_as_real")
def _append_axis(flow: AxisFlow, call: Call, layout: Layout) -> Layout:
    return (*layout, new_axis("features", call.outputs[0], len(layout)))


@transfers_first("view_as_complex")
def _drop_last_axis(flow: AxisFlow, call: Call, layout: Layout) -> Layout:
    return layout[:-1]


@transfers("zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like")
@transfers("new_zeros", "new_ones", "new_empty", "new_full", "new")
def _constant(flow: AxisFlow, call: Call) -> list[Layout]:
    return []


@transfers_first("updated")
def _updated(flow: AxisFlow, call: Call, layout: Layout) -> Layout:
    return layout
