"""One model to check, as any door describes it, and the path from there to its report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shapecheck.errors import CannotCheckError
from shapecheck.options import Options
from shapecheck.report import Report


@dataclass(frozen=True)
class Job:
    model: Any  # a MODEL string, a module, a class or a factory
    inputs: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    options: Options = field(default_factory=Options)
    name: str | None = None  # its key in pyproject.toml
    root: Path | None = None  # where MODEL and the loss's file are looked for

    def run(self) -> Report:
        # These import torch, which a door that only parses its arguments never needs.
        from shapecheck import load
        from shapecheck.pipeline import examine
        from shapecheck.review import review

        with ExitStack() as stack:
            if isinstance(self.model, str | Path):
                loaded = stack.enter_context(load.opened(str(self.model), self.root))
                model, name, file = loaded.model, loaded.name, loaded.file
            else:
                model, name, file = load.build(self.model), None, None
            options = self.options
            is_new = model is not self.model and all(p.is_meta for p in model.parameters())
            if is_new and not isinstance(options.optimizer, str):
                raise CannotCheckError(
                    "a live optimizer cannot hold the weights of a model that is built for the "
                    "check: pass the live model, or the optimizer's name"
                )
            if isinstance(options.loss, str) and ":" in options.loss:
                loss = stack.enter_context(load.opened_object(options.loss, self.root))
                options = replace(options, loss=loss)
            report = examine(model, self.inputs, self.kwargs, options, name=name, file=file)
            return review(report, model, options, name=self.name, file=file)
