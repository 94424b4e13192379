"""Hold a finished report against what the user expects: budgets, a checkpoint, a baseline."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from torch import nn

from shapecheck.config.options import Options
from shapecheck.ir.sites import OWNERS, USER
from shapecheck.load.notebook import cell_of
from shapecheck.report import CheckpointTrial, Diff, Finding, Report
from shapecheck.rules.errors import checkpoint_mismatch, over_budget


def review(
    report: Report, model: nn.Module, options: Options, *, name: str | None, file: str | None
) -> Report:
    """`name` picks the model's entry in a project's baseline; `file` is where it was loaded."""
    found: list[Finding] = []
    if options.checkpoint:
        found += checkpoint_mismatch.mismatches(model, options.checkpoint)
        loads = all(finding.severity == "note" for finding in found)
        report = replace(report, checkpoint=CheckpointTrial(options.checkpoint.name, loads))
    if options.budgets:
        report = replace(report, budgets=over_budget.measure(report, options.budgets))
        found += over_budget.breaches(report, model)
    if options.baseline:
        report = replace(report, diff=_since(options.baseline, report, name))
    if found := [finding for finding in found if finding.rule not in options.ignore]:
        report = with_findings(report, found, model, file)
    if not report.findings:
        return report
    return replace(report, findings=tuple(map(_with_cells, report.findings)))


def with_findings(
    report: Report, found: Iterable[Finding], model: nn.Module, file: str | None
) -> Report:
    """They are about the whole model, and so point at its definition."""
    file, line = definition(model, file)
    placed = (replace(finding, file=file, line=line) for finding in found)
    notes_last = sorted((*report.findings, *placed), key=lambda each: each.severity == "note")
    return replace(report, findings=tuple(notes_last))


def _with_cells(finding: Finding) -> Finding:
    fix_cell = cell_of(finding.fix_file or finding.file, finding.fix_line)
    return replace(finding, cell=cell_of(finding.file, finding.line), fix_cell=fix_cell)


def _since(baseline: Path, report: Report, name: str | None) -> Diff:
    from shapecheck.compare import diff, profile

    try:
        return diff.compare(profile.read(baseline, name), profile.Profile.of(report))
    except profile.NotRecordedError as error:
        return Diff(caveats=(str(error),))


def definition(model: nn.Module, file: str | None) -> tuple[str | None, int | None]:
    """The line of the model's class, if the user wrote it; or else just the file they named."""
    try:
        source = inspect.getfile(type(model))
        if OWNERS[source] == USER:
            return source, inspect.getsourcelines(type(model))[1]
    except (OSError, TypeError, SyntaxError):  # a class from a notebook or a prompt
        pass
    return file, None
