"""The largest batch that fits a memory limit."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from shapecheck.cost.memory import Hardware, MemoryUse
from shapecheck.errors import CannotCheckError
from shapecheck.ir.graph import Trace
from shapecheck.report import Fit, Memory
from shapecheck.report.units import size
from shapecheck.trace import Input, Plan, follow
from shapecheck.trace.guards import collector_paused
from shapecheck.trace.inputs import inputs_in

MAX_BATCH = 2**40
_MAX_ESTIMATES = 12  # tries, before the search falls back on halving


@collector_paused()
def largest_batch(
    plan: Plan, hardware: Hardware, limit: int, memory: Memory, name: str | None
) -> Fit:
    """`memory` is that of the plan as it stands, and `name` the batch dimension's, if any."""
    batches = _Batches(plan, hardware, memory, name)
    most = batches.largest(lambda memory: memory.peak, limit)
    safe = batches.largest(lambda memory: memory.required, limit, below=most + 1, slack=0.01)
    return Fit(limit, most, safe, () if most else tuple(_advice(batches, limit)))


def doubts_about_the_batch(trace: Trace) -> tuple[str, ...]:
    if all(getattr(module, "batch_first", True) for module in trace.modules):
        return ()
    return ("the batch was taken to be the first axis; if it is another, name it, as in `100,B,8`",)


