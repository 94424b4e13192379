"""Run what a command asks for, once or on every save, and turn it into an exit status."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from shapecheck.cli.output import Destination
from shapecheck.errors import CannotCheckError
from shapecheck.support.entry_point import IN_COMMAND
from shapecheck.support.terminal import progress, stdout_to_stderr

if TYPE_CHECKING:
    from shapecheck.analysis.job import Job
    from shapecheck.report import Outcome

CANNOT_CHECK = 2
INTERRUPTED = 130


class Work(NamedTuple):
    """What one command checks, and the pyproject.toml that it read for that."""

    jobs: Sequence[Job]
    config: Path | None

    @property
    def files(self) -> list[Path]:
        """Those that it reads, besides the user's code."""
        options = [job.options for job in self.jobs]
        named = [file for each in options for file in (each.baseline, each.checkpoint)]
        return [file.resolve() for file in (*named, self.config) if file]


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


def execute(plan: Callable[[], Work], destination: Destination, *, watch: bool) -> None:
    """`plan` is called again for each check, as pyproject.toml may have been saved."""
    with _retracting(destination):
        work = plan()
        if destination.form == "html" and len(work.jobs) > 1:
            raise CannotCheckError("--format html shows one model: choose it with --only NAME")
    if watch:
        _watch(plan, work.files, destination)
        return
    path = destination.path
    if path and path.exists() and path.resolve() not in work.files:
        destination.retract("the check did not finish")  # which stands if the process is killed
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
        work = plan()
        outcomes = list(_outcomes(work))
        if outcomes[0].report is None and outcomes[0].name is None:
            raise CannotCheckError(outcomes[0].error)
        destination.write(outcomes, work.jobs[0].options.depth)
    return max(outcome.status for outcome in outcomes)


def _outcomes(work: Work) -> Iterator[Outcome]:
    from shapecheck.report import Outcome

    for number, job in enumerate(work.jobs, start=1):
        label = f"checking {job.name or job.model}"
        if job.name:
            label = f"[{number}/{len(work.jobs)}] {label}"
        outcome = Outcome(job.name, config=str(work.config) if work.config else None)
        with stdout_to_stderr(), progress(label, at_once=bool(job.name)):
            try:
                outcome = outcome._replace(report=job.run())
            except (Exception, SystemExit) as error:  # one model must not stop the others
                outcome = outcome._replace(error=_describe(error))
        yield outcome
        if number < len(work.jobs):
            _resume_collector()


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
