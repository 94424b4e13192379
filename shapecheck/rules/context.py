"""What a rule gets to look at, and how rules are found."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from typing import Any

from torch.optim import Optimizer

from shapecheck.errors import CannotCheckError
from shapecheck.ir.graph import Trace
from shapecheck.report import catalog
from shapecheck.trace import Plan, follow


@dataclass(frozen=True)
class Context:
    trace: Trace
    plan: Plan
    file: str | None = None  # the model's own
    optimizer: Optimizer | None = None  # the user's live one


def prediction_run(plan: Plan) -> Trace | None:
    """Run a plan again, in eval mode and with no loss; None if that cannot be followed."""
    try:
        return follow(replace(plan, mode="eval", loss=None, target=None))[0]
    except CannotCheckError:
        return None


@cache
def rule_functions(name: str, *severities: str) -> list[Callable[..., Any]]:
    """The function of this name in each rule's file. Rules of other severities stay unimported."""
    modules = (
        import_module(f"{__package__}.{rule.severity}s.{rule.path.stem}")
        for rule in catalog.rules().values()
        if rule.severity in severities
    )
    return [getattr(module, name) for module in modules if hasattr(module, name)]