class _Batches:
    """The plan's memory at any batch size. Unless named, it is the first input's first axis."""

    def __init__(self, plan: Plan, hardware: Hardware, memory: Memory, name: str | None) -> None:
        self.name = name
        self.plan = plan
        self.hardware = hardware
        given = inputs_in((plan.args, plan.kwargs, plan.target))
        self.inputs = {one: plan.replaced.get(one, one) for one in given}
        first = next((one for one in self.inputs.values() if one.shape), None)
        if first is None:
            raise CannotCheckError("`fit` needs an input with a batch axis")
        named = (
            one.shape[one.dims.index(name)]
            for one in self.inputs.values()
            if name and name in one.dims
        )
        self.size = next(named, first.shape[0])
        self.known = {self.size: memory}
        self.ruled_out: set[int] = set()  # tried, but so plainly too large that they were not run
        self.smallest = 1 if self.size == 1 or self._runs(1) else 2  # BatchNorm needs two

    def resized(self, batch: int) -> Plan:
        return replace(
            self.plan,
            replaced={given: self._resized(one, batch) for given, one in self.inputs.items()},
        )

    def _resized(self, one: Input, batch: int) -> Input:
        """A target may have a row for each token, and so a multiple of the batch."""
        if self.name:
            axes = zip(one.dims or one.shape, one.shape, strict=True)
            return replace(
                one, shape=tuple(batch if dim == self.name else size for dim, size in axes)
            )
        rows = one.shape[0] if one.shape else 0
        is_target = one.name.startswith("target")
        if rows == self.size or (is_target and rows and rows % self.size == 0):
            return replace(one, shape=(rows // self.size * batch, *one.shape[1:]))
        return one

    def _runs(self, batch: int) -> bool:
        try:
            self.memory(batch)
        except CannotCheckError:
            return False
        return True

    def memory(self, batch: int) -> Memory:
        if batch not in self.known:
            trace = _follow(self.resized(batch), batch)
            self.known[batch] = MemoryUse(trace, self.hardware).summary()
        return self.known[batch]

    def largest(
        self, figure: Callable[[Memory], int], limit: int, below: int = MAX_BATCH, slack: float = 0
    ) -> int:
        """The largest batch under `below` that fits, or one within `slack` of it."""
        if below <= self.smallest or figure(self.memory(self.smallest)) > limit:
            return 0
        while True:
            seen = {batch: figure(memory) for batch, memory in self.known.items()}
            high = min([below, *self.ruled_out, *(batch for batch in seen if seen[batch] > limit)])
            low = max(batch for batch in seen if batch < high)
            if high - low > max(1, slack * low):
                batch = _next_try(seen, self.ruled_out, low, high, limit)
                least = low + 1 + int(slack * low / 2)
                self._try(min(max(batch, least), high - 1), low, limit)
            elif high in self.ruled_out:  # the answer rests on real runs alone
                self.ruled_out.remove(high)
                self.memory(high)
            else:
                return low

    def _try(self, batch: int, fitting: int, limit: int) -> None:
        """Looks are not to be trusted once they would rule out a batch that is known to fit."""
        if self._looks_too_large(batch, limit) and not self._looks_too_large(fitting, limit):
            self.ruled_out.add(batch)
        else:
            self.memory(batch)

    def _looks_too_large(self, batch: int, limit: int) -> bool:
        """Judged by larger ones: even a loss over all triplets grows only as the batch's cube.

        This spares many runs where small batches peak in the optimizer. Their line is all but flat,
        and so points far past the edge.
        """
        larger = (other for other in self.known if other > batch)
        return any(self.known[other].peak * (batch / other) ** 3 > 2 * limit for other in larger)


def _next_try(seen: dict[int, int], ruled_out: set[int], low: int, high: int, limit: int) -> int:
    """Where the line through the two batches nearest the limit reaches it, or else halfway."""
    nearest = sorted(seen, key=lambda batch: abs(seen[batch] - limit))[:2]
    first, second = nearest[0], nearest[-1]
    rise = (seen[first] - seen[second]) / (first - second or 1)
    if rise > 0 and len(seen) + len(ruled_out) < _MAX_ESTIMATES:
        edge = first + int((limit - seen[first]) // rise)
        if low <= edge <= high:
            return edge
    return (low + high) // 2 if high in seen or high in ruled_out else 16 * low


def _follow(plan: Plan, batch: int) -> Trace:
    gc.collect(0)  # the run before; a full pass would go through all of torch's own objects
    trace, _ = follow(plan)
    if trace.failure:
        raise CannotCheckError(
            f"cannot find the largest batch: the model fails with a batch of {batch} "
            f"({trace.failure.error}). If the batch is not the first axis, name it `B`"
        )
    return trace


def _advice(batches: _Batches, limit: int) -> Iterator[str]:
    batch = batches.smallest
    plan, memory = batches.resized(batch), batches.memory(batch)
    parts = sorted(memory.at_peak.items(), key=lambda part: -part[1])[:3]
    listed = ", ".join(f"{kind} {size(nbytes)}" for kind, nbytes in parts)
    yield f"a batch of {batch} takes {size(memory.peak)}: {listed}"
    trace_at = lru_cache(1)(lambda precision: _follow(replace(plan, precision=precision), batch))
    for option, precision, hardware in _alternatives(plan, batches.hardware):
        with suppress(CannotCheckError):
            peak = MemoryUse(trace_at(precision), hardware).summary().peak
            yield f"{option} would bring it to {size(peak)} ({_verdict(peak, memory.peak, limit)})"


def _verdict(peak: int, before: int, limit: int) -> str:
    if peak <= limit:
        return "fits"
    return "still too much" if peak < 0.99 * before else "no help"


def _alternatives(plan: Plan, hardware: Hardware) -> Iterator[tuple[str, str | None, Hardware]]:
    """Each option, with the precision and the hardware that it stands for."""
    precision = plan.precision
    if plan.training and precision in (None, "32"):
        yield "--precision bf16-mixed", "bf16-mixed", hardware
    if not (precision or "").endswith("true"):
        yield "--precision bf16-true", "bf16-true", hardware
    if plan.training and hardware.optimizer != "sgd":
        yield "--optimizer sgd", precision, replace(hardware, optimizer="sgd")
    devices = 2 * hardware.devices if hardware.strategy == "fsdp" else 8
    sharded = replace(hardware, strategy="fsdp", devices=devices)
    yield f"--strategy fsdp --devices {devices}", precision, sharded
