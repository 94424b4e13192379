"""From a finished run of a script to its report."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace

from shapecheck.config.cards import Card
from shapecheck.dry_run import apply_rules, failures, tables
from shapecheck.dry_run.peak import ScriptPeak
from shapecheck.dry_run.run import Run
from shapecheck.dry_run.timing import Timer
from shapecheck.ir.events import Forward, RepeatedForward
from shapecheck.ir.graph import Failure
from shapecheck.ir.recording import LoopRun, LoopSite
from shapecheck.load.notebook import cell_of
from shapecheck.report import Budget, Finding, units
from shapecheck.report.script import Line, ScriptReport, ShortenedLoop
from shapecheck.rules import is_ignored
from shapecheck.rules.errors import out_of_memory
from shapecheck.rules.script.history import History


def summarise(run: Run, failure: Failure | None) -> ScriptReport:
    options, recording = run.request.options, run.recording
    history = History(recording, is_complete=failure is None)
    peak = ScriptPeak(recording, options.gpu, run.session.wrapped)
    timer = Timer(recording, options.gpu, run.tf32) if options.gpu else None
    report = ScriptReport(
        run.request.script,
        options.args,
        options.device,
        options.gpu.name if options.gpu else None,
        options.devices,
        complete=failure is None,
        assumptions=(
            *run.session.assumptions,
            *_guesses(run),
            *_caught(run, failure),
            *_repeated(run),
        ),
        memory=peak.summary(),
        time=timer.summary(run.session.untimed) if timer and failure is None else None,
        models=tuple(tables.models_of(history, failure, timer)),
        shortened=tuple(_shortened(run.hooks.loops)),
        not_reached=tuple(sorted(set(_not_reached(run)))) if failure is None else (),
        uncounted_ops=tuple(sorted(recording.uncounted)),
        timeline=peak.timeline(),
    )
    if (limit := options.budgets.get("memory")) is not None:
        report = replace(
            report, budgets=(Budget("memory", report.memory.peak, limit, report.complete),)
        )
    turn = failures.turn_of(failure, run) if failure else None
    errors = apply_rules.errors_of(history, failure, turn, options.device) if failure else []
    others = [
        *_out_of_memory(report, options.gpu),
        *_over_budget(report),
        *apply_rules.other_findings(history, options.device),
    ]
    # An error that stops the script cannot be ignored: all that follows it is unchecked.
    found = [*errors, *(each for each in others if not is_ignored(each, options.ignore))]
    return replace(report, findings=tuple(map(_with_cells, found)))


def _out_of_memory(report: ScriptReport, card: Card | None) -> Iterator[Finding]:
    memory = report.memory
    if card and out_of_memory.exceeds(memory, card):
        found = out_of_memory.finding(memory, card, of="script")
        yield replace(
            found, file=memory.file, line=memory.line, epoch=memory.epoch, step=memory.step
        )


def _with_cells(finding: Finding) -> Finding:
    fix_cell = cell_of(finding.fix_file or finding.file, finding.fix_line)
    return replace(finding, cell=cell_of(finding.file, finding.line), fix_cell=fix_cell)


def _over_budget(report: ScriptReport) -> Iterator[Finding]:
    memory = report.memory
    for budget in report.budgets:
        if budget.verdict == "over":
            kinds = sorted(memory.at_peak.items(), key=lambda item: -item[1])[:3]
            yield Finding(
                "over-budget",
                "error",
                f"the peak memory is {units.size(budget.used)}, over the budget of "
                f"{units.size(budget.limit)}",
                "most of it is " + ", ".join(f"{kind} {units.size(size)}" for kind, size in kinds),
                file=memory.file,
                line=memory.line,
                epoch=memory.epoch,
                step=memory.step,
            )


def _shortened(loops: list[LoopRun]) -> Iterator[ShortenedLoop]:
    by_site: dict[LoopSite, list[LoopRun]] = {}
    for loop in loops:
        by_site.setdefault(loop.site, []).append(loop)
    for site, runs in sorted(by_site.items(), key=lambda item: (item[0].file, item[0].line)):
        skipped, is_cut_off = (
            sum(run.turns_skipped for run in runs),
            any(r.is_cut_off for r in runs),
        )
        if skipped or is_cut_off:
            ran = sum(run.turns for run in runs) - skipped
            yield ShortenedLoop(
                site.file.rpartition(f"site-packages{os.sep}")[2],
                site.line,
                ran,
                skipped,
                is_cut_off,
            )


def _not_reached(run: Run) -> Iterator[Line]:
    """Branches that were never taken, but that a skipped turn or a real value might take."""
    for branch in run.hooks.sites.branches:
        is_open = branch.rests_on_guess or any(c.is_unpredicted for c in branch.comparisons)
        is_open &= branch.file not in run.libraries.files
        for side in {True, False} - branch.taken if branch.taken and is_open else ():
            if not branch.raises[side]:
                yield from (Line(branch.file, line) for line in branch.lines[side])


def _guesses(run: Run) -> Iterator[str]:
    """Numbers that are only logged need no line each. Sizes and branches steer the script."""
    guesses = run.recording.guesses
    if guesses:
        yield "losses, metrics and other values that depend on weights are stand-ins"
    firsts = {guess.call.site: guess.text for guess in reversed(guesses) if guess.kind != "number"}
    yield from (
        f"{site}: {text}" for site, text in reversed(firsts.items()) if site and site.is_users
    )
    for loop in dict.fromkeys(loop.site for loop in run.hooks.loops if not loop.is_exact):
        yield f"line {loop.line}: its items are slow to make, so the last ones were not seen"


def _repeated(run: Run) -> Iterator[str]:
    repeats = run.recording.of_kind(RepeatedForward)
    for name in dict.fromkeys(repeat.original.model.name for repeat in repeats):
        yield f"calls of `{name}` with the same shapes and settings were taken to do the same"


def _caught(run: Run, failure: Failure | None) -> Iterator[str]:
    failed = [forward for forward in run.recording.of_kind(Forward) if forward.has_failed]
    caught = failed[:-1] if failure and failure.phase == "forward" else failed
    for site in dict.fromkeys(forward.site for forward in caught):
        yield f"{site}: the model raised an exception, which the script caught"
