"""The callables that the `model_budget`, `model_snapshot` and `dry_run` fixtures give."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from shapecheck import script_api
from shapecheck.analysis.script_job import ScriptJob
from shapecheck.api import Analysis, job_for
from shapecheck.config.shapes import InputSpec, parse_spec
from shapecheck.errors import CannotCheckError
from shapecheck.pytest_plugin import snapshots
from shapecheck.pytest_plugin.verdict import UnexpectedError, judge, judge_script
from shapecheck.report import TensorSpec

Shape = str | Sequence[int]


@dataclass
class ModelBudget:
    """The `model_budget` fixture."""

    item: pytest.Item

    def __call__(
        self,
        model: Any,
        *inputs: Any,
        output_shape: Shape | Sequence[Shape] | None = None,
        **options: Any,
    ) -> Analysis:
        """`shapecheck.check`, which can also assert the output's shape, or a list of shapes."""
        make_job = partial(job_for, model, *inputs, **options)
        if output_shape is None:
            return judge(self.item, make_job)
        return judge(self.item, make_job, partial(_expect_outputs, output_shape))


@dataclass
class ModelSnapshot:
    """The `model_snapshot` fixture."""

    item: pytest.Item
    calls: int = 0

    def __call__(
        self, model: Any, *inputs: Any, tolerance: str | float | None = None, **options: Any
    ) -> Analysis:
        """`shapecheck.check`, then a comparison with the test's snapshot.

        Any change fails, unless `tolerance`, such as "5%", says how much each total may grow.
        """
        self.calls += 1
        path = snapshots.path_for(self.item, self.calls)
        updating = self.item.config.getoption("shapecheck_update")

        def expect(report: Analysis) -> str | None:
            growth = None if tolerance is None else snapshots.parse_tolerance(tolerance)
            if updating:
                return snapshots.update(path, report)
            snapshots.verify(path, report, growth)
            return None

        return judge(self.item, partial(job_for, model, *inputs, **options), expect)


@dataclass
class ScriptCheck:
    """The `dry_run` fixture."""

    item: pytest.Item

    def __call__(
        self, script: str | os.PathLike[str], args: Sequence[object] = (), **options: Any
    ) -> script_api.DryRun:
        """`shapecheck.run`, but fail the test on an error, a warning or an exceeded budget.

        A relative path that is not found from the working directory starts at pytest's rootdir.
        """

        def make_job() -> ScriptJob:
            job, root = script_api.job_for(script, args, **options), self.item.config.rootpath
            is_at_root = not Path(job.script).exists() and (root / job.script).exists()
            return job._replace(root=root) if is_at_root else job

        return judge_script(self.item, make_job)


def _expect_outputs(expected: Any, report: Analysis) -> None:
    specs = [_as_spec(shape) for shape in (expected if _is_several(expected) else [expected])]
    known = report.named.sizes if report.named else ()
    for dim in (dim for spec in specs for dim in spec.dims):
        if isinstance(dim, str) and dim.isidentifier() and dim not in known:
            raise CannotCheckError(
                f'output_shape: no input has a dimension named `{dim}`, as "{dim},784" would'
            )
    if len(specs) != len(report.outputs) or not all(map(_matches, specs, report.outputs)):
        got = ", ".join(f"{output} {output.dtype}" for output in report.outputs) or "no tensor"
        raise UnexpectedError("wrong output", f"{report.model} returns {got}, not {expected!r}")


def _is_several(expected: object) -> bool:
    """Tells `[(32, 10), "32,4"]` from `(32, 10)` and `("B", "T")`."""
    items = expected if isinstance(expected, list | tuple) else ()
    return bool(items) and all(map(_is_shape, items))


def _is_shape(item: object) -> bool:
    return not item.isidentifier() if isinstance(item, str) else isinstance(item, list | tuple)


def _as_spec(shape: object) -> InputSpec:
    if isinstance(shape, str):
        return parse_spec(shape)
    if isinstance(shape, list | tuple):
        if any(size in (None, -1) for size in shape):
            raise CannotCheckError("output_shape: give each size, or a name that an input has")
        return InputSpec(tuple(shape))
    raise CannotCheckError(f'output_shape: `{shape}` is not a shape such as (32, 10) or "B,10"')


def _matches(spec: InputSpec, output: TensorSpec) -> bool:
    """A size may be given as a number, or as the named dimension that the output has there."""
    names = output.names or output.shape
    return (
        spec.dtype in (None, output.dtype)
        and len(spec.dims) == len(output.shape)
        and all(dim in both for dim, *both in zip(spec.dims, output.shape, names, strict=True))
    )
