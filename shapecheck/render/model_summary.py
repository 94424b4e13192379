"""What a report says in words, for the terminal and the page alike. The text is not yet escaped."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import starmap
from typing import TYPE_CHECKING, NamedTuple

from shapecheck.render import time
from shapecheck.render.outline import Line
from shapecheck.render.tree import LayerTree
from shapecheck.report import Finding, Fit, Memory, Report, TensorSpec, units

if TYPE_CHECKING:
    from shapecheck.report.script import ScriptMemory

_NOTABLY = 1.02  # a figure this many times another is worth stating beside it
_CLAUSE_END = re.compile(r"(?<=,) (?=[a-z])")


class Mark(NamedTuple):
    """A sign beside a layer's name."""

    sign: str
    meaning: str


MARKS = {
    "failed": Mark("✗", "the run stopped here"),
    "repaired": Mark("~", "rests on a repair"),
    "shared": Mark("=", "shares parameters, counted once"),
    "frozen": Mark("*", "frozen"),
    "never-called": Mark("∅", "never called"),
    "called-again": Mark("↻", "called again, parameters counted once"),
    "unregistered": Mark("?", "not registered with the model"),
}


class Total(NamedTuple):
    """One headline figure."""

    label: str
    value: str
    details: Sequence[str]


class Remarks(NamedTuple):
    """A titled list below the totals."""

    title: str
    lines: Sequence[str]


class Verdict(NamedTuple):
    """The report's last line."""

    style: str  # "ok", "warning" or "error"
    text: str


def conditions(report: Report) -> list[str]:
    """What was run: the mode, the inputs and the settings."""
    said = ["one training step" if report.mode == "train" else "one forward pass in eval mode"]
    if report.inputs:
        said.append(f"input {tensors(report.inputs)}")
    said += [f"{name} {value}" for name, value in report.settings.items()]
    return [*said, "after repairs"] if report.repaired else said  # one may have changed an input


def tensors(specs: Sequence[TensorSpec], most: int = 4) -> str:
    shown = ", ".join(f"{spec} {spec.dtype}" for spec in specs[:most])
    return f"{shown} and {len(specs) - most} more" if len(specs) > most else shown


def shapes(specs: Sequence[TensorSpec], most: int, *, tight: bool = False) -> str:
    """The first few shapes, and a count of the rest. `tight` writes them as inputs are typed."""
    shown = [str(spec) for spec in specs[:most]]
    if tight:
        shown = [shape[1:-1].replace(" ", "").rstrip(",") or "()" for shape in shown]
    return " ".join(shown) + (f" +{len(specs) - most}" if len(specs) > most else "")


def signs(marks: Container[str]) -> list[Mark]:
    return [mark for name, mark in MARKS.items() if name in marks]


def legend(tree: LayerTree, lines: Sequence[Line]) -> Iterator[str]:
    """What the signs in these rows mean."""
    if any(line.row.repeats > 1 for line in lines):
        yield "× n: figures, here and beneath, cover all n repeats"
    if any(line.row.kind == "own" for line in lines):
        yield "(its own): outside its child layers"
    yield from map(" ".join, signs({mark for line in lines for mark in tree.marks(line.row)}))


def clauses(text: str) -> list[str]:
    """Where a line is best broken: after commas, so that a figure stays beside its name."""
    return _CLAUSE_END.split(text) if text else []


def caveat(report: Report) -> str:
    """Why the totals are not simply those of the model as written, if they are not."""
    reasons = []
    if not report.complete:
        reasons.append("Compute and memory go only as far as the run got.")
    if report.repaired:
        reasons.append("Totals are those of the model with its errors repaired, not as written.")
    if report.named:
        sizes = ", ".join(f"{name}={size}" for name, size in report.named.sizes.items())
        reasons.append(f"Numbers are given at {sizes}.")
    return " ".join(reasons)


def totals(report: Report) -> list[Total]:
    rows = [_parameters(report), *_compute(report), *_memory(report)]
    if report.time:
        rows += starmap(Total, time.totals(report.time))
    if report.fit:
        rows.append(_fit(report.fit))
    if report.repaired:
        return [row._replace(value=MARKS["repaired"].sign + row.value) for row in rows]
    return rows


def _parameters(report: Report) -> Total:
    trainable, frozen = report.trainable_params, report.params - report.trainable_params
    detail = f"{report.params:,}"
    if trainable and frozen:
        part = units.share(trainable, report.params)
        detail += f": {trainable:,} trainable ({part}), {frozen:,} frozen"
    elif report.params:
        detail += ", all trainable" if trainable else ", all frozen"
    return Total("Parameters", units.parameters(report.params), [detail] if report.params else [])


