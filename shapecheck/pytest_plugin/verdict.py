"""Run a check on behalf of a test: add its row to the summary, and fail without our stack."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import pytest

from shapecheck.analysis.job import Job
from shapecheck.analysis.script_job import ScriptJob
from shapecheck.api import Analysis, analysis_of
from shapecheck.errors import CannotCheckError
from shapecheck.pytest_plugin import PROPERTY
from shapecheck.render import plain, status
from shapecheck.report import Outcome
from shapecheck.script_api import DryRun

Checked = TypeVar("Checked", Analysis, DryRun)


class UnexpectedError(Exception):
    """The model is sound, but is not what the test expects."""

    def __init__(self, result: str, explanation: str) -> None:
        super().__init__(explanation)
        self.result = result  # a word or two for the summary


def judge(
    item: pytest.Item,
    make_job: Callable[[], Job],
    expect: Callable[[Analysis], str | None] = lambda report: None,
) -> Analysis:
    """`expect` sees a report without problems, and may return a word for the summary."""
    return _judge(item, lambda: analysis_of(make_job()), expect)


def judge_script(item: pytest.Item, make_job: Callable[[], ScriptJob]) -> DryRun:
    return _judge(item, lambda: DryRun(**vars(make_job().run())), lambda report: None)


def _judge(
    item: pytest.Item, check: Callable[[], Checked], expect: Callable[[Checked], str | None]
) -> Checked:
    row = status.row(Outcome(item.name))
    try:
        report = check()
        row = status.row(Outcome(None, report))
        row["Model"] = f"{item.name} ({row['Model'].partition('(')[0]})"
        if not report.problems:
            row["Result"] = expect(report) or row["Result"]
            return report
        failure = plain.render_problems(report)
    except UnexpectedError as error:
        row["Result"], failure = error.result, str(error)
    except CannotCheckError as error:
        row["Result"], failure = status.COULD_NOT_CHECK, f"{status.COULD_NOT_CHECK}: {error}"
    finally:
        item.user_properties.append((PROPERTY, row))
    pytest.fail(failure, pytrace=False)
