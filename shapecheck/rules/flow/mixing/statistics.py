"""Recognise a statistic over the batch where it flows back into the samples."""

from __future__ import annotations

from shapecheck.ir import families
from shapecheck.ir.families import PASSIVE
from shapecheck.ir.graph import Call, Value
from shapecheck.ir.queries import maker, upstream
from shapecheck.rules.flow.mixing.rows import Batch, Crossing

EXTREMES = frozenset(["max", "amax", "min", "amin"])

_CENTRES = EXTREMES | {"mean"}
_SCALES = EXTREMES | {"sum", "mean", "std", "var", "norm", "linalg_norm", "linalg_vector_norm"}
_SPREADS = PASSIVE | {"expand", "expand_as", "repeat"}
_ADJUSTMENTS = _SPREADS | {"add", "clamp", "clamp_min", "sqrt"}
_MAGNITUDES = PASSIVE | {"pow", "square", "abs"}


def statistic_crossing(batch: Batch, call: Call, value: Value, pooled: Value) -> Crossing | None:
    """`call` combines `value`, which holds the samples, with what was pooled over them."""
    rows, inverse = batch.rows(value), maker(pooled, _SPREADS)
    is_first = value is call.inputs[0]
    if call.name in ("sub", "subtract") and is_first:
        kind, statistic = "centre", _centre_of(value, pooled)
    elif call.name == "div" and is_first:
        kind, statistic = "normalise", _scale_of(batch, value, pooled)
    elif call.name == "mul" and inverse and inverse.name in ("rsqrt", "reciprocal"):
        kind, statistic = "normalise", _scale_of(batch, value, inverse.inputs[0])
    elif call.name == "add":
        kind, statistic = "total", _grand_total(pooled)
    else:
        return None
    return Crossing(kind, call, value, rows, statistic) if rows and statistic else None


def _centre_of(value: Value, pooled: Value) -> Call | None:
    """`x - x.mean()`."""
    statistic = maker(pooled, _ADJUSTMENTS)
    if statistic is None or statistic.name not in _CENTRES:
        return None
    terms = upstream([value], lambda call: call.name == "add")
    return statistic if statistic.inputs[0] in terms else None


def _scale_of(batch: Batch, value: Value, pooled: Value) -> Call | None:
    """`x / x.norm()`, or a weighted sum by all the weights: `(x * mask).sum(1) / mask.sum()`."""
    statistic = maker(pooled, _ADJUSTMENTS)
    if statistic is None or statistic.name not in _SCALES:
        return None
    if (summed := maker(value)) and summed.name == statistic.name == "sum":
        own = set(upstream([value, *summed.inputs], _SPREADS | {"mul"}))
    else:
        own = set(upstream([value], _shifts_or_gains))
    if any(c.kind == "centre" and c.call.outputs[0] in own for c in batch.crossings):
        return None  # the second half of a standardisation, which is judged by its first
    measured = upstream(statistic.inputs, _MAGNITUDES)
    return None if own.isdisjoint(measured) else statistic


def _shifts_or_gains(call: Call) -> bool:
    return call.name == "sub" or (call.name == "mul" and any(v.weight for v in call.inputs))


def _grand_total(pooled: Value) -> Call | None:
    """`(u * v).sum()`, where each sample's own dot product was meant."""
    total = maker(pooled, _SPREADS | families.ARITHMETIC)
    return total if total and total.name == "sum" and total.outputs[0].spec.numel == 1 else None
