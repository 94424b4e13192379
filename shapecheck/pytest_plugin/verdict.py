"""Check a model on behalf of a test: add its row to the summary, and fail without our stack."""

from __future__ import annotations

from collections.abc import Callable

import pytest

from shapecheck.analysis.job import Job
from shapecheck.api import Analysis, run
from shapecheck.errors import CannotCheckError
from shapecheck.pytest_plugin import PROPERTY
from shapecheck.render import plain, status
from shapecheck.report import Outcome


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
    row = status.row(Outcome(item.name))
    try:
        report = run(make_job())
        row = status.row(Outcome(f"{item.name} ({report.model.partition('(')[0]})", report))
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
