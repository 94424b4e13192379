"""Follow one supposed batch axis from the inputs to the outputs, in one pass over the calls."""

from __future__ import annotations

from collections.abc import Sequence

from shapecheck.ir.graph import Call, Trace, Value
from shapecheck.rules.flow.batch import indexing, layers  # noqa: F401  (they register their moves)
from shapecheck.rules.flow.batch.moves import MOVES
from shapecheck.rules.flow.batch.rows import LOST, PAIRS, Rows, State, Track


def first_input(trace: Trace) -> Value | None:
    """The input whose axes are the candidates for the batch."""
    return next((value for value in trace.inputs if value.ndim), None)


def follow_axis(trace: Trace, source: Value, axis: int) -> Track:
    track = Track(source, axis, source.shape[axis])
    known = track.states
    for value in (*trace.inputs, *trace.targets):
        places = [place for place, size in enumerate(value.shape) if size == track.size]
        if places:
            known[value] = Rows((axis if axis in places else places[0],))
    for call in trace.calls:
        states = list(map(known.get, call.inputs))
        if not (call.outputs and any(states)):
            continue
        result = MOVES.get(call.name, _unknown)(track, call, states)
        if isinstance(result, list):
            known.update(zip(call.outputs, result, strict=False))
        else:
            for value in call.outputs:
                known[value] = result
    return track


def _unknown(track: Track, call: Call, states: Sequence[State]) -> State:
    return PAIRS if PAIRS in states else LOST
