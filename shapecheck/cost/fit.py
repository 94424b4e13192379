"""The largest batch, or size of a named dimension, that runs on a device of a given size."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

from shapecheck.cost.memory import Hardware, MemoryUse
from shapecheck.cost.size_search import SizeSearch
from shapecheck.cost.workload import Workload
from shapecheck.errors import CannotCheckError
from shapecheck.ir.graph import Trace
from shapecheck.report import Fit, Memory
from shapecheck.report.units import size
from shapecheck.support.entry_point import worded
from shapecheck.support.spelling import unknown
from shapecheck.trace import Input, Plan, follow
from shapecheck.trace.guards import collector_paused
from shapecheck.trace.inputs import inputs_in

HEADROOM = 0.1  # the share of the device that `safe_batch` leaves free

_SPARE_CALLS = 1000  # beyond twice the first run's. A run that makes more loops over the dimension
_MAX_LOOPED_CALLS = 30_000  # torch and ATen calls of one such run: a second or two


@collector_paused()
def largest_size(
    plan: Plan, trace: Trace, hardware: Hardware, limit: int, batch: str | None, vary: str | None
) -> Fit:
    """`trace` is the plan's own. `batch` and `vary` name the batch and what to change."""
    axis = Axis(plan, hardware, vary or batch)
    run = partial(axis.workload, given=trace)
    search = SizeSearch(run, axis.size, MemoryUse(trace, hardware).workload())
    most = search.largest(limit)
    is_batch = axis.name == batch
    if is_batch and len(search.runs) == 1 and (failed := axis.errors.keys() - {1}):
        raise CannotCheckError(
            f"cannot find the largest batch: the model fails with a batch of {min(failed)} "
            f"({axis.errors[min(failed)]}). If the batch is not the first axis, name it `B`"
        )
    fit = Fit(limit, most, 0, dimension=None if is_batch else axis.name, headroom=HEADROOM)
    if not most:
        return replace(fit, advice=tuple(_advice(axis, min(search.runs), trace, limit)))
    safe = search.estimate(int(limit * (1 - HEADROOM)), below=most + 1)
    if not axis.errors.keys() - {1}:
        return replace(fit, safe_batch=safe)
    # Not every size will do, so this one too must be run.
    safe = safe if safe == most else search.largest(int(limit * (1 - HEADROOM)))
    above = min((tried for tried in axis.errors if tried > most), default=None)
    advice = [f"the model fails at {above:,}: {axis.errors[above]}"] if above else []
    return replace(fit, safe_batch=safe, advice=tuple(advice))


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
        example = worded(f"--input 8,{self.name},512", f'"8,{self.name},512"')
        raise CannotCheckError(
            f"vary: no input has a dimension named `{self.name}`; name one as in {example}"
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

    def workload(self, size: int, given: Trace) -> Workload | None:
        """None if the model fails at that size. `given` is the trace at the plan's own."""
        gc.collect(0)  # the run before; a full pass would go through all of torch's own objects
        plan = self.resized(size)
        if (len(given.calls) + given.aten_calls) * size > _MAX_LOOPED_CALLS * self.size:
            plan = replace(plan, max_calls=2 * len(given.calls) + _SPARE_CALLS)
        try:
            trace, _ = follow(plan)
        except CannotCheckError as error:
            what = f"`{self.name}`" if self.name else "batch"
            looped = f"{plan.max_calls:,} torch calls" in str(error)
            reason = f"the model loops over it in Python, too long to follow at {size:,}"
            raise CannotCheckError(
                f"cannot find the largest {what}: {reason if looped else f'at {size:,}, {error}'}"
            ) from None
        if trace.failure:
            self.errors[size] = str(trace.failure.error).partition("\n")[0]
            return None
        return MemoryUse(trace, self.hardware).workload()


def _follow(plan: Plan) -> Trace:
    trace, _ = follow(plan)
    if trace.failure:
        raise CannotCheckError(str(trace.failure.error))
    return trace


def _advice(axis: Axis, smallest: int, given: Trace, limit: int) -> Iterator[str]:
    plan = axis.resized(smallest)

    @cache
    def trace_with(precision: str | None, half_weights: bool) -> Trace:
        if (smallest, precision, half_weights) == (axis.size, plan.precision, plan.half_weights):
            return given
        return _follow(replace(plan, precision=precision, half_weights=half_weights))

    def memory_with(precision: str | None, hardware: Hardware) -> Memory:
        half_weights = hardware.strategy == "fsdp" and (precision or "").endswith("mixed")
        hardware = replace(hardware, half_weights=half_weights)
        return MemoryUse(trace_with(precision, half_weights), hardware).summary()

    memory = memory_with(plan.precision, axis.hardware)
    parts = Counter({**memory.at_peak, **memory.overhead}).most_common(3)
    listed = ", ".join(f"{kind} {size(nbytes)}" for kind, nbytes in parts)
    what = f"{axis.name}={smallest}" if axis.name else f"a batch of {smallest}"
    yield f"{what} needs {size(memory.required)}: {listed}"
    for options in _alternatives(plan, axis.hardware):
        flags = " ".join(f"--{name} {value}" for name, value in options.items())
        keywords = ", ".join(f"{name}={value!r}" for name, value in options.items())
        precision = options.pop("precision", plan.precision)
        with suppress(CannotCheckError):
            needs = memory_with(precision, replace(axis.hardware, **options)).required
            verdict = _verdict(needs, memory.required, limit)
            yield f"{worded(flags, keywords)} would bring it to {size(needs)} ({verdict})"


def _verdict(needs: int, before: int, limit: int) -> str:
    if needs <= limit:
        return "fits"
    return "still too much" if needs < 0.99 * before else "no help"


def _alternatives(plan: Plan, hardware: Hardware) -> Iterator[dict[str, Any]]:
    half = "16" if hardware.card and not hardware.card.has_bfloat16 else "bf16"
    if plan.training and plan.precision in (None, "32"):
        yield {"precision": f"{half}-mixed"}
    if not (plan.precision or "").endswith("true"):
        yield {"precision": f"{half}-true"}
    if plan.training and hardware.optimizer in ("adam", "adamw") and hardware.device == "cuda":
        yield {"optimizer": "adamw-8bit"}
    if plan.training and hardware.optimizer != "sgd":
        yield {"optimizer": "sgd"}
    yield {
        "strategy": "fsdp",
        "devices": 2 * hardware.devices if hardware.strategy == "fsdp" else 8,
    }
