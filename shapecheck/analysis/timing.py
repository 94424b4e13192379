"""A model check's time on a card: of the step, and of each layer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from shapecheck._compat.torch_private import is_compiled
from shapecheck.config.cards import Card
from shapecheck.config.options import Options
from shapecheck.cost.layer_rows import LayerTable
from shapecheck.cost.optimizer import step_kernels
from shapecheck.cost.time.simulation import Timing, time_of
from shapecheck.cost.time.work import Tf32
from shapecheck.ir.batch import batch_name
from shapecheck.ir.graph import Trace
from shapecheck.report import Report
from shapecheck.trace import Plan
from shapecheck.trace.inputs import inputs_in


def with_time(report: Report, trace: Trace, plan: Plan, options: Options, card: Card) -> Report:
    timing = step_timing(trace, options, card)
    batch = batch_size(plan, trace)
    samples = batch and batch * (options.accumulate if trace.training else 1)
    time = timing.summary(samples, _not_timed(plan, options))
    return replace(
        report, time=time, layers=LayerTable(trace, {}).timed(report.layers, timing.by_call)
    )


def step_timing(trace: Trace, options: Options, card: Card) -> Timing:
    """In training, every micro-batch of an accumulation and then the optimizer."""
    tf32 = Tf32.current()
    if not trace.training:
        return time_of(trace.kernels, card, tf32)
    shards = options.devices if options.strategy == "fsdp" else 1
    update = step_kernels(options.optimizer, trace.weights, shards)
    timing = time_of([*trace.kernels, *update], card, tf32)
    if options.accumulate > 1:
        timing.add(time_of(trace.kernels, card, tf32), times=options.accumulate - 1)
    return timing


def batch_size(plan: Plan, trace: Trace) -> int | None:
    """The size of the dimension that is named as the batch, or else of the first input's first."""
    given = [plan.replaced.get(one, one) for one in inputs_in((plan.args, plan.kwargs))]
    if name := batch_name([one.dims for one in given]):
        return next(one.shape[one.dims.index(name)] for one in given if name in one.dims)
    if not all(getattr(module, "batch_first", True) for module in trace.modules):
        return None
    return next((one.shape[0] for one in given if one.shape), None)


def _not_timed(plan: Plan, options: Options) -> Iterator[str]:
    if any(map(is_compiled, plan.model.modules())):
        yield "torch.compile's fusion: this is the time in eager mode"
    if options.strategy:
        yield "communication between the devices"
