"""What calls without weights do to the samples: arithmetic, reshapes, joins and reductions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from shapecheck.ir import families
from shapecheck.ir.arguments import argument, permutation, reduced_axes, softmax_axis
from shapecheck.ir.contents import is_constant
from shapecheck.ir.families import PASSIVE
from shapecheck.ir.graph import Call, Value, Weight
from shapecheck.ir.queries import maker
from shapecheck.rules.flow.batch.rows import (
    LOST,
    Pooled,
    Rows,
    State,
    Track,
    aligned,
    merged,
    reshaped,
)
from shapecheck.rules.flow.batch.statistics import note_statistic

# A move gets the state of each of the call's inputs, and gives one for all outputs, or a list.
Move = Callable[[Track, Call, Sequence[State]], "State | list[State]"]
RowsMove = Callable[[Track, Call, Rows], "State | list[State]"]
M = TypeVar("M", bound=Move)

MOVES: dict[str, Move] = {}


def moves(*names: str) -> Callable[[M], M]:
    def register(move: M) -> M:
        MOVES.update(dict.fromkeys(names, move))
        return move

    return register


def moves_rows(*names: str) -> Callable[[RowsMove], RowsMove]:
    """For calls that act on their first operand, and pass any state but `Rows` on as it is."""

    def register(move: RowsMove) -> RowsMove:
        def on_first(track: Track, call: Call, states: Sequence[State]) -> State | list[State]:
            first = states[0]
            return move(track, call, first) if type(first) is Rows else first

        moves(*names)(on_first)
        return move

    return register


@moves(*families.ELEMENTWISE)
def _elementwise(track: Track, call: Call, states: Sequence[State]) -> State:
    ndim, first = len(call.outputs[0].spec.shape), states[0]
    if len(states) == 1 or call.name == "expand_as":
        return first.shifted(ndim - call.inputs[0].ndim) if type(first) is Rows else first
    if len(states) == 2 and first == states[1] and call.inputs[0].ndim == call.inputs[1].ndim:
        return first
    parts = aligned(call.inputs, states, ndim)
    result = merged(track, call, parts)
    if type(result) is Rows and len(parts) == 2:
        for (value, _), (other, state) in (parts, parts[::-1]):
            if state is None and result.fold is None:
                _note_table(track, call, value, other, result)
            elif type(state) is Pooled:
                note_statistic(track, call, value, other)
    return result


def _note_table(track: Track, call: Call, value: Value, table: Value, rows: Rows) -> None:
    """A stored table that differs along the axis: a batch has no positions of its own."""
    axis = rows.axes[0] - call.outputs[0].ndim + table.ndim
    if axis < 0 or table.shape[axis] == 1 or not table.spec.strides[axis]:
        return
    source = maker(table, (PASSIVE - {"getitem"}) | {"detach", "expand", "requires_grad"})
    if source is None and (weight := table.weight):
        if weight.is_parameter or not _is_blank(weight):
            track.refute()
    elif source and call.name == "add" and _lists_positions(source):
        track.cross("position", call, value, rows)


def _is_blank(buffer: Weight) -> bool:
    """A buffer of zeros is a state that is carried for each sample, and no table."""
    return buffer.original is None or is_constant(buffer.original)


def _lists_positions(source: Call) -> bool:
    if source.name == "embedding":
        indices = maker(source.inputs[0])
        return indices is not None and indices.name == "arange"
    return source.name == "getitem" and len(source.inputs) == 1 and bool(source.inputs[0].weight)


@moves_rows(*families.RESHAPES)
def _reshape(track: Track, call: Call, rows: Rows) -> State:
    return reshaped(rows, call, track.size)


@moves_rows(*families.TRANSPOSES)
def _transpose(track: Track, call: Call, rows: Rows) -> State:
    return rows.moved(permutation(call).index)


@moves(*families.REDUCTIONS)
def _reduce(track: Track, call: Call, states: Sequence[State]) -> State:
    if len(states) > 1:  # `max` of two tensors
        return _elementwise(track, call, states)
    rows = states[0]
    return _across(track, call, rows, reduced_axes(call)) if type(rows) is Rows else rows


def _across(track: Track, call: Call, rows: Rows, axes: Sequence[int]) -> State:
    """The state after a reduction, which may keep its axes with size 1."""
    value, result = call.inputs[0], call.outputs[0]
    if rows.meets(axes):
        is_partial = result.spec.numel > 1
        return LOST if is_partial and track.blames_reshape(call, value, rows) else Pooled(call)
    if result.ndim >= value.ndim:
        return rows
    return rows.moved(lambda axis: axis - sum(gone < axis for gone in axes))


@moves("cosine_similarity", "pairwise_distance")
def _compare(track: Track, call: Call, states: Sequence[State]) -> State:
    ndim = max(value.ndim for value in call.inputs)
    parts = aligned(call.inputs, states, ndim)
    rows = merged(track, call, parts)
    axis = argument(call, "dim", 1) if call.name == "cosine_similarity" else -1
    if type(rows) is not Rows or call.inputs[0].ndim != ndim:
        return LOST if type(rows) is Rows else rows
    return _across(track, call, rows, [axis % ndim])


@moves_rows(*families.SOFTMAXES, *families.LOG_SOFTMAXES, "normalize", "gumbel_softmax")
def _normalise(track: Track, call: Call, rows: Rows) -> State:
    value = call.inputs[0]
    kind = "normalise" if call.name == "normalize" else "softmax"
    if call.name in ("normalize", "gumbel_softmax"):
        given = call.kwargs.get("dim", -1)
        axes = [axis % value.ndim for axis in ([given] if type(given) is int else given or [0])]
    else:
        axes = [softmax_axis(call)]
    if rows.meets(axes):
        if track.blames_reshape(call, value, rows):
            return LOST
        track.cross(kind, call, value, rows)
    return rows


_REORDERS = ("index_select", "flip", "roll", "sort", "argsort")


@moves(*families.ALONG_AXIS)
def _along(track: Track, call: Call, states: Sequence[State]) -> State:
    ndim = call.outputs[0].ndim
    held = zip(call.inputs, states, strict=True)
    value, rows = next(((v, s) for v, s in held if s and v.ndim == ndim), (call.inputs[0], LOST))
    if type(rows) is not Rows:
        return rows
    given = argument(call, "dim", argument(call, "dims", -1))
    axes = [given] if type(given) is int else given
    if axes and not rows.meets(axis % ndim for axis in axes):
        return rows
    if track.blames_reshape(call, value, rows):
        return LOST
    if call.name in families.SPLITS:
        return rows if keeps_whole_batches(track, rows, call.outputs) else LOST
    if call.name in _REORDERS and call.outputs[0].shape == value.shape:
        return rows
    is_bookkeeping = value.ndim == 1  # lengths, labels or losses, one for each sample
    return LOST if rows.fold or is_bookkeeping else track.refute()


def keeps_whole_batches(track: Track, rows: Rows, pieces: Sequence[Value]) -> bool:
    """Whether cutting along the samples' axis undoes a join of several whole batches."""
    whole = rows.step * track.size
    return len(rows.axes) == 1 and all(piece.shape[rows.axes[0]] % whole == 0 for piece in pieces)


