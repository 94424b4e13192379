"""The library for training code: `run` and `check_step`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shapecheck.analysis.script_job import ScriptJob
from shapecheck.api import ShapeCheckError
from shapecheck.config.options import Options
from shapecheck.config.shapes import InputSpec, parse_spec
from shapecheck.errors import CannotCheckError
from shapecheck.report.script import ScriptReport
from shapecheck.support.spelling import unknown
from shapecheck.support.terminal import for_stdout, progress

_STEP_OPTIONS = ("device", "gpu", "max_memory", "ignore", "depth")


@dataclass(frozen=True, repr=False)
class DryRun(ScriptReport):
    """A script's report that can show itself: `print` gives the tables, and a notebook HTML."""

    depth: int | None = field(default=None, compare=False)

    def __str__(self) -> str:
        from shapecheck.render import plain

        return for_stdout(plain.render_report(self, depth=self.depth))

    def __repr__(self) -> str:
        rules = [finding.rule for finding in self.findings]
        return f"<DryRun of {self.script}: peak={self.memory.peak:_} findings={rules}>"

    def _repr_html_(self) -> str:
        from shapecheck.render import html

        return html.fragment(self)


def run(script: str | os.PathLike[str], args: Sequence[object] = (), **options: Any) -> DryRun:
    """Dry-run a training script, as `shapecheck run` does. No file is changed.

    Args:
        script: A path such as "train.py" or "lesson.ipynb", or "-m package.train".
        args: The script's own arguments.
        **options: The command's options: device, gpu, devices, max_memory, ignore, depth, and
            input, a shape or a list of them for one batch of data that is not at hand.

    Raises:
        CannotCheckError: An argument is wrong, or the script cannot be followed. Mistakes in the
            script are returned, in `findings`.
    """
    job = job_for(script, args, **options)
    with progress(f"shapecheck: running {job.script}") as tell:
        return DryRun(**vars(job.run(tell)), depth=job.options.depth)


def check_step(
    function: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> DryRun:
    """Dry-run a few calls of a live function that takes a training step. Nothing of it changes.

    Args:
        function: It may use any models, optimizers and schedulers that it can reach.
        *args: Its arguments, such as a batch, as it would be given them.
        kwargs: Its keyword arguments.
        **options: device, gpu, max_memory, ignore and depth. The default device is the one that
            its tensors are on.

    Raises:
        ShapeCheckError: The step has an error or a warning, or is over budget.
        CannotCheckError: An argument is wrong, or the function cannot be followed.
    """
    __tracebackhide__ = True
    from shapecheck.dry_run import live_step

    for key in options:
        if key not in _STEP_OPTIONS:
            raise CannotCheckError(
                f"{unknown('option', key, _STEP_OPTIONS)}\n"
                "Arguments that the function takes by name go in `kwargs={...}`."
            )
    parsed = Options.parse_for_script(options)
    is_device_given = bool(options.get("device") or parsed.gpu)
    with progress("shapecheck: checking the step"):
        found = live_step.check_step(function, args, kwargs or {}, parsed, is_device_given)
    report = DryRun(**vars(found), depth=parsed.depth)
    if report.problems:
        raise ShapeCheckError(report)
    return report


def job_for(
    script: str | os.PathLike[str], args: Sequence[object] = (), **options: Any
) -> ScriptJob:
    """What `run` is asked to do."""
    if not isinstance(script, str | os.PathLike):
        raise CannotCheckError(
            f"expected a script's path, got {type(script).__name__}: "
            "give a model to `check`, and a function to `check_step`"
        )
    given = options.pop("input", [])
    inputs = [_spec(each) for each in (given if isinstance(given, list) else [given])]
    return ScriptJob(os.fspath(script), inputs, Options.parse_for_script(options | {"args": args}))


def _spec(shape: object) -> InputSpec:
    return parse_spec(",".join(map(str, shape)) if isinstance(shape, tuple) else str(shape))
