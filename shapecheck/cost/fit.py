"""The largest batch, or size of a named dimension, that runs on a device of a given size."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from shapecheck.cost.memory import Hardware, MemoryUse
from shapecheck.cost.search import SizeSearch
from shapecheck.cost.workload import Workload
from shapecheck.errors import CannotCheckError
from shapecheck.ir.graph import Trace
from shapecheck.report import Fit, Memory
from shapecheck.report.units import size
from shapecheck.support.spelling import unknown
from shapecheck.trace import Input, Plan, follow
from shapecheck.trace.guards import collector_paused
from shapecheck.trace.inputs import inputs_in

HEADROOM = 0.1  # the share of the device that `safe_batch` leaves free

# A model that loops over the dimension in Python takes as much longer to follow as that is larger.
_CALLS_GROWTH, _CALLS_ALWAYS_ALLOWED = 4, 25_000


@collector_paused()
def largest_size(
    plan: Plan, trace: Trace, hardware: Hardware, limit: int, batch: str | None, vary: str | None
) -> Fit:
    """`trace` is the plan's own. `batch` and `vary` name the batch and what to change."""
    max_calls = max(_CALLS_GROWTH * len(trace.calls), _CALLS_ALWAYS_ALLOWED)
    axis = Axis(replace(plan, max_calls=min(max_calls, plan.max_calls)), hardware, vary or batch)
    search = SizeSearch(axis.workload, axis.size, MemoryUse(trace, hardware).workload)
    most = search.largest(limit)
    is_batch = axis.name == batch
    if is_batch and len(search.runs) == 1 and (failed := axis.errors.keys() - {1}):
        raise CannotCheckError(
            f"cannot find the largest batch: the model fails with a batch of {min(failed)} "
            f"({axis.errors[min(failed)]}). If the batch is not the first axis, name it `B`"
        )
    fit = Fit(limit, most, 0, dimension=None if is_batch else axis.name, headroom=HEADROOM)
    if not most:
        return replace(fit, advice=tuple(_advice(axis, min(search.runs), limit)))
    safe = search.estimate(int(limit * (1 - HEADROOM)), below=most + 1)
    if not axis.errors.keys() - {1}:
        return replace(fit, safe_batch=safe)
    # Not every size will do, so this one too must be run.
    safe = safe if safe == most else search.largest(int(limit * (1 - HEADROOM)))
    above = min((tried for tried in axis.errors if tried > most), default=None)
    advice = [f"the model fails at {above:,}: {axis.errors[above]}"] if above else []
    return replace(fit, safe_batch=safe, advice=tuple(advice))


def largest_batch(
    plan: Plan, hardware: Hardware, limit: int, memory: Memory, name: str | None
) -> Fit:
    return largest_size(plan, follow(plan)[0], hardware, limit, name, None)


def doubts_about_the_batch(trace: Trace) -> tuple[str, ...]:
    if all(getattr(module, "batch_first", True) for module in trace.modules):
        return ()
    return ("the batch was taken to be the first axis; if it is another, name it, as in `100,B,8`",)


class Axis:
    """A plan at any size of one dimension. Unless named, that is the first input's first axis."""

    def __init__(self, plan: Plan, hardware: Hardware, name: str | None) -> None:
        self.plan = plan
        self.hardware = hardware
        self.name = name
        given = inputs_in((plan.args, plan.kwargs, plan.target))
        self.inputs = {one: plan.replaced.get(one, one) for one in given}
        self.size = self._given_size()
        self.errors: dict[int, str] = {}  # the model's own, at each size at which it failed

    def _given_size(self) -> int:
        if self.name is None:
            first = next((one.shape[0] for one in self.inputs.values() if one.shape), 0)
            if not first:
                raise CannotCheckError("`fit` needs an input with a batch axis")
            return first
        axes = (zip(one.dims, one.shape, strict=False) for one in self.inputs.values())
        sizes = {dim: size for pairs in axes for dim, size in pairs if isinstance(dim, str)}
        if self.name in sizes:
            return sizes[self.name]
        if sizes:
            raise CannotCheckError(f"vary: {unknown('dimension', self.name, sizes)}")
        raise CannotCheckError(
            f"vary: no input has a dimension named `{self.name}`; "
            f"name one as in --input 8,{self.name},512"
        )

    def resized(self, size: int) -> Plan:
        inputs = {given: self._resized(one, size) for given, one in self.inputs.items()}
        return replace(self.plan, replaced={**self.plan.replaced, **inputs})

    def _resized(self, one: Input, size: int) -> Input:
        """A target may have a row for each token, and so a multiple of the batch."""
        if self.name:
            axes = zip(one.dims or one.shape, one.shape, strict=True)
            return replace(one, shape=tuple(size if dim == self.name else old for dim, old in axes))
        rows = one.shape[0] if one.shape else 0
        is_target = one.name.startswith("target")
        if rows == self.size or (is_target and rows and rows % self.size == 0):
            return replace(one, shape=(rows // self.size * size, *one.shape[1:]))
        return one

    def workload(self, size: int) -> Workload | None:
        gc.collect(0)  # the run before; a full pass would go through all of torch's own objects
        try:
            trace, _ = follow(self.resized(size))
        except CannotCheckError as error:
            what = f"`{self.name}`" if self.name else "batch"
            raise CannotCheckError(
                f"cannot find the largest {what}: at {size:,}, {error}"
            ) from None
        if trace.failure:
            self.errors[size] = str(trace.failure.error).partition("\n")[0]
            return None
        return MemoryUse(trace, self.hardware).workload


def _follow(plan: Plan) -> Trace:
    trace, _ = follow(plan)
    if trace.failure:
        raise CannotCheckError(str(trace.failure.error))
    return trace


def _advice(axis: Axis, smallest: int, limit: int) -> Iterator[str]:
    plan = axis.resized(smallest)
    trace_at = lru_cache(1)(lambda precision: _follow(replace(plan, precision=precision)))
    memory = MemoryUse(trace_at(plan.precision), axis.hardware).summary()
    parts = sorted({**memory.at_peak, **memory.overhead}.items(), key=lambda part: -part[1])[:3]
    listed = ", ".join(f"{kind} {size(nbytes)}" for kind, nbytes in parts)
    what = f"{axis.name}={smallest}" if axis.name else f"a batch of {smallest}"
    yield f"{what} needs {size(memory.required)}: {listed}"
    for option, precision, hardware in _alternatives(plan, axis.hardware):
        with suppress(CannotCheckError):
            needs = MemoryUse(trace_at(precision), hardware).summary().required
            verdict = _verdict(needs, memory.required, limit)
            yield f"{option} would bring it to {size(needs)} ({verdict})"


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