@moves_rows("unbind", "select")
def _pick(track: Track, call: Call, rows: Rows) -> State:
    return _across(track, call, rows, [argument(call, "dim", 0) % call.inputs[0].ndim])


@moves(*families.JOINS)
def _join(track: Track, call: Call, states: Sequence[State]) -> State:
    axis = argument(call, "dim", 0) % call.outputs[0].ndim
    picks = [s for s in states if type(s) is Pooled and s.call.name not in families.REDUCTIONS]
    if len(picks) >= track.size:
        track.summarised = False  # a loop has dealt with the samples one at a time
        return LOST
    joined = merged(track, call, list(zip(call.inputs, states, strict=True)))
    if type(joined) is not Rows:
        return joined
    if call.name == "stack":
        return joined.moved(lambda old: old + (old >= axis))
    if axis not in joined.axes:
        return joined
    if all(type(state) is Rows for state in states):
        return joined if keeps_whole_batches(track, joined, call.inputs) else LOST
    return track.runs_along(joined)  # such as a class token


@moves_rows("repeat", "tile")
def _repeat(track: Track, call: Call, rows: Rows) -> State:
    value, result = call.inputs[0], call.outputs[0]
    moved = rows.shifted(result.ndim - value.ndim)
    if [value.shape[axis] for axis in rows.axes] == [result.shape[axis] for axis in moved.axes]:
        return moved
    return moved._replace(fold=call) if len(rows.axes) == 1 else LOST


@moves_rows("repeat_interleave")
def _repeat_each(track: Track, call: Call, rows: Rows) -> State:
    times, axis = argument(call, "repeats"), argument(call, "dim")
    if axis is not None and axis % call.inputs[0].ndim not in rows.axes:
        return rows
    if type(times) is not int or len(rows.axes) > 1 or call.inputs[0].ndim != call.outputs[0].ndim:
        return LOST
    return Rows(rows.axes, rows.step * times, call) if times > 1 else rows


@moves_rows("pad", "triu", "tril", "one_hot", "view_as_real", "view_as_complex")
def _resize_others(track: Track, call: Call, rows: Rows) -> State:
    old, new = call.inputs[0].shape, call.outputs[0].shape
    if all(axis < len(new) and old[axis] == new[axis] for axis in rows.axes):
        return rows
    return track.runs_along(rows)


@moves("zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like")
@moves("new_zeros", "new_ones", "new_empty", "new_full", "new")
def _borrow_shape(track: Track, call: Call, states: Sequence[State]) -> State:
    return None


@moves("updated", "fill", "zero", "bernoulli")
def _keep(track: Track, call: Call, states: Sequence[State]) -> State:
    return states[0] or LOST
