"""The pytest plugin's hooks.

pytest imports this on every run of every project, so all else is imported only once it is used.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

from shapecheck.pytest_plugin import PROPERTY

if TYPE_CHECKING:
    from shapecheck.pytest_plugin.fixtures import ModelBudget, ModelSnapshot, ScriptCheck


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("shapecheck", "model budgets and snapshots")
    group.addoption(
        "--shapecheck",
        action="store_true",
        help="also test each model and script in pyproject.toml",
    )
    group.addoption(
        "--shapecheck-update", action="store_true", help="write the files of model_snapshot"
    )


def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    if config.getoption("shapecheck"):
        from shapecheck.pytest_plugin.collect import ConfiguredModels

        config.pluginmanager.register(ConfiguredModels(config.rootpath))


@pytest.fixture
def model_budget(request: pytest.FixtureRequest) -> ModelBudget:
    """Call it like `shapecheck.check`, with budgets such as `max_params="5M"`."""
    from shapecheck.pytest_plugin.fixtures import ModelBudget

    return ModelBudget(request.node)


@pytest.fixture
def model_snapshot(request: pytest.FixtureRequest) -> ModelSnapshot:
    """Call it like `shapecheck.check`, to compare a model with what --shapecheck-update saved."""
    from shapecheck.pytest_plugin.fixtures import ModelSnapshot

    return ModelSnapshot(request.node)


@pytest.fixture
def dry_run(request: pytest.FixtureRequest) -> ScriptCheck:
    """Call it like `shapecheck.run`, to fail the test if a training script has a mistake."""
    from shapecheck.pytest_plugin.fixtures import ScriptCheck

    return ScriptCheck(request.node)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    # Each phase's report repeats the properties so far, so only the last phase is read.
    rows = [
        row
        for reports in terminalreporter.stats.values()
        for report in reports
        if getattr(report, "when", None) == "teardown"
        for name, row in report.user_properties
        if name == PROPERTY
    ]
    if rows:
        from shapecheck.render import status

        terminalreporter.section("shapecheck")
        terminalreporter.line(status.table(sorted(rows, key=lambda row: row["Model"])))
