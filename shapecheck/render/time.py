"""What a report says of time, in words."""

from __future__ import annotations

from collections.abc import Iterator

from shapecheck.report import units
from shapecheck.report.time import Time, duration, three_digits

_BOUNDS = {"arithmetic": "arithmetic", "memory": "memory traffic", "host": "the host"}

Row = tuple[str, str, list[str]]  # a label, a figure and its details


def totals(time: Time) -> Iterator[Row]:
    if time.step_ms:
        yield "Step time", duration(time.step_ms), list(_step_details(time))
    if time.samples_per_s:
        yield "Samples/s", three_digits(time.samples_per_s), [f"{time.samples:,} in a step"]
    if time.total_s is not None:
        work = f"{units.plural(time.steps, 'step')} " if time.steps else ""
        details = [f"{work}on {time.card}, without loading data"]
        yield (
            "Whole run",
            duration(1000 * time.total_s),
            details + [_trust(time)] * (not time.step_ms),
        )


def _step_details(time: Time) -> Iterator[str]:
    phases = {
        "forward": time.forward_ms,
        "backward": time.backward_ms,
        "optimizer": time.optimizer_ms,
    }
    parts = [f"{phase} {duration(ms)}" for phase, ms in phases.items() if ms]
    yield f"on {time.card}" + (f": {', '.join(parts)}" if len(parts) > 1 else "")
    largest_first = sorted(time.by_bound.items(), key=lambda part: -part[1])
    shares = [(_BOUNDS[bound], ms / time.step_ms) for bound, ms in largest_first]
    yield "bound by " + ", ".join(f"{name} {share:.0%}" for name, share in shares if share > 0.005)
    yield _trust(time)


def _trust(time: Time) -> str:
    if time.measured:
        return f"an estimate: this card was measured, and the median error is {time.error:.0%}"
    return (
        "an estimate: this card was not measured, only scaled by its data sheet from an H100, "
        f"where the median error is {time.error:.0%}"
    )
