"""The one path from a built model to its report, for every entry point."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from shapecheck.analysis.figures import summarise
from shapecheck.analysis.request import plan_for, refuse_misread_run
from shapecheck.config.options import Options
from shapecheck.cost.fit import doubts_about_the_batch, largest_batch
from shapecheck.cost.memory import Hardware
from shapecheck.cost.optimizer import optimizer_name
from shapecheck.ir.batch import batch_name
from shapecheck.report import Report
from shapecheck.rules import find_mistakes
from shapecheck.trace.guards import collector_paused
from shapecheck.trace.inputs import inputs_in


def examine(
    model: nn.Module,
    inputs: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Options,
    *,
    name: str | None = None,
    file: str | None = None,
) -> Report:
    optimizer_name(options.optimizer)
    plan = plan_for(model, inputs, kwargs, options)
    hardware = Hardware(options.device, options.optimizer, options.strategy, options.devices)
    live_optimizer = None if isinstance(options.optimizer, str) else options.optimizer
    name = name or type(model).__name__
    check = partial(find_mistakes, file=file, optimizer=live_optimizer, ignore=options.ignore)
    given = inputs_in((plan.args, plan.kwargs, plan.target))
    if options.dim or any(one.dims for one in given):
        from shapecheck.analysis.named_sizes import examine_named  # it imports sympy

        examined, report = examine_named(name, plan, options, hardware, check)
    else:
        with collector_paused():
            examined = check(plan)
            report = summarise(name, examined, hardware)
    refuse_misread_run(plan, examined.trace)
    if options.gpu and report.complete:
        from shapecheck.analysis.timing import with_time

        report = with_time(report, examined.trace, examined.plan, options, options.gpu)
    if options.fit is not None and report.complete and not report.repaired:
        batch = batch_name([one.dims for one in given])
        fit = largest_batch(examined.plan, hardware, options.fit, report.memory, batch)
        unsure = () if batch else doubts_about_the_batch(examined.trace)
        report = replace(report, fit=fit, assumptions=(*report.assumptions, *unsure))
    return report
