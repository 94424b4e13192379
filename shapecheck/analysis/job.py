"""One model to check, as any door describes it, and the path from there to its report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from shapecheck.config.options import Options
from shapecheck.errors import CannotCheckError
from shapecheck.report import Report

if TYPE_CHECKING:
    from torch import nn


class Job(NamedTuple):
    model: Any  # a MODEL string, a module, a class or a factory
    inputs: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = {}
    options: Options = Options()
    name: str | None = None  # its key in pyproject.toml
    root: Path | None = None  # where MODEL and the loss's file are looked for

    def run(self) -> Report:
        # These import torch, which a door that only parses its arguments never needs.
        from shapecheck.analysis.expectations import review
        from shapecheck.analysis.pipeline import examine
        from shapecheck.load import build, opened, opened_object

        options = self.options
        with ExitStack() as stack:
            if isinstance(self.model, (str, Path)):
                model, name, file = stack.enter_context(opened(str(self.model), self.root))
            else:
                model, name, file = build(self.model), None, None
            if model is not self.model:
                _refuse_live_optimizer(model, options.optimizer)
            if isinstance(options.loss, str) and ":" in options.loss:
                loss = stack.enter_context(opened_object(options.loss, self.root))
                options = options._replace(loss=loss)
            report = examine(model, self.inputs, self.kwargs, options, name=name, file=file)
            return review(report, model, options, name=self.name, file=file)


def _refuse_live_optimizer(built: nn.Module, optimizer: object) -> None:
    """A factory may hand back a live model, which an optimizer can hold."""
    if not isinstance(optimizer, str) and all(weight.is_meta for weight in built.parameters()):
        raise CannotCheckError(
            "a live optimizer cannot hold the weights of a model that is built for the "
            "check: pass the live model, or the optimizer's name"
        )
