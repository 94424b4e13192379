"""One model to check, as any entry point describes it, and the path from there to its report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shapecheck.config.options import Options
from shapecheck.report import Report


class Job(NamedTuple):
    """A model, its inputs and the options of its check."""

    model: Any  # a MODEL string, a module, a class or a factory
    inputs: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = {}
    options: Options = Options()
    name: str | None = None  # its key in pyproject.toml
    root: Path | None = None  # where MODEL and the loss's file are looked for

    def run(self) -> Report:
        # These import torch, which an entry point that only parses its arguments never needs.
        from shapecheck import sandbox
        from shapecheck.analysis.checking import check

        if isinstance(self.model, (str, Path)):
            return sandbox.call_confined(lambda: check(self))
        with sandbox.redirected():  # a live object may depend on its thread
            return check(self)
