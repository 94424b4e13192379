"""What a script's report says in words, for the terminal and the page alike."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from itertools import groupby, starmap

from shapecheck.render import model_summary, time
from shapecheck.render.diagnostics import location, turn
from shapecheck.render.model_summary import Remarks, Total, Verdict
from shapecheck.report import units
from shapecheck.report.script import ScriptModel, ScriptReport, ShortenedLoop


def title(report: ScriptReport) -> str:
    return " ".join([report.script, *map(shlex.quote, report.args)])


def conditions(report: ScriptReport) -> list[str]:
    machine = report.gpu or ("a GPU" if report.device == "cuda" else "no GPU")
    said = ["a dry run", f"with {machine}"]
    return [*said, f"as one of {report.devices} processes"] if report.devices > 1 else said


def model_conditions(model: ScriptModel) -> list[str]:
    """Which call of a model its table shows."""
    report = model.report
    said = [report.model] * (report.model != model.name) + [f"{report.mode} mode"]
    if report.inputs:
        said.append(f"input {model_summary.tensors(report.inputs)}")
    trainable = units.parameters(report.trainable_params)
    return [*said, f"{units.parameters(report.params)} parameters, {trainable} trainable"]


def caveat(report: ScriptReport) -> str:
    return "" if report.complete else "Memory and time go only as far as the script got."


def totals(report: ScriptReport) -> list[Total]:
    return [*_memory(report), *(starmap(Total, time.totals(report.time)) if report.time else ())]


def _memory(report: ScriptReport) -> Iterator[Total]:
    memory = report.memory
    if not memory.peak:
        where = "the GPU" if report.device == "cuda" else "the CPU that touches a weight"
        yield Total("Peak memory", units.size(0), [f"the script puts nothing on {where}"])
        return
    moment = [
        model_summary.peak_place(memory) if memory.peak_phase else "",
        turn(memory.epoch, memory.step),
    ]
    details = [", ".join(filter(None, [f"on {report.device}", *moment]))]
    if memory.file:
        details.append(f"at {location(memory.file, memory.line)}")
    yield from model_summary.peak_totals(memory, details)


def remarks(report: ScriptReport) -> list[Remarks]:
    """What the dry run skipped, guessed and did not reach."""
    by_file = groupby(sorted(report.not_reached), lambda place: place.file)
    not_reached = [
        f"{location(file, None)}: {', '.join(f'line {place.line}' for place in places)}"
        for file, places in by_file
    ]
    sections = [
        Remarks("Shortened loops", list(map(_loop, report.shortened))),
        Remarks("Torch calls that were not reached, and so not checked", not_reached),
        Remarks("Assumptions", report.assumptions),
        model_summary.uncounted(report.uncounted_ops),
        Remarks("Not timed", report.time.not_timed if report.time else ()),
    ]
    return [section for section in sections if section.lines]


def _loop(loop: ShortenedLoop) -> str:
    place = location(loop.file, loop.line)
    if loop.is_cut_off:
        return f"{place}: left after {units.plural(loop.turns_run, 'turn')}, as no end was found"
    return f"{place}: ran {loop.turns_run:,} of {loop.turns_run + loop.turns_skipped:,} turns"


def verdict(report: ScriptReport) -> Verdict:
    style, text = model_summary.verdict_on(report.findings, report.complete, "script")
    if style != "ok":
        return Verdict(style, text)
    if not report.models:
        text += " No model was called."
    if report.shortened:
        text += f" Skipped turns of {units.plural(len(report.shortened), 'loop')}."
    if report.not_reached:
        text += f" Did not reach {units.plural(len(report.not_reached), 'line')}."
    return Verdict(style, text)