def _compute(report: Report) -> Iterator[Total]:
    macs = [f"{report.macs:,} multiply-accumulates, whole batch"]
    flops = [f"2 × MACs, not counting {units.count(report.other_flops)} element-wise"]
    if not report.other_flops:
        flops = ["2 × MACs"]
    if report.uncounted_ops:
        macs.append(f"leaves out {units.plural(len(report.uncounted_ops), 'uncounted operator')}")
    for details, key in ((macs, "macs"), (flops, "flops")):
        if key in report.formulas:
            details.insert(0, f"= {report.formulas[key]}")
    yield Total("Forward MACs", units.count(report.macs), macs)
    yield Total("Forward FLOPs", units.count(report.flops), flops)
    if report.backward_flops:
        ratio = [f"{report.backward_flops / report.flops:.2f} × forward"] if report.flops else []
        yield Total("Backward FLOPs", units.count(report.backward_flops), ratio)


def _memory(report: Report) -> Iterator[Total]:
    memory = report.memory
    kinds = {
        "parameters": memory.parameters,
        "buffers": memory.buffers,
        "activations": memory.activations,
        "gradients": memory.gradients,
        "optimizer": memory.optimizer,
    }
    if not memory.peak:
        return
    larger = {kind: n for kind, n in kinds.items() if n > memory.at_peak.get(kind, 0) * _NOTABLY}
    yield from peak_totals(memory, [f"on {report.device}, {peak_place(memory)}"], larger)


def peak_totals(
    memory: Memory | ScriptMemory, place: Sequence[str], larger: Mapping[str, int] | None = None
) -> Iterator[Total]:
    """The peak and what the device needs. `larger` has the kinds that peak at another moment."""
    details = [*place, f"at the peak: {_sizes(memory.at_peak)}"] if memory.at_peak else [*place]
    if larger:
        details.append(f"at their largest: {_sizes(larger)}")
    yield Total("Peak memory", units.size(memory.peak), details)
    if memory.required > memory.peak:
        details = ["an estimate: the peak plus overhead", f"overhead: {_sizes(memory.overhead)}"]
        yield Total("GPU must have", units.size(memory.required), details)


def peak_place(memory: Memory | ScriptMemory) -> str:
    phases = {"optimizer": "the optimizer step", "loss": "the loss"}
    place = f"during {phases.get(memory.peak_phase, memory.peak_phase)}"
    return f"{place}, in `{memory.peak_layer}`" if memory.peak_layer else place


def _sizes(by_kind: Mapping[str, int]) -> str:
    largest_first = Counter(by_kind).most_common()
    return ", ".join(f"{kind.replace('_', ' ')} {units.size(n)}" for kind, n in largest_first if n)


def _fit(fit: Fit) -> Total:
    label, limit = f"Largest {fit.dimension or 'batch'}", units.size(fit.limit)
    if not fit.max_batch:
        return Total(label, "none", [f"not even the smallest fits in {limit}", *fit.advice])
    safe = f"{fit.safe_batch:,}" if fit.safe_batch else "none"
    details = [f"that runs in {limit}", f"{safe} leaves {fit.headroom:.0%} of that free"]
    return Total(label, f"{fit.max_batch:,}", [*details, *fit.advice])


def remarks(report: Report) -> list[Remarks]:
    """What the reader must know to trust the figures."""
    sections = [
        Remarks("Conditions", report.named.conditions if report.named else ()),
        Remarks("Assumptions", report.assumptions),
        uncounted(report.uncounted_ops),
        Remarks("Not timed", report.time.not_timed if report.time else ()),
    ]
    return [section for section in sections if section.lines]


def uncounted(operators: Sequence[str]) -> Remarks:
    lines = [", ".join(operators)] if operators else []
    return Remarks("Uncounted operators, whose cost is unknown", lines)


def verdict(report: Report) -> Verdict:
    said = verdict_on(report.findings, report.complete, "model")
    if report.repaired and said.style == "ok":  # its errors were ignored, yet they would raise
        return Verdict("warning", "The model ran only with repairs to errors that are ignored.")
    return said


def verdict_on(findings: Sequence[Finding], complete: bool, subject: str) -> Verdict:
    counts = Counter(finding.severity for finding in findings)
    found = ", ".join(
        units.plural(counts[severity], severity)
        for severity in ("error", "warning", "note")
        if counts[severity]
    )
    if not complete:
        stopped = f"The run stopped early, so the rest of the {subject} is unchecked."
        return Verdict("error", f"Found {found}. {stopped}" if found else stopped)
    if counts["error"] or counts["warning"]:
        return Verdict("error" if counts["error"] else "warning", f"Found {found}.")
    return Verdict("ok", f"No problems found; {found}." if found else "No problems found.")
