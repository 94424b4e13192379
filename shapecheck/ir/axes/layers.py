"""What layers, products and losses do to axes."""

from __future__ import annotations

import torch

from shapecheck.ir import families
from shapecheck.ir.arguments import argument, equation
from shapecheck.ir.axes.factors import (
    Axis,
    Layout,
    are_features,
    filled,
    new_axis,
    new_layout,
    resized,
    size_of,
)
from shapecheck.ir.axes.flow import AxisFlow, Operand, transfers, transfers_first
from shapecheck.ir.axes.views import broadcast
from shapecheck.ir.graph import Call, Value


def _through_weights(flow: AxisFlow, call: Call, value: Value, axis: int) -> None:
    """Learned features are what a layer expects, and so are left out of the log."""
    if not are_features(flow.layouts[value][axis]):
        flow.use("weights", call, value, [axis])


@transfers("linear", "bilinear", *families.CELLS)
def _linear(flow: AxisFlow, call: Call) -> Layout | None:
    value, layouts = call.inputs[0], flow.layouts
    if call.name == "linear" and call.inputs[1] in layouts:
        return _product(flow, call)  # type: ignore[return-value]
    if value not in layouts and call.name != "linear":
        value = call.inputs[1]
    layout, result = layouts.get(value), call.outputs[0]
    if layout is None or len(layout) != len(result.spec.shape):
        return None
    last = len(layout) - 1
    _through_weights(flow, call, value, last)
    return (*layout[:last], new_axis("features", result, last))


@transfers_first(*families.CONVOLUTIONS)
def _convolution(flow: AxisFlow, call: Call, layout: Layout) -> Layout | None:
    value, kernel, result = call.inputs[0], call.inputs[1], call.outputs[0]
    if kernel in flow.layouts:
        return None  # each sample may have a kernel of its own
    old, new = value.spec.shape, result.spec.shape
    channels = len(old) - len(kernel.spec.shape) + 1
    spatial = range(channels + 1, len(old))
    _through_weights(flow, call, value, channels)
    flow.use("window", call, value, spatial)
    axes = [*layout[:channels], new_axis("features", result, channels)]
    for at in spatial:
        axis = layout[at]
        is_kept = old[at] == new[at] and (not axis or axis[0].origin.is_data)
        axes.append(axis if is_kept else new_axis("positions", result, at, axis))
    return tuple(axes)


@transfers_first("batch_norm", "instance_norm", "group_norm", "local_response_norm")
def _channel_norm(flow: AxisFlow, call: Call, layout: Layout) -> list[Layout]:
    per_channel = call.name == "batch_norm"
    # Only an empty tensor gets this far with no channels.
    if len(layout) < 2 or (per_channel and are_features(layout[1])):
        return [layout]
    if any(value.weight for value in call.inputs[1:]):
        _through_weights(flow, call, call.inputs[0], 1)
    flow.use("resize", call, call.inputs[0], [1] if per_channel else range(1, len(layout)))
    return [layout]  # any other outputs are running statistics


@transfers_first("layer_norm", "rms_norm")
def _layer_norm(flow: AxisFlow, call: Call, layout: Layout) -> Layout:
    if len(call.inputs) > 1:
        for axis in range(len(layout) - call.inputs[1].ndim, len(layout)):
            _through_weights(flow, call, call.inputs[0], axis)
    else:
        shape = argument(call, "normalized_shape")
        count = len(shape) if isinstance(shape, tuple | list) else 1
        flow.use("normalise", call, call.inputs[0], range(len(layout) - count, len(layout)))
    return layout


@transfers_first(*families.POOLS, "interpolate")
def _resample(flow: AxisFlow, call: Call, layout: Layout) -> Layout:
    first = len(layout) - families.spatial_axes(call.name) if call.name in families.POOLS else 2
    flow.use("resize", call, call.inputs[0], range(first, len(layout)))
    return flow.fitted(call.inputs[0], call.outputs[0])


@transfers_first("unfold", "fold")
def _windows(flow: AxisFlow, call: Call, layout: Layout) -> Layout | None:
    value, result = call.inputs[0], call.outputs[0]
    if call.func is not torch.Tensor.unfold:
        is_batched = min(value.ndim, result.ndim) > 2
        places = [new_axis("positions", result, at) for at in range(2, result.ndim)]
        return (layout[0], new_axis("features", result, 1), *places) if is_batched else None
    if not layout:
        return None
    axis = argument(call, "dimension") % len(layout)
    flow.use("resize", call, value, [axis])
    starts = resized(layout[axis], result, axis)
    within = resized(layout[axis], result, len(layout))
    return (*layout[:axis], starts, *layout[axis + 1 :], within)


