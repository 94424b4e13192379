"""From a plan whose inputs have named dimensions to its report."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from shapecheck.cost.memory import Hardware
from shapecheck.errors import CannotCheckError
from shapecheck.named import conditions, defaults
from shapecheck.named.alignment import Step
from shapecheck.named.expressions import Expr, Sizes, text
from shapecheck.named.fixed_batch import fixed_batch
from shapecheck.named.formulas import Formulas
from shapecheck.named.inference import Inference
from shapecheck.named.probes import Probe, Prober, resized
from shapecheck.named.region import Region
from shapecheck.options import Options
from shapecheck.report import NamedSizes, Report, TensorSpec
from shapecheck.rules import Examined, find_mistakes
from shapecheck.spelling import unknown
from shapecheck.summary import summarise
from shapecheck.trace import Input, Plan
from shapecheck.trace.feeding import inputs_in
from shapecheck.trace.graph import Trace, Value

UNKNOWN = "?"

# A size that gets past one of these does so by accident.
_MISTAKES_AT_ANY_SIZE = ("missing-flatten", "wrong-layout", "wrong-rank", "device-mismatch")


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Each probe stays alive to the end, so searching them for garbage would only take time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def examine_named(
    name: str,
    plan: Plan,
    options: Options,
    hardware: Hardware,
    examine: Callable[[Plan], Examined],
) -> tuple[Examined, Report]:
    inputs = inputs_in((plan.args, plan.kwargs, plan.target))
    prober = Prober(plan)
    chosen, anchor = _choose_sizes(prober, _usual_sizes(inputs, options.dim), options.dim)
    examined = examine(resized(prober.plan, chosen.sizes))
    trace = examined.trace
    given = _typed_dims(trace, inputs)
    formulas, remarks = None, []
    if anchor.runs and anchor.trace:
        # Enough for a loop to turn a few times as often, but no more: each turn takes time.
        prober.max_calls = 4 * len(anchor.trace.calls) + 500
        accepted = Region(prober, anchor, lambda probe: probe.runs)
        limits: list[str] = []
        if chosen is anchor and not (trace.failure or examined.repaired):
            formulas, valid = Inference(trace, given, prober).widest(accepted)
            limits += conditions.formula_limits(valid, accepted) if valid is not accepted else ()
        remarks = [*conditions.accepted_sizes(accepted), *limits]
        examined = _with_fixed_batch(examined, accepted, defaults.batch_name(inputs), options)
    describe = partial(_describe, formulas, given)
    report = summarise(
        name, examined, hardware, describe, formulas and partial(_macs_formula, formulas)
    )
    totals = _totals(formulas.macs[trace.root]) if formulas else {}
    if formulas:
        remarks += _what_is_missing(report, totals)
    return examined, replace(report, named=NamedSizes(dict(chosen.sizes), totals, (*remarks,)))


def _usual_sizes(inputs: Sequence[Input], asked: Sizes) -> dict[str, int]:
    sizes = defaults.usual_sizes(inputs) if inputs else {}
    for name in asked:
        if not sizes:
            raise CannotCheckError(
                f"dim: no input has a dimension named `{name}`; name one as in --input 8,{name},512"
            )
        if name not in sizes:
            raise CannotCheckError(f"dim: {unknown('dimension', name, sizes)}")
    return sizes


def _choose_sizes(prober: Prober, usual: Sizes, asked: Sizes) -> tuple[Probe, Probe]:
    """The sizes to report at, and sizes that work: the same, unless those asked for do not."""

    def is_hopeless(probe: Probe) -> bool:
        try:
            findings = find_mistakes(resized(prober.plan, probe.sizes), None, None, ()).findings
        except CannotCheckError:
            return False
        errors = [found.rule for found in findings if found.severity == "error"]
        return bool(errors) and errors[0] in _MISTAKES_AT_ANY_SIZE

    free = [name for name in usual if name not in asked]
    chosen = defaults.search(prober, {**usual, **asked}, free, is_hopeless)
    if chosen.runs or not asked:
        return chosen, chosen
    anchor = defaults.search(prober, usual, list(usual), is_hopeless)
    return prober.at({**anchor.sizes, **asked}) if anchor.runs else chosen, anchor


def _typed_dims(trace: Trace, inputs: Sequence[Input]) -> dict[Value, Sequence[int | str]]:
    dims = {given.name: given.dims for given in inputs}
    fed = (*trace.inputs, *trace.targets)
    return {value: typed for value in fed if (typed := dims.get(value.name or ""))}


def _with_fixed_batch(
    examined: Examined, accepted: Region, batch: str | None, options: Options
) -> Examined:
    found = fixed_batch(accepted, batch) if batch else None
    if found is None or found.rule in options.ignore:
        return examined
    place = found.file, found.line
    others = [other for other in examined.findings if (other.file, other.line) != place]
    return examined._replace(findings=[found, *others])


def _describe(
    formulas: Formulas | None, given: Mapping[Value, Sequence[int | str]], value: Value
) -> TensorSpec:
    names = given.get(value)
    if names is None and formulas:
        axes = formulas.axes.get(value, (None,) * value.ndim)
        names = [UNKNOWN if axis is None else text(axis) for axis in axes]
    return value.summary()._replace(names=None if names is None else tuple(map(str, names)))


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
