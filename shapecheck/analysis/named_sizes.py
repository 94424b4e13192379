"""From a plan whose inputs have named dimensions to its report."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from shapecheck.analysis.figures import summarise
from shapecheck.config.options import Options
from shapecheck.cost.memory import Hardware
from shapecheck.ir.batch import batch_name
from shapecheck.ir.graph import Trace, Value
from shapecheck.report import Finding, NamedSizes, Report, TensorSpec
from shapecheck.rules import Examined, is_ignored
from shapecheck.symbolic import conditions, defaults
from shapecheck.symbolic.alignment import Step
from shapecheck.symbolic.expressions import Expr, Sizes, text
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

_FEWEST_RUNS = 6  # before a search may be called hopeless


@collector_paused()  # each probe lives to the end, so a search for garbage would find none
def examine_named(
    name: str, plan: Plan, options: Options, hardware: Hardware, check: Callable[[Plan], Examined]
) -> tuple[Examined, Report]:
    inputs = inputs_in((plan.args, plan.kwargs, plan.target))
    usual = defaults.usual_sizes(inputs, options.dim)
    search = _Search(Prober(plan), inputs, options, check)
    answer = search.for_a_plain_batch(usual) or search.in_full(usual)
    examined, formulas, remarks = answer.examined, answer.formulas, answer.remarks
    if formulas is None:
        typed = _typed_dims(examined.trace, inputs)
        report, totals = summarise(name, examined, hardware, partial(_as_typed, typed)), {}
    else:
        writers = partial(_in_names, formulas), partial(_macs_formula, formulas)
        report = summarise(name, examined, hardware, *writers)
        totals = _totals(formulas.macs[examined.trace.root])
        remarks = [*remarks, *_what_is_missing(report, totals)]
    return examined, replace(report, named=NamedSizes(dict(answer.sizes), totals, tuple(remarks)))


class _HopelessError(Exception):
    """A long search has found no formula for the total."""


class _Answer(NamedTuple):
    """The check at the sizes that are reported, and what is known of the other sizes."""

    examined: Examined
    sizes: Sizes
    formulas: Formulas | None
    remarks: Sequence[str] = ()


class _Search:
    """Chooses the sizes to report at, checks the model there, and looks for its formulas."""

    def __init__(
        self,
        prober: Prober,
        inputs: Sequence[Input],
        options: Options,
        check: Callable[[Plan], Examined],
    ) -> None:
        self.prober, self.inputs, self.options = prober, inputs, options
        self.batch = batch_name([given.dims for given in inputs])
        self._check = cache(lambda sizes: check(resized(prober.plan, dict(sizes))))

    def checked_at(self, sizes: Sizes) -> Examined:
        return self._check(frozenset(sizes.items()))

    def for_a_plain_batch(self, usual: Sizes) -> _Answer | None:
        """The commonest case, in few runs: only the batch is named, and any size will do."""
        if [self.batch] != list(usual):
            return None
        sizes = {**usual, **self.options.dim}
        examined = self.checked_at(sizes)
        if examined.trace.failure or examined.repaired:
            return None
        anchor = self.prober.adopt(sizes, examined.trace, examined.plan)
        if not anchor.runs:
            return None
        region = self._accepted(anchor, cursory=True)
        if not region.is_unlimited or self._mind_the_batch(anchor, region) != (anchor, None):
            return None
        formulas = self._inference(examined.trace).proportional(region)
        return _Answer(examined, sizes, formulas) if formulas else None

    def in_full(self, usual: Sizes) -> _Answer:
        chosen, anchor = choose_sizes(self.prober, usual, self.options.dim, self.batch)
        if anchor:
            self.prober.after_a_run = partial(self._stop_if_hopeless, anchor)
        try:
            return self._around(chosen, anchor)
        except _HopelessError:
            remark = (
                f"{len(self.prober.probes)} runs gave no formula for the total MACs, so the search "
                "was ended: there are no formulas, and other sizes may not work"
            )
            return _Answer(self.checked_at(chosen.sizes), chosen.sizes, None, [remark])

    def _stop_if_hopeless(self, anchor: Probe) -> None:
        """Once a search has grown long, it goes on only if it has a formula to show for it."""
        prober = self.prober
        if not prober.has_run_long or len(prober.probes) < _FEWEST_RUNS or anchor.trace is None:
            return
        prober.after_a_run = lambda: None
        alike = [probe for probe in prober.probes if probe.runs and probe.path == anchor.path]
        if not self._inference(anchor.trace).sees_a_total(alike):
            raise _HopelessError

    def _around(self, chosen: Probe, anchor: Probe | None) -> _Answer:
        accepted = self._accepted(anchor) if anchor else None
        chosen, fixed = self._mind_the_batch(chosen, accepted)
        examined = self.checked_at(chosen.sizes)
        if fixed and not is_ignored(fixed, self.options.ignore):
            examined = _with_finding(examined, fixed, stopped=not chosen.runs)
        remarks = list(conditions.accepted_sizes(accepted)) if accepted else []
        if accepted is None or chosen is not anchor or examined.trace.failure or examined.repaired:
            remarks.append("there are no formulas, since the model does not work at the sizes used")
            return _Answer(examined, chosen.sizes, None, remarks)
        formulas, valid = self._inference(examined.trace).widest(accepted)
        remarks += conditions.formula_limits(valid, accepted)
        return _Answer(examined, chosen.sizes, formulas, remarks)

    def _inference(self, trace: Trace) -> Inference:
        return Inference(trace, _typed_dims(trace, self.inputs), self.prober)

    def _accepted(self, anchor: Probe, cursory: bool = False) -> Region:
        # Enough for a loop to turn a few times as often, but no more: each turn takes time.
        self.prober.max_calls = 4 * len(anchor.calls) + 2000
        return Region(self.prober, anchor, cursory=cursory)

    def _mind_the_batch(
        self, chosen: Probe, accepted: Region | None
    ) -> tuple[Probe, Finding | None]:
        """A model that takes just one batch size is wrong: at a `view`, or as another shows."""
        batch = self.batch
        if accepted is None or batch is None:
            return chosen, None
        if (refused := refused_batch(accepted, batch, self.inputs)) is None:
            return chosen, fixed_silently(accepted, batch)
        fixed = fixed_in_a_view(accepted.anchor, refused, batch)
        if fixed or batch in self.options.dim or not chosen.runs:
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
