"""A model's or a script's report in words, in the one outline that the table and the page show."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from shapecheck.render import model_summary
from shapecheck.report import Report

if TYPE_CHECKING:
    from shapecheck.report.script import ScriptReport


class ModelSection(NamedTuple):
    """One of a script's models."""

    title: str
    conditions: Sequence[str]
    report: Report


class Overview(NamedTuple):
    """All that a report says, but for its layers and its findings. The text is not yet escaped."""

    title: str
    conditions: Sequence[str]  # what was run
    caveat: str  # how to read the totals
    is_partial: bool  # the totals are not those of the code as written, run to its end
    totals: Sequence[model_summary.Total]
    remarks: Sequence[model_summary.Remarks]
    verdict: model_summary.Verdict
    models: Sequence[ModelSection] = ()


def overview(report: Report | ScriptReport) -> Overview:
    if isinstance(report, Report):
        return Overview(
            report.model,
            model_summary.conditions(report),
            model_summary.caveat(report),
            report.repaired or not report.complete,
            model_summary.totals(report),
            model_summary.remarks(report),
            model_summary.verdict(report),
        )
    from shapecheck.render import script_summary as script

    return Overview(
        script.title(report),
        script.conditions(report),
        script.caveat(report),
        not report.complete,
        script.totals(report),
        script.remarks(report),
        script.verdict(report),
        [ModelSection(m.name, script.model_conditions(m), m.report) for m in report.models],
    )
