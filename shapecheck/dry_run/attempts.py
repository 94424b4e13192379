"""Tell the script's own failures from those that a skip or a guess has caused, by running again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from shapecheck.config.options import Options
from shapecheck.config.shapes import InputSpec
from shapecheck.dry_run.process import in_child
from shapecheck.dry_run.request import Request, Result, Stop
from shapecheck.errors import CannotCheckError
from shapecheck.report.script import ScriptReport

_LONGER = 10  # times the budget, for a run that should skip nothing if it can


def dry_run(
    script: str,
    options: Options,
    inputs: Sequence[InputSpec] = (),
    root: Path | None = None,
    on_progress: Callable[[str], None] | None = None,
) -> ScriptReport:
    """`script` is a path or "-m package.module", and `root` its working directory."""
    request = Request(script, options, tuple(inputs), (root or Path()).resolve())
    return report_on(request, partial(in_child, on_progress=on_progress or (lambda text: None)))


def report_on(request: Request, run: Callable[[Request], Result]) -> ScriptReport:
    result = run(request)
    if result.stop and (result.stop.after_skip or result.stop.after_guess):
        result = settled(result, request, run)
    if result.report is None:
        raise CannotCheckError(result.refusal)
    if any(finding.rule == "out-of-memory" for finding in result.report.findings):
        from shapecheck.dry_run.smaller_runs import with_advice

        return with_advice(result.report, request, run)
    return result.report


def settled(first: Result, request: Request, run: Callable[[Request], Result]) -> Result:
    """A run that gets past the failure, or else one whose failure is the script's own."""
    assert first.stop is not None
    stop, believed = first.stop, first
    if stop.after_skip:
        budget = request.budget * (_LONGER if stop.may_be_for_lack else 1)
        request = request._replace(budget=budget, extra_turns=1)
        believed = run(request)
        if _gets_past(believed, stop):
            return believed
    again = believed.stop
    if again and again.after_guess:
        guessed = run(request._replace(second_guess=not again.untaken, forced=again.untaken))
        if _gets_past(guessed, again):
            return _noting(guessed, f"a first guess led to {again.text}; another one did not")
        other = guessed.stop
        differs = not other or (other.text != again.text and other.progress >= again.progress)
        if differs or again.is_guessed_check:
            return _doubtful(believed, again, "values that depend on training had to be guessed")
    if not again or (again.after_skip and (again.may_be_for_lack or again.text != stop.text)):
        return _doubtful(first, stop, "turns of a loop had been skipped")
    return believed


def _gets_past(result: Result, stop: Stop) -> bool:
    """Not by missing the branch in which the failure lies."""
    return result.report is not None and result.stop is None and stop.branches <= result.branches


def _noting(result: Result, assumption: str) -> Result:
    assert result.report is not None
    report = replace(result.report, assumptions=(*result.report.assumptions, assumption))
    return result._replace(report=report)


def _doubtful(result: Result, stop: Stop, cause: str) -> Result:
    if result.report is None:
        return result
    return Result(
        None,
        f"cannot follow the script: {stop.text}\n"
        f"A real run may not fail there, as {cause}. Try it with arguments for a short run",
    )
