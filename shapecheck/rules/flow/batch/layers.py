"""What layers, matrix products and losses do to the samples."""

from __future__ import annotations

import string
from collections.abc import Sequence

from shapecheck.ir import families
from shapecheck.ir.arguments import argument
from shapecheck.ir.graph import Call, Value
from shapecheck.rules.flow.batch.moves import moves, moves_rows
from shapecheck.rules.flow.batch.rows import (
    LOST,
    PAIRS,
    Pooled,
    Rows,
    State,
    Track,
    aligned,
    merged,
)

_CELLS = ("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell")


def _through_weights(track: Track, call: Call, state: State, first: int) -> State:
    """A layer whose weights run along the axes of its input from `first` on."""
    if type(state) is not Rows:
        track.summarised |= type(state) is Pooled
        return state
    return state if max(state.axes) < first else _consumed(track, call, call.inputs[0], state)


def _consumed(track: Track, call: Call, value: Value, rows: Rows) -> State:
    if rows.fold is None:
        return track.refute()
    track.cross("reshape", call, value, rows)
    return LOST


@moves("linear", "bilinear", *_CELLS)
def _linear(track: Track, call: Call, states: Sequence[State]) -> State:
    if call.name == "linear" and states[1]:
        return _contract(track, call, states[:2], _linear_terms(call))
    state = states[0] or (states[1] if call.name != "linear" else LOST)
    return _through_weights(track, call, state, call.inputs[0].ndim - 1)


def _linear_terms(call: Call) -> tuple[list[str], str]:
    rows = _letters(call.inputs[0].ndim - 1)
    columns = "Z" if call.inputs[1].ndim > 1 else ""
    return [rows + "Y", columns + "Y"], rows + columns


@moves(*families.CONVOLUTIONS)
def _convolution(track: Track, call: Call, states: Sequence[State]) -> State:
    state, groups = states[0], argument(call, "groups", 1)
    if states[1] or (type(state) is Rows and state.fold and state.axes != (0,) and groups > 1):
        return LOST  # each sample may have a kernel, or a group, of its own
    is_batched = call.inputs[0].ndim == call.inputs[1].ndim
    result = _through_weights(track, call, state, int(is_batched))
    if type(result) is Rows:
        track.slots.append(call)
    return result


@moves_rows("batch_norm", "instance_norm", "group_norm", "local_response_norm")
def _channel_norm(track: Track, call: Call, rows: Rows) -> State | list[State]:
    if rows.axes == (0,) or (call.name == "batch_norm" and 1 not in rows.axes):
        return [rows]  # any other outputs are running statistics
    return track.runs_along(rows)


@moves_rows("layer_norm", "rms_norm")
def _layer_norm(track: Track, call: Call, rows: Rows) -> State:
    value, shape = call.inputs[0], argument(call, "normalized_shape")
    first = value.ndim - (1 if type(shape) is int else len(shape))
    if max(rows.axes) >= first and len(call.inputs) == 1 and not rows.fold:
        track.cross("normalise", call, value, rows)
        return rows
    return _through_weights(track, call, rows, first)


@moves_rows(*families.POOLS, "interpolate", "pixel_shuffle", "pixel_unshuffle", "grid_sample")
def _resample(track: Track, call: Call, rows: Rows) -> State:
    if call.name in families.POOLS:
        first = call.inputs[0].ndim - families.spatial_axes(call.name)
    else:
        first = 2 if call.name == "interpolate" else 1
    return rows if max(rows.axes) < first else track.runs_along(rows)


@moves_rows("unfold", "fold")
def _windows(track: Track, call: Call, rows: Rows) -> State:
    axis = argument(call, "dimension")  # the method takes an axis, and the function a kernel size
    if "kernel_size" in call.kwargs or "dilation" in call.kwargs or type(axis) is not int:
        return rows if rows.axes == (0,) and call.inputs[0].ndim > 2 else LOST
    if axis % call.inputs[0].ndim not in rows.axes:
        return rows
    return track.runs_along(rows)


@moves("embedding", "embedding_bag")
def _embedding(track: Track, call: Call, states: Sequence[State]) -> State:
    rows = states[0]
    if any(states[1:]):
        return LOST
    if call.name == "embedding" or type(rows) is not Rows:
        return rows
    if call.inputs[0].ndim == 1:
        return LOST
    return rows if rows.axes == (0,) else Pooled(call)


@moves(*families.RECURRENT)
def _recurrent(track: Track, call: Call, states: Sequence[State]) -> State | list[State]:
    value, rows = call.inputs[0], states[0]
    finals = len(call.outputs) - 1
    if isinstance(call.args[1], Value) and not call.args[1].dtype.is_floating_point:  # packed
        return [rows, *[Rows((1,)) if type(rows) is Rows else rows] * finals]
    rows = _through_weights(track, call, rows or LOST, value.ndim - 1)
    if type(rows) is not Rows:
        return rows
    if _sequence_axis(call) not in rows.axes:
        track.slots.append(call)
        return [rows, *[rows._replace(axes=(1,))] * finals]
    if track.blames_reshape(call, value, rows):
        return LOST
    track.cross("recurrent", call, value, rows)
    return [rows, *[Pooled(call)] * finals]


