"""List the calls that run across the samples, supposing that one input axis is the batch."""

from __future__ import annotations

from collections.abc import Iterable

from shapecheck.ir import families
from shapecheck.ir.arguments import argument
from shapecheck.ir.axes import axes_of
from shapecheck.ir.axes.flow import Meeting, Use
from shapecheck.ir.contents import is_constant
from shapecheck.ir.graph import Call, Trace, Value, Weight
from shapecheck.ir.queries import calls_in, maker
from shapecheck.rules.flow.mixing.rows import Batch, Crossing, Rows
from shapecheck.rules.flow.mixing.statistics import statistic_crossing

_LEARNING = families.LAYERS | families.RECURRENT | families.CELLS | {"bilinear"}
_KEEPS_TABLE = (families.PASSIVE - {"getitem"}) | {"detach", "expand", "requires_grad"}


def first_input(trace: Trace) -> Value | None:
    """The input whose axes are the candidates for the batch."""
    return next((value for value in trace.inputs if value.ndim), None)


def suppose_batch(trace: Trace, source: Value, axis: int) -> Batch:
    flow, size = axes_of(trace), source.shape[axis]
    origins = set()
    for value in (*trace.inputs, *trace.targets):
        if places := [place for place, length in enumerate(value.shape) if length == size]:
            origins |= {
                f.origin for f in flow.layouts[value][axis if axis in places else places[0]]
            }
    batch = Batch(flow, source, axis, origins)
    for use in flow.uses:
        if batch.is_crossed_by(use) and (rows := batch.rows(use.value)):
            _note_use(batch, use, rows)
    for meeting in flow.meetings:
        _note_meeting(batch, meeting)
    for call in trace.calls_named.get("multi_head_attention_forward", ()):
        _note_mask(batch, call)
    for call in calls_in(trace, families.LOSSES):
        _note_loss(batch, call)
    if batch.pooled:
        _follow_pooled(batch, trace.calls)
    return batch


def _note_use(batch: Batch, use: Use, rows: Rows) -> None:
    role, call, value = use.role, use.call, use.value
    if role in ("weights", "window"):
        is_grouped = call.name in families.CONVOLUTIONS and argument(call, "groups") > 1
        if rows.fold is None:
            batch.refuted = True
        elif not is_grouped:  # or each sample may have a group of its own
            batch.crossings.append(Crossing("reshape", call, value, rows))
    elif role == "table":
        _note_table(batch, call, value, rows)
    elif rows.scrambled and (role != "reduce" or call.outputs[0].spec.numel > 1):
        batch.crossings.append(Crossing("reshape", call, value, rows))
    elif role in ("softmax", "normalise"):
        if not (rows.fold and call.name in families.NORMS):
            batch.crossings.append(Crossing(role, call, value, rows))
    elif role in ("recurrent", "attention"):
        batch.crossings.append(Crossing(role, call, value, rows))
        _pool(batch, call, call.outputs[1:] if role == "recurrent" else call.outputs[:1])
    elif role == "reduce" or (role == "pick" and not rows.fold):
        _pool(batch, call, call.outputs)
    elif rows.fold is None:
        batch.refuted |= _is_no_batch(batch, use)


def _pool(batch: Batch, call: Call, results: Iterable[Value]) -> None:
    batch.pooled.update((value, call) for value in results if not batch.is_in(value))


def _is_no_batch(batch: Batch, use: Use) -> bool:
    """Whether a call does to an axis what only a graph, a set or a sequence would have done."""
    role, call, value, axes = use.role, use.call, use.value, use.axes
    if role == "product":
        return call.outputs[0].ndim > 0
    if role == "gather":  # a vector may list a length, a label or a loss for each sample
        return value.ndim > 1 or call.name == "getitem"
    if role == "join":  # such as a class token
        return not all(map(batch.is_in, call.inputs))
    if role == "slice":  # a batch is halved or masked, and never trimmed
        is_halved = call.outputs[0].spec.numel * 2 == value.spec.numel
        is_whole = value.shape[axes[0]] == batch.size
        return call.name == "getitem" and is_whole and not (is_halved or call.inputs[1:])
    return role == "resize"


