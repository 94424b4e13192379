"""From a plan whose inputs have named dimensions to its report."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from shapecheck.analysis.figures import summarise
from shapecheck.config.options import Options
from shapecheck.cost.memory import Hardware
from shapecheck.ir.graph import Trace, Value
from shapecheck.report import Finding, NamedSizes, Report, TensorSpec
from shapecheck.rules import Examined, is_ignored
from shapecheck.symbolic import conditions, defaults
from shapecheck.symbolic.alignment import Step
from shapecheck.symbolic.expressions import Expr, text
from shapecheck.symbolic.fixed_batch import fixed_in_a_view, fixed_silently, refused_batch
from shapecheck.symbolic.formulas import Formulas, Typed
from shapecheck.symbolic.inference import Inference
from shapecheck.symbolic.probes import Probe, Prober, resized
from shapecheck.symbolic.region import Region
from shapecheck.symbolic.search import choose_sizes
from shapecheck.trace import Input, Plan
from shapecheck.trace.guards import collector_paused
from shapecheck.trace.inputs import inputs_in

UNKNOWN = "?"


@collector_paused()  # each probe lives to the end, so a search for garbage would find none
def examine_named(
    name: str, plan: Plan, options: Options, hardware: Hardware, check: Callable[[Plan], Examined]
) -> tuple[Examined, Report]:
    inputs = inputs_in((plan.args, plan.kwargs, plan.target))
    prober = Prober(plan)
    usual = defaults.usual_sizes(inputs, options.dim)
    chosen, anchor = choose_sizes(prober, usual, options.dim, defaults.batch_name(inputs))
    accepted = _accepted_sizes(prober, anchor) if anchor else None
    chosen, fixed = _mind_the_batch(chosen, accepted, inputs, options)
    examined = check(resized(prober.plan, chosen.sizes))
    if fixed and not is_ignored(fixed, options.ignore):
        examined = _with_finding(examined, fixed, stopped=not chosen.runs)
    trace, typed = examined.trace, _typed_dims(examined.trace, inputs)

    remarks = list(conditions.accepted_sizes(accepted)) if accepted else []
    if accepted is None or chosen is not anchor or trace.failure or examined.repaired:
        report = summarise(name, examined, hardware, partial(_as_typed, typed))
        totals = {}
        remarks.append("there are no formulas, since the model does not work at the sizes used")
    else:
        formulas, valid = Inference(trace, typed, prober).widest(accepted)
        writers = partial(_in_names, formulas), partial(_macs_formula, formulas)
        report = summarise(name, examined, hardware, *writers)
        totals = _totals(formulas.macs[trace.root])
        remarks += [*conditions.formula_limits(valid, accepted), *_what_is_missing(report, totals)]
    return examined, replace(report, named=NamedSizes(dict(chosen.sizes), totals, tuple(remarks)))


def _accepted_sizes(prober: Prober, anchor: Probe) -> Region:
    assert anchor.trace is not None
    # Enough for a loop to turn a few times as often, but no more: each turn takes time.
    prober.max_calls = 4 * len(anchor.trace.calls) + 2000
    return Region(prober, anchor)


def _mind_the_batch(
    chosen: Probe, accepted: Region | None, inputs: Sequence[Input], options: Options
) -> tuple[Probe, Finding | None]:
    """A model that takes just one batch size is wrong: at a `view`, or as another size shows."""
    batch = defaults.batch_name(inputs)
    if accepted is None or batch is None:
        return chosen, None
    if (refused := refused_batch(accepted, batch, inputs)) is None:
        return chosen, fixed_silently(accepted, batch)
    fixed = fixed_in_a_view(accepted.anchor, refused, batch)
    if fixed or batch in options.dim or not chosen.runs:
        return chosen, fixed
    return refused, None


def _with_finding(examined: Examined, found: Finding, stopped: bool) -> Examined:
    """In place of what the same mistake looks like at one size, at its line or further on."""
    others = [
        other
        for other in examined.findings
        if (other.file, other.line) != (found.file, found.line)
        and not (stopped and other.severity == "error")
    ]
    return examined._replace(findings=[found, *others])


def _typed_dims(trace: Trace, inputs: Sequence[Input]) -> Typed:
    dims = {given.name: given.dims for given in inputs}
    fed = (*trace.inputs, *trace.targets)
    return {value: typed for value in fed if (typed := dims.get(value.name or ""))}


def _as_typed(typed: Typed, value: Value) -> TensorSpec:
    return value.summary()._replace(names=tuple(map(str, typed.get(value, ()))) or None)


def _in_names(formulas: Formulas, value: Value) -> TensorSpec:
    axes = formulas.axes.get(value, (None,) * value.ndim)
    names = tuple(UNKNOWN if axis is None else text(axis) for axis in axes)
    return value.summary()._replace(names=names)


def _macs_formula(formulas: Formulas, step: Step) -> str | None:
    macs = formulas.macs.get(step)
    return None if macs is None else text(macs, " ")


def _totals(macs: Expr | None) -> dict[str, str]:
    return {} if macs is None else {"macs": text(macs, " "), "flops": text(2 * macs, " ")}


def _what_is_missing(report: Report, totals: Mapping[str, str]) -> Iterator[str]:
    if not totals:
        yield "no formula could be found for the total MACs"
    specs = (spec for layer in report.layers for spec in (*layer.inputs, *layer.outputs))
    if any(UNKNOWN in (spec.names or ()) for spec in specs):
        yield f"{UNKNOWN} stands for a size for which no formula could be found"
