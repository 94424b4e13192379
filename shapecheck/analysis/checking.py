"""Carry out a job: get its model, examine it, and hold the report against what is expected."""

from __future__ import annotations

from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from shapecheck import sandbox
from shapecheck.analysis.expectations import review
from shapecheck.analysis.pipeline import examine
from shapecheck.errors import CannotCheckError
from shapecheck.load import Loaded, build, libraries_patched, opened, opened_object
from shapecheck.report import Report

if TYPE_CHECKING:
    from shapecheck.analysis.job import Job


def check(job: Job) -> Report:
    options = job.options
    with ExitStack() as stack:
        if isinstance(job.model, (str, Path)):
            loaded = stack.enter_context(
                opened(str(job.model), job.root, options.args, options.device)
            )
        else:
            loaded = Loaded(build(job.model, options.device, until=stack))
        model, name, file, assumptions = loaded
        if model is not job.model:
            _refuse_live_optimizer(model, options.optimizer)
        if isinstance(options.loss, str) and ":" in options.loss:
            loss = stack.enter_context(
                opened_object(options.loss, job.root, options.args, options.device)
            )
            options = options._replace(loss=loss)
        with nullcontext() if name is None else libraries_patched(options.device):
            report = examine(model, job.inputs, job.kwargs, options, name=name, file=file)
        box = sandbox.current()
        if assumptions := (*assumptions, *(box.assumptions() if box else ())):
            report = replace(report, assumptions=(*report.assumptions, *assumptions))
        with sandbox.real_files():  # the script may have written over the checkpoint
            return review(report, model, options, name=job.name, file=file)


def _refuse_live_optimizer(built: nn.Module, optimizer: object) -> None:
    """A factory may hand back a live model, which an optimizer can hold."""
    if not isinstance(optimizer, str) and all(weight.is_meta for weight in built.parameters()):
        raise CannotCheckError(
            "a live optimizer cannot hold the weights of a model that is built for the "
            "check: pass the live model, or the optimizer's name"
        )