def _note_table(batch: Batch, call: Call, value: Value, rows: Rows) -> None:
    """A stored table that differs along the axis: a batch has no positions of its own."""
    if rows.fold:
        return
    table = call.inputs[call.inputs[0] is value]
    source = maker(table, _KEEPS_TABLE)
    if source is None and (weight := table.weight):
        batch.refuted |= weight.is_parameter or not _is_blank(weight)
    elif source and call.name == "add" and _lists_positions(source):
        batch.crossings.append(Crossing("position", call, value, rows))


def _is_blank(buffer: Weight) -> bool:
    """A buffer of zeros is a state that is carried for each sample, and no table."""
    return buffer.original is None or is_constant(buffer.original)


def _lists_positions(source: Call) -> bool:
    if source.name == "embedding":
        indices = maker(source.inputs[0])
        return indices is not None and indices.name == "arange"
    return source.name == "getitem" and len(source.inputs) == 1 and bool(source.inputs[0].weight)


def _note_meeting(batch: Batch, meeting: Meeting) -> None:
    call, left, right = meeting
    places = [[digit[:2] for digit in batch.digits(side.layout)] for side in (left, right)]
    if places[0] == places[1]:
        return
    rows, other = batch.rows(*left), batch.rows(*right)
    if not (rows and other):
        return
    if rows.scrambled or other.scrambled:
        value, rows = (left.value, rows) if rows.scrambled else (right.value, other)
        batch.crossings.append(Crossing("reshape", call, value, rows))
    elif rows.axes == other.axes and len(rows.axes) == 1:
        length = (call.outputs[0].shape or left.value.shape)[rows.axes[0] :][:1]
        # `repeat` against `repeat_interleave` may list all the pairs.
        if length and length[0] % batch.size**2:
            batch.crossings.append(Crossing("order", call, left.value, rows, other.fold))


def _note_mask(batch: Batch, attention: Call) -> None:
    """A mask with a row for each head lists all the heads of one sample, then those of the next."""
    mask = argument(attention, "attn_mask")
    if not isinstance(mask, Value) or mask.shape[0] <= batch.size:
        return
    if (rows := batch.rows(mask)) and (rows.axes, rows.step) == ((0,), 1):
        batch.crossings.append(Crossing("order", attention, mask, rows))


def _note_loss(batch: Batch, loss: Call) -> None:
    prediction = loss.inputs[0]
    batch.predictions.append(prediction)
    rows = batch.rows(prediction)
    if loss.name == "ctc_loss":  # it takes time first
        batch.refuted |= rows == Rows((0,))
    elif rows and rows.scrambled:
        batch.crossings.append(Crossing("reshape", loss, prediction, rows))


def _follow_pooled(batch: Batch, calls: Iterable[Call]) -> None:
    """Follow each summary over the batch, until it meets the samples again."""
    pooled = batch.pooled
    for call in calls:
        summaries = [pooled[value] for value in call.inputs if value in pooled]
        results = [value for value in call.outputs if summaries and value in batch.flow.layouts]
        if not results or call.name in families.LOSSES:
            continue
        if batch.rows(results[0]):
            _note_leak(batch, call, summaries)
        elif _joins_all_picks(batch, call, summaries):
            batch.summarised = False  # a loop has dealt with the samples one at a time
        elif not batch.is_in(results[0]):
            is_product = call.name in families.PRODUCTS and any(v.weight for v in call.inputs)
            batch.summarised |= is_product or (call.name in _LEARNING and call.inputs[0] in pooled)
            pooled.update((value, pooled.get(value, summaries[0])) for value in results)


def _joins_all_picks(batch: Batch, call: Call, summaries: list[Call]) -> bool:
    picks = sum(summary.name not in families.REDUCTIONS for summary in summaries)
    return call.name in families.JOINS and picks >= batch.size


def _note_leak(batch: Batch, call: Call, summaries: list[Call]) -> None:
    if call.name not in families.RECURRENT | families.CELLS:
        batch.leaks.update(summaries)
    if call.name in families.ELEMENTWISE and len(call.inputs) == 2:
        value, summary = sorted(call.inputs, key=batch.pooled.__contains__)
        if crossing := statistic_crossing(batch, call, value, summary):
            batch.crossings.append(crossing)