def _sequence_axis(recurrent: Call) -> int:
    return int(bool(recurrent.args[-1]) and recurrent.inputs[0].ndim == 3)


@moves_rows("pack_padded_sequence")
def _pack(track: Track, call: Call, rows: Rows) -> list[State]:
    """Packed data has no batch axis, so this state only lasts until it is unpacked."""
    is_batch = rows == Rows((int(not call.args[2]),))
    return [rows._replace(axes=(0,)) if is_batch else track.refute(), None]


@moves_rows("pad_packed_sequence")
def _unpack(track: Track, call: Call, rows: Rows) -> list[State]:
    return [Rows((int(not call.args[2]),)), None]


@moves("multi_head_attention_forward", "scaled_dot_product_attention")
def _attention(track: Track, call: Call, states: Sequence[State]) -> State | list[State]:
    key, (queries, keys) = call.inputs[1], states[:2]
    is_layer = call.name == "multi_head_attention_forward"
    queries = _through_weights(track, call, queries, call.inputs[0].ndim - 1)
    if type(keys) is not Rows:
        if type(keys) is Pooled:
            track.leaks.add(keys.call)
        return [queries or keys, LOST]
    if key.ndim - 1 in keys.axes:
        return _consumed(track, call, key, keys)
    if (0 if is_layer else key.ndim - 2) not in keys.axes:
        track.slots.append(call)
        _note_mask(track, call)
        parts = aligned(call.inputs[:2], [queries, keys], call.outputs[0].ndim)
        return [merged(track, call, parts), keys._replace(axes=(0,))]
    if track.blames_reshape(call, key, keys):
        return LOST
    track.cross("attention", call, key, keys)
    return [queries or Pooled(call), LOST]


def _note_mask(track: Track, call: Call) -> None:
    """A mask with a row for each head lists all the heads of one sample, then those of the next."""
    mask = call.kwargs.get("attn_mask")
    if call.name == "multi_head_attention_forward" and isinstance(mask, Value):
        rows = track.states.get(mask)
        if type(rows) is Rows and rows.layout == ((0,), 1) and mask.shape[0] > track.size:
            track.cross("order", call, mask, rows)


def _letters(count: int) -> str:
    """Names for leading axes, which line up from the right."""
    return string.ascii_uppercase[:count][::-1]


@moves("matmul", "mm", "bmm", "mv", "dot", "addmm", "baddbmm", "cdist")
def _product(track: Track, call: Call, states: Sequence[State]) -> State:
    left, right = (value.ndim for value in call.inputs[-2:])
    rows, columns = "i" if left > 1 else "", "j" if right > 1 else ""
    inner = columns + "k" if call.name == "cdist" else "k" + columns
    terms = [_letters(max(left - 2, 0)) + rows + "k", _letters(max(right - 2, 0)) + inner]
    result = _letters(max(left, right, 2) - 2) + rows + columns
    return _contract(track, call, states[-2:], (terms, result)) or LOST


@moves("einsum")
def _einsum(track: Track, call: Call, states: Sequence[State]) -> State:
    equation = call.args[0]
    if not isinstance(equation, str) or "->" not in equation:
        return LOST
    given, result = equation.replace(" ", "").split("->")

    def spelt_out(term: str, value: Value) -> str:  # with marks that no equation can use
        count = value.ndim - len(term) + len("...")
        return term.replace("...", string.digits[:count][::-1])

    terms = [spelt_out(*pair) for pair in zip(given.split(","), call.inputs, strict=True)]
    return _contract(track, call, states, (terms, spelt_out(result, call.outputs[0])))


def _contract(
    track: Track, call: Call, states: Sequence[State], equation: tuple[list[str], str]
) -> State:
    terms, result = equation
    values = call.inputs[:2] if call.name == "linear" else call.inputs[-len(states) :]
    parts: list[tuple[Value, State]] = []
    for value, state, term in zip(values, states, terms, strict=True):
        if type(state) is Rows:
            places = [result.find(term[axis]) for axis in state.axes]
            if -1 in places:
                return _summed_over(track, call, value, state, values)
            state = state._replace(axes=tuple(places))
        track.summarised |= type(state) is Pooled and any(other.weight for other in values)
        parts.append((value, state))
    return merged(track, call, parts)


def _summed_over(
    track: Track, call: Call, value: Value, rows: Rows, operands: Sequence[Value]
) -> State:
    if rows.scrambled or any(other.weight for other in operands):
        return _consumed(track, call, value, rows)
    if rows.fold or call.outputs[0].ndim == 0:
        return LOST
    return track.refute()  # weighted sums over it: a graph, a set, a sequence or a covariance


@moves(*families.LOSSES)
def _loss(track: Track, call: Call, states: Sequence[State]) -> State:
    track.predictions.append(call.inputs[0])
    if call.name == "ctc_loss":  # it takes time first
        return track.refute() if states[0] == Rows((0,)) else None
    pair = list(zip(call.inputs[:2], states[:2], strict=True))
    if all(type(state) is Rows and state.axes == (0,) for _, state in pair):
        merged(track, call, pair)
    elif type(states[0]) is Rows:
        track.blames_reshape(call, call.inputs[0], states[0])
    rows = states[0]
    if call.outputs[0].ndim == 0:
        return None
    return rows if rows is PAIRS or (type(rows) is Rows and rows.axes == (0,)) else LOST
