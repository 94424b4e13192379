"""`pytest --shapecheck`: each model and script in pyproject.toml as a test."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from shapecheck.analysis import pyproject
from shapecheck.analysis.job import Job
from shapecheck.errors import CannotCheckError
from shapecheck.pytest_plugin.verdict import judge, judge_script


class ConfiguredModels:
    """The hooks that collect the models. They are registered only when the option is given."""

    def __init__(self, rootdir: Path) -> None:
        try:
            self.path = pyproject.find(rootdir)
            self.jobs = pyproject.read_jobs(self.path)
        except CannotCheckError as error:
            raise pytest.UsageError(f"--shapecheck: {error}") from None
        self.collected = False

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> ModelFile | None:
        return self._file(parent) if file_path == self.path else None

    @pytest.hookimpl(tryfirst=True)  # before -k and --deselect make their choice
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> None:
        if not self.collected:  # `testpaths` or the arguments did not lead past the file
            items.extend(session.genitems(self._file(session)))

    def _file(self, parent: pytest.Collector) -> ModelFile:
        return ModelFile.from_parent(parent, path=self.path, models=self)


class ModelFile(pytest.File):
    """pyproject.toml, as a file of tests."""

    def __init__(self, *, models: ConfiguredModels, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.models = models

    def collect(self) -> Iterator[ModelTest]:
        self.models.collected = True
        for job in self.models.jobs:
            yield ModelTest.from_parent(self, name=job.name, job=job)


class ModelTest(pytest.Item):
    """The check of one listed model or script."""

    def __init__(self, *, job: pyproject.AnyJob, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.job = job

    def runtest(self) -> None:
        job = self.job
        if isinstance(job, Job):
            judge(self, lambda: job)
        else:
            judge_script(self, lambda: job)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{'model' if isinstance(self.job, Job) else 'script'} {self.name}"
