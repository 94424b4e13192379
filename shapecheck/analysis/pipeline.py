"""The one path from a built model to its report, for every entry point."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from shapecheck.analysis.configuration import configured, settings
from shapecheck.analysis.expectations import with_findings
from shapecheck.analysis.figures import summarise
from shapecheck.analysis.planning import plan_for, refuse_misread_run
from shapecheck.config.cards import Card
from shapecheck.config.options import Options
from shapecheck.cost.fit import doubts_about_the_batch, largest_size
from shapecheck.cost.memory import Hardware
from shapecheck.cost.optimizer import optimizer_name
from shapecheck.integrations import custom_kernels
from shapecheck.ir.batch import batch_name
from shapecheck.report import Report
from shapecheck.rules import Examined, find_mistakes
from shapecheck.rules.errors import out_of_memory
from shapecheck.rules.flow.loss_scaling import unscalable_gradients
from shapecheck.trace import Plan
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
    with custom_kernels.replaced(options.gpu):
        return _examine(plan_for(model, inputs, kwargs, options), options, name, file)


def _examine(plan: Plan, options: Options, name: str | None, file: str | None) -> Report:
    model = plan.model
    if hasattr(type(model), "training_step"):
        from shapecheck.analysis.own_step import with_own_step

        plan, options = with_own_step(plan, options)
    plan, hardware = configured(plan, options)
    live_optimizer = None if isinstance(options.optimizer, str) else options.optimizer
    name = name or type(model).__name__
    check = partial(find_mistakes, file=file, optimizer=live_optimizer, ignore=options.ignore)
    if options.dim or _named_dimensions(plan):
        from shapecheck.analysis.named_sizes import examine_named  # it imports sympy

        examined, report = examine_named(name, plan, options, hardware, check)
    else:
        with collector_paused():
            examined = check(plan)
            report = summarise(name, examined, hardware)
    refuse_misread_run(plan, examined.trace)
    report = replace(report, settings={**report.settings, **settings(options)})
    found = unscalable_gradients(examined.trace, plan)
    if found and found.rule not in options.ignore:
        report = with_findings(report, [found], plan.model, file)
    if options.gpu and report.complete:
        report = _on_card(report, examined, options, options.gpu, file)
    if options.fit is not None and report.complete and not report.repaired:
        report = _with_fit(report, examined, hardware, options.fit, options.vary)
    return report


def _dims(plan: Plan) -> list[tuple[int | str, ...]]:
    return [one.dims for one in inputs_in((plan.args, plan.kwargs, plan.target))]


def _named_dimensions(plan: Plan) -> set[str]:
    return {size for dims in _dims(plan) for size in dims if isinstance(size, str)}


@collector_paused()
def _on_card(
    report: Report, examined: Examined, options: Options, card: Card, file: str | None
) -> Report:
    from shapecheck.analysis.timing import with_time

    trace, plan = examined.trace, examined.plan
    report = with_time(report, trace, plan, options, card)
    if not out_of_memory.exceeds(report.memory, card) or out_of_memory.RULE in options.ignore:
        return report
    if chosen := sorted(_named_dimensions(plan) - options.dim.keys()):  # by us, not by the user
        doubt = f"this size of {' and '.join(chosen)} does not fit the {card.name}"
        return replace(report, assumptions=(*report.assumptions, doubt))

    from shapecheck.analysis.remedies import Search

    advice = () if report.repaired else Search(plan, trace, options, card).advice()
    found = out_of_memory.finding(report.memory, card, advice)
    return with_findings(report, [found], plan.model, file)


def _with_fit(
    report: Report, examined: Examined, hardware: Hardware, limit: int, vary: str | None
) -> Report:
    batch = batch_name(_dims(examined.plan))
    fit = largest_size(examined.plan, examined.trace, hardware, limit, batch, vary)
    unsure = () if batch or vary else doubts_about_the_batch(examined.trace)
    return replace(report, fit=fit, assumptions=(*report.assumptions, *unsure))