@transfers_first("embedding", "embedding_bag")
def _embedding(flow: AxisFlow, call: Call, layout: Layout) -> list[Layout] | None:
    ids, result = call.inputs[0], call.outputs[0]
    if ids.dtype.is_floating_point or (call.name == "embedding_bag" and ids.ndim != 2):
        return None
    if call.name == "embedding_bag":
        flow.use("reduce", call, ids, [1])
    # With `max_norm`, the table is an output too.
    return [(*layout[: result.ndim - 1], new_axis("features", result, result.ndim - 1))]


@transfers_first(*families.RECURRENT)
def _recurrent(flow: AxisFlow, call: Call, layout: Layout) -> list[Layout]:
    value, (output, *finals) = call.inputs[0], call.outputs
    last = value.ndim - 1
    _through_weights(flow, call, value, last)
    if value.ndim == 2:
        _, batch = flow.packed.get(layout[0], ((), ()))
    else:
        steps = int(bool(argument(call, "batch_first")))
        flow.use("recurrent", call, value, [steps])
        batch = layout[1 - steps]
    states = [
        filled((new_axis("copies", state, 0), _if_fits(batch, state, 1), ()), state, "features")
        for state in finals
    ]
    return [(*layout[:last], new_axis("features", output, last)), *states]


def _if_fits(axis: Axis, value: Value, place: int) -> Axis:
    return axis if size_of(axis) == value.shape[place] else new_axis("unknown", value, place)


@transfers_first("pack_padded_sequence")
def _pack(flow: AxisFlow, call: Call, layout: Layout) -> list[Layout]:
    steps = int(bool(call.args[2]))
    flow.use("resize", call, call.inputs[0], [steps])
    rows = new_axis("unknown", call.outputs[0], 0)
    flow.packed[rows] = layout[steps], layout[1 - steps]
    return [(rows, *layout[2:])]


@transfers_first("pad_packed_sequence")
def _unpack(flow: AxisFlow, call: Call, layout: Layout) -> list[Layout]:
    axes = flow.packed.get(layout[0], ((), ()))[:: -1 if call.args[2] else 1]
    return [(*(_if_fits(axis, call.outputs[0], at) for at, axis in enumerate(axes)), *layout[1:])]


@transfers(*families.ATTENTIONS)
def _attention(flow: AxisFlow, call: Call) -> list[Layout]:
    (query, key), result, layouts = call.inputs[:2], call.outputs[0], flow.layouts
    steps = 0 if call.name == "multi_head_attention_forward" else -2
    operands = []
    if query in layouts:
        _through_weights(flow, call, query, query.ndim - 1)
        operands.append(Operand(query, layouts[query][:-1]))
    if key in layouts:
        _through_weights(flow, call, key, key.ndim - 1)
        flow.use("attention", call, key, [steps % key.ndim])
        shared = [
            axis if at != steps % key.ndim and (size,) == result.shape[at : at + 1] else ()
            for at, (axis, size) in enumerate(zip(layouts[key][:-1], key.shape, strict=False))
        ]
        operands.append(Operand(key, tuple(shared)))
    unknown = [new_layout("unknown", value) for value in call.outputs[1:]]
    if not operands or query.ndim != result.ndim or key.ndim != result.ndim:
        return [new_layout("unknown", result), *unknown]
    return [filled((*flow.lined_up(call, operands), ()), result, "features"), *unknown]


@transfers(*families.MATMULS, "einsum", "cdist", "outer")
def _product(flow: AxisFlow, call: Call) -> Layout | None:
    terms, letters = equation(call)
    is_learned = any(value.weight for value, _ in terms)
    operands = []
    for value, term in terms:
        if (layout := flow.layouts.get(value)) is not None:
            if summed := [at for at, letter in enumerate(term) if letter not in letters]:
                flow.use("weights" if is_learned else "product", call, value, summed)
            by_letter = dict(zip(term, layout, strict=True))
            operands.append(Operand(value, tuple([by_letter.get(each, ()) for each in letters])))
    return filled(flow.lined_up(call, operands), call.outputs[0], "features") if operands else None


@transfers(*families.LOSSES)
def _loss(flow: AxisFlow, call: Call) -> Layout | None:
    prediction, result = call.inputs[0], call.outputs[0]
    layout = flow.layouts.get(prediction)
    if not layout:
        return None
    pair = [value for value in call.inputs[:2] if value.shape[:1] == prediction.shape[:1]]
    flow.lined_up(call, [Operand(v, axes[:1]) for v, axes in broadcast(flow, pair, 0)])
    if call.name in families.CLASS_LOSSES:
        flow.use("classes", call, prediction, [min(1, prediction.ndim - 1)])
        layout = layout[:1] + layout[2:]
    return layout if tuple(map(size_of, layout)) == result.shape else None
