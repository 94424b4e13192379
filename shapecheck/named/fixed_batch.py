"""Find a batch size written into a `view`, which no run at a single size can show."""

from __future__ import annotations

from shapecheck.named.alignment import place_of
from shapecheck.named.probes import Probe
from shapecheck.named.refusals import numbers_given, reshapes_in
from shapecheck.named.region import Region
from shapecheck.report import Finding
from shapecheck.rules.findings import finding, site_of
from shapecheck.trace.graph import Call, Trace


def fixed_batch(region: Region, batch: str) -> Finding | None:
    trace, size = region.anchor.trace, region.anchor.sizes[batch]
    if trace is None or any(probe.sizes[batch] not in (1, size) for probe in region.members):
        return None
    for call in reshapes_in(trace):
        if (axis := _fixed_axis(call, size, region.probe((batch,), 2 * size))) is not None:
            return _finding(trace, call, axis, batch, size)
    return None


def _fixed_axis(call: Call, size: int, other: Probe) -> int | None:
    """The axis that is asked to stay `size`, although the operand's follows the batch."""
    if other.trace is None or other.refusal is None:
        return None
    failed = other.trace.failure and other.trace.failure.call
    calls = [*reshapes_in(other.trace), *([failed] if failed else [])]
    partner = next((each for each in calls if place_of(each) == place_of(call)), None)
    if partner is None:
        return None
    asked = zip(numbers_given(call), numbers_given(partner), strict=False)
    given = zip(call.inputs[0].shape, partner.inputs[0].shape, strict=False)
    for axis, (numbers, (ours, theirs)) in enumerate(zip(asked, given, strict=False)):
        if numbers == (ours, ours) and ours % size == 0 and theirs != ours:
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
        severity="error",
        fix=site_of(call),
        label=f"asks for {fixed} whatever {batch} is",
    )
