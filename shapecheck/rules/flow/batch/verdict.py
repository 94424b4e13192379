"""Decide which input axis is the batch, by how well the model keeps each one apart."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from shapecheck.ir import families
from shapecheck.ir.batch import batch_name
from shapecheck.ir.graph import Call, Trace, Value
from shapecheck.ir.queries import downstream, maker
from shapecheck.rules.flow.batch.judge import (
    SEQUENCE_LAYERS,
    Judge,
    Mixing,
    holds_batch,
    results_of,
)
from shapecheck.rules.flow.batch.rows import LOST, Crossing, Rows, Track
from shapecheck.rules.flow.batch.track import first_input, follow_axis
from shapecheck.trace.inputs import inputs_in
from shapecheck.trace.plan import Plan


def mixings_in(trace: Trace, plan: Plan) -> list[Mixing]:
    source = first_input(trace)
    if source is None:
        return []
    named = _named_axis(plan, source)
    if source.shape[named or 0] < 2:
        return []
    first = _followed(trace, source, named or 0)
    if not first.crossings and holds_batch(trace, first):
        return []
    if named is not None or source.ndim < 2 or source.shape[1] < 2:
        return Judge(trace, first, is_named=named is not None).mixings()
    second = _followed(trace, source, 1)
    if not holds_batch(trace, first):
        return _if_sequence_first(trace, first, second)
    if not holds_batch(trace, second) or second.leaks - first.leaks:
        return Judge(trace, first).mixings()
    return _if_either_is_batch(trace, first, second)


def _followed(trace: Trace, source: Value, axis: int) -> Track:
    track = follow_axis(trace, source, axis)
    track.crossings += _at_outputs(trace, track)
    return track


def _if_either_is_batch(trace: Trace, first: Track, second: Track) -> list[Mixing]:
    """Both axes reach the output. Where all else is equal, the shorter one is the batch."""
    mixings = Judge(trace, first).mixings()
    crossed = {crossing.call for crossing in second.crossings}
    if crossed - {crossing.call for crossing in first.crossings}:  # each has faults of its own
        is_sequence_first = second.slots and second.size < first.size
        return Judge(trace, second).mixings() if is_sequence_first else mixings
    if shared := [mixing for mixing in mixings if mixing.crossing.call in crossed]:
        return shared
    if any(second.states.get(value) is LOST for value in results_of(trace, second)):
        first_fits, second_fits = (
            all(value in track.states for value in trace.inputs) for track in (first, second)
        )
        is_first = first_fits and not second_fits
        return [
            mixing if is_first or mixing.crossing.rows.scrambled else mixing._replace(is_sure=False)
            for mixing in mixings
        ]
    disordered = [mixing for mixing in mixings if mixing.crossing.kind == "order"]
    if disordered and first.size != second.size:
        return disordered  # rows that meet in two orders are wrong along any axis
    return [  # it is sound as a sequence-first model, so this is only a suspicion
        mixing._replace(is_sure=False)
        for mixing in mixings
        if mixing.crossing.kind in SEQUENCE_LAYERS and first.size < second.size
    ]


def _named_axis(plan: Plan, source: Value) -> int | None:
    inputs = inputs_in((plan.args, plan.kwargs))
    dims = next((given.dims for given in inputs if given.name == source.name), ())
    name = batch_name([given.dims for given in inputs])
    return dims.index(name) if name and name in dims else None


def _if_sequence_first(trace: Trace, first: Track, second: Track) -> list[Mixing]:
    """The model takes axis 0 for time, so it is wrong where it does not take 1 for the batch."""
    if first.refuted or not holds_batch(trace, second):
        return []
    return [
        mixing
        for mixing in Judge(trace, second).mixings()
        if mixing.is_sure
        and (mixing.crossing.call in first.slots or second.slots)
        and not any(call.name in families.CONVOLUTIONS for call in first.slots)
    ]


def _at_outputs(trace: Trace, track: Track) -> Iterator[Crossing]:
    """Reshapes that no later call trips over, but that leave the output's rows wrong."""
    for value in trace.outputs:
        rows = track.states.get(value)
        if type(rows) is not Rows or rows.fold is None:
            continue
        if rows.scrambled or _cuts_feature_map(trace, rows.fold):
            yield Crossing("reshape", rows.fold, value, rows)


def _cuts_feature_map(trace: Trace, fold: Call) -> bool:
    """Whether a `view(-1, n)` before a Linear takes an `n` that is not one whole feature map."""
    old, new = fold.inputs[0].shape, fold.outputs[0].shape
    readers = downstream(trace, fold.outputs, families.DROPOUTS)
    if len(new) != 2 or len(old) < 3 or not any(call.name == "linear" for call in readers):
        return False
    layer = maker(fold.inputs[0], families.ELEMENTWISE | families.POOLS | families.NORMS)
    is_channels_first = layer is not None and layer.name in families.CONVOLUTIONS
    cuts_axis = new[1] not in [prod(old[axis:]) for axis in range(len(old))]
    return is_channels_first and (cuts_axis or len(old) > 3)
