"""Hold a finished report against what the user expects: budgets, a checkpoint, a baseline."""

from __future__ import annotations

from typing import TYPE_CHECKING

from shapecheck.errors import CannotCheckError
from shapecheck.options import Options
from shapecheck.report import Report

if TYPE_CHECKING:
    from torch import nn


def review(
    report: Report, model: nn.Module, options: Options, *, name: str | None, file: str | None
) -> Report:
    if options.budgets or options.checkpoint or options.baseline:
        raise CannotCheckError("budgets, checkpoints and baselines are not supported yet")
    return report
