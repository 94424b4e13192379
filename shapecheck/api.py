"""The library: `analyze` and `check`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from shapecheck.analysis.job import Job
from shapecheck.config.forward_arguments import gather
from shapecheck.config.options import NAMES, Options
from shapecheck.errors import CannotCheckError
from shapecheck.report import Report
from shapecheck.support.spelling import unknown
from shapecheck.support.terminal import for_stdout, progress

if TYPE_CHECKING:
    import torch.fx

    from shapecheck.script_api import DryRun


@dataclass(frozen=True, repr=False)
class Analysis(Report):
    """A report that can show itself: `print` gives the table, and a notebook gets HTML."""

    depth: int | None = field(default=None, compare=False)

    @property
    def graph(self) -> torch.fx.Graph:
        """What `forward` called, with shapes in each `node.meta`."""
        if self.details is None:
            raise CannotCheckError("a copied or unpickled report has no graph")
        return self.details.graph

    @property
    def graph_module(self) -> torch.fx.GraphModule:
        """A module on the model's own weights that computes `forward` at the traced shapes."""
        if self.details is None:
            raise CannotCheckError("a copied or unpickled report has no graph")
        return self.details.graph_module

    def __getstate__(self) -> dict[str, Any]:
        """A copy, or a report sent to another process, leaves the run and its graph behind."""
        return vars(self) | {"details": None}

    def __str__(self) -> str:
        from shapecheck.render import plain

        return for_stdout(plain.render_report(self, depth=self.depth))

    def __repr__(self) -> str:
        figures = f"params={self.params:_} macs={self.macs:_} peak={self.memory.peak:_}"
        rules = [finding.rule for finding in self.findings]
        return f"<Analysis of {self.model} ({self.mode}): {figures} findings={rules}>"

    def _repr_html_(self) -> str:
        from shapecheck.render import html

        return html.fragment(self)


class ShapeCheckError(AssertionError):
    """A check found an error, a warning or an exceeded budget. `report` is the whole analysis."""

    def __init__(self, report: Analysis | DryRun) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        from shapecheck.render import plain

        return plain.render_problems(self.report)


def analyze(
    model: Any, *inputs: Any, kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Analysis:
    """Report a model's shapes, costs and mistakes, without running or changing it.

    Args:
        model: A module on any device, a class, a factory, or a string such as "model.py:Net".
        *inputs: Tensors, tuples of ints, specs such as "8,128:int64", or lists and dicts of
            these. Other values reach `forward` as they are.
        kwargs: Keyword inputs, in the same forms.
        **options: The command line's options: mode, loss, target, device, precision, optimizer,
            accumulate, checkpointing, gpu, strategy, devices, fit, vary, dim, ignore, depth,
            baseline, checkpoint, args, max_params, max_trainable_params, max_flops, max_macs
            and max_memory.

    Raises:
        CannotCheckError: An argument is wrong, or the model cannot be built or followed.
            Mistakes in the model are returned, in `findings`.
    """
    job = job_for(model, *inputs, kwargs=kwargs, **options)
    with progress("shapecheck: checking the model"):
        return analysis_of(job)


def check(
    model: Any, *inputs: Any, kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Analysis:
    """`analyze`, but raise `ShapeCheckError` on an error, a warning or an exceeded budget."""
    __tracebackhide__ = True
    report = analyze(model, *inputs, kwargs=kwargs, **options)
    if report.problems:
        raise ShapeCheckError(report)
    return report


def job_for(
    model: Any, *inputs: Any, kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Job:
    """What `analyze` is asked to do."""
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise CannotCheckError(f"kwargs: expected a dict, got {type(kwargs).__name__}")
    if "input" in options:  # the command line's `--input`: one, or a list of several
        given = options.pop("input")
        inputs += tuple(given) if isinstance(given, list) else (given,)
    for key in options:
        if key.replace("-", "_") not in NAMES:
            raise CannotCheckError(
                f"{unknown('option', key, NAMES)}\nInputs follow the model, "
                "and those that `forward` takes by name go in `kwargs={...}`."
            )
    inputs, kwargs = gather(inputs, kwargs or {})
    return Job(model, inputs, kwargs, Options.parse(options))


def analysis_of(job: Job) -> Analysis:
    return Analysis(**vars(job.run()), depth=job.options.depth)
