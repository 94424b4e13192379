"""From a command's arguments and pyproject.toml to the models and scripts to check."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from shapecheck.analysis.job import Job
from shapecheck.analysis.pyproject import AnyJob, find, nearest, read_jobs, select
from shapecheck.errors import CannotCheckError


class Work(NamedTuple):
    """What one command checks, and the pyproject.toml that it read for that."""

    jobs: Sequence[AnyJob]
    config: Path | None
    every_model: bool = False  # the one job names a file, and stands for each model in it

    @property
    def files(self) -> list[Path]:
        """Those that it reads, besides the user's code."""
        options = [job.options for job in self.jobs]
        named = [file for each in options for file in (each.baseline, each.checkpoint)]
        return [file.resolve() for file in (*named, self.config) if file]

    @property
    def folders(self) -> list[Path]:
        """Those of the files that the jobs name."""
        folders = []
        for job in self.jobs:
            name = job.model.partition(":")[0] if isinstance(job, Job) else job.script
            path = (job.root or Path.cwd()) / Path(name).expanduser()
            folders.append(path.parent if path.is_file() else job.root or Path.cwd())
        return folders

    def expanded(self) -> Work:
        """With a job for each model, under `--all`. Finding them runs the user's file."""
        job = self.jobs[0]
        if not (self.every_model and isinstance(job, Job)):
            return self
        from shapecheck.load import buildable_models

        names = buildable_models(job.model, job.root, job.options.args)
        if not names:
            raise CannotCheckError(f"{job.model} has no model that can be built with no arguments")
        jobs = [job._replace(model=f"{job.model}:{name}", name=name) for name in names]
        return Work(jobs, self.config)


class Selection(NamedTuple):
    """The options that say which pyproject.toml to read, and which of its entries."""

    config: Path | None
    isolated: bool
    only: tuple[str, ...]

    def listed(self, given: Mapping[str, object], kinds: Sequence[str]) -> Work:
        """The entries under these tables: "models", "scripts" or both."""
        if "input" in given or self.isolated:
            option = "--isolated" if self.isolated else "--input"
            raise CannotCheckError(f"{option} needs a {kinds[0][:-1].upper()} to be named")
        config = self.config or find(Path.cwd(), kinds[0])
        return Work(select(read_jobs(config, given, kinds), self.only), config)

    def named(self, make_job: Callable[[Path | None], AnyJob]) -> Work:
        """The one job that the command names, given the file that holds its defaults."""
        if self.only:
            raise CannotCheckError("--only chooses from pyproject.toml: leave MODEL or SCRIPT out")
        config = None if self.isolated else self.config or nearest(Path.cwd())
        return Work([make_job(config)], config)
