"""The largest batch that fits a memory limit."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from shapecheck.cost.memory import Hardware, MemoryUse
from shapecheck.errors import CannotCheckError
from shapecheck.report import Fit, Memory
from shapecheck.report.units import size
from shapecheck.trace import Input, Plan, follow
from shapecheck.trace.feeding import inputs_in
from shapecheck.trace.graph import Trace

MAX_BATCH = 2**40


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
            self.known[batch] = _memory(self.resized(batch), self.hardware, batch)
        return self.known[batch]

    def largest(
        self, figure: Callable[[Memory], int], limit: int, below: int = MAX_BATCH, slack: float = 0
    ) -> int:
        """Memory is nearly linear in the batch, so secants find the edge in a few runs."""
        if below <= self.smallest or figure(self.memory(self.smallest)) > limit:
            return 0
        while True:
            seen = {batch: figure(memory) for batch, memory in self.known.items()}
            high = min([below, *(batch for batch in seen if seen[batch] > limit)])
            low = max(batch for batch in seen if batch < high)
            if high - low <= max(1, slack * low):
                return low
            self.memory(
                min(
                    max(_next_try(seen, low, high, limit), low + 1 + int(slack * low / 2)), high - 1
                )
            )


def _next_try(seen: dict[int, int], low: int, high: int, limit: int) -> int:
    """Where the line through the two points nearest the limit reaches it."""
    nearest = sorted(seen, key=lambda batch: abs(seen[batch] - limit))[:2]
    rise = (seen[nearest[0]] - seen[nearest[-1]]) / (nearest[0] - nearest[-1] or 1)
    if rise > 0 and len(seen) < 12:
        estimate = nearest[0] + int((limit - seen[nearest[0]]) // rise)
        if low <= estimate <= high:
            return estimate
    return (low + high) // 2 if high in seen else 16 * low


def _memory(plan: Plan, hardware: Hardware, batch: int) -> Memory:
    trace, _ = follow(plan)
    if trace.failure:
        raise CannotCheckError(
            f"cannot find the largest batch: the model fails with a batch of {batch} "
            f"({trace.failure.error}). If the batch is not the first axis, name it `B`"
        )
    return MemoryUse(trace, hardware).summary()


def _advice(batches: _Batches, limit: int) -> Iterator[str]:
    batch = batches.smallest
    plan, hardware, memory = batches.resized(batch), batches.hardware, batches.memory(batch)
    parts = sorted(memory.at_peak.items(), key=lambda part: -part[1])[:3]
    listed = ", ".join(f"{kind} {size(nbytes)}" for kind, nbytes in parts)
    yield f"a batch of {batch} takes {size(memory.peak)}: {listed}"
    for option, other_plan, other_hardware in _alternatives(plan, hardware):
        try:
            peak = _memory(other_plan, other_hardware, batch).peak
        except CannotCheckError:
            continue
        verdict = (
            "fits"
            if peak <= limit
            else "still too much"
            if peak < 0.99 * memory.peak
            else "no help"
        )
        yield f"{option} would bring it to {size(peak)} ({verdict})"


def _alternatives(plan: Plan, hardware: Hardware) -> Iterator[tuple[str, Plan, Hardware]]:
    if plan.training and plan.precision in (None, "32"):
        yield "--precision bf16-mixed", replace(plan, precision="bf16-mixed"), hardware
    if not (plan.precision or "").endswith("true"):
        yield "--precision bf16-true", replace(plan, precision="bf16-true"), hardware
    if plan.training and hardware.optimizer != "sgd":
        yield "--optimizer sgd", plan, replace(hardware, optimizer="sgd")
    devices = 2 * hardware.devices if hardware.strategy == "fsdp" else 8
    yield (
        f"--strategy fsdp --devices {devices}",
        plan,
        replace(hardware, strategy="fsdp", devices=devices),
    )
