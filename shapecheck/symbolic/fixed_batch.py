"""Find a model that takes only one batch size, which no run at a single size can show."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from shapecheck.ir.graph import Call, Trace
from shapecheck.ir.queries import calls_in
from shapecheck.report import Finding
from shapecheck.rules.findings import finding, site_of
from shapecheck.symbolic.call_queries import SIZED_VIEWS, numbers_given, place_of
from shapecheck.symbolic.probes import Probe
from shapecheck.symbolic.region import Region
from shapecheck.trace import Input

_LEAST_LIKELY_BATCH = 4  # fewer rows are more likely halves, or a query, a key and a value


def refused_batch(accepted: Region, batch: str, inputs: Sequence[Input]) -> Probe | None:
    """Another batch, if the model takes no other; or only one that another of its axes equals."""
    size = accepted.anchor.sizes[batch]
    if any((given.dims or given.shape)[:1] == (size,) for given in inputs):
        return None  # it is another input that fixes it, and not the model
    group = next(group for group in accepted.spans if batch in group)
    if any(len({*given.dims} & {*group}) > 1 for given in inputs):
        group = (batch,)
    elif any(probe.sizes[batch] > size for probe in accepted.members):
        return None
    others = [accepted.probe(group, other) for other in (2 * size, size // 2) if other > 1]
    return others[0] if all(other.refusal for other in others) else None


def fixed_silently(accepted: Region, batch: str) -> Finding | None:
    """`view(32, -1, 64)` takes other batches too, and deals their samples out among 32 rows."""
    traces = [probe.trace for probe in accepted.members if probe.trace]
    if len({len(trace.outputs) for trace in traces}) > 1:
        return None  # a list with an item for each sample, as a detector returns
    leading = {value.shape[:1] for trace in traces for value in trace.outputs[:1]}
    if len(leading) != 1 or (rows := max(leading.pop(), default=0)) < _LEAST_LIKELY_BATCH:
        return None
    right = accepted.probe((batch,), rows)
    if right.trace is None:
        return None
    return fixed_in_a_view(right, accepted.probe((batch,), 2 * rows), batch)


def fixed_in_a_view(right: Probe, other: Probe, batch: str) -> Finding | None:
    trace, size = right.trace, right.sizes[batch]
    if trace is None or other.trace is None:
        return None
    calls = calls_in(other.trace, SIZED_VIEWS)
    if other.failed_call:
        calls.append(other.failed_call)
    partners = {place_of(call): call for call in reversed(calls)}
    for call in calls_in(trace, SIZED_VIEWS):
        partner = partners.get(place_of(call))
        if partner and (axis := _fixed_axis(call, partner)) is not None:
            found = _finding(trace, call, axis, batch, size)
            return replace(found, severity="warning") if other.runs else found
    return None


def _fixed_axis(call: Call, partner: Call) -> int | None:
    """One that is asked to keep its size, although the operand's follows the batch."""
    asked = zip(numbers_given(call), numbers_given(partner), strict=False)
    given = zip(call.inputs[0].shape, partner.inputs[0].shape, strict=False)
    for axis, (numbers, (ours, theirs)) in enumerate(zip(asked, given, strict=False)):
        if numbers == (ours, ours) and theirs != ours:
            return axis
    return None


def _finding(trace: Trace, call: Call, axis: int, batch: str, size: int) -> Finding:
    fixed = call.inputs[0].shape[axis]
    return finding(
        trace,
        "bad-reshape",
        f"this `{call.name}` fixes the batch size: it works only when {batch} is {size}",
        f"write the tensor's own `.size({axis})` in place of {fixed}; the last batch of an epoch "
        "is often smaller",
        at=call,
        fix=site_of(call),
        label=f"asks for {fixed} whatever {batch} is",
    )
