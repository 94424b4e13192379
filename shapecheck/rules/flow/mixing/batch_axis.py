"""Decide which input axis is the batch, by how well the model keeps each one apart."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from weakref import WeakKeyDictionary

from shapecheck.ir import families
from shapecheck.ir.batch import batch_name
from shapecheck.ir.graph import Call, Trace, Value
from shapecheck.ir.queries import downstream, maker
from shapecheck.rules.flow.axis_names import dims_of
from shapecheck.rules.flow.mixing.crossings import first_input, suppose_batch
from shapecheck.rules.flow.mixing.judge import (
    SEQUENCE_LAYERS,
    Judge,
    Mixing,
    holds_batch,
    results_of,
    slots_of,
)
from shapecheck.rules.flow.mixing.rows import Batch, Crossing
from shapecheck.trace.inputs import inputs_in
from shapecheck.trace.plan import Plan

_VERDICTS: WeakKeyDictionary[Trace, list[Mixing]] = WeakKeyDictionary()


def mixings_in(trace: Trace, plan: Plan) -> list[Mixing]:
    """Several rules ask, so that none repeats what `batch-mixing` reports."""
    if trace not in _VERDICTS:
        _VERDICTS[trace] = _mixings(trace, plan)
    return _VERDICTS[trace]


def blamed_for_mixing(trace: Trace, plan: Plan) -> set[Call | None]:
    """The calls that take part in a sure `batch-mixing`."""
    crossings = [mixing.crossing for mixing in mixings_in(trace, plan) if mixing.is_sure]
    return {call for c in crossings for call in (c.call, c.rows.fold, c.other) if call}


def are_samples(trace: Trace, plan: Plan, values: Sequence[Value]) -> bool:
    """Whether these values all vary with an axis that may be the batch."""
    source = first_input(trace)
    if source is None:
        return False
    named = _named_axis(plan, source)
    axes = range(source.ndim)[:2] if named is None else [named]
    batches = (suppose_batch(trace, source, axis) for axis in axes if source.shape[axis] > 1)
    return any(
        all(value in batch.flow.layouts and _may_hold(batch, value) for value in values)
        for batch in batches
        if batch.axis in (0, named) or not batch.refuted
    )


def _may_hold(batch: Batch, value: Value) -> bool:
    factors = (factor for axis in batch.flow.layouts[value] for factor in axis)
    is_vague = any(factor.origin.kind in ("unknown", "positions") for factor in factors)
    return value not in batch.pooled and (batch.is_in(value) or is_vague)


def _mixings(trace: Trace, plan: Plan) -> list[Mixing]:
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


def _followed(trace: Trace, source: Value, axis: int) -> Batch:
    batch = suppose_batch(trace, source, axis)
    batch.crossings += _at_outputs(trace, batch)
    return batch


def _if_either_is_batch(trace: Trace, first: Batch, second: Batch) -> list[Mixing]:
    """Both axes reach the output. Where all else is equal, the shorter one is the batch."""
    mixings = Judge(trace, first).mixings()
    crossed = {crossing.call for crossing in second.crossings}
    if crossed - {crossing.call for crossing in first.crossings}:  # each has faults of its own
        is_sequence_first = slots_of(trace, second) and second.size < first.size
        return Judge(trace, second).mixings() if is_sequence_first else mixings
    if shared := [mixing for mixing in mixings if mixing.crossing.call in crossed]:
        return shared
    if any(second.is_lost(value) for value in results_of(trace, second)):
        first_fits, second_fits = (all(map(batch.is_in, trace.inputs)) for batch in (first, second))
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
    dims = dims_of(plan, source)
    name = batch_name([given.dims for given in inputs])
    return dims.index(name) if name and name in dims else None


def _if_sequence_first(trace: Trace, first: Batch, second: Batch) -> list[Mixing]:
    """The model takes axis 0 for time, so it is wrong where it does not take 1 for the batch."""
    if first.refuted or not holds_batch(trace, second):
        return []
    slots, has_own = slots_of(trace, first), bool(slots_of(trace, second))
    if any(call.name in families.CONVOLUTIONS for call in slots):
        return []
    mixings = Judge(trace, second).mixings()
    return [m for m in mixings if m.is_sure and (has_own or m.crossing.call in slots)]


def _at_outputs(trace: Trace, batch: Batch) -> Iterator[Crossing]:
    """Reshapes that no later call trips over, but that leave the output's rows wrong."""
    for value in trace.outputs:
        rows = batch.rows(value)
        if rows is None or rows.fold is None:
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
