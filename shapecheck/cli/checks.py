"""Run what a command asks for, once or on every save, and turn it into an exit status."""

from __future__ import annotations

import gc
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from shapecheck.cli.output import Destination, to_stdout
from shapecheck.errors import CannotCheckError
from shapecheck.support.entry_point import IN_COMMAND
from shapecheck.support.terminal import progress, stdout_to_stderr

if TYPE_CHECKING:
    from shapecheck.cli.jobs import Work
    from shapecheck.report import Outcome

CANNOT_CHECK = 2
INTERRUPTED = 130


@contextmanager
def as_command() -> Iterator[None]:
    """Word advice for the command line, and end with a message, not a traceback, on a failure."""
    token = IN_COMMAND.set(True)
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except Exception as error:
        click.echo(f"error: {_describe(error)}", err=True)
        sys.exit(CANNOT_CHECK)
    finally:
        IN_COMMAND.reset(token)


def execute(
    plan: Callable[[], Work], destination: Destination, *, watch: bool, fix: bool, diff: bool
) -> None:
    """`plan` is called again for each check, as pyproject.toml may have been saved."""
    with _retracting(destination):
        if watch + fix + diff > 1:
            raise CannotCheckError("give only one of --watch, --fix and --diff")
        work = plan()
    if watch:
        _watch(plan, work.files, destination)
        return
    path = destination.path
    if path and path.exists() and path.resolve() not in work.files:
        destination.retract("the check did not finish")  # which stands if the process is killed
    if fix or diff:
        sys.exit(_fix(work, destination, write=fix))
    sys.exit(_check(lambda: work, destination))


def _watch(plan: Callable[[], Work], files: Sequence[Path], destination: Destination) -> None:
    if not hasattr(os, "fork"):
        raise CannotCheckError("--watch needs Linux, macOS or WSL")
    with progress("importing torch"):
        from shapecheck.cli.watch import watch
    _resume_collector()
    written = destination.path and destination.path.resolve()
    others = [file for file in files if file != written]
    watch(lambda: _check(plan, destination), others, on_crash=destination.retract)


@contextmanager
def _retracting(destination: Destination) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = _describe(error)
        with suppress(CannotCheckError):  # the first failure is the one to tell
            destination.retract(reason)
        raise CannotCheckError(reason) from None


def _check(plan: Callable[[], Work], destination: Destination) -> int:
    """Check everything, write the report, and return the exit status."""
    with _retracting(destination):
        work = _prepared(plan(), destination)
        return _report(work, _outcomes(work), destination)


def _fix(work: Work, destination: Destination, write: bool) -> int:
    """`--fix`, or without `write`, `--diff`."""
    from shapecheck.fix import find_fixes

    def check() -> list[Outcome]:
        if not next(attempts):
            return _outcomes(work)
        _resume_collector()
        return _outcomes(work, quiet=True)  # what the user's code prints has been seen

    attempts = itertools.count()
    with _retracting(destination):
        work = _prepared(work, destination)
        result = find_fixes(check, work.folders)
        _refuse_lone_failure(result.before)
        if write:
            result.write()
        click.echo(result.summary(written=write), err=True)
        if write:
            return _report(work, result.after, destination)
        if destination != Destination(None, "table"):  # a report was asked for too
            click.echo(result.diff().encode(errors="replace"), err=True, nl=False)
            return _report(work, result.before, destination)
        to_stdout(result.diff(), "diff", end="")
        for failed in (outcome for outcome in result.before if outcome.report is None):
            click.echo(f"could not check {failed.name}: {failed.error}", err=True)
        return max(outcome.status for outcome in result.before)


def _prepared(work: Work, destination: Destination) -> Work:
    with stdout_to_stderr():
        work = work.expanded()
    if destination.form == "html" and len(work.jobs) > 1:
        raise CannotCheckError(
            "--format html shows one model or script: name it, or choose it with --only NAME"
        )
    return work


def _report(work: Work, outcomes: Sequence[Outcome], destination: Destination) -> int:
    _refuse_lone_failure(outcomes)
    destination.write(outcomes, work.jobs[0].options.depth)
    return max(outcome.status for outcome in outcomes)


def _refuse_lone_failure(outcomes: Sequence[Outcome]) -> None:
    """For what the command itself names, a failure is the command's error, and not a report."""
    if outcomes[0].report is None and outcomes[0].name is None:
        raise CannotCheckError(outcomes[0].error)


def _outcomes(work: Work, quiet: bool = False) -> list[Outcome]:
    from shapecheck.analysis.script_job import ScriptJob
    from shapecheck.report import Outcome

    outcomes = []
    for number, job in enumerate(work.jobs, start=1):
        label = f"running {job.script}" if isinstance(job, ScriptJob) else f"checking {job.model}"
        if job.name:
            label = f"[{number}/{len(work.jobs)}] checking {job.name}"
        config = str(work.config) if work.config else None
        outcome = Outcome(job.name, config=config, is_script=isinstance(job, ScriptJob))
        with progress(label, at_once=bool(job.name)) as tell, stdout_to_stderr(discard=quiet):
            try:
                # Deep in a chain of imports it takes longer: CPython keeps remapping its stack.
                import torch  # noqa: F401

                report = job.run(tell) if isinstance(job, ScriptJob) else job.run()
                outcomes.append(outcome._replace(report=report))
            except (Exception, SystemExit) as error:  # one model must not stop the others
                outcomes.append(outcome._replace(error=_describe(error)))
        if number < len(work.jobs):
            _resume_collector()
    return outcomes


def _resume_collector() -> None:
    """The process starts with the collector off. A long run needs it, but not for torch itself."""
    if not gc.isenabled():
        gc.freeze()
        gc.enable()


def _describe(error: BaseException) -> str:
    if os.environ.get("SHAPECHECK_DEBUG"):
        import traceback

        traceback.print_exception(error)
    if isinstance(error, CannotCheckError):
        return str(error)
    return (
        f"shapecheck itself failed, so there is no verdict: {type(error).__name__}: {error}\n"
        "Please report it, with the details that SHAPECHECK_DEBUG=1 prints."
    )
